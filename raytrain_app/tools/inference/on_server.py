"""Predicting on a server. The workers read the prompts and run any tools, and never load the model."""

from contextlib import AbstractContextManager, closing, nullcontext
from functools import cached_property
from typing import Any, cast

from raytrain_app.generation import Generator
from raytrain_app.generation.server import ServerError
from raytrain_app.parallel.layout import Layout
from raytrain_app.parallel.mesh import Mesh, all_gather_objects
from raytrain_app.reporting.events import Notice
from raytrain_app.training.server.link import ServerLink
from raytrain_app.training.spec import RunSpec
from raytrain_app.training.worker import Host, Worker


class WorkerWithoutModel(Worker):
    """A worker whose generator is a server. It has no `engine` and no `execution`."""

    @classmethod
    def start(cls, spec: RunSpec, host: Host) -> "WorkerWithoutModel":
        nodes = all_gather_objects(host.node)
        mesh = Mesh.of(Layout.of(nodes, context=1, shard="none"), host.device, spec.job.parallel.timeout)
        absent = cast(Any, None)
        return cls(spec, absent, host, mesh, absent, nodes, footprint=None)

    def watched(self) -> AbstractContextManager[None]:
        return nullcontext()

    @cached_property
    def generator(self) -> Generator:
        """Sends the whole model, since without a model here nothing could test the base under an adapter."""
        source = self.spec.source
        owner = f"predict {source.files.fingerprint} {self.job.sampling.server}"
        self.report(Notice(f"Sending {source.files.location} to {self.job.sampling.server}"))
        with closing(ServerLink(self, owner, may_be_an_adapter=False)) as link:
            link.send()
        return link.generator


def with_advice_to_continue(error: ServerError) -> ServerError:
    return ServerError(f"{error} Finished rows are kept, and the same command continues after them.")
