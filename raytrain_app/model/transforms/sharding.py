"""The transforms that make a model run under FSDP2: the root with its loss, compiling, recomputing and sharding."""

from torch.distributed.fsdp import register_fsdp_forward_method
from transformers import PreTrainedModel

from raytrain_app.config.schema.job import Job
from raytrain_app.errors import JobError
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.transforms.base import Build, Purpose, Transform
from raytrain_app.model.transforms.units import fsdp_units, recompute_blocks
from raytrain_app.parallel.sharding import shard


class AddLoss(Transform):
    """Also chooses FSDP's units, since `parallel.wrap` goes by the classes and sizes of the plain layers."""

    purposes = Purpose.SHARDED

    def check(self, job: Job, source: ModelSource, model: PreTrainedModel) -> None:
        fsdp_units(model, job.parallel.wrap)

    def apply(self, build: Build) -> None:
        assert build.sharding
        kind = build.source.kind
        build.root = kind.root(build.model, build.sharding.packed)
        build.root.records_routers = build.sharding.records_routers
        kind.prepare_to_train(build.model, build.source)
        build.units = fsdp_units(build.model, build.sharding.execution.wrap)


class Compile(Transform):
    purposes = Purpose.SHARDED

    def apply(self, build: Build) -> None:
        assert build.sharding and build.root
        if build.sharding.compiler:
            build.sharding.compiler.attach(build.root)


class RecomputeBlocks(Transform):
    purposes = Purpose.SHARDED

    def apply(self, build: Build) -> None:
        assert build.sharding
        recompute_blocks(build.model, build.sharding.execution.recompute)


class ShardModel(Transform):
    """Trained shards are fp32 master weights, which are cast to the precision as they are gathered."""

    purposes = Purpose.SHARDED

    def check(self, job: Job, source: ModelSource, model: PreTrainedModel) -> None:
        for name, value in model.config.to_dict().items():
            if name.endswith("layerdrop") and value:
                raise JobError(
                    f"model.config.{name}: at {value}, workers would skip different layers, which they share; "
                    "set it to 0."
                )

    def apply(self, build: Build) -> None:
        assert build.sharding and build.root
        execution = build.sharding.execution
        shard(
            build.root,
            build.units,
            build.sharding.mesh,
            build.dtype,
            execution.reshard is True,
            execution.offload,
            build.divided,
            in_place=execution.trains_in_place,
            shards_frozen=execution.shards_frozen,
        )
        register_fsdp_forward_method(build.root, "generate")
