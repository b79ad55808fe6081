"""Decides whether a model can generate on the paged cache."""

import copy

import numpy as np
import torch
from transformers import PreTrainedModel

from raytrain_app.data.examples import Example
from raytrain_app.errors import first_line
from raytrain_app.generation import GeneratorSettings, ReplyRequest
from raytrain_app.generation.paged.passes import Passes
from raytrain_app.generation.paged.scheduler import Scheduler
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.loss.distribution import GREEDY
from raytrain_app.model.packed.positions import self_counting_embeddings
from raytrain_app.model.parts import mixers
from raytrain_app.model.verify.packing import seeded_on_one_thread, small_copy

_TOLERANCE = 1e-3


def why_not_paged(model: PreTrainedModel, settings: GeneratorSettings) -> str | None:
    """Returns the reason, or None if the model can.

    The packing probe has shown that a packed model's attention is span attention, which is all that the cache needs of
    it. Mixers keep their states by their own code, so a narrow copy of a hybrid is tried.
    """
    if not settings.packed:
        return "it can't be packed"
    if self_counting_embeddings(model):
        return "its embeddings number the tokens themselves"
    if not mixers(model):
        return None
    with seeded_on_one_thread(), torch.no_grad():
        try:
            return _difference(small_copy(model.config, settings.trust_remote_code))
        except Exception as error:  # whatever the model's own code raises
            return f"a small copy of it fails on the cache: {first_line(error)}"


def _difference(model: PreTrainedModel) -> str | None:
    """Compares replies in a changing batch, and one that is continued, with the model's own forward pass."""
    kind = kind_of(model.config)
    own_model = copy.deepcopy(model)
    passes = Passes(kind.root(model, packed=True), kind.collator(model.config, torch.device("cpu")))
    scheduler = Scheduler(passes, stop_ids=[], memory=1 << 40, batch_size=2)
    requests = [ReplyRequest((5, 6, 7), 2, conversation=0), ReplyRequest((8,), 3), ReplyRequest((9, 10, 11, 12), 2)]
    replies = scheduler.generate(requests, GREEDY)
    requests.append(ReplyRequest((*requests[0].prompt, *replies[0].tokens, 13, 14, 15), 2, conversation=0))
    replies += scheduler.generate(requests[-1:], GREEDY)
    for request, reply in zip(requests, replies, strict=True):
        example = Example.from_reply(np.array(request.prompt, np.int32), np.array(reply.tokens, np.int32))
        logits = kind.own_logits(own_model, example)[len(request.prompt) - 1 : -1]
        expected = logits.log_softmax(-1).gather(1, torch.tensor(reply.tokens)[:, None])[:, 0]
        if not torch.allclose(torch.tensor(reply.log_probabilities), expected, rtol=0, atol=_TOLERANCE):
            return "its mixers give other results on the cache than in its own forward pass"
    return None
