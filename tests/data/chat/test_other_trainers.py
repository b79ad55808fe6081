"""Rows that were saved for another trainer give the tokens of the same chat in OpenAI's form."""

import json

import pytest

from raytrain_app import JobError
from raytrain_app.reporting.preview import data_warnings
from tests.support.encoding import encode, everything, prepared
from tests.support.jobs import write_rows
from tests.support.models import tiny_tokenizer
from tests.support.templates import TOOLS, assistant, result, user

TALK = [user("Peru?"), assistant("Lima."), user("Chad?"), assistant("Ndjamena.")]
FIRST_IGNORED = [TALK[0], TALK[1] | {"weight": 0}, *TALK[2:]]
CALLS = [json.dumps({"name": "depth", "arguments": {"bay": bay}}) for bay in ("Galway", "Bantry")]
SOUNDING = [user("Depths?"), assistant("Wait.", ports=["Galway", "Bantry"]), result("31"), result("47"), TALK[1]]


def as_parts(message, **more):
    return {"role": message["role"], "content": [{"type": "text", "value": message["content"]}], **more}


def said(speaker, text):
    return {"from": speaker, "value": text}


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"query": "Chad?", "response": "Ndjamena.", "history": [["Peru?", "Lima."]]}, TALK),
        (
            {"conversation": [{"human": "Peru?", "assistant": "Lima."}, {"human": "Chad?", "assistant": "Ndjamena."}]},
            TALK,
        ),
        ({"messages": [as_parts(m, loss_weight=float(m is TALK[3])) for m in TALK]}, FIRST_IGNORED),
        ({"messages": [m | {"loss": m is TALK[3]} for m in TALK]}, FIRST_IGNORED),
        ({"messages": [m | {"training": m is TALK[3]} for m in TALK]}, FIRST_IGNORED),
        ({"prompt": TALK[:3], "completion": TALK[3:], "label": True}, FIRST_IGNORED),
        (
            {
                "messages": [
                    *(SOUNDING[0], assistant("Wait."), *({"role": "tool_call", "content": call} for call in CALLS)),
                    *({"role": "tool_response", "content": "31"}, {"role": "tool", "content": "47"}, TALK[1]),
                ]
            },
            SOUNDING,
        ),
        (
            {"conversations": [said("human", "Depths?"), said("function_call", f"[{', '.join(CALLS)}]")]},
            [SOUNDING[0], SOUNDING[1] | {"content": ""}],
        ),
        (
            {
                "conversations": [
                    SOUNDING[0],
                    said("function_call", f"<think>Hm</think><tool_call>{CALLS[0]}</tool_call>"),
                ]
            },
            [SOUNDING[0], assistant("", "Hm", ["Galway"])],
        ),
    ],
)
def test_each_spelling(row, messages):
    tools = {"tools": json.dumps(TOOLS)}
    assert encode(row | tools, chat_template="chatml") == encode({"messages": messages} | tools, chat_template="chatml")


def test_parts_of_a_reply_can_be_left_out_of_the_loss():
    detail = [
        {"begin_offset": 0, "end_offset": 5, "train": False},
        {"begin_offset": 6, "end_offset": 10, "train": True},
    ]
    parts = [{"type": "text", "text": "Quito,", "weight": 0}, {"type": "text", "text": " Lima"}]
    for reply in (assistant("Quito, Lima") | {"train_detail": detail}, assistant(parts)):
        text, targets = encode({"messages": [TALK[0], reply]})
        assert "Quito, Lima" in text and targets == [" Lima<|im_end|>"]


def test_segments_are_taken_as_they_are():
    segments = [
        {"label": False, "text": "<s>Peru? "},
        {"label": True, "text": "Lima.</s>"},
        {"label": False, "text": "!"},
    ]
    assert encode({"segments": segments}, tiny_tokenizer(adds="<s> $A")) == ("<s>Peru? Lima.</s>!", ["Lima.</s>"])


def from_file(tmp_path, text, name="rows.jsonl", **data):
    (tmp_path / name).write_text(text)
    done = prepared(tmp_path / name, tiny_tokenizer(), **data)
    return [example.references for example in everything(done.examples)], "\n".join(data_warnings(done.stats))


@pytest.mark.parametrize("form", ["{}\n{}\n", "[{}, {}]", "[\n{},\n{}\n]\n"])
def test_a_bare_list_of_messages_is_a_chat(tmp_path, form):
    assert from_file(tmp_path, form.format(json.dumps(TALK[:2]), json.dumps(TALK)))[0] == [["Lima."], ["Ndjamena."]]
    assert from_file(tmp_path, json.dumps(TALK))[0] == [["Ndjamena."]]
    table = json.dumps(TALK)  # rows that happen to have a column called role
    assert len(from_file(tmp_path, table, prompt="{role}", completion="{content}")[0]) == 4


def test_an_answer_that_is_marked_bad_is_left_out_and_counted(tmp_path):
    rows = [
        {"messages": TALK[:2], "label": True},
        {"messages": TALK, "label": False},
        {"messages": TALK, "kto_tag": False},
    ]
    references, notes = from_file(tmp_path, "\n".join(map(json.dumps, rows)))
    assert references == [["Lima."]] and "2 rows left out" in notes
    table = "prompt,completion,label\na,b,True\nc,d,FALSE\n"
    assert from_file(tmp_path, table, "rows.csv")[0] == [["b"]]
    assert from_file(tmp_path, table, "rows.csv", completion="{label}")[0] == [["True"], ["FALSE"]]
    with pytest.raises(JobError, match="every row is marked as a bad answer"):
        from_file(tmp_path, json.dumps(rows[1]))


def test_other_kinds_of_data_are_named(tmp_path):
    with pytest.raises(JobError, match=r"line 2: the column label holds a label.*set objective to classify"):
        from_file(tmp_path, "text,label\nlost card,card\nno pin,pin\n", "rows.csv")
    pairs = [
        {"prompt": "Peru?", "chosen": "Lima.", "rejected": "Quito."},
        {"chosen": TALK[:2], "rejected": [TALK[0], assistant("Quito.")]},
        {"conversations": [said("human", "Peru?")], "chosen": said("gpt", "Lima."), "rejected": said("gpt", "Quito.")},
    ]
    advised = [{"completion": "{chosen}"}, {"messages": "chosen"}]
    advised.append({"prompt": "{conversations[0].value}", "completion": "{chosen.value}"})
    for row, settings in zip(pairs, advised, strict=True):
        write_rows(tmp_path / "rows.jsonl", [row])
        with pytest.raises(JobError, match="line 1: this is preference data") as refusal:
            prepared(tmp_path / "rows.jsonl", tiny_tokenizer())
        assert "bad_rows" not in str(refusal.value) and all(f"data.{key}" in str(refusal.value) for key in settings)
        references, notes = from_file(tmp_path, json.dumps(row), **settings)
        assert references == [["Lima."]] and notes.startswith("unused columns: ")


def test_skipping_gets_past_a_row_that_the_template_would_show_only_in_part(tmp_path):
    rows = [{"messages": TALK[:2]}, {"messages": SOUNDING, "tools": TOOLS}]
    references, notes = from_file(tmp_path, "\n".join(map(json.dumps, rows)), bad_rows="skip")
    assert references == [["Lima."]] and "line 2: the chat template leaves out the function depth" in notes
