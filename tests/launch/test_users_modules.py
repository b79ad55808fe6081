"""The user's modules and reward models go with a job that is submitted or put in a manifest."""

import base64
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml

from raytrain_app import JobError, load_job, plan
from raytrain_app.launch.kubernetes import manifest, steps
from raytrain_app.launch.portable_job import without_data
from raytrain_app.launch.submit import bundle, modules
from raytrain_app.planning.display import format_plan
from raytrain_app.run.dependents import dependents_of
from raytrain_app.storage.location import Location
from tests.launch.kubernetes.jobs import JOB, objects_of, pod_templates, text_of
from tests.support import preferences, reference
from tests.support.jobs import job_dict, spec_of, train_on
from tests.support.online import grpo_job

SENT = {
    "scoring.py": "import helpers.text\n\ndef right(completions):\n    return [helpers.text.ONE] * len(completions)",
    "helpers/text.py": "from .numbers import ONE",  # a package without __init__.py
    "helpers/numbers.py": "ONE = 1.0",
    "judging.py": "def judge(completions):\n    import absent_library, lazy",
    "lazy.py": "import judging",
    "metric.py": "import raytrain_app",
    "agent/__init__.py": "",
    "agent/tools.py": "from . import search",
    "agent/search.py": "",
    "agent/games/__init__.py": "from importlib import import_module\nfrom ..rules import *",
    "agent/games/chess.py": "",
    "agent/rules.py": "",
}
LEFT = ["unused.py", "helpers/unused.py", "agent/unused.py", "agent/notes.txt", "raytrain_app/__init__.py", ".env"]
OBJECTIVE = {
    "kind": "grpo",
    "rewards": ["number", {"function": "scoring:right", "weight": 2}, "installed:reward"],
    "tools": ["agent.tools:look_up"],
    "environment": "agent.games:Game",
}
GRPO = JOB | {"objective": OBJECTIVE, "sampling": {"rewards": ["judging:judge"]}, "eval": {"metrics": ["metric:mine"]}}
RANDOM = "q7Zx2Lm9Vb4Tn8Rk3Wd6Yp1Hs5Jc0Gf"


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, code in (SENT | dict.fromkeys(LEFT, "raise SystemExit")).items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(code)
    monkeypatch.chdir(tmp_path / "project")


def bundled(job, target):
    notices = []
    bundle.write_bundle(job, target, notices.append)
    with zipfile.ZipFile(target) as sent:
        files = {name: sent.read(name).decode() for name in sent.namelist() if not name.startswith("raytrain_app/")}
    return load_job(yaml.safe_load(files.pop("job.yaml"))), files, [notice.text for notice in notices]


def test_submit_sends_the_named_modules_and_what_they_import_without_running_them(project, tmp_path):
    _, files, notices = bundled(load_job(GRPO), tmp_path / "job.zip")
    assert files == SENT
    assert notices[0].startswith("objective.rewards: the module installed is not in the working folder")


@pytest.mark.parametrize("kind", ["rayjob", "pytorchjob", "trainjob"])
def test_a_manifests_pods_can_import_them(project, tmp_path, kind):
    config_map, *others = objects_of(kind, "cluster.env={PYTHONPATH: /opt/mine}", job=GRPO)
    (tmp_path / "modules.zip").write_bytes(base64.b64decode(config_map["binaryData"]["modules.zip"]))
    containers = [template["spec"]["containers"][0] for template in pod_templates(others)]
    containers = [each for each in containers if each["name"] != "ray-job-submitter"]
    (path,) = {each["value"] for container in containers for each in container["env"] if each["name"] == "PYTHONPATH"}
    assert path == "/etc/raytrain/modules.zip:/opt/mine"
    assert all({"name": "job", "mountPath": "/etc/raytrain"} in each["volumeMounts"] for each in containers)
    command = [sys.executable, "-c", "import scoring, agent.tools, agent.games.chess; print(scoring.right('ab'))"]
    environment = {"PYTHONPATH": path.replace("/etc/raytrain", str(tmp_path))}
    assert subprocess.check_output(command, cwd=tmp_path, env=environment, text=True) == "[1.0, 1.0]\n"


def test_an_idle_cluster_and_a_check_get_none_and_a_check_needs_no_reward_model(project):
    assert "binaryData" not in text_of("raycluster", job=GRPO)
    job = load_job(GRPO, ["objective.rewards=[{model: runs/rm}]", "objective.max_turns=2", "objective.loss=gspo"])
    assert "binaryData" not in manifest(job, "rayjob", lambda _: None, planned=False, check=True)
    assert without_data(job).online.loss == "gspo"


@pytest.mark.release
def test_a_pipelines_step_calls_a_reward_that_only_the_pipeline_holds(project, tiny, tmp_path, monkeypatch):
    overrides = ["cluster.pipeline.train=in_place", "parallel.workers=2", "objective.rewards=[scoring:right]"]
    pipeline = next(yaml.safe_load_all(text_of("pipeline", *overrides, job=JOB | {"objective": {"kind": "grpo"}})))
    variables = {name: each["container"].get("env") for name, each in pipeline["deploymentSpec"]["executors"].items()}
    (variable,) = variables["exec-check-data"]
    assert variables["exec-train"] == variables["exec-evaluate"] == [variable]
    monkeypatch.chdir(tmp_path)
    job = json.dumps(grpo_job(tmp_path, tiny("llama"), rewards=["scoring:right"]))
    with pytest.raises(JobError, match="scoring:right failed"):
        steps.check_data(job, Mock())
    monkeypatch.setenv(variable["name"], variable["value"])
    totals = Mock()
    steps.check_data(job, totals)
    totals.log_metric.assert_any_call("examples", 3)


