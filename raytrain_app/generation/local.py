"""The generator that runs a whole model in this process."""

from collections.abc import Sequence

import torch
from transformers import PretrainedConfig

from raytrain_app.generation import Completion, GeneratorSettings, OnTokens, ReplyRequest
from raytrain_app.generation.padded import OwnGenerate, room_to_reply
from raytrain_app.generation.paged.passes import Passes
from raytrain_app.generation.paged.scheduler import Scheduler
from raytrain_app.generation.paged.trial import why_not_paged
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.loss.distribution import GREEDY, Decoding
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.planning.allocator import keeping_freed_memory
from raytrain_app.planning.devices import unused_memory
from raytrain_app.planning.estimates.generation import SHARE_FOR_CACHE


class LocalGenerator:
    """The weights never change, so a conversation's cache lasts from one call to the next."""

    def __init__(self, root: ModelWithLoss, device: torch.device, settings: GeneratorSettings) -> None:
        self.fallback = why_not_paged(root.model, settings)
        self._root = root
        self._config: PretrainedConfig = root.model.config
        self._device = device
        self._settings = settings
        self._scheduler: Scheduler | None = None

    @torch.no_grad()
    def generate(
        self, requests: Sequence[ReplyRequest], decoding: Decoding = GREEDY, on_tokens: OnTokens | None = None
    ) -> list[Completion]:
        """Returns a reply for each request. `on_tokens` needs there to be just one."""
        if self.fallback:
            return [self._by_own_generate(request, decoding, on_tokens) for request in requests]
        scheduler = self._scheduler or self._new_scheduler()
        self._scheduler = None  # an interrupt would leave its cache in the middle of a step
        with keeping_freed_memory(self._device.type):
            replies = scheduler.generate(requests, decoding, on_tokens)
        self._scheduler = scheduler
        return replies

    def _new_scheduler(self) -> Scheduler:
        passes = Passes(self._root, kind_of(self._config).collator(self._config, self._device))
        memory = int(SHARE_FOR_CACHE * unused_memory(self._device))
        return Scheduler(passes, self._settings.stop_ids, memory, self._settings.batch_size)

    def _by_own_generate(self, request: ReplyRequest, decoding: Decoding, on_tokens: OnTokens | None) -> Completion:
        limit = room_to_reply(self._config, len(request.prompt), request.max_new_tokens)
        generate = OwnGenerate(self._root, self._config, self._device, self._settings.stop_ids, on_tokens=on_tokens)
        return generate([request], limit, decoding)[0]
