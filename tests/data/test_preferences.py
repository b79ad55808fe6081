"""Rows that judge their replies, in each form that other trainers save them in."""

import csv
import json
from dataclasses import replace

import pytest

from raytrain_app import JobError, load_job
from raytrain_app.api import preview
from raytrain_app.data.batching.packing import Cost, assign_to_ranks
from raytrain_app.data.examples import Role, by_reply
from raytrain_app.data.formats.preferences import encode_pair, encode_unpaired
from raytrain_app.data.formats.questions import Questions
from raytrain_app.data.preparation import Preparer
from raytrain_app.data.tokenize.chunks import ChunkEncoder
from raytrain_app.data.tokenize.encoder import Lengths
from raytrain_app.storage.location import Location
from tests.support import templates
from tests.support.encoding import decoded, encoder_for, everything
from tests.support.jobs import example_of, job_dict, write_rows
from tests.support.models import tiny_tokenizer


def said(*texts, first="user"):
    roles = [first, "assistant" if first == "user" else "user"]
    return [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]


def gpt(text, speaker="gpt"):
    return {"from": speaker, "value": text}


ASKED, BLUE, RED = said("sky?"), said("blue", first="assistant"), said("red", first="assistant")
PROMPT = "<|im_start|>user\nsky?<|im_end|>\n<|im_start|>assistant\n"
TEXTS = {"chosen": "blue", "rejected": "red"}
PAIRS = {
    "text": {"prompt": "sky?", **TEXTS},
    "messages": {"prompt": ASKED, "chosen": BLUE, "rejected": RED},
    "prompt inside": {"chosen": ASKED + BLUE, "rejected": ASKED + RED},
    "ultrafeedback": {"prompt": "sky?", "chosen": ASKED + BLUE, "rejected": ASKED + RED, "messages": ASKED + BLUE},
    "alpaca": {"instruction": "sky?", "input": "", "output": "grey", **TEXTS},
    "sharegpt": {"conversations": [gpt("sky?", "human")], "chosen": gpt("blue"), "rejected": gpt("red")},
    "openai": {"input": {"messages": ASKED, "tools": []}, "preferred_output": BLUE, "non_preferred_output": RED},
    "ms-swift": {"messages": ASKED + BLUE, "rejected_response": "red"},
    "orca": {"system": "", "Question": "sky?", "Chosen": "blue", "Rejected": "red"},
    "json in cells": {"prompt": json.dumps(ASKED), "chosen": json.dumps(BLUE), "rejected": json.dumps(RED)},
}


def read(encode, row, tokenizer=None, **data):
    encoder = encoder_for(tokenizer, **data)
    return [(Role(each.role), *decoded(each, encoder.vocabulary.tokenizer)) for each in encode(encoder, row).examples]


def expected(role, reply, before=""):
    return role, f"{before}{PROMPT}{reply}<|im_end|>\n", [f"{reply}<|im_end|>"]


@pytest.mark.parametrize("form", PAIRS)
def test_every_form_of_pair_reads_alike_and_can_be_predicted(form):
    assert read(encode_pair, PAIRS[form]) == [expected(Role.CHOSEN, "blue"), expected(Role.REJECTED, "red")]
    encoder = encoder_for()
    question = encoder.encode_question(*Questions(encoder.data, "messages").read(PAIRS[form]))
    assert encoder.vocabulary.tokenizer.decode(question) == PROMPT


def test_templates_name_the_columns_of_any_other_table():
    row = {"q": "sky", "answers": [{"text": "red"}], "best": BLUE}
    found = read(encode_pair, row, prompt="{q}?", chosen="{best}", rejected="{answers[0].text}")
    assert found == [expected(Role.CHOSEN, "blue"), expected(Role.REJECTED, "red")]


def test_two_texts_are_split_where_they_differ_and_get_no_chat_template():
    chosen, rejected = read(encode_pair, {"chosen": "the sky is green", "rejected": "the sky is grey"})
    assert chosen[1:] == ("the sky is green</s>", [" green</s>"]) and rejected[2] == [" grey</s>"]


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": said("hi", "hello", "sky?", "blue"), "rejected": said("hi", "hello", "sky?", "red")},
        {"prompt": said("hi", "hello", "sky?"), "chosen": BLUE, "rejected": "red"},
        {"instruction": "sky?", "history": [["hi", "hello"]], **TEXTS},
    ],
)
def test_earlier_replies_belong_to_the_prompt(row):
    before = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\nhello<|im_end|>\n"
    assert read(encode_pair, row) == [expected(Role.CHOSEN, "blue", before), expected(Role.REJECTED, "red", before)]


@pytest.mark.parametrize(
    ("row", "data", "role"),
    [
        ({"prompt": "sky?", "completion": "blue", "label": True}, {}, Role.DESIRABLE),
        ({"prompt": ASKED, "completion": BLUE, "label": "FALSE"}, {}, Role.UNDESIRABLE),
        ({"messages": ASKED + BLUE, "label": 0}, {}, Role.UNDESIRABLE),
        ({"instruction": "sky?", "output": "blue", "kto_tag": True}, {}, Role.DESIRABLE),
        ({"conversations": [gpt("sky?", "human"), gpt("blue")], "kto_tag": False}, {}, Role.UNDESIRABLE),
        (
            {"q": "sky?", "a": "blue", "ok": "yes"},
            {"prompt": "{q}", "completion": "{a}", "label": "{ok}"},
            Role.DESIRABLE,
        ),
    ],
)
def test_every_form_of_labelled_reply_reads_alike(row, data, role):
    assert read(encode_unpaired, row, **data) == [expected(role, "blue")]