@pytest.mark.parametrize(
    "line",
    [
        f"login('hf_{RANDOM}')",
        f"# my token: hf_{RANDOM}",
        f"API_KEY = '{RANDOM}'",
        f"os.environ['JUDGE_TOKEN'] = '{RANDOM}'",
        f"Client(api_key='{RANDOM}')",
        f"HEADERS = {{'Authorization': 'Bearer {RANDOM}'}}",
        f"DATABASE = 'postgres://me:{RANDOM}@db/scores'",
    ],
)
def test_a_secret_in_an_imported_module_is_refused_and_not_shown(project, tmp_path, line):
    Path("helpers/numbers.py").write_text(f"ONE = 1\n{line}\n")
    for send in (lambda: bundled(load_job(GRPO), tmp_path / "job.zip"), lambda: text_of("rayjob", job=GRPO)):
        with pytest.raises(JobError, match=rf"^objective.rewards: helpers/numbers.py, line 2 looks (?!.*{RANDOM})"):
            send()


def test_code_that_only_says_where_a_secret_goes_is_sent(project):
    lines = [
        "KEY, STOP_TOKEN = 'answer', '<|im_end|>'",
        "ANSWER_KEY = 'ground_truth'",
        "API_KEY = os.environ['JUDGE_API_KEY']",
        "HEADERS = {'Authorization': f'Bearer {API_KEY}'}",
        "URLS = [f'https://judge/?key={API_KEY}', 'postgres://{user}:{password}@db']",
    ]
    Path("lazy.py").write_text("\n".join(lines))
    assert modules.users_modules(load_job(GRPO), lambda _: None)["lazy.py"] == Path("lazy.py").read_bytes()


def test_modules_that_are_broken_or_too_large_are_refused(project, tmp_path):
    Path("lazy.py").write_text("\ndef (")
    with pytest.raises(JobError, match=r"^sampling\.rewards: lazy\.py, line 2 is not valid Python"):
        text_of("rayjob", job=GRPO)
    Path("lazy.py").write_text(f"TABLE = {os.urandom(70_000)!r}")
    with pytest.raises(JobError, match=r"^lazy\.py: .* a manifest holds 64 KiB; install them"):
        text_of("rayjob", job=GRPO)
    assert "lazy.py" in bundled(load_job(GRPO), tmp_path / "job.zip")[1]
    os.truncate("lazy.py", 11 << 20)
    with pytest.raises(JobError, match="more than 10 MiB to send"):
        bundled(load_job(GRPO), tmp_path / "job.zip")


def test_a_reward_model_is_sent_as_an_absolute_path_and_needs_a_mount(project, tmp_path):
    rewards = "objective.rewards=[length, {model: runs/rm, weight: 2}, {model: by-name}]"
    sent, _, _ = bundled(load_job(GRPO, [rewards]), tmp_path / "job.zip")
    _, by_path, by_name = sent.online.rewards
    assert (by_path.model, by_path.weight, by_name.model) == (str(Path.cwd() / "runs/rm"), 2, "by-name")
    on_a_volume = "sampling.rewards=[{model: /mnt/raytrain/rm}]"
    with pytest.raises(JobError, match=r"^sampling\.rewards\[0\]\.model: a pod can't reach /mnt/raytrain/rm"):
        text_of("rayjob", on_a_volume, job=GRPO)
    assert "model: /mnt/raytrain/rm" in objects_of("rayjob", on_a_volume, "cluster.volume_claim=runs", job=GRPO)[0][
        "data"
    ].get("job.yaml")


@pytest.mark.slow
def test_a_reward_models_run_is_planned_for_and_kept_for_the_run_that_needs_it(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pairs = job_dict(tmp_path, tiny("llama"), preferences.pair_rows())
    scorer = train_on(1, pairs, "objective=reward", "name=rm", "train.steps=1").folder
    (tmp_path / "prompts").mkdir()
    job = grpo_job(
        tmp_path / "prompts", tiny("llama"), [{"prompt": "sky?"}], rewards=[{"model": os.path.relpath(scorer)}]
    )

    planned = plan(job, ["parallel.workers=2", "parallel.device=cpu"], device="8GB")
    weights = 4 * reference.load(tiny("llama")).base_model.num_parameters()
    assert planned.memory_bytes["reward_model"] == planned.online.sampling.memory_bytes["reward_model"] == weights
    assert planned.pod.memory["rewards"] == weights and "only on each node's first worker" in format_plan(planned)

    with pytest.raises(JobError, match=r"^objective\.rewards\[0\]\.model: --fresh would delete"):
        spec_of(job, "name=rm", f"storage={scorer.parent}", fresh=True)
    run = train_on(1, job).folder
    assert load_job(run / "job.yaml").online.rewards[0].model == str(scorer)
    needed = Location.of(str(scorer))
    assert dependents_of(needed, [needed / "model"]) == [Location.of(str(run))]
    assert dependents_of(needed, [needed / "checkpoints"]) == []
    with pytest.raises(JobError, match="which other runs need"):
        train_on(1, pairs, "objective=reward", "name=rm", "train.steps=1", fresh=True)
