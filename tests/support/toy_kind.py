"""A whole model kind in one file: a decoder that reads each token as the one `cipher_shift` after it."""

from unittest.mock import patch

from raytrain_app.model import kinds
from raytrain_app.model.kinds.causal import Causal, DecoderCollator


def _shifted(input_ids, config):
    return (input_ids + config.cipher_shift) % config.vocab_size


class CipherCollator(DecoderCollator):
    def _collate(self, pack):
        batch = super()._collate(pack)
        batch.inputs["input_ids"] = _shifted(batch.inputs["input_ids"], self.config)
        return batch


class Cipher(Causal):
    packed_collator = CipherCollator

    def matches(self, config):
        return hasattr(config, "cipher_shift")

    def own_inputs(self, config, example):
        return {"input_ids": _shifted(super().own_inputs(config, example)["input_ids"], config)}

    def extra_files(self, source, is_adapter):
        return {"cipher.json": {"shift": source.settings["cipher_shift"]}}


def registered():
    return [patch.object(kinds, "KINDS", [f"{__name__}:Cipher", *kinds.KINDS])]