def test_a_label_judges_only_the_last_reply_of_a_chat():
    ((_, _, targets),) = read(encode_unpaired, {"messages": said("hi", "hello", "sky?", "blue"), "label": True})
    assert targets == ["blue<|im_end|>"]


def test_a_reply_of_several_turns_follows_the_prompts_that_a_server_builds():
    """Qwen3's template drops earlier reasoning, so each turn of the chosen reply is an example of its own."""
    tokenizer = templates.add_tokens(tiny_tokenizer(templates.template("qwen3")), "qwen3")
    chosen = said("sky?", "blue", "why?", "air")
    for turn in chosen[1::2]:
        turn["reasoning_content"] = "let me see"
    encoder = encoder_for(tokenizer, stops=["<|im_end|>"])
    examples = encode_pair(encoder, {"chosen": chosen, "rejected": ASKED + RED}).examples
    assert [each.role for each in examples] == [Role.CHOSEN, Role.CONTINUED, Role.REJECTED]
    assert list(map(len, by_reply(examples))) == [2, 1]
    served = [tokenizer.apply_chat_template(chosen[:turn], add_generation_prompt=True).input_ids for turn in (1, 3, 1)]
    assert [each.last_turn()[0].tolist() for each in examples] == served


def prepared(path, encode=encode_pair, limit=100, **data):
    chunks = ChunkEncoder(encoder_for(tiny_tokenizer(None), **data), Lengths(limit, limit), encode)
    return Preparer(chunks, Location.of(path.parent / "runs")).prepare("data.train", str(path))


def test_equal_replies_and_halves_of_pairs_are_dropped_and_counted(tmp_path):
    long = " the sky" * 9
    pairs = [("a", " blue", " red"), ("b", " blue", " blue"), ("c", f"{long} is", f"{long} or"), (long, " a", " b")]
    pairs.append(("d", f" blue{long}", " red"))
    write_rows(tmp_path / "pairs.jsonl", [dict(zip(PAIRS["text"], pair, strict=True)) for pair in pairs])
    found = prepared(tmp_path / "pairs.jsonl", limit=12, overlong="truncate")
    assert (found.stats.kept, found.stats.equal, found.stats.dropped, found.stats.split) == (2, 2, 1, 0)
    assert [each.role for each in everything(found.examples)] == [Role.CHOSEN, Role.REJECTED] * 2
    assert found.examples.rows_by_source() == (2,)


def test_a_changed_label_changes_the_fingerprint(tmp_path):
    for label in (True, False):
        write_rows(tmp_path / f"{label}.jsonl", [{"prompt": "sky?", "completion": "blue", "label": label}])
    assert len({prepared(tmp_path / f"{each}.jsonl", encode_unpaired).fingerprint for each in (True, False)}) == 2


@pytest.mark.parametrize(
    ("objective", "row", "message"),
    [
        ("dpo", {"messages": ASKED + BLUE}, "line 1: this row .* is supervised data .* for sft(,| or) distill"),
        ("orpo", {"prompt": "a", "completion": "b", "label": True}, "is one labelled reply, which is for kto"),
        ("reward", {"x": "a", "y": "b"}, r"columns \(x, y\) are not a known form.* data.chosen"),
        ("kto", PAIRS["text"], "is a preference pair, which is for dpo, simpo, orpo or reward"),
        ("kto", {"prompt": "a", "completion": "b"}, "is supervised data"),
        ("kto", {"prompt": "a", "completion": "b", "label": 3}, "label is '3'; use true or 1"),
        ("sft", PAIRS["text"], "this is preference data.* set objective to dpo"),
        ("dpo", PAIRS["text"] | {"rejected": " "}, "rejected is blank.* data.bad_rows: skip"),
        ("dpo", {"chosen": BLUE, "rejected": RED}, "holds the prompt; name it with data.prompt"),
        ("dpo", PAIRS["text"] | {"rejected": "blue"}, "the two replies of every pair are equal"),
    ],
)
def test_data_of_the_wrong_kind_is_named_as_such(tiny, tmp_path, objective, row, message):
    with pytest.raises(JobError, match=message):
        preview(job_dict(tmp_path, tiny("llama"), [row]), [f"objective={objective}"])


def test_a_preview_of_a_table_shows_both_replies(tiny, tmp_path):
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["My pairs"], [], list(PAIRS["text"]), *[PAIRS["text"].values()] * 7, "abb"])
    job = load_job(job_dict(tmp_path, tiny("llama"), []), ["objective=dpo", f"data.train={tmp_path}/pairs.csv"])
    shown = preview(job)
    samples = [(each["number"], each["role"], each["target_text"]) for each in shown["samples"]]
    assert samples[-2:] == [(5, "chosen", "blue<|im_end|>"), (5, "rejected", "red<|im_end|>")]
    assert (shown["examples"], shown["equal"]) == (14, 1)


@pytest.mark.parametrize("share", [False, True])
def test_a_pair_is_never_split_between_packs(share):
    rows = [([number] * 20 + [1] * (3 + number), [number] * 20 + [2] * 5) for number in range(11)]
    roles = (Role.CHOSEN, Role.REJECTED)
    examples = [replace(example_of(ids, ids), role=role) for row in rows for ids, role in zip(row, roles, strict=True)]
    packs = [pack for packs in assign_to_ranks(examples, 3, 70, Cost(), share) for pack in packs]
    placed = [examples.index(example) for pack in packs for example in pack]
    assert sorted(placed) == list(range(22)) and all(len(pack) % 2 == 0 for pack in packs)
    assert [index + 1 for index in placed[::2]] == placed[1::2]
    assert max(map(len, packs)) == (4 if share else 2)
