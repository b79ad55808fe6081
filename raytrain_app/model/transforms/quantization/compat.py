"""The shim for the private rules by which `transformers` chooses the layers to quantise."""

from transformers import PreTrainedModel


def modules_kept_in_fp32(model: PreTrainedModel) -> set[str]:
    """Returns the last names of the modules that `transformers` never quantises, such as T5's `wo`."""
    return set(model._keep_in_fp32_modules or ())


def is_skipped_in_4bit(name: str, patterns: list[str]) -> bool:
    """Tells whether a config's `llm_int8_skip_modules` covers a module."""
    from transformers.quantizers.quantizers_utils import should_convert_module

    return not should_convert_module(name, patterns)
