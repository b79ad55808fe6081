"""lm-evaluation-harness tasks, against the harness's own command on the exported files."""

import json
import math
import os
import subprocess
import sys
from statistics import stdev

import pytest
import yaml

from tests.support.commands import needs, raytrain
from tests.support.jobs import LORA, job_dict, read_lines, token_rows, train_on, write_rows

pytestmark = pytest.mark.release

WORDS = ["blue", "green", "red", "night", "the sky", "user", "answer", "colour", "asks", "what"]


@pytest.fixture
def with_harness():
    """The harness has a folder of its own, since `transformers` would load its scikit-learn in every other test."""
    folder = os.environ.get("RAYTRAIN_HARNESS")
    needs(folder, "lm-eval, in the folder that RAYTRAIN_HARNESS names")
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    return os.environ | offline | {"PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], folder])}


def test_a_group_of_tasks_scores_as_under_the_harness_itself(tiny, tmp_path, with_harness):
    job = job_dict(tmp_path, tiny("llama"), token_rows())
    run = train_on(1, job, LORA, "train.steps=4", "train.learning_rate=0.1", "export.dtype=fp32").folder
    rows = [
        {"question": word, "choices": list("BCDFGHJKLMNPQ"[at : at + 3]), "answer": at % 3}
        for at, word in enumerate(WORDS)
    ]
    data = {"data_files": {"test": write_rows(tmp_path / "task.jsonl", rows)}}
    task = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_target": "answer"}
    task |= {"output_type": "multiple_choice", "doc_to_choice": "choices", "metric_list": [{"metric": "acc"}]}
    definitions = {name: task | {"task": name, "doc_to_text": name + " {{question}}"} for name in ("sky", "asks")}
    definitions["both"] = {"group": "both", "task": ["sky", "asks"], "aggregate_metric_list": [{"metric": "acc"}]}
    folder = tmp_path / "tasks"
    folder.mkdir()
    for name, definition in definitions.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(definition))

    def by_the_harness(model, name):
        command = [sys.executable, "-m", "lm_eval", "--model=hf", f"--model_args=pretrained={model},dtype=float32"]
        command += [
            "--tasks=both",
            f"--include_path={folder}",
            "--device=cpu",
            "--log_samples",
            f"--output_path={tmp_path / name}",
        ]
        subprocess.run(command, env=with_harness, check=True)
        results = json.loads(next((tmp_path / name).rglob("results*")).read_text())["results"]
        samples = read_lines(next((tmp_path / name).rglob("samples*sky*")))
        return {f"{task}/acc": each["acc,none"] for task, each in results.items()}, [each["acc"] for each in samples]

    done = raytrain("evaluate", run, "--tasks=both", f"--include-path={folder}", env=with_harness)
    assert done.returncode == 0, done.stderr
    printed = json.loads(done.stdout)
    (trained, ours), (base, theirs) = by_the_harness(run / "model", "run"), by_the_harness(tiny("llama"), "base")
    assert len(trained) == 3 and {name: printed[name] for name in trained} == pytest.approx(trained)
    assert {name: printed[f"base_{name}"] for name in base} == pytest.approx(base)
    sky = next(name for name in trained if "sky" in name)
    margin = 2.262 * stdev(a - b for a, b in zip(ours, theirs, strict=True)) / math.sqrt(10)
    assert margin and printed[f"change_high_{sky}"] - printed[f"change_{sky}"] == pytest.approx(margin, rel=2e-3)
    assert printed["change_low_both/acc"] < printed["change_both/acc"]

    assert "pip install 'raytrain[harness]'" in raytrain("evaluate", run, "--tasks=sky").stderr
