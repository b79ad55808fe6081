"""`raytrain submit` and `ray job submit`."""

import json
import re
import shutil
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from raytrain_app import JobError, load_job, train
from raytrain_app.launch.submit import bundle
from raytrain_app.launch.submit.dependencies import installing_dependencies
from tests.launch.kubernetes.jobs import AWKWARD
from tests.support import reference, storage
from tests.support.cluster import RAY, workers_of
from tests.support.commands import COMMAND, free_port, raytrain, write_job
from tests.support.faults import kept_steps
from tests.support.hosts import PACKAGE
from tests.support.jobs import read_lines, spec_of, token_rows, train_on, write_rows


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder with much that should stay behind, and data that git ignores."""
    for name in (".git/objects/pack", "runs/old/model.safetensors", ".env", "data/README.md", "data/.hidden.jsonl"):
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text("stays behind")
    (tmp_path / "project/.gitignore").write_text("/data/\n/runs/\n")
    monkeypatch.chdir(tmp_path / "project")
    write_rows(Path("data/b [$(x)].jsonl"), token_rows()[3:])
    write_rows(Path("data/a.jsonl"), token_rows()[:3])
    return tmp_path / "project"


def bundled(job, target, *overrides):
    bundle.write_bundle(load_job(job, overrides), target.with_suffix(".zip"), lambda _: None)
    with zipfile.ZipFile(target.with_suffix(".zip")) as sent:
        sent.extractall(target)
        return sent.namelist()


def test_the_bundle_has_the_package_the_job_and_its_data_and_gives_the_same_run(
    project, job_for, tmp_path, monkeypatch
):
    Path("chat.jinja").write_text("{{ messages }}")
    job, overrides = (
        job_for("llama"),
        ["data.train=data", "data.eval=[data/b*, data/a.jsonl]", "data.chat_template=chat.jinja"],
    )
    here, names = spec_of(job, *overrides), bundled(job, tmp_path / "sent", *overrides)
    others = [name for name in names if not name.startswith("raytrain_app/")]
    assert len(others) == 5 and not any("stays behind" in (tmp_path / "sent" / name).read_text() for name in others)
    package = {path for path in PACKAGE.rglob("*") if path.is_file() and path.suffix not in (".pyc", ".typed")}
    assert {PACKAGE.parent / name for name in names if name not in others} == package
    monkeypatch.chdir(tmp_path / "sent")
    shutil.rmtree(project)
    there = spec_of("job.yaml")
    assert there.record.content == here.record.content and there.folder.path == here.folder.path


def test_the_bundle_keeps_a_slice_and_has_the_module_of_a_metric(project, job_for, tmp_path, monkeypatch):
    Path("scoring.py").write_text("def ours(predictions, rows): return 1")
    job = job_for("llama") | {"eval": {"metrics": ["scoring:ours"]}}
    overrides = ['data.train={path: data, split: "[1:3]"}', "data.eval=data/a.jsonl"]
    assert "scoring.py" in bundled(job, tmp_path / "sent", *overrides)
    monkeypatch.chdir(tmp_path / "sent")
    assert len(spec_of("job.yaml").train) == 2


def test_what_is_not_on_this_machine_is_left_for_the_cluster(project, job_for, tmp_path):
    sources = ["org/set", "s3://bucket/a.jsonl", "/no/such/*.csv", f"file://{project}/data"]
    job = job_for("llama") | {"data": {"train": sources, "system": AWKWARD}, "model": {"path": "./data"}}
    assert not any(name.startswith("data/") for name in bundled(job, tmp_path / "sent"))
    sent = load_job(tmp_path / "sent/job.yaml")
    assert [each.path for each in sent.data.train] == sources and sent.data.system == AWKWARD
    assert sent.model.path == str(project / "data")


def test_a_job_that_cannot_work_there_is_not_sent(project, job_for, tmp_path, monkeypatch):
    with Path("huge.jsonl").open("w") as file:
        file.write('{"text": "a"}\n' * 100_000)
        file.truncate(bundle.MAX_BYTES + 1)
    monkeypatch.setattr(bundle, "MAX_ZIPPED_BYTES", 1000)
    for override, message in {
        "storage=runs": "storage: runs would be inside the Ray job's working folder",
        "data.train=data/c.jsonl": "data.train: can't read",
        "data.train=huge.jsonl": "too much to send",
        "data.train=data": "too much to send",
    }.items():
        with pytest.raises(JobError, match=message):
            bundled(job_for("llama"), tmp_path / "sent", override)


def test_an_adapter_may_not_lose_its_base_with_the_working_folder(job_for, tmp_path):
    (base := tmp_path / "runtime_resources/working_dir_files/_ray_pkg_1/model").mkdir(parents=True)
    with pytest.raises(JobError, match=r"model\.path: .* without its base"):
        train(job_for("llama"), [f"model.path={base}", "model.lora={}", "export.merge=false"])


def test_install_asks_ray_for_the_dependencies_and_the_extras_that_the_job_uses(job_for):
    from ray.runtime_env import RuntimeEnv

    declared = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]
    extras = declared["optional-dependencies"]
    for overrides, more in (
        ([], []),
        (["objective={kind: grpo, rewards: [length, 'mine:reward']}"], []),
        (["objective={kind: grpo, rewards: [{function: number}]}"], extras["metrics"]),
        (["sampling.rewards=[rouge]"], extras["metrics"]),
        (["report.trackers=[mlflow]", "eval.metrics=[bleu]"], extras["mlflow"] + extras["metrics"]),
    ):
        runtime = RuntimeEnv(**installing_dependencies(load_job(job_for("llama"), overrides)))
        asked = {Requirement(line).name for line in runtime.pip_config()["packages"]}
        assert asked == {Requirement(line).name for line in declared["dependencies"] + extras["images"] + more}


@pytest.mark.slow
def test_a_wrong_address_is_named(job_for, tmp_path):
    job = write_job(tmp_path / "job.yaml", job_for("llama"))
    for address, code, message in (
        ("127.0.0.1:6379", 2, "not a Ray dashboard's URL"),
        ("http://me:hunter2@127.0.0.1:1", 2, "credentials"),
        (f"http://127.0.0.1:{free_port()}", 1, "no answer from Ray's Jobs API"),
    ):
        done = raytrain("submit", job, "--address", address)
        assert done.returncode == code and message in done.stderr and "hunter2" not in done.stderr


@pytest.mark.release
def test_both_commands_on_a_head_and_two_nodes_that_share_only_minio(network, project, job_for, tmp_path):
    auth = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": network.token}
    as_on_debian = ({"/etc/hosts": f"127.0.0.1 localhost\n127.0.1.1 host{number}\n"} for number in (1, 2, 3))
    head, *hosts = (network.add_host(files, has_raytrain=False) for files in as_on_debian)
    start = ["ray", "start", "--block"]
    # With no default route to find its address by, Ray would take the 127.0.1.1 of the head's name.
    as_head = ["--head", "--num-cpus=0", "--dashboard-host=0.0.0.0", f"--node-ip-address={head.ip}"]
    head.start([*start, *as_head], **auth).wait_for("will now block")
    nodes = [host.start([*start, f"--address={head.ip}:6379", "--num-cpus=2"], **auth) for host in hosts]
    address = f"--address=http://{head.ip}:8265"

    job, run = job_for("llama"), ["train.steps=4", "train.batch_size=3"]
    local = train_on(1, job, *run)
    job["model"]["path"], job["data"]["train"] = network.upload(job["model"]["path"], "model"), "data"
    write_job(project / "job.yaml", job | {"storage": network.uri("runs"), "parallel": {"workers": 4, "shard": "node"}})
    for node in nodes:
        node.wait_for("will now block")

    def submit(*arguments, token=network.token):
        command = [*COMMAND, "submit", "job.yaml", address, *run, *arguments]
        return network.run(command, RAY_AUTH_TOKEN=token, RAY_ADDRESS="http://127.0.0.1:9")

    def ray_job(*arguments):
        return network.run([RAY, "job", arguments[0], address, *arguments[1:]], **auth)

    def ray_job_submit(*overrides):
        entrypoint = ["python", "-m", "raytrain_app", "train", "job.yaml", *run, *overrides]
        return ["submit", "--working-dir", ".", "--", *entrypoint]

    done = submit("name=sent")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["model"] == network.uri("runs/sent/model")
    groups = re.search(r"Shard groups: \[0, 1\] on (host\d) \(\w+\); \[2, 3\] on (host\d) \(\w+\)\n", done.stderr)
    assert set(groups.groups()) == {host.name for host in hosts}
    said = done.stderr

    done = submit("--check", "parallel.workers=3", "parallel.shard=all", "data.train=missing.jsonl")
    assert done.returncode == 0 and "on 2 nodes" in done.stderr and "\nok     export" in done.stderr, done.stderr
    assert json.loads(done.stdout).keys() == {"submission_id"}

    done = submit(token="wrong")
    assert done.returncode == 1 and "set RAY_AUTH_TOKEN" in done.stderr
    done = submit("data.eval=/not/there.jsonl")
    assert done.returncode == 2 and "data.eval: can't read /not/there.jsonl" in done.stderr and "FAILED" in done.stderr
    detached = json.loads(submit("--detach", "data.eval=/not/there.jsonl").stdout)["submission_id"]

    shutil.copytree(PACKAGE, project / "raytrain_app")
    for overrides, message in (([], "leaves behind what .gitignore"), (["storage=runs"], "deleted with the job")):
        done = ray_job(*ray_job_submit(*overrides))
        assert done.returncode and "failed" in done.stdout and message in done.stdout
    (project / ".gitignore").write_text("runs/\n")
    command, *rest = ray_job_submit("name=plain", "train.steps=1000000", "parallel.workers=2")
    plain = network.start([*network.beside, RAY, "job", command, address, *rest], **auth, PYTHONUNBUFFERED="1")
    plain.wait_for("tokens/s")
    assert sum(len(workers_of(node.marked)) for node in nodes) == 2

    def states():
        listed = json.loads(network.run([*COMMAND, "runs", network.uri("runs"), "--json"]).stdout)
        return {each["name"]: each["state"] for each in listed}

    assert states() == {"plain": "running", "sent": "finished"}
    assert network.run([*COMMAND, "stop", network.uri("runs/plain")]).returncode == 0
    assert plain.process.wait(120) == 0 and "was stopped" in plain.said and "succeeded" not in plain.said
    assert states()["plain"] == "stopped"
    assert not [
        path
        for host in network.hosts
        for path in host.disk.glob("tmp/**/working_dir_files/*/*")
        if path.name in (".git", "runs")
    ]

    jobs = ray_job("list").stdout
    assert re.search(rf"submission_id='{detached}'.*?status=<JobStatus\.(\w+)", jobs)[1] == "FAILED"
    folder = network.download("runs")
    sent, stopped = (
        [line["loss"] for line in read_lines(folder / name / "metrics.jsonl")] for name in ("sent", "plain")
    )
    assert sent == pytest.approx(local.losses, rel=1e-5) and kept_steps(folder / "plain") == [len(stopped)]
    assert stopped[:4] == pytest.approx(local.losses[: len(stopped)], rel=1e-5)
    exported, expected = (reference.load(each / "model").state_dict() for each in (folder / "sent", local.folder))
    assert reference.distance(exported, expected) < 1e-4
    written = (said + jobs + plain.said).encode() + b"".join(
        path.read_bytes() for path in (*folder.glob("*/*.*"), *folder.glob("*/.attempts/*")) if path.is_file()
    )
    assert not any(secret.encode() in written for secret in (network.token, storage.KEYS["AWS_SECRET_ACCESS_KEY"]))
