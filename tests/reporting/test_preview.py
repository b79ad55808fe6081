"""`raytrain data`."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from raytrain_app import JobError
from raytrain_app.api import preview
from raytrain_app.cli.main import app
from tests.support.commands import write_job
from tests.support.jobs import spec_of
from tests.support.models import CHATML, tiny_tokenizer

ROWS = [{"prompt": f"[red]\x1b{number}", "completion": "9" * number} for number in (1, 2, 3, 90, 4, 5, 6)]


@pytest.fixture
def data(job_for, tmp_path):
    def data(family, *arguments):
        job = write_job(tmp_path / "job.yaml", job_for(family, rows=[*ROWS, {"prompt": "?"}]))
        settings = ["data.max_length=60", "data.overlong=drop", "data.bad_rows=skip", "data.shuffle=true"]
        return CliRunner().invoke(app, ["data", job, *settings, *arguments], catch_exceptions=False)

    return data


def test_json_has_the_totals_and_the_first_five_examples_in_file_order(data):
    shown, tokenizer = json.loads(data("llama", "--json").stdout), tiny_tokenizer()
    kept = [row for row in ROWS if len(row["completion"]) < 90]
    chats = [
        [{"role": "user", "content": r["prompt"]}, {"role": "assistant", "content": r["completion"]}] for r in kept
    ]
    ids = [tokenizer.apply_chat_template(chat, return_dict=False) for chat in chats]
    counts = [shown[key] for key in ("examples", "tokens", "target_tokens", "dropped", "truncated", "skipped")]
    assert counts == [6, sum(map(len, ids)), 21 + 6, 1, 0, 1]
    assert [(sample["input_ids"], sample["text"], sample["target_text"]) for sample in shown["samples"]] == [
        (each, tokenizer.decode(each), row["completion"] + "<|im_end|>")
        for each, row in zip(ids[:5], kept, strict=False)
    ]
    for each in shown["histogram"]:
        assert each["examples"] == sum(each["from"] <= len(tokens) <= each["to"] for tokens in ids)
    assert sum(each["examples"] for each in shown["histogram"]) == 6


def test_an_encoder_decoders_text_is_its_source(data):
    sample = json.loads(data("t5", "--json").stdout)["samples"][0]
    assert (sample["text"], sample["target_text"]) == ("[red]\x1b1</s>", "9</s>")


def test_a_person_sees_marked_targets_inert_text_and_what_was_lost(data, tmp_path):
    shown = data("llama", "data.eval_fraction=0.2")
    assert "[red]\\x1b2<|im_end|>\n<|im_start|>assistant\n⟦99<|im_end|>⟧" in shown.stdout
    assert "█" in shown.stdout and "train: examples 5 " in shown.stdout and "eval: examples 1 " in shown.stdout
    assert "1 overlong row dropped" in shown.stderr and "1 bad row skipped" in shown.stderr and "line 8" in shown.stderr
    assert not (tmp_path / "runs/job").exists()


def test_only_the_config_and_tokenizer_are_read_and_from_the_model_that_training_starts_with(data, tiny, tmp_path):
    no_weights = shutil.ignore_patterns("*.safetensors")
    base, earlier = (shutil.copytree(tiny("llama"), tmp_path / name, ignore=no_weights) for name in ("base", "earlier"))
    tiny_tokenizer("earlier: " + CHATML).save_pretrained(earlier)
    for settings, start in (([], "<|im_start|>"), ([f"model.init_from={earlier}"], "earlier: ")):
        shown = json.loads(data("llama", f"model.path={base}", *settings, "--json").stdout)
        assert shown["samples"][0]["text"].startswith(start)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["objective=reward", "model.path=ENCODER"], "reward does not train an encoder"),
        (["data.eval_fraction=0.2", "eval.metrics=[nowhere:score]"], "can't import nowhere:score"),
        (["eval.every=2"], "data.eval: missing"),
        (["data.eval_fraction=0.2", "eval.metrics=[tool_calls]"], "tool_calls needs eval chats"),
        (["model.lora.targets=[q_prog]"], "did you mean q_proj"),
        (["model.freeze=['*']"], "freeze every parameter"),
        (["objective={kind: distill, teacher: ./nowhere}"], "objective.teacher: "),
        (["data.augment=[flip]"], "data.augment: "),
        (["profile=500"], "profile: the run has only"),
        (["train.balancing_loss=0.1"], "train.balancing_loss: "),
    ],
)
def test_what_train_refuses_is_refused_alike_without_the_weights(job_for, tiny_base, tmp_path, settings, message):
    job = job_for("llama", rows=ROWS)
    settings = [each.replace("ENCODER", tiny_base("bert")) for each in settings]
    with pytest.raises(JobError, match=message) as of_train:
        spec_of(job, *settings)
    no_weights = shutil.ignore_patterns("*.safetensors")
    job["model"]["path"] = str(shutil.copytree(job["model"]["path"], tmp_path / "bare", ignore=no_weights))
    with pytest.raises(JobError) as of_data:
        preview(job, settings)
    assert str(of_data.value) == str(of_train.value)
