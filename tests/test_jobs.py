"""Everything in jobs/ runs."""

import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from raytrain_app import load_job
from tests.support.jobs import read_lines, spec_of, train_on, write_rows
from tests.support.models import save_model

ROOT = Path(__file__).parents[1]
JOBS = sorted((ROOT / "jobs").glob("*.yaml"))


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    sizes = {"llama": {"max_position_embeddings": 1 << 17}, "gpt2": {"n_positions": 1024}, "t5": {}}
    sizes["qwen3-moe"] = sizes["llama"]
    return {family: save_model(tmp_path_factory.mktemp(family), family, **size) for family, size in sizes.items()}


@pytest.fixture
def with_stand_in(stand_ins, tiny_base, tiny_with_eyes, tmp_path, monkeypatch):
    """Returns an example's workers, its job, and the overrides that give it a tiny model."""
    monkeypatch.chdir(ROOT)

    def with_stand_in(path):
        job = load_job(path)
        family = next((name for name in ("t5", "gpt2") if name in job.model.path), "llama")
        if job.parallel.experts > 1:
            job, family = load_job(path, ["parallel.experts=2"]), "qwen3-moe"
        others = {"resnet": partial(tiny_base, "resnet"), "bert": partial(tiny_base, "distilbert")}
        others["SmolVLM"] = partial(tiny_with_eyes, "smolvlm")
        model = next((make() for name, make in others.items() if name in job.model.path), stand_ins[family])
        settings = [f"model.path={model}", f"storage={tmp_path}", "train.steps=2", "train.batch_size=4"]
        settings += ["eval.max_new_tokens=3", "sampling.max_new_tokens=3", "parallel.device=cpu"]
        if job.model.init_from:
            earlier = load_job(ROOT / f"jobs/{Path(job.model.init_from).name}.yaml", ["data.eval=null"])
            settings.append(f"model.init_from={train_on(1, earlier, *settings).folder}")
        if job.online and getattr(job.data.train, "path", "") == "openai/gsm8k":
            sums = [{"question": f"What is {n} + 2?", "answer": f"{n} + 2 = {n + 2}\n#### {n + 2}"} for n in range(4)]
            rows = write_rows(tmp_path / "sums.jsonl", sums)
            settings += ["sampling.max_new_tokens=4", "data.chat_template_args={}"]
            job = job.derived(data={"train": rows, "eval": rows})
        if job.profile:
            settings.append("profile=2")
        if job.data.eval and Path(job.data.eval).is_file():
            settings.append(f"data.eval={write_rows(tmp_path / 'eval.jsonl', read_lines(job.data.eval)[:3])}")
        workers = job.parallel.context if job.parallel.workers == "auto" else min(job.parallel.workers, 4)
        return workers, job, settings

    return with_stand_in


@pytest.mark.slow
@pytest.mark.parametrize("path", JOBS, ids=lambda path: path.stem)
def test_a_job_passes_every_check_and_its_data_is_tokenised(path, with_stand_in):
    workers, job, settings = with_stand_in(path)
    spec = spec_of(job, f"parallel.workers={workers}", *settings)
    assert spec.job.train.steps == 2 and spec.train.target_counts().min() > 0


@pytest.mark.release
@pytest.mark.parametrize("path", JOBS, ids=lambda path: path.stem)
def test_a_job_trains_with_a_tiny_stand_in(path, with_stand_in):
    workers, job, settings = with_stand_in(path)
    run = train_on(workers, job, *settings)
    assert len(run.lines) == 2 and run.metrics["skipped_steps"] == 0
    assert (run.folder / ("adapter" if job.model.lora else "model")).is_dir()


@pytest.mark.release
def test_the_notebook_fine_tunes_t5(tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    shutil.copytree(ROOT / "jobs/data", tmp_path / "data")
    notebook = nbformat.read(ROOT / "jobs/t5.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=900)
    metrics = json.loads(next(tmp_path.glob("runs/*/result.json")).read_text())
    assert metrics["eval_loss"] < metrics["initial_eval_loss"] / 2
    assert metrics["eval_rougeL"] > metrics["initial_eval_rougeL"] + 10


@pytest.mark.release
def test_the_quickstart_turns_a_held_out_answer_into_the_right_json(tmp_path):
    make = ["make", "--silent", "--no-print-directory", "quickstart", f"RUNS={tmp_path}", f"VENV={sys.prefix}"]
    shown = subprocess.run(make, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    question, before, after = (
        shown.split(f"\n{title}:\n")[1].split("\n\n")[0] for title in ("Held-out note", "Before", "After")
    )
    expected = {row["note"]: row["event"] for row in read_lines(ROOT / "jobs/data/notes-eval.jsonl")}[question]
    assert question not in (ROOT / "jobs/data/notes-train.jsonl").read_text()
    assert after.strip() == expected != before.strip()
