"""The warning that LoRA leaves frozen some chat tokens that the model was never trained on."""

import json

from raytrain_app.job.schema import traits_of
from raytrain_app.model.base import Base
from raytrain_app.model.building import meta_model
from raytrain_app.model.untrained import untrained_tokens
from raytrain_app.training.spec import RunSpec


def frozen_tokens_warning(spec: RunSpec) -> str | None:
    source = spec.source
    frozen = [token for token in spec.added_ids if token not in source.added_ids]
    if not frozen or traits_of(spec.job).head == "classes":
        return None
    if spec.tuning_method.trains_embeddings(meta_model(source.config(), source.trust_remote_code)):
        return None
    if (tokenizer := source.tokenizer()) is None:
        return None
    suspects = set(untrained_tokens(Base.of(source), frozen))
    if spec.job.data.chat_template:  # rows still at their random start look like any others
        common = (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id)
        special = {token: added.content for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        template = str(tokenizer.chat_template)
        suspects |= {token for token in frozen if token not in common and special.get(token, template) not in template}
    if not suspects:
        return None
    names = json.dumps(tokenizer.convert_ids_to_tokens(sorted(suspects)), ensure_ascii=False)
    return (
        "Warning: the data has tokens that this model seems never to have been trained on, and LoRA leaves them "
        f"frozen, so it may not learn to end its turn. To train them, set model.add_tokens: {names}"
    )
