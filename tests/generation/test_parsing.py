"""The `tool_calls` metric, and reading calls out of a reply."""

import copy
import json

import pytest

from raytrain_app import JobError
from raytrain_app.generation.parsing import ReplyParser, are_the_right_calls
from tests.support import templates
from tests.support.encoding import encoder_for
from tests.support.jobs import job_dict, spec_of, train_on, write_rows
from tests.support.models import save_model
from tests.support.templates import TOOLS, assistant, result, user

pytest.importorskip("datasets")  # which TRL imports; a GPU host without it still collects this file
add_response_schema = pytest.importorskip("trl.chat_template_utils").add_response_schema


def calling(*ports):
    return {"messages": [user("Deep?"), assistant("", ports=ports)], "tools": TOOLS}


@pytest.mark.parametrize("has_parser", [False, True])
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_6", "llama3_1", "gptoss", "gemma4_v10", "glm4moe"])
def test_only_the_right_calls_count_under_any_template(name, has_parser):
    tokenizer = copy.copy(templates.tokenizer_for_all())
    tokenizer.chat_template = templates.template(name)
    tokenizer = add_response_schema(tokenizer) if has_parser else tokenizer
    encoder = encoder_for(tokenizer, stops=templates.stops_of(name))

    def generated(*ports):
        ((prompt, reply),) = templates.replies_in(encoder.encode(calling(*ports)).examples)
        return ReplyParser(tokenizer, encoder.reply_format).parse(prompt, reply[:-1])

    def is_right(wanted, given):
        (turn,) = json.loads(encoder.encode(calling(*wanted)).examples[0].calls)
        return are_the_right_calls(generated(*given), turn["calls"], turn["text"])

    assert is_right(["Galway"], ["Galway"]) and not is_right(["Galway"], ["Bantry"])
    if has_parser:
        assert (generated("Galway").content, generated("Galway").calls) == (
            "",
            [{"name": "depth", "arguments": {"bay": "Galway"}}],
        )
    if name not in ("llama3_1", "gptoss"):  # which make one call at a time
        assert not is_right(["Galway", "Bantry"], ["Galway"]) and not is_right(["Galway"], ["Galway", "Bantry"])
        assert is_right(["Galway", "Bantry"], ["Bantry", "Galway"]) == bool(generated("Galway").calls)


@pytest.mark.slow
@pytest.mark.usefixtures("scoring_leaks")
def test_every_calling_turn_is_scored(tmp_path):
    def chat(question, port):
        return {"messages": [user(question), assistant("", ports=[port]), result("31"), assistant("Very.")]}

    model = save_model(tmp_path / "base", "llama", max_position_embeddings=512)
    job = job_dict(tmp_path, model, [chat("west?", "Galway"), chat("south?", "Bantry")])
    held_out = [chat("west?", "Galway"), chat("south?", "Bantry"), chat("south?", "Bantry"), chat("west?", "Clew")]
    job["data"] |= {"chat_template": "chatml", "eval": write_rows(tmp_path / "eval.jsonl", held_out)}
    job["eval"] = {"metrics": ["tool_calls", "exact_match"], "max_new_tokens": 90, "best": "tool_calls"}
    metrics = train_on(1, job, "train.steps=150", "train.learning_rate=8e-3").metrics
    assert [metrics[key] for key in ("initial_eval_tool_calls", "eval_tool_calls")] == [0, 75]
    write_rows(tmp_path / "eval.jsonl", [{"prompt": "west?", "completion": "Very."}])
    with pytest.raises(JobError, match="tool_calls needs eval chats in which the assistant calls a tool"):
        spec_of(job, "name=other")
