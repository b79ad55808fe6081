"""A template and its arguments, supplied by the job."""

import json

import pytest
from transformers import AutoTokenizer

from raytrain_app import JobError
from raytrain_app.prepare.used_model.finished import FinishedRun
from raytrain_app.tools.inference.local_model import LocalModel
from tests.data.chat.test_tools import AS_JSON, chat, template
from tests.support.encoding import encode
from tests.support.jobs import train_on
from tests.support.models import CHATML, tiny_tokenizer

ROW = {"prompt": "sky?", "completion": "red"}
MOODY = "{% macro said() %}[{{ mood.of }}]{% endmacro %}{{ said() }}{{ '\\n' }}" + CHATML


def test_the_built_in_template_ends_turns_with_a_token_that_the_model_has_and_adds_one_bos():
    gpt2 = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    assert encode(ROW, gpt2, chat_template="chatml") == (
        "<|im_start|>user\nsky?<|endoftext|>\n<|im_start|>assistant\nred<|endoftext|>\n",
        ["red<|endoftext|>"],
    )
    assert encode(ROW, tiny_tokenizer(None, "<s> $A"), chat_template="chatml")[0] == "<s>" + encode(ROW)[0]


@pytest.mark.parametrize("name", ["t.jinja", "tokenizer_config.json"])
def test_a_file_however_it_was_saved(tmp_path, name):
    content = json.dumps({"chat_template": CHATML}) if name.endswith("json") else CHATML.replace("\n", "\r\n")
    (tmp_path / name).write_bytes(content.encode("utf-16"))
    assert encode(ROW, tiny_tokenizer(None), chat_template=str(tmp_path / name)) == encode(ROW)


def test_rows_with_tools_get_the_tokenizers_template_for_tools():
    tokenizer = tiny_tokenizer({"default": CHATML, "tool_use": template(AS_JSON)})
    assert encode(ROW, tokenizer) == encode(ROW)
    assert encode(chat(), tokenizer) == encode(chat(), chat_template=template(AS_JSON))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"chat_template": "absent.jinja"}, "data.chat_template: can't read absent.jinja"),
        ({"chat_template": "a\n{% if %}"}, "data.chat_template: line 2 is not Jinja"),
        ({"chat_template_args": {"mod": 1}}, "mod is not a variable of the chat template"),
        ({"chat_template_args": {"messages": []}}, "messages comes from the rows"),
    ],
)
def test_a_mistake_names_its_key(data, message):
    with pytest.raises(JobError, match=message):
        encode(ROW, **data)


def test_the_export_renders_what_was_trained_and_stops_where_it_did(job_for, tmp_path):
    (tmp_path / "t.jinja").write_text(MOODY)
    job, mood = job_for("gpt2", rows=[ROW]), "{{ 1 }} 'é\" %}\\"
    job["data"] |= {"chat_template": str(tmp_path / "t.jinja"), "chat_template_args": {"mood": {"of": mood}}}
    folder = train_on(1, job, "train.steps=40", "train.learning_rate=1e-2").folder
    (tmp_path / "t.jinja").unlink()

    messages = [{"role": "user", "content": "sky?"}, {"role": "assistant", "content": "red"}]
    exported = AutoTokenizer.from_pretrained(folder / "model")
    assert exported.apply_chat_template(messages, tokenize=False) == f"[{mood}]\n{encode(ROW)[0]}"
    assert exported.apply_chat_template(messages, tokenize=False, mood={"of": "other"}).startswith("[other]")
    assert LocalModel(FinishedRun.open(str(folder))).answer("sky?", 20) == "red"
