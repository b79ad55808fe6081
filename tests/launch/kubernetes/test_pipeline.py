import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import yaml

from raytrain_app import load_job
from tests.launch.kubernetes.jobs import AWKWARD, JOB, objects_of, text_of
from tests.support.jobs import write_rows

# Compiled by commit 51b926a, and never edited. It trains LoRA in place, with all its files in /mnt/raytrain.
STORED = Path(__file__).with_name("stored") / "pipeline-1.yaml"


def arguments(pipeline, task):
    given = pipeline["root"]["dag"]["tasks"][task]["inputs"]["parameters"]
    return {name: each["runtimeValue"]["constant"] for name, each in given.items()}


@pytest.mark.parametrize("kind", ["rayjob", "pytorchjob"])
def test_the_pipeline_trains_through_the_kinds_own_manifest(kind):
    job = JOB | {"data": JOB["data"] | {"system": AWKWARD, "eval_fraction": 0.1}}
    overrides = [f"cluster.pipeline.train={kind}", "cluster.volume_claim=runs", "cluster.secrets={HF_TOKEN: hub}"]
    overrides += ["cluster.worker_patch={spec: {nodeSelector: {pool: gpu}, tolerations: [{operator: Exists}]}}"]
    pipeline, platform = yaml.safe_load_all(text_of("pipeline", *overrides, job=job))
    tasks = pipeline["root"]["dag"]["tasks"]
    order = ["check-data", "train", "evaluate", "publish"]
    assert [tasks[name].get("dependentTasks") for name in order] == [None, *([name] for name in order[:-1])]
    assert not any(task["cachingOptions"] for task in tasks.values())

    given = arguments(pipeline, "train")
    config_map, workload = objects_of(kind, *overrides, job=job)
    del config_map["immutable"]  # the step replaces it once the workload has ended
    assert json.loads(given["objects"]) == [config_map, workload]
    assert load_job(json.loads(given["job"])).data.system == AWKWARD
    assert not any(mark in text for text in given.values() for mark in ("$", "{{"))

    containers = pipeline["deploymentSpec"]["executors"]
    assert [name for name in order if "accelerator" in containers[f"exec-{name}"]["container"]["resources"]] == [
        "evaluate"
    ]
    pods = platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
    assert [name for name in order if "nodeSelector" in pods[f"exec-{name}"]] == ["evaluate"]
    assert all(
        pod["pvcMount"] and pod["secretAsEnv"] and pod["securityContext"]["runAsNonRoot"] for pod in pods.values()
    )


def test_only_the_steps_with_gpus_select_them_and_training_in_place_has_the_deadline():
    keys = ["cluster.gpu=nvidia-l4", "cluster.gpu_label=cloud.google.com/gke-accelerator", "cluster.deadline=900"]
    _, platform = yaml.safe_load_all(
        text_of("pipeline", *keys, "cluster.pipeline.train=in_place", "cluster.workers_per_node=4")
    )
    pods = platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
    selectors = {name: pod["nodeSelector"]["labels"] for name, pod in pods.items() if "nodeSelector" in pod}
    assert selectors == {"exec-train": {"cloud.google.com/gke-accelerator": "nvidia-l4"}}
    assert int(pods["exec-train"]["activeDeadlineSeconds"]) == 900


_RUN = """
import sys
from kfp import components, local

local.init(local.SubprocessRunner(use_venv=False), pipeline_root=sys.argv[2])
components.load_component_from_file(sys.argv[1])()
"""


def programs(text):
    executors = next(yaml.safe_load_all(text))["deploymentSpec"]["executors"]
    return {name: each["container"]["command"][-1] for name, each in executors.items()}


def test_a_new_pipeline_calls_the_steps_as_the_stored_one_does():
    assert programs(text_of("pipeline", "cluster.volume_claim=runs")) == programs(STORED.read_text())


def test_the_steps_that_a_stored_pipeline_calls_still_take_its_arguments():
    for program in programs(STORED.read_text()).values():
        (module,) = re.findall(r"from (raytrain_app[\w.]*) import steps", program)
        ((name, given),) = re.findall(r"steps\.(\w+)\((.*)\)", program)
        step = getattr(import_module(f"{module}.steps"), name)
        assert list(inspect.signature(step).parameters) == given.split(", ")


@pytest.mark.release
def test_every_step_of_a_stored_pipeline_runs_under_kfps_local_runner(tiny, tmp_path):
    from peft import AutoPeftModelForCausalLM

    shutil.copytree(tiny("llama"), tmp_path / "model")
    write_rows(tmp_path / "train.jsonl", [{"question": f"sky {number}?", "answer": "blue"} for number in range(4)])
    (tmp_path / "pipeline.yaml").write_text(STORED.read_text().replace("/mnt/raytrain", str(tmp_path)))
    command = [sys.executable, "-c", _RUN, tmp_path / "pipeline.yaml", tmp_path / "outputs"]
    env = os.environ | {"PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr

    def output(step):
        (artifacts,) = json.loads(next(tmp_path.glob(f"outputs/*/{step}/executor_output.json")).read_text())[
            "artifacts"
        ].values()
        return artifacts["artifacts"][0]["metadata"]

    run, published = tmp_path / "runs/notes", tmp_path / "published/notes"
    result = json.loads((run / "result.json").read_text())
    assert load_job(run / "job.yaml").data.system == "Say $(HOME), $$ and {{this}}."
    assert output("check-data")["examples"] == 4
    assert output("evaluate")["eval_loss"] == pytest.approx(result["eval_loss"], rel=1e-2)
    assert result["eval_loss"] < 0.95 * result["initial_eval_loss"] and output("publish")["location"] == str(published)
    assert subprocess.run(["diff", "-rq", run / "model", published / "model"]).returncode == 0
    adapted = AutoPeftModelForCausalLM.from_pretrained(published / "adapter")
    assert all(weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name)
