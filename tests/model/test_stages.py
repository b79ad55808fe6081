"""A stage starts with all that the last was trained with, and a model that has changed since is never used."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from raytrain_app import JobError, api, load_job
from raytrain_app.prepare.run import prepare_run
from raytrain_app.prepare.used_model.finished import FinishedRun
from raytrain_app.tools.inference.local_model import LocalModel
from raytrain_app.tools.inference.prediction import prepare_prediction
from raytrain_app.training.export.from_checkpoint import export_checkpoint
from tests.support.encoding import everything
from tests.support.jobs import LORA, job_dict, spec_of, train_on, write_rows
from tests.support.models import save_model
from tests.support.preferences import pair_rows

ROWS = [{"prompt": "sky?", "completion": "red <dusk>"}, {"prompt": "grass?", "completion": "green"}]
PAIRS = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "blue"} for row in ROWS]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ mark }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ mark }}\n{% endif %}"
)


@pytest.fixture(scope="module")
def first(tiny, tmp_path_factory):
    job = job_dict(tmp_path_factory.mktemp("stages"), tiny("gpt2"), ROWS)
    job["model"] |= {"add_tokens": ["<dusk>"], "config": {"layer_norm_epsilon": 0.01}}
    job["data"] |= {"system": "Be brief.", "chat_template": TEMPLATE, "chat_template_args": {"mark": ":"}}
    return train_on(1, job, LORA, "name=first", "train.steps=2", "train.learning_rate=0.02").folder


@pytest.fixture
def second(tiny, tmp_path):
    return job_dict(tmp_path, tiny("gpt2"), PAIRS) | {"objective": "dpo", "name": "second"}


def texts(spec):
    return [spec.source.tokenizer().decode(example.input_ids) for example in everything(spec.train)]


def served_prompt(export):
    tokenizer = AutoTokenizer.from_pretrained(export)
    return tokenizer.apply_chat_template(
        [{"role": "user", "content": "sky?"}], tokenize=False, add_generation_prompt=True
    )


@pytest.mark.slow
def test_every_way_to_name_the_earlier_stage_gives_the_same_start(first, second, tmp_path):
    copied = shutil.copytree(first / "adapter", tmp_path / "published")
    prompt = "<|im_start|>system:\nBe brief.<|im_end|><|im_start|>user:\nsky?<|im_end|><|im_start|>assistant:\n"
    stops = json.loads((first / "model/generation_config.json").read_text())["eos_token_id"]
    starts = []
    forms = [(first, []), (first, [LORA]), (first / "model", [LORA]), (first / "adapter", [LORA]), (copied, [LORA])]
    for number, (earlier, method) in enumerate(forms):
        settings = [f"model.init_from={earlier}", f"name=second-{number}", *method]
        spec = spec_of(second, *settings)
        assert texts(spec)[0] == f"{prompt}red <dusk><|im_end|>" and spec.source.stop_ids(None) == stops
        run = train_on(1, second, *settings)
        assert "Keeping the earlier stage's data.system, data.chat_template" in run.notices
        assert "changes" not in run.notices and served_prompt(run.folder / "model") == prompt
        starts.append(run.lines[0]["logps/chosen"])
    assert starts == pytest.approx(starts[:1] * len(forms), rel=1e-5)
    assert "Be brief." in json.dumps(api.preview(second, [f"model.init_from={first}"]))


@pytest.mark.parametrize("part", ["model", "adapter"])
def test_a_job_may_change_each_setting_and_the_run_says_so(first, second, part):
    start = [f"model.init_from={first / part}", LORA]
    run = train_on(1, second, *start, 'data.system=""', "data.chat_template_args={mark: '!'}", "model.add_tokens=[<b>]")
    assert served_prompt(run.folder / "model") == "<|im_start|>user!\nsky?<|im_end|><|im_start|>assistant!\n"
    assert 'This stage changes data.system: it was "Be brief.", and is now unset.' in run.notices
    assert "changes data.chat_template_args" in run.notices and "changes model.add_tokens" in run.notices
    ids = AutoTokenizer.from_pretrained(run.folder / "model").convert_tokens_to_ids(["<dusk>", "<b>"])
    assert ids[0] + 1 == ids[1] == len(AutoTokenizer.from_pretrained(first / "model"))
    assert "Be brief" not in texts(spec_of(second, f"model.init_from={run.folder}", "name=third"))[0]

    events = []
    spec = spec_of(second, *start, "name=other", "data.chat_template=chatml", "data.system=Be kind.", events=events)
    assert texts(spec)[0].startswith("<|im_start|>system\nBe kind.<|im_end|>")
    assert any("changes data.chat_template:" in getattr(event, "text", "") for event in events)


def test_a_classifier_keeps_its_labels_and_takes_no_chat_settings(first, tiny, tmp_path):
    rows = [{"text": "sky", "label": "up"}, {"text": "grass", "label": "down"}, {"text": "wall", "label": "side"}]
    job = job_dict(tmp_path, tiny("gpt2"), rows) | {"objective": "classify"}
    run = train_on(1, job, LORA, f"model.init_from={first}", "objective.labels=[up, side, down]")
    assert load_job(run.folder / "job.yaml").data.chat_template is None
    fewer = write_rows(tmp_path / "fewer.jsonl", rows[:2])
    for earlier in (run.folder / "model", run.folder / "adapter"):
        spec = spec_of(job, LORA, f"model.init_from={earlier}", f"data.train={fewer}", "name=later")
        assert spec.job.objective.labels == ["up", "side", "down"] and not spec.source.has_new_classes


@pytest.fixture
def changeable(tmp_path):
    """A DPO job on a base of its own, and a function that overwrites the base with another model."""
    base = tmp_path / "base"
    job = job_dict(tmp_path, save_model(base, "llama"), pair_rows()) | {"objective": "dpo"}
    job["data"]["eval"] = job["data"]["train"]
    shutil.copytree(base, tmp_path / "copy")
    return job, lambda: save_model(base, "llama", seed=1)


def evaluation_spec(folder, *overrides):
    run = FinishedRun.open(str(folder))
    return prepare_run(run.job_of_export(overrides), run.folder, print, training=False)


def test_no_command_puts_an_adapter_on_a_base_that_has_changed(changeable, tmp_path):
    job, overwrite = changeable
    folder = train_on(1, job, LORA, "export.merge=false").folder
    run, copy = FinishedRun.open(str(folder)), str(tmp_path / "copy")
    questions = write_rows(tmp_path / "questions.jsonl", [{"prompt": "sky?"}])
    overwrite()
    commands = [
        lambda *more: LocalModel(run, overrides=more),
        lambda *more: LocalModel(run, base=True, overrides=more),
        lambda *more: prepare_prediction(run, run.job_for_questions(more), questions, print, map),
        lambda *more: evaluation_spec(folder, *more, f"objective.reference={copy}"),
        lambda *more: spec_of(job, LORA, f"model.init_from={folder}", "name=later", *more),
        lambda *more: export_checkpoint(str(folder), more, None, None, print),
    ]
    for command in commands:
        with pytest.raises(JobError, match=r"model\.path: .* it has changed since\. Restore it, or set model\.path to"):
            command()
        assert command(f"model.path={copy}")


def test_a_retrained_first_stage_does_not_change_what_qlora_serves(changeable):
    job, _ = changeable
    earlier = train_on(1, job, "name=first").folder
    folder = train_on(1, job, "name=second", f"model.init_from={earlier}", LORA, "model.quantize=nf4").folder
    assert FinishedRun.open(str(folder)).job_of_export().model.path == str(earlier / "model")
    shutil.rmtree(earlier)
    train_on(1, job, "name=first", "train.learning_rate=0.1")
    assert FinishedRun.open(str(folder)).job_of_export().model.path == str(folder / "model")
    with pytest.raises(JobError, match=r"objective\.reference: .*first has changed since this run was trained with it"):
        evaluation_spec(folder)


@pytest.mark.parametrize("key", ["reference", "teacher"])
def test_a_named_reference_or_teacher_that_has_changed_is_refused(changeable, tmp_path, key):
    job, overwrite = changeable
    frozen, job["model"]["path"] = job["model"]["path"], str(tmp_path / "copy")
    job["objective"] = {"kind": "dpo" if key == "reference" else "distill", key: frozen}
    if key == "teacher":
        write_rows(tmp_path / "train.jsonl", ROWS)
    folder = train_on(1, job).folder
    assert evaluation_spec(folder).frozen
    overwrite()
    with pytest.raises(JobError, match=rf"objective\.{key}: .* has changed since .* set objective\.{key} to a copy"):
        evaluation_spec(folder)
    assert evaluation_spec(folder, f"objective.{key}={tmp_path / 'copy'}").frozen
