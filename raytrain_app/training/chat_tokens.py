"""Resolves `model.lora.train_tokens: auto`.

LoRA freezes the embeddings, so it could not teach a model to end its turn with a token that the model was never
trained on. The rows of such tokens are therefore trained beside the adapters.
"""

import json
from dataclasses import replace

import torch.distributed as dist

from raytrain_app.model.load.base import Base
from raytrain_app.model.transforms.tuning import with_train_tokens
from raytrain_app.model.transforms.tuning.lora import Lora
from raytrain_app.model.verify.untrained import untrained_tokens
from raytrain_app.parallel.mesh import on_rank_zero, waiting_for_all
from raytrain_app.reporting.events import Notice
from raytrain_app.training.spec import RunSpec
from raytrain_app.training.worker import Host


def with_chat_tokens(spec: RunSpec, host: Host) -> RunSpec:
    """Resolves the setting on the workers, since it needs the model's weights. This is a collective."""
    lora = spec.job.model.lora
    if lora is None:
        return spec
    tokens = lora.train_tokens
    if tokens == "auto":
        tokens = _untrained_on_all_ranks(spec)
        if tokens and dist.get_rank() == 0:
            shown = json.dumps(tokens, ensure_ascii=False)
            host.report(Notice(f"Also training the embeddings of {shown}, which the model has not learned."))
    return replace(spec, job=with_train_tokens(spec.job, tokens), source=spec.source.with_chosen_tokens(tokens))


def _untrained_on_all_ranks(spec: RunSpec) -> list[str]:
    if not _frozen_tokens(spec):
        return []
    found: list[str] = []
    with waiting_for_all():
        spec.source.files.weight_paths()  # every node downloads them now, and not after rank 0 has
        if dist.get_rank() == 0:
            found = untrained_chat_tokens(spec)
    return on_rank_zero(lambda: found)


def _frozen_tokens(spec: RunSpec) -> set[int]:
    """Returns the special tokens of the training data whose embeddings are read, and are not yet trained."""
    source = spec.source
    return source.kind.trainable_tokens(source, spec.added_ids) - set(source.trained_ids)


def untrained_chat_tokens(spec: RunSpec) -> list[str]:
    frozen = sorted(_frozen_tokens(spec))
    base = Base.of(spec.source)
    method = spec.tuning_method
    tokenizer = spec.source.tokenizer()
    if tokenizer is None or not isinstance(method, Lora) or not method.can_train_tokens(base.model):
        return []
    untrained = set(untrained_tokens(base, frozen))
    if spec.job.data.chat_template:  # rows still at their random start look like any others
        common = (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id)
        special = {token: added.content for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        candidates = [token for token in frozen if token in special and token not in common]
        untrained |= {token for token in candidates if special[token] not in str(tokenizer.chat_template)}
    return list(tokenizer.convert_ids_to_tokens(sorted(untrained)))
