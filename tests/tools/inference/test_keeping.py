"""Which replies `predict` keeps, and that training reads a kept row as the tokens that were sampled."""

import pytest

from raytrain_app.config.schema.evaluation import SamplingSection
from raytrain_app.data.formats.accounting import Accounting
from raytrain_app.data.formats.preferences import encode_pair
from raytrain_app.data.formats.questions import Questions
from raytrain_app.data.rows import Row
from raytrain_app.data.tokenize.encoder import RowEncoder
from raytrain_app.generation import Completion
from raytrain_app.generation.parsing import ReplyParser
from raytrain_app.rewards import Group
from raytrain_app.rewards.tasks import TaskReader
from raytrain_app.tools.inference.keeping import LeftOut, choose, training_row
from tests.support import templates
from tests.support.encoding import encoder_for
from tests.support.models import tiny_tokenizer
from tests.support.templates import TOOLS, assistant, result, user


def sampled(encoder, prompt, texts, stop):
    tokenizer = encoder.vocabulary.tokenizer
    parser = ReplyParser(tokenizer, encoder.reply_format)
    replies = []
    for text in texts:
        stop_token = None if text.endswith("...") else tokenizer.convert_tokens_to_ids(stop)
        completion = Completion(tokenizer.encode(text, add_special_tokens=False), stop_token, [])
        replies.append(parser.sampled_reply(prompt, completion))
    return replies


@pytest.mark.parametrize(
    ("texts", "totals", "settings", "best", "pair"),
    [
        ("abcd", [0, 2, 2, -1], {}, [1], [1, 3]),
        ("ab", [1, 1], {}, [0], LeftOut.NO_SIGNAL),
        ("ab", [0, 0], {}, LeftOut.NO_SIGNAL, LeftOut.NO_SIGNAL),
        ("ab", [-3, -2], {}, [1], [1, 0]),
        ("aa", [0, 1], {}, [1], LeftOut.NO_SIGNAL),
        ("abc", [None, -1, -2], {}, [1], [1, 2]),
        ("ab", [None, None], {}, LeftOut.UNSCORED, LeftOut.UNSCORED),
        ("ab", [0.1, 0.2], {"min_reward": 1}, LeftOut.TOO_LOW, LeftOut.TOO_LOW),
        ("ab", [0, 0], {"min_reward": 0}, [0], LeftOut.NO_SIGNAL),
        (["cut...", "a", "b", "also cut..."], [9, 0, 1, -9], {}, [2], [2, 1]),
        (["cut...", " "], [1, 1], {}, LeftOut.UNFINISHED, LeftOut.UNFINISHED),
    ],
)
def test_the_choice_among_a_groups_replies(texts, totals, settings, best, pair):
    replies = sampled(encoder_for(tiny_tokenizer()), [], texts, "<|im_end|>")
    for keep, expected in {"best": best, "pair": pair}.items():
        assert choose(replies, totals, SamplingSection(n=2, rewards=["number"], keep=keep, **settings)) == expected


def trained(encoder, row, encode_row):
    """Returns each trained prompt and reply. Raises if a column would stop the job."""
    columns = encoder.forms.to_read(row)
    encoded = encode_row(encoder, columns)
    Accounting().unused(columns, encoder.forms, encoded.form)
    assert all(example.targets == len(example.last_turn()[1]) for example in encoded.examples)
    return [[part.tolist() for part in example.last_turn()] for example in encoded.examples]


def assert_trains_as_sampled(tokenizer, data, row, texts, stop, run_reads_it=True):
    run = encoder_for(tokenizer, **data)
    reader = TaskReader(run.reading(Questions(run.data, "text" if "text" in row else "prompt and completion")))
    prompt = reader.encoder.encode_question(*reader.encoder.forms.read(row))
    group = Group(reader.read(Row("line 1", row, 0)), sampled(run, prompt, texts, stop), 64)
    expected = [[prompt, reply.ids] for reply in group.replies]
    best, pair = (training_row(group, [1, 0], samples, prompt, reader) for samples in ([0], [0, 1]))
    assert best["origin"] == pair["origin"] == row and (best["reward"], pair["reward_rejected"]) == (1, 0)
    plain = encoder_for(tokenizer)
    assert trained(plain, pair, encode_pair) == expected
    if "text" in row:
        assert best["text"] == row["text"] + texts[0]
        return group.task
    for encoder in (plain, run) if run_reads_it else (plain,):
        assert trained(encoder, best, RowEncoder.encode) == expected[:1]
    return group.task


