"""The generator that runs on the FSDP workers. Each rank takes a share of the prompts."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from raytrain_app.generation import Completion, GeneratorSettings, Prompt, ReplyRequest, Session
from raytrain_app.generation.padded import OwnGenerate, PaddedGenerator, from_all_ranks, padded_batch_size
from raytrain_app.generation.paged.passes import Passes
from raytrain_app.generation.paged.scheduler import Scheduler
from raytrain_app.generation.paged.session import PagedSession
from raytrain_app.generation.paged.trial import why_not_paged
from raytrain_app.generation.rounds import RoundSession
from raytrain_app.model.loss.distribution import GREEDY, Decoding
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.model.packed.micro_batch import Collator
from raytrain_app.parallel.mesh import Mesh
from raytrain_app.parallel.sharding import bytes_to_gather, kept_gathered, reshard_all
from raytrain_app.planning.devices import unused_memory
from raytrain_app.planning.estimates.generation import SHARE_FOR_CACHE, SHARE_FOR_WEIGHTS


class WorkersGenerator:
    """Gathers the weights once if they fit, after which no rank waits for another. Otherwise ranks run in step."""

    def __init__(
        self,
        root: ModelWithLoss,
        collator: Collator,
        mesh: Mesh,
        settings: GeneratorSettings,
        dtype: torch.dtype,
        reshards: bool,
    ) -> None:
        self.fallback = why_not_paged(root.model, settings)
        self._root = root
        self._mesh = mesh
        self._settings = settings
        self._dtype = dtype
        self._reshards = reshards
        self._passes = Passes(root, collator)

    @torch.no_grad()
    def generate(self, requests: Sequence[ReplyRequest], decoding: Decoding = GREEDY) -> list[Completion]:
        if self.fallback:
            with self._weights() as in_step, self._mesh.waiting_for_all():
                own = self._padded(in_step).own_replies(requests, decoding)
                self._settings.on_idle()
            return from_all_ranks(own, len(requests))
        own = {}
        with self.session(decoding) as session:
            numbers = shares_of(requests, self._mesh.workers)[self._mesh.rank]
            session.add((number, requests[number]) for number in numbers)
            while len(own) < len(numbers):
                own |= session.advance()
        return from_all_ranks(own, len(requests))

    @contextmanager
    def session(self, decoding: Decoding) -> Iterator[Session]:
        if self.fallback:
            with RoundSession.open(partial(self.generate, decoding=decoding)) as rounds:
                yield rounds
            return
        # One long reply may keep a rank busy for longer than a collective would wait.
        with torch.no_grad(), self._weights() as in_step, self._mesh.waiting_for_all():
            passes = self._passes
            passes.before_each = partial(PagedSession.announce_a_pass, self._mesh) if in_step else None
            memory = int(SHARE_FOR_CACHE * self._unused_memory())
            scheduler = Scheduler(passes, self._settings.stop_ids, memory, self._settings.batch_size)
            session = PagedSession(scheduler, passes, decoding, self._mesh if in_step else None, self._settings.on_idle)
            yield session
            session.leave()

    @contextmanager
    def _weights(self) -> Iterator[bool]:
        """Yields whether every forward pass is a collective."""
        root = self._root
        was_training = root.training
        root.eval()
        fits = bytes_to_gather(root, self._dtype) <= SHARE_FOR_WEIGHTS * self._unused_memory()
        if self._mesh.gather(fits).all():
            with kept_gathered(root, self._reshards):
                yield self._mesh.layout.experts > 1  # tokens still travel to their experts
        else:
            yield self._mesh.workers > 1
        reshard_all(root)
        root.train(was_training)

    def _padded(self, in_step: bool) -> PaddedGenerator:
        root = self._root
        generate = OwnGenerate(root, root.model.config, self._mesh.device, self._settings.stop_ids, in_step)
        return PaddedGenerator(
            generate, root.model.config, padded_batch_size(root.model, self._settings), in_step=in_step
        )

    def _unused_memory(self) -> float:
        return unused_memory(self._mesh.device) / self._settings.workers_sharing_memory


def shares_of(requests: Sequence[ReplyRequest], ranks: int) -> list[list[int]]:
    """Returns the numbers of each rank's requests. A prompt's samples stay together, unless a rank would be idle."""
    by_prompt: dict[Prompt, list[int]] = defaultdict(list)
    for number, request in enumerate(requests):
        by_prompt[request.prompt].append(number)
    most = max(1, math.ceil(len(requests) / ranks))
    groups = [numbers[at : at + most] for numbers in by_prompt.values() for at in range(0, len(numbers), most)]
    shares: list[list[int]] = [[] for _ in range(ranks)]
    for group in sorted(groups, key=lambda numbers: (len(numbers), len(requests[numbers[0]].prompt)), reverse=True):
        min(shares, key=len).extend(group)
    return shares
