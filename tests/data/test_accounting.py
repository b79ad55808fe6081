"""Every value of a row is used, named as unused, or refused."""

import csv
import json
import re

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from raytrain_app.data.formats.accounting import Accounting
from raytrain_app.data.formats.preferences import encode_pair, encode_unpaired
from raytrain_app.data.preparation import Preparer
from raytrain_app.data.tokenize.chunks import ChunkEncoder
from raytrain_app.data.tokenize.encoder import Lengths, RowEncoder
from raytrain_app.errors import JobError
from raytrain_app.storage.location import Location
from tests.support.encoding import accounted, encoder_for, everything

READERS = {"sft": RowEncoder.encode, "dpo": encode_pair, "kto": encode_unpaired}
ASK = {"role": "user", "content": "When?"}
NINE = {"role": "assistant", "content": "At nine."}
TEN = {"role": "assistant", "content": "At ten."}
PLAIN = {"prompt": "When?", "completion": "At nine."}
PAIR = {"prompt": "When?", "chosen": "At nine.", "rejected": "At ten."}
TEMPLATES = {"prompt": "{ask}", "completion": "{say}"}
TOOLS = [{"name": "clock", "description": "The time", "parameters": {"type": "object"}}]


def read(row, objective="sft", accounting=None, **data):
    return accounted(encoder_for(**data), READERS[objective], row, accounting)


def text_of(row, objective="sft", **data):
    encoder = encoder_for(**data)
    return encoder.vocabulary.tokenizer.decode(READERS[objective](encoder, row).examples[0].input_ids)


STOPPING = {
    "a video": ({"messages": [ASK, NINE], "videos": ["clip.mp4"]}, "sft", {}, "videos holds a video"),
    "an image on a text model": (
        PLAIN | {"Image": "a.png"},
        "sft",
        {},
        "vision-language model and set data.image: Image",
    ),
    "an image under another name": (PAIR | {"scan": "pages/p 1.JPG"}, "dpo", {}, "data.image: scan"),
    "an image's bytes": (PLAIN | {"pic": {"bytes": bytes(200), "path": None}}, "sft", {}, "pic holds an image"),
    "a sound": (PLAIN | {"clip": ["https://example.org/a.wav?x=1"]}, "sft", {}, "clip holds a video or a sound"),
    "reasoning": (PLAIN | {"reasoning": "It is early."}, "sft", {}, "the reply's reasoning"),
    "a prompt beside a chat": ({"messages": [ASK, NINE], "prompt": "Read this."}, "sft", {}, "prompt holds a prompt"),
    "a prompt beside two chats": (
        {"prompt": "Read this.", "chosen": [ASK, NINE], "rejected": [ASK, TEN]},
        "dpo",
        {},
        "prompt holds",
    ),
    "a second system prompt": (
        {"messages": [{"role": "system", "content": "Be brief."}, ASK, NINE], "system": "Rhyme."},
        "sft",
        {},
        "system holds",
    ),
    "an input beside a prompt": (PLAIN | {"input": "The timetable."}, "sft", {}, "put {input} in the template"),
    "a passage beside templates": (
        {"ask": "When?", "say": "Nine.", "passage": "It goes."},
        "sft",
        TEMPLATES,
        "passage holds",
    ),
    "a field beside the ones named": (
        {"ask": "When?", "cases": [{"input": "x", "output": "y"}]},
        "sft",
        {"prompt": "{ask}", "completion": "{cases[0].output}"},
        "put {cases[0].input} in",
    ),
    "an input that the reply quotes": (
        {"ask": "Mend it.", "say": "Mended: the cat sat.", "input": "the cat sat"},
        "sft",
        TEMPLATES,
        "input holds",
    ),
    "a context beside a chat": (
        {"messages": [ASK, NINE], "context": "Tides."},
        "sft",
        {},
        "move it into the row's messages",
    ),
    "a second chosen reply": (
        {"messages": [ASK, NINE], "chosen_response": "Soon.", "rejected_response": "No."},
        "dpo",
        {},
        "chosen_response holds",
    ),
    "functions in plain words": (PLAIN | {"functions": "sum, max"}, "sft", {}, "functions holds tools"),
    "a class": ({"text": "Late again.", "label": "complaint"}, "sft", {}, "set objective to classify"),
    "a rejected reply": ({"messages": [ASK, NINE], "rejected_response": "No."}, "sft", {}, "preference pair"),
    "a label beside a pair": (PAIR | {"label": False}, "dpo", {}, "label holds a label"),
    "a margin": (PAIR | {"margin": 0.5}, "dpo", {}, "margin holds"),
    "packed tokens": ({"input_ids": [5, 6, 7, 8], "seq_lengths": [2, 2]}, "sft", {}, "unpack the rows"),
    "a system prompt beside a text": ({"text": "Ferries.", "system": "Rhyme."}, "sft", {}, "system holds"),
}


@pytest.mark.parametrize("case", STOPPING)
def test_an_unread_column_that_matters_stops_the_job_and_the_advised_key_lets_it_pass(case):
    row, objective, data, message = STOPPING[case]
    with pytest.raises(JobError, match=f"rows.jsonl, line 1: .*{re.escape(message)}") as caught:
        read(row, objective, bad_rows="skip", **data)
    ignore = yaml.safe_load(str(caught.value).rpartition("set data.ignore: ")[2].removesuffix("."))
    examples, stats = read(row, objective, ignore=ignore, **data)
    assert examples
    assert list(stats.unused) == ignore
    assert read(row, objective, Accounting(stops=False), **data)[0] == examples


