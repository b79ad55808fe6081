"""A refused job changes nothing, and only what raytrain wrote is ever deleted or replaced."""

import shutil
from pathlib import Path

import pytest
import torch

from raytrain_app import JobError, RunError, api, train
from raytrain_app.prepare.files.replies import check_replies_file, write_replies_file
from raytrain_app.prepare.run import prepare_run
from raytrain_app.prepare.used_model.finished import FinishedRun
from raytrain_app.storage.location import Location
from raytrain_app.training.evaluation.evaluator import Evaluation
from raytrain_app.training.evaluation.scores import Generation
from raytrain_app.training.export.from_checkpoint import export_checkpoint
from tests.support.faults import StopAfter, kept_steps
from tests.support.jobs import read_lines, spec_of, train_on
from tests.support.storage import contents


def claim(job, *overrides, fresh=False):
    spec = spec_of(job, *overrides, fresh=fresh)
    with spec.folder.claim(spec.job, spec.record, fresh):
        return spec.folder.path


@pytest.mark.parametrize("fresh", [False, True])
def test_a_strangers_folder_is_refused_untouched_even_with_a_copy_of_a_runs_job_file(job_for, at, fresh):
    job, folder = job_for("llama"), Location.of(at("runs/run"))
    for name in ("model/config.json", "checkpoints/checkpoint-500/optimizer.pt"):
        (folder / name).write_bytes(b"mine")
    for has_copy in (False, True):
        if has_copy:
            (folder / "job.yaml").write_bytes((claim(job) / "job.yaml").read_bytes())
        before = contents(folder)
        with pytest.raises(JobError, match="not a raytrain run, such as checkpoints"):
            claim(job, f"storage={at('runs')}", fresh=fresh)
        assert contents(folder) == before


def test_a_job_that_cannot_be_placed_or_loaded_neither_deletes_a_run_nor_takes_it_over(job_for, tmp_path):
    job, too_many = job_for("llama"), f"parallel={{device: cuda, workers: {torch.cuda.device_count() + 1}}}"
    finished = train_on(1, job).folder
    unfinished = claim(job, "name=unfinished")
    before = contents(finished), contents(unfinished)
    for name, fresh in [("run", True), ("unfinished", True), ("unfinished", False), ("new", False)]:
        with pytest.raises(JobError, match="needs a GPU each"):
            train(job, [f"name={name}", too_many], fresh=fresh)
    with pytest.raises(JobError, match="the config makes it"):
        train(job, ["model.config.intermediate_size=44"], fresh=True)
    assert (contents(finished), contents(unfinished)) == before and not (tmp_path / "runs/new").exists()
    assert train(job, [too_many]).model == str(finished / "model")  # which needs no workers


def test_an_input_inside_the_run_is_refused_however_it_is_spelled(job_for, tmp_path):
    job = job_for("llama")
    real = train_on(1, job).folder.rename(tmp_path / "real")
    (tmp_path / "runs/run").symlink_to(real)
    shutil.copy(job["data"]["train"], real / "model/rows.jsonl")
    shutil.copytree(job["model"]["path"], real / "base")
    (links := tmp_path / "links").mkdir()
    for file in (real / "model").iterdir():
        (links / file.name).symlink_to(file)
    before = contents(real)
    for override in [
        f"model.path={real}/base",
        f"model.path={tmp_path}/runs/run/model",
        f"model.path={links}",
        f"model.init_from={real.as_uri()}",
        f"data.train={real}/base/../model/rows.jsonl",
        f"data.train={links}/rows.jsonl",
        f"data.eval={tmp_path}/re*/model/*.jsonl",
        f"data.chat_template={links}/chat_template.jinja",
    ]:
        with pytest.raises(JobError, match=f"{override.partition('=')[0]}: --fresh would delete"):
            claim(job, override, fresh=True)
    assert contents(real) == before

    (real / "result.json").unlink()
    with pytest.raises(JobError, match=r"data\.train: this run would replace"):
        claim(job, f"data.train={links}/rows.jsonl")
    (real / "model/rows.jsonl").unlink()
    assert claim(job, f"model.path={real}/base").name == "run"


def test_the_users_files_among_a_runs_own_are_never_deleted(job_for, tmp_path):
    job, settings = job_for("llama"), ["train.steps=3", "checkpoint={every: 1, keep: 1}", "profile=1"]
    folder = train_on(1, job, *settings, task=StopAfter(1)).folder
    (checkpoint,) = folder.glob("checkpoints/*")
    spared = [checkpoint / "notes.txt", folder / "profiles/notes.txt", folder / "exports/notes.txt"]
    export_checkpoint(str(folder), [], None, None, print)
    for file in spared:
        file.write_text("mine")
    shutil.copytree(job["model"]["path"], folder / "model")
    with pytest.raises(JobError, match=r"run/model/.*raytrain did not write it"):
        claim(job, *settings)
    shutil.rmtree(folder / "model")
    assert kept_steps(train_on(1, job, *settings).folder) == [3]

    for name in ("model/handler.py", "model/onnx/model.onnx", "exports/step-1/model/model.gguf", "model/config.json"):
        (file := folder / name).parent.mkdir(exist_ok=True)
        file.write_text("mine")
        before = contents(folder)
        with pytest.raises(JobError, match=f"{name}: this would be deleted"):
            claim(job, fresh=True)
        assert contents(folder) == before
        file.unlink()
    train_on(1, job, "train.steps=2", task=StopAfter(1), fresh=True)
    left = {folder / name for name in contents(folder) if name[0] != "." and "-000001-3-" not in name}
    assert left == {*(folder / name for name in ("job.yaml", "metrics.jsonl", "starts.jsonl")), *spared}


def test_an_export_never_replaces_a_file_of_the_users(job_for):
    folder = train_on(1, job_for("llama")).folder
    (folder / "model/model.safetensors").rename(folder / "model/mine.bin")
    before = contents(folder)
    with pytest.raises(JobError, match=r"mine\.bin: this would be deleted"):
        export_checkpoint(str(folder), [], None, None, print)
    assert contents(folder) == before


def test_replies_replace_only_earlier_replies(job_for, tmp_path):
    job = job_for("llama")
    folder, rows = train_on(1, job).folder, Path(job["data"]["train"])
    (notes := tmp_path / "notes.txt").write_text("mine")
    (link := tmp_path / "link.jsonl").symlink_to(rows)
    before = contents(tmp_path)
    with pytest.raises(JobError, match=r"no replies without eval\.metrics"):
        api.evaluate(str(folder), [f"data.eval={rows}"], notes)
    finished = FinishedRun.open(str(folder))
    scored = finished.job_of_export([f"data.eval={rows}", "eval.metrics=[exact_match]"])
    spec = prepare_run(scored, finished.folder, print, training=False)
    for output, why in [
        (link, r"read as data\.train"),
        (folder / "model/config.json", r"read as model\.path"),
        (folder / "metrics.jsonl", "belongs to the run"),
        (notes, "raytrain did not write it"),
        (tmp_path / "missing/replies.jsonl", "there is no folder"),
    ]:
        with pytest.raises(JobError, match=why):
            check_replies_file(output, spec)
    assert before.items() <= contents(tmp_path).items()

    replies = tmp_path / "replies.jsonl"
    for text in ("first", "second"):
        check_replies_file(replies, spec)
        write_replies_file(replies, Evaluation({}, [Generation("sky?", text, ["blue"])]))
    with pytest.raises(RunError, match="there are no replies"):
        write_replies_file(replies, Evaluation({}, []))
    assert read_lines(replies) == [{"prompt": "sky?", "text": "second", "references": ["blue"], "finish": "stop"}]
