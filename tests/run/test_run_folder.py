"""A run never overwrites or passes for another."""

import shutil
from pathlib import Path

import pytest

from raytrain_app import JobError, load_job
from tests.support.jobs import LORA, spec_of, token_rows, train_on, write_rows
from tests.support.models import save_model, tiny_tokenizer
from tests.support.storage import contents


def claim(job, *overrides):
    spec = spec_of(job, *overrides)
    with spec.folder.claim(spec.job, spec.record):
        return spec.folder


@pytest.mark.parametrize("finished", [True, False])
def test_any_difference_in_the_result_is_refused_and_shown(job_for, tmp_path, finished):
    job = job_for("llama")
    folder = train_on(1, job).folder if finished else Path(claim(job).path)
    before = contents(folder)
    other_rows = write_rows(tmp_path / "other.jsonl", token_rows(seed=1))
    for override, shown in [
        ("train.learning_rate=0.5", "train.learning_rate: was 0.001, now 0.5"),
        ("seed=1", "seed: was 0, now 1"),
        ("train.epochs=2", "train.steps: was 1, now 2"),
        ("train.batch_size=9", "train.batch_size: was 16, now 9"),
        ("train.precision=bf16", "train.precision: was 'fp32', now 'bf16'"),
        ("data.shuffle=true", "data.shuffle: was False, now True"),
        (LORA, "model.lora.rank: was unset, now 3"),
        ("model.config.attention_dropout=0.1", "model.config.attention_dropout: was unset, now 0.1"),
        (f"data.train={other_rows}", "data.train: was '8 examples, tokens "),
        (f"data.eval={other_rows}", "data.eval: was unset"),
        (f"model.path={save_model(tmp_path / 'other', 'llama', seed=1)}", "model.path: was 'files "),
    ]:
        with pytest.raises(JobError, match=r"name=run-2.* model\.init_from.* --fresh") as error:
            claim(job, override)
        assert shown in str(error.value)
    assert contents(folder) == before


def test_layout_memory_reporting_and_places_may_change(job_for, tmp_path):
    job = job_for("llama")
    run = train_on(1, job)
    before = contents(run.folder)
    moved = tmp_path / "moved.jsonl"
    moved.write_bytes(Path(job["data"]["train"]).read_bytes().replace(b"\n", b"\r\n"))
    folder = claim(
        job,
        "parallel={workers: 4, context: 2, shard: data, wrap: 100, reshard: false, threads: 3}",
        *["train.micro_tokens=7", "train.recompute=all", "train.precision=auto", "train.steps=1"],
        "checkpoint={every: 5, keep: 9}",
        f"data.train={moved}",
        f"model.path={shutil.copytree(job['model']['path'], tmp_path / 'copy')}",
    )
    assert folder.result().metrics == run.metrics and contents(run.folder) == before


def test_data_counts_by_content_under_the_same_name(job_for, tmp_path):
    job = job_for("llama", rows=[{"prompt": "the sky is", "completion": "blue"}])
    job["model"]["path"] = model = str(shutil.copytree(job["model"]["path"], tmp_path / "copy"))
    claim(job)
    tiny_tokenizer(None).save_pretrained(model)
    (tmp_path / "copy/chat_template.jinja").unlink()
    with pytest.raises(JobError, match=r"data\.train: was"):
        claim(job)


def test_a_runs_own_job_file_is_the_same_run(job_for):
    folder = train_on(2, job_for("t5"), LORA).folder
    assert claim(load_job(folder / "job.yaml")).result().folder == str(folder)


def test_fresh_replaces_the_run_once_the_job_is_sound_and_spares_other_files(job_for):
    job = job_for("llama")
    folder = train_on(1, job, LORA, "train.steps=3").folder
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    for override in ("data.max_length=3", f"model.init_from={folder}"):
        with pytest.raises(JobError, match=r"too long|--fresh would delete"):
            train_on(1, job, override, fresh=True)
    assert contents(folder) == before

    old = shutil.copytree(folder / "checkpoints", folder.parent / "old")
    spec = spec_of(job, fresh=True)
    with spec.folder.claim(spec.job, spec.record, fresh=True):
        spec.folder.replace_old_run(spec.job)
        assert sorted(path.name for path in folder.glob("[!.]*")) == ["checkpoints", "job.yaml", "notes.txt"]
    old.rename(folder / "checkpoints")  # as an attempt at the old run might, if it is still alive
    again = train_on(1, job)
    assert "it is another run's" in again.notices and again.losses == train_on(1, job, "name=other").losses


def test_a_folder_of_other_files_is_left_alone(job_for, tmp_path):
    (tmp_path / "runs/run").mkdir(parents=True)
    (tmp_path / "runs/run/job.yaml").write_text("mine: true\n")
    with pytest.raises(JobError, match="not a raytrain run"):
        claim(job_for("llama"))
    assert list(contents(tmp_path / "runs/run").values()) == [b"mine: true\n"]


def test_a_job_refused_before_its_first_step_gives_its_name_back(job_for, tmp_path):
    job = job_for("llama")
    (tmp_path / "runs/run/.git").mkdir(parents=True)
    with pytest.raises(JobError, match="the config makes it"):
        train_on(1, job, "model.config.intermediate_size=44")
    assert [path.name for path in (tmp_path / "runs/run").iterdir()] == [".git"]
    assert len(train_on(1, job).lines) == 1


def test_a_run_from_a_later_format_asks_for_an_upgrade(job_for):
    job = job_for("llama")
    file = Path(claim(job).job_file)
    file.write_text(file.read_text().replace(" format: 2", " format: 3"))
    with pytest.raises(JobError, match="newer raytrain"):
        claim(job)


def test_a_template_that_prints_the_date_gives_the_same_run_on_a_later_day(job_for, tmp_path):
    job = job_for("llama", rows=[{"prompt": "the sky is", "completion": "blue"}])
    job["model"]["path"] = str(shutil.copytree(job["model"]["path"], tmp_path / "copy"))
    template = tmp_path / "copy/chat_template.jinja"
    template.write_text("{{ strftime_now('%Y-%m-%d') }}" + template.read_text())
    spec = spec_of(job)
    file = Path(claim(job).job_file)
    file.write_text(file.read_text().replace(spec.record.started, "2020-02-02"))
    assert tiny_tokenizer().decode(spec_of(job).train.take([0])[0].input_ids).startswith("2020-02-02")
