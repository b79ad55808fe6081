"""The chat templates that the installed `trl` ships, and tokenizers that know their special tokens."""

import re
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from tokenizers import AddedToken, Regex, pre_tokenizers
from transformers import AutoTokenizer

from tests.support.models import save_model, tiny_tokenizer

# The tokens at which each family's server stops, by the start of its templates' names. The first match wins.
_STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],  # noqa: RUF001
    "gemma4|diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama3": ["<|eot_id|>", "<|eom_id|>"],
    "llava|mistral": ["</s>"],
    "muse": ["<|eot|>"],
    "phi3|phi4_mini": ["<|end|>"],
    "": ["<|im_end|>"],
}
_SPECIAL = re.compile(r"<\|[\w/]+\|?>|<\w+\|>|<｜[\w▁]+｜>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]")  # noqa: RUF001
_ORDINARY = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# Words keep their leading space and line breaks stay together, as in most tokenizers since 2024.
_PIECES = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+"


def _folder():
    return Path(find_spec("trl").origin).with_name("chat_templates")


def names():
    return sorted(path.stem for path in _folder().glob("*.jinja") if not path.stem.endswith("_training"))


def template(name):
    return (_folder() / f"{name}.jinja").read_text(encoding="utf-8")


def stops_of(name):
    return next(stops for start, stops in _STOPS.items() if re.match(start, name))


def add_tokens(tokenizer, *template_names):
    """Gives the tokenizer the templates' special tokens."""
    special = {token for name in template_names for token in (*_SPECIAL.findall(template(name)), *stops_of(name))}
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=False) for token in sorted(special)], True)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in _ORDINARY])
    return tokenizer


@cache
def tokenizer_for_all(modern=True):
    """SmolLM2's, with every template's tokens. Its own rule for line breaks is GPT-2's."""
    tokenizer = add_tokens(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), *names())
    tokenizer.eos_token, tokenizer.bos_token = "<|endoftext|>", "<repo_name>"
    if modern:
        steps = [pre_tokenizers.Split(Regex(_PIECES), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


def save_model_for(folder, name, **changes):
    """A tiny Llama with this template, its special tokens, and its family's stop tokens."""
    tokenizer = add_tokens(tiny_tokenizer(template(name)), name)
    stops = tokenizer.convert_tokens_to_ids(stops_of(name))
    save_model(folder, "llama", vocab_size=len(tokenizer), eos_token_id=stops, max_position_embeddings=8192, **changes)
    tokenizer.save_pretrained(folder)
    return str(folder)


def replies_in(examples):
    """Every run of targets, as its context's tokens and its own."""
    found = []
    for example in examples:
        tokens, labels = example.input_ids.tolist(), example.labels.tolist()
        for is_target, (*run,) in groupby(range(len(labels)), lambda at, labels=labels: labels[at] != -100):
            found += [(tokens[: run[0]], labels[run[0] : run[-1] + 1])] * is_target
    return found


def user(text):
    return {"role": "user", "content": text}


def assistant(text, reasoning=None, ports=()):
    message = {"role": "assistant", "content": text} | ({"reasoning_content": reasoning} if reasoning else {})
    calls = [
        {"id": f"call0000{number}", "type": "function", "function": {"name": "depth", "arguments": {"bay": port}}}
        for number, port in enumerate(ports, 1)
    ]
    return message | ({"tool_calls": calls} if calls else {})


def result(text, number=1):
    return {"role": "tool", "content": text, "name": "depth", "tool_call_id": f"call0000{number}"}


_BAY = {"type": "object", "properties": {"bay": {"type": "string", "description": "Its name."}}, "required": ["bay"]}
TOOLS = [{"type": "function", "function": {"name": "depth", "description": "Sounds a bay.", "parameters": _BAY}}]