TEMPLATES = {"prompt": "Q: {question}\nA:", "completion": "{answer}", "system": "be brief"}
ASKED = {"question": "sky?", "answer": "red", "solution": "look up", "label": 3, "picture": "sky.png"}
HISTORY = [user("sky?"), assistant("blue"), user("at night?")]


@pytest.mark.parametrize(
    ("data", "row", "references", "run_reads_it"),
    [
        (TEMPLATES, ASKED, ["red"], True),
        (TEMPLATES | {"references": "solution"}, ASKED, ["look up"], False),
        ({"prompt": "{question}"}, {"question": "sky?", "answers": ["red", 7]}, ["red", "7"], True),
        ({"prompt": "Q: {prompt}"}, {"prompt": "sky?", "completion": "red"}, ["red"], False),
        ({"prompt": "{system} {a.b}", "completion": "{c}"}, {"system": "x", "a": {"b": "y"}}, [], False),
        ({}, {"instruction": "name it", "input": "sky", "output": "red", "history": [["a", "b"]]}, ["red"], True),
        ({}, {"prompt": "sky?", "chosen": "red", "rejected": "green"}, ["red"], True),
        ({"system": "be brief"}, {"messages": [*HISTORY, assistant("red")]}, ["red"], True),
        ({"messages": "turns"}, {"turns": HISTORY, "response": "red"}, ["red"], True),
        ({}, {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]}, [], True),
    ],
)
def test_a_kept_row_trains_as_it_was_sampled(data, row, references, run_reads_it):
    task = assert_trains_as_sampled(tiny_tokenizer(), data, row, ["blue", "or green"], "<|im_end|>", run_reads_it)
    assert task.references == references


@pytest.mark.parametrize(
    ("data", "row", "texts"),
    [
        (TEMPLATES | {"completion": " {answer}"}, ASKED, [" blue", " or green"]),
        (TEMPLATES | {"prompt": "Q: {question} A: "}, ASKED, [" or blue", " or green"]),
        ({}, {"instruction": "name it", "input": "sky", "output": "red"}, ["blue", "or green"]),
        ({}, {"text": "the sky is"}, [" blue", " or green"]),
    ],
)
def test_so_does_one_for_a_model_without_a_chat_template(data, row, texts):
    assert_trains_as_sampled(tiny_tokenizer(None), data, row, texts, "</s>")


@pytest.mark.parametrize("row", [{"prompt": "how deep?"}, {"messages": HISTORY, "tools": TOOLS}])
def test_so_does_one_with_reasoning_or_a_call(row):
    tokenizer = tiny_tokenizer(templates.template("qwen3"))
    templates.add_tokens(tokenizer, "qwen3")
    call = '<tool_call>\n{"name": "depth", "arguments": {"bay": "a"}}\n</tool_call>'
    texts = [f"<think>\nI look.\n</think>\n\n{answer}" for answer in (call, "deep")]
    assert_trains_as_sampled(tokenizer, {}, row, texts, "<|im_end|>")


def test_a_chats_task_has_its_history_its_images_and_its_right_calls():
    run = encoder_for(tiny_tokenizer())
    reader = TaskReader(run.reading(Questions(run.data, "messages")))
    parts = [{"type": "image"}, {"type": "text", "text": "and"}, {"type": "image", "image": "b.png"}]
    asked = [user(parts), assistant("", ports=["a"]), result("3 m")]
    task = reader.read(Row("line 1", {"messages": [*asked, assistant("", ports=["b"])], "tools": TOOLS}, 0))
    assert task.prompt[0] == asked[0] and [each["role"] for each in task.prompt] == ["user", "assistant", "tool"]
    assert task.tools == TOOLS and task.calls == [{"name": "depth", "arguments": {"bay": "b"}}]