PASSING = {
    "metadata": (PLAIN | {"id": "7.jpg", "source": "scan.png", "topic": "ferries", "score": 4}, "sft", {}),
    "names that end like files": (PLAIN | {"site": "abc.net.au", "page_title": "File:Cat.jpg"}, "sft", {}),
    "empty columns": (PLAIN | {"images": [], "input": " ", "tools": "[]", "reasoning": None}, "sft", {}),
    "a copy of the prompt": ({"messages": [ASK, NINE], "prompt": "When?"}, "sft", {}),
    "the row, formatted": ({"instruction": "When?", "output": "Nine.", "text": "Q: When?\nA: Nine."}, "sft", {}),
    "a pair beside a reply": (PAIR | {"completion": "Soon."}, "sft", {}),
    "a reply beside a pair": (PAIR | {"output": "Soon."}, "dpo", {}),
    "the better reply, by a template": (PAIR, "sft", {"completion": "{chosen}"}),
    "the source of tokens": ({"input_ids": [5, 6], "text": "Hi", "token_type_ids": [0, 0]}, "sft", {}),
    "a sentence about a file": (PLAIN | {"remark": "see what I made of the logo.png"}, "sft", {}),
}


@pytest.mark.parametrize("case", PASSING)
def test_a_column_that_cannot_change_what_is_learned_is_only_named(case):
    row, objective, data = PASSING[case]
    examples, stats = read(row, objective, **data)
    assert bool(stats.unused) == (case != "empty columns")
    without = {name: value for name, value in row.items() if name not in stats.unused}
    assert examples
    assert examples == read(without, objective, **data)[0]


def test_images_pass_once_the_job_has_chosen_the_text_alone():
    _, stats = read(PLAIN | {"images": ["a.png"]}, accounting=Accounting(leaves_out_images=True))
    assert stats.unused == {"images": 1}


def test_an_ignored_column_is_not_read():
    assert read(PLAIN | {"System": "Rhyme."}, ignore=["system"])[0] == read(PLAIN)[0]
    with pytest.raises(JobError, match=r"data.ignore: data.prompt reads the column ask"):
        read({}, ignore=["ask"], **TEMPLATES)


def test_the_advice_for_a_reasoning_column_trains_on_it():
    row = PLAIN | {"reasoning": "It is early."}
    with pytest.raises(JobError) as caught:
        read(row)
    template = yaml.safe_load(re.search('with (".*?")', str(caught.value))[1]) + "{completion}"
    assert "<think>\nIt is early.\n</think>\n\nAt nine." in text_of(row, completion=template)
    assert not read(row, completion=template)[1].unused


@pytest.mark.parametrize(
    "column", [{"system": "Rhyme."}, {"system_prompt": "Rhyme."}, {"tools": TOOLS}, {"functions": json.dumps(TOOLS)}]
)
def test_a_column_means_the_same_under_every_objective_and_beside_templates(column):
    data = {"chat_template": "chatml"}
    expected = text_of({"messages": [ASK, NINE]} | column, **data)
    assert expected != text_of(PLAIN, **data)
    assert text_of(PLAIN | column, **data) == expected
    assert text_of({"ask": "When?", "say": "At nine."} | column, **TEMPLATES, **data) == expected
    assert text_of(PAIR | column, "dpo", **data) == expected
    assert text_of(PLAIN | column | {"label": True}, "kto", **data) == expected


def test_a_column_that_a_template_names_is_not_read_a_second_time():
    row = {"system": "Rhyme.", "ask": "When?", "say": "Nine."}
    assert text_of(row, prompt="{system} {ask}", completion="{say}").count("Rhyme.") == 1


def parts(message):
    return {"role": message["role"], "content": [{"type": "text", "value": message["content"]}]}


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "When?", "chosen_response": "At nine.", "rejected_response": "At ten."},
        {"query": "When?", "response": "At nine.", "rejected_response": "At ten."},
        {"messages": [ASK], "chosen_response": "At nine.", "rejected_response": "At ten."},
        {"chosen_messages": [parts(ASK), parts(NINE)], "rejected_messages": [parts(ASK), parts(TEN)]},
    ],
)
def test_other_trainers_pairs_need_no_settings(row):
    assert read(row, "dpo")[0] == read(PAIR, "dpo")[0]


@pytest.mark.parametrize("name", ["instruction", "question"])
def test_other_trainers_labelled_replies_need_no_settings(name):
    assert (
        read({name: "When?", "completion": "At nine.", "label": 0}, "kto")[0]
        == read(PLAIN | {"label": False}, "kto")[0]
    )


def write_table(path, row):
    cells = {name: json.dumps(value) if isinstance(value, list) else value for name, value in row.items()}
    if path.suffix == ".jsonl":
        path.write_text(json.dumps(row))
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist([row]), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([cells, cells.values()])
    else:
        book = openpyxl.Workbook()
        book.active.append(list(cells))
        book.active.append(list(cells.values()))
        book.save(path)


def test_columns_mean_the_same_in_every_kind_of_file(tmp_path):
    row = {"messages": [ASK, NINE], "prompt": "When?", "System": "Rhyme.", "label": False, "loss_scale": 1, "id": 4}
    preparer = Preparer(ChunkEncoder(encoder_for(), Lengths(99, 99), encode_unpaired), Location.of(tmp_path))
    results = []
    for suffix in ("jsonl", "csv", "parquet", "xlsx"):
        path = tmp_path / f"rows.{suffix}"
        write_table(path, row)
        prepared = preparer.prepare("data.train", str(path))
        results.append((prepared.fingerprint, prepared.stats.unused, len(everything(prepared.examples))))
        write_table(path, row | {"scans": ["a.png"]})
        with pytest.raises(JobError, match="scans holds an image"):
            preparer.prepare("data.train", str(path))
    assert results == [(results[0][0], {"prompt": 1, "loss_scale": 1, "id": 1}, 1)] * 4
