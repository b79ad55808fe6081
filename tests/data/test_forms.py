"""Every spelling of a row gives the tokens of its plain one."""

import json

import pytest

from raytrain_app.data.formats.forms import PromptCompletion
from raytrain_app.data.rows import BadRow, UnfitJob
from tests.support.encoding import decoded, encode, encoder_for
from tests.support.models import tiny_tokenizer

TURNS = [("system", "be brief"), ("user", "sky?\n\nat night"), ("assistant", "red")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
SHAREGPT = [{"from": "human", "value": "sky?\n\nat night"}, {"from": "gpt", "value": "red"}]
PARTS = [{"type": "text", "text": "sky?\n\n"}, {"type": "text", "text": "at night"}]


@pytest.mark.parametrize(
    ("row", "data"),
    [
        ({"messages": MESSAGES}, {}),
        ({" Messages ": json.dumps(MESSAGES)}, {}),
        ({"messages": [MESSAGES[0], {"Role": "User", "content": PARTS, "tool_calls": None}, MESSAGES[2]]}, {}),
        ({"conversations": SHAREGPT, "system": "be brief", "tools": "[]"}, {"system": "ignored"}),
        ({"conversations": [{"from": "system", "value": "be brief"}, *SHAREGPT]}, {}),
        ({"instruction": "sky?", "input": "at night", "output": "red", "text": "unused"}, {"system": "be brief"}),
        ({"instruction": "sky?", "context": "at night", "response": "red", "system": "be brief"}, {}),
        ({"PROMPT": "sky?\n\nat night", "Completion\u00a0": "red", "messages": None}, {"system": "be brief"}),
        ({"prompt": MESSAGES[:2], "completion": MESSAGES[2:]}, {}),
        ({"prompt": json.dumps(MESSAGES[:2]), "completion": json.dumps(MESSAGES[2:]), "messages": ""}, {}),
        ({"User's: q": "sky?\n\nat night", "completion": "red"}, {"prompt": "{User's: q}", "system": "be brief"}),
        ({"log": {"chosen": MESSAGES}, "messages": "unused"}, {"messages": "log.chosen"}),
    ],
)
def test_each_form_is_recognised(row, data):
    text = "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in TURNS)
    assert encode(row, **data) == (text, ["red<|im_end|>"])


def test_replies_in_a_prompt_are_context_and_those_in_alpacas_history_are_trained():
    assert encode({"prompt": [*MESSAGES, MESSAGES[1]], "completion": "blue"})[1] == ["blue<|im_end|>"]
    row = {"instruction": "grass?", "output": "green", "history": [["sky?", "red"]]}
    assert encode(row)[1] == ["red<|im_end|>", "green<|im_end|>"]


def test_without_a_chat_template_alpaca_marks_where_the_reply_begins_for_generation_too():
    tokenizer = tiny_tokenizer(None)
    prompt = "### Instruction:\nsky?\n\n### Response:\n"
    assert encode({"instruction": "sky?", "input": "", "output": "red"}, tokenizer) == (f"{prompt}red</s>", ["red</s>"])
    assert (
        tokenizer.decode(encoder_for(tokenizer).encode_question("Alpaca", PromptCompletion("sky?", "", None))) == prompt
    )


def test_text_is_all_targets_and_never_goes_through_the_chat_template():
    tokenizer = tiny_tokenizer(adds="<s> $A")
    assert encode({"text": "the sky"}, tokenizer) == ("<s>the sky</s>", ["<s>the sky</s>"])
    assert encode({"a": "the", "b": "sky"}, tokenizer, text="{a} {b}")[0] == "<s>the sky</s>"
    assert tokenizer.decode(encoder_for(tokenizer).encode_question("text", "the")) == "<s>the"


ROW = {"a": [{"b": ["One.", "Two."], "c": None}, {"b": [3]}], "a.b": "dotted", "n": 5}


@pytest.mark.parametrize(
    ("template", "text"),
    [("{a[0].b}", "One. Two."), ("{a.0.B.1}", "Two."), ("{a[-1].b}{a[0].c}", "3"), ("{a.b}", "dotted")],
)
def test_templates_reach_nested_fields_and_join_lists(template, text):
    assert encode(ROW, text=template)[0] == f"{text}</s>"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{a[2].b}", "a has 2 items"),
        ("{a.c}", r"a is a list; pick an item, as in a\[0\].c"),
        ("{a[0].bb}", r"the field bb of a\[0\], which this row lacks; did you mean b"),
        ("{n.__class__}", "n is a plain value"),
        ("{a[0].__class__}", "the field __class__"),
        ("{1+1}", r"the column 1\+1"),
        ("{.}", r"the column \."),
    ],
)
def test_templates_never_evaluate(template, message):
    with pytest.raises(BadRow, match=message):
        encode(ROW, text=template)


def test_a_chat_needs_a_template_and_an_encoder_decoder_then_learns_each_reply():
    tokenizer, row = tiny_tokenizer(None, "$A </s>"), {"conversations": SHAREGPT * 2}
    with pytest.raises(UnfitJob, match=r"set data\.chat_template: chatml"):
        encode(row, tokenizer, pair=True)
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    first, second = encoder_for(tokenizer, True, chat_template=template).encode(row).examples
    assert decoded(first, tokenizer) == ("user: sky?\n\nat night</s>assistant: </s>", ["red</s>"])
    assert decoded(second, tokenizer)[0].count("at night") == 2 and second.labels.tolist() == first.labels.tolist()


def test_nothing_in_a_row_of_a_known_form_is_lost():
    row = {"instruction": "sky?", "input": 0, "context": "night", "output": "red", "system": float("nan")}
    assert encode(row) == encode({"prompt": "sky?\n\n0\n\nnight", "completion": "red"})
    assert '"name": "sky"' in encode(row | {"tools": [{"name": "sky"}]}, chat_template="chatml")[0]
    assert encode({"messages": [*MESSAGES[:2], {**MESSAGES[2], "train": False}, *MESSAGES[1:]]})[1] == ["red<|im_end|>"]


def test_a_tokenised_rows_masks_are_obeyed():
    row = {"input_ids": [7, 8, 9, 0], "attention_mask": [1, 1, 1, 0], "completion_mask": [0, 0, 1, 1]}
    (example,) = encoder_for().encode(row).examples
    assert (example.input_ids.tolist(), example.labels.tolist()) == ([7, 8, 9], [-100, -100, 9])
