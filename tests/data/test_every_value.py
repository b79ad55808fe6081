"""For any form of row and any objective, changing one value changes the examples, unless the value is named as
unused or the row is refused."""

import copy
import re
from dataclasses import replace
from datetime import date

import pytest

from raytrain_app.data.formats import meanings
from raytrain_app.data.formats.accounting import Accounting
from raytrain_app.data.formats.preferences import encode_pair, encode_unpaired
from raytrain_app.data.tokenize.class_rows import ClassRows
from raytrain_app.data.tokenize.encoder import RowEncoder
from raytrain_app.data.tokenize.reward_rows import ScoredDecoderRows
from raytrain_app.errors import JobError
from tests.support.encoding import accounted, encoder_for
from tests.support.models import tiny_tokenizer

SYSTEM = {"role": "system", "content": "Be brief."}
ASK = {"role": "user", "content": "When?"}
NINE = {"role": "assistant", "content": "Nine."}
TEN = {"role": "assistant", "content": "Ten."}
CALL = {"role": "assistant", "tool_calls": [{"id": "c1", "function": {"name": "clock", "arguments": {"zone": "a"}}}]}
RESULT = {"role": "tool", "tool_call_id": "c1", "name": "clock", "content": "9"}
PARTS = {"role": "user", "name": "ann", "content": [{"type": "text", "text": "When?", "cache": "on"}]}
TOOLS = [{"type": "function", "function": {"name": "clock", "description": "The time"}}]
OTHER_CHAT = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "Here."}]
MASK = [1, 1, 1]
PAIR = {"chosen": "Nine.", "rejected": "Ten."}

FORMS = {
    "messages": ({"messages": [SYSTEM, ASK, NINE]}, {}),
    "turns": ({"messages": [PARTS, CALL, RESULT, NINE | {"reasoning_content": "Hm.", "rating": 4}]}, {}),
    "a question after the reply": ({"messages": [ASK, NINE, {"role": "user", "content": "Thanks."}]}, {}),
    "ShareGPT": ({"conversations": [{"from": "human", "value": "When?"}, {"from": "gpt", "value": "Nine."}]}, {}),
    "prompt": ({"prompt": "When?", "completion": "Nine."}, {}),
    "templated": ({"prompt": "<|im_start|>user\nWhen?<|im_end|>\n<|im_start|>assistant\n", "completion": "Nine."}, {}),
    "prompt of messages": ({"prompt": [ASK], "completion": [NINE]}, {}),
    "Alpaca": ({"instruction": "When?", "output": "Nine."}, {}),
    "query": ({"query": "When?", "response": "Nine."}, {}),
    "text": ({"text": "When? Nine."}, {}),
    "tokens": ({"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}, {}),
    "segments": ({"segments": [{"text": "A", "label": False, "by": "x"}, {"text": "B", "label": True}]}, {}),
    "templates": (
        {"a": [{"q": "When?", "r": "Nine.", "s": "x"}, {"q": "y"}]},
        {"prompt": "{a[0].q}", "completion": "{a[0].r}"},
    ),
    "a named chat": ({"talk": [ASK, NINE]}, {"messages": "talk"}),
    "a text template": ({"a": "When?"}, {"text": "{a}"}),
    "pair": ({"prompt": "When?", **PAIR}, {}),
    "Alpaca pair": ({"instruction": "When?", **PAIR}, {}),
    "pair by templates": (
        {"a": "When?", "b": "Nine.", "c": "Ten."},
        {"prompt": "{a}", "chosen": "{b}", "rejected": "{c}"},
    ),
    "two texts": ({"chosen": "When? Nine.", "rejected": "When? Ten."}, {}),
    "two chats": ({"chosen": [ASK, NINE], "rejected": [ASK, TEN]}, {}),
    "chat and pair": ({"messages": [ASK], "chosen": NINE, "rejected": TEN}, {}),
    "ms-swift pair": ({"messages": [ASK, NINE], "rejected_response": "Ten."}, {}),
    "OpenAI pair": (
        {"input": {"messages": [ASK], "parallel": True}, "preferred_output": [NINE], "non_preferred_output": [TEN]},
        {},
    ),
    "two sentences": ({"premise": "It is nine.", "hypothesis": "It is late."}, {}),
    "pair of tokens": ({"prompt_ids": [5, 6], "chosen_ids": [7], "rejected_ids": [8]}, {}),
}
VALUES = {
    **dict.fromkeys(meanings.CHATS, OTHER_CHAT),
    **dict.fromkeys(meanings.TOOLS, TOOLS),
    **dict.fromkeys(meanings.GOOD_OR_BAD, True),
    **dict.fromkeys(meanings.MASKS, MASK),
    "history": [["Who?", "Ann."]],
    "chat_template_kwargs": {"enable_thinking": False},
    "input_ids": [9, 10, 11],
}
NAMES = [name for meaning in meanings.MEANINGS for name in meaning.names] + ["never_listed"]


def reader(objective, has_template, data):
    encoder = encoder_for(chat_template="chatml", **data) if has_template else encoder_for(tiny_tokenizer(None), **data)
    if objective == "reward":
        encoder = ScoredDecoderRows(encoder.data, encoder.vocabulary, date.today())
    if objective == "classify":
        plain = encoder.data.model_copy(update={"chat_template": None})
        encoder = ClassRows(plain, replace(encoder.vocabulary, labels=("false", "true")), date.today())
    encode_row = {"sft": RowEncoder.encode, "classify": ClassRows.encode, "kto": encode_unpaired}.get(
        objective, encode_pair
    )

    def read(row):
        try:
            return accounted(encoder, encode_row, row, Accounting(stops=False))
        except JobError:
            return None, None

    return read


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, step))
    else:
        yield path, value


def with_another_value(row, path, value):
    changed = holder = copy.deepcopy(row)
    for step in path[:-1]:
        holder = holder[step]
    if isinstance(value, str):
        holder[path[-1]] = value + " zq"
    else:
        holder[path[-1]] = not value if isinstance(value, bool) else value + 1
    return changed


def is_named(path, unused):
    """Tells whether a value lies in a column or a field that is named as unused."""
    steps = [step for step in path if isinstance(step, str)]
    return any(re.sub(r"\[.*?\]", "", name).rpartition(".")[2] in steps for name in unused)


@pytest.mark.cases(fast=2, ci=5)
@pytest.mark.parametrize("has_template", [True, False])
@pytest.mark.parametrize("objective", ["sft", "dpo", "kto", "reward", "classify"])
def test_no_value_is_silently_unused(objective, has_template):
    silent = []
    changes = 0
    for form, (plain, data) in FORMS.items():
        read = reader(objective, has_template, data)
        if objective in ("kto", "classify"):
            plain = plain | {"label": True}
        if not read(plain)[0]:
            continue
        for name in [None, *(name for name in NAMES if name not in plain)]:
            row = plain if name is None else plain | {name: VALUES.get(name, "More.")}
            examples, stats = read(row)
            for path, value in leaves(row) if examples else ():
                is_new = name is None or path[0] == name or bool(set(stats.unused) & set(plain))
                if is_new and not is_named(path, stats.unused):
                    changes += 1
                    if read(with_another_value(row, path, value))[0] == examples:
                        silent.append((form, path))
    assert changes > 5
    assert not silent, sorted(set(silent), key=str)
