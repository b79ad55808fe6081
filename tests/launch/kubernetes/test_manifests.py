import json
import re
import runpy
import subprocess
import sys

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from raytrain_app import JobError, load_job
from raytrain_app.config import yaml_text
from raytrain_app.launch.kubernetes import image, manifest
from tests.launch.kubernetes.jobs import AWKWARD, JOB, OBJECT_KINDS, objects_of, pod_templates, text_of
from tests.support.commands import write_job
from tests.support.operators import environment

AUTO = "cluster.workers_per_node=auto"
CLAIM = "cluster.volume_claim=runs"


def carried(objects):
    return load_job(yaml_text.parse(objects[0]["data"]["job.yaml"], "job.yaml"))


@pytest.mark.parametrize(
    ("overrides", "least", "most", "each"),
    [
        ([], 2, 2, 2),
        ([AUTO], 1, 1, 4),
        ([AUTO, "parallel.workers=32"], 4, 4, 8),
        ([AUTO, "parallel={workers: 12, context: 4}"], 3, 3, 4),
        ([AUTO, "parallel={workers: 32, context: 16}"], 4, 4, 8),
        ([AUTO, "parallel.workers=[2, 16]"], 1, 8, 2),
        (["parallel.workers=[3, 8]"], 2, 4, 2),
        (["parallel={workers: auto, context: 4}"], 2, 2, 2),
        ([AUTO, "parallel.workers=auto"], 1, 1, 1),
        ([AUTO, "parallel.workers=auto", "parallel.experts=16"], 2, 2, 8),
        ([AUTO, "parallel.workers=12", "parallel.experts=4"], 3, 3, 4),
    ],
)
def test_the_worker_group_fits_the_layout(overrides, least, most, each):
    objects = objects_of("rayjob", *overrides)
    cluster = objects[1]["spec"]["rayClusterSpec"]
    (group,) = cluster["workerGroupSpecs"]
    assert (group["minReplicas"], group["replicas"], group["maxReplicas"]) == (least, least, most)
    assert group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == str(each)
    assert cluster.get("enableInTreeAutoscaling", False) == (least < most)
    parallel = carried(objects).parallel
    assert parallel.device == "cuda" and (parallel.workers if least == most else parallel.workers[1]) == most * each


def test_a_cpu_node_offers_room_for_just_its_workers_which_share_all_its_cpus():
    objects = objects_of("raycluster", "parallel.device=cpu", "cluster.cpus=16")
    (group,) = objects[1]["spec"]["workerGroupSpecs"]
    assert group["rayStartParams"] == {"num-cpus": "2"} and carried(objects).parallel.threads == 8
    assert environment(group["template"]["spec"]["containers"][0])["RAYTRAIN_CPUS"] == "16"  # for a submitted job
    assert group["template"]["spec"]["containers"][0]["resources"]["limits"] == {"cpu": "16", "memory": "12Gi"}


@pytest.mark.parametrize("overrides", [[], ["cluster.queue=gpus", "parallel.workers=[2, 8]", "parallel.retries=0"]])
def test_a_rayjob_keeps_the_operators_rules(overrides):
    spec = objects_of("rayjob", *overrides)[1]["spec"]
    cluster = spec["rayClusterSpec"]
    assert spec["shutdownAfterJobFinishes"] and spec["backoffLimit"] == load_job(JOB, overrides).parallel.retries
    assert spec.get("preRunningDeadlineSeconds") == (None if overrides else 1500)
    assert cluster["authOptions"] == {"mode": "token"} and cluster["rayVersion"] == image.RAY_VERSION
    assert cluster["headGroupSpec"]["rayStartParams"] == {"num-cpus": "0", "num-gpus": "0"}
    for template in pod_templates(cluster):
        (container,) = template["spec"]["containers"]
        seconds = float(environment(container)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert 200 < seconds < template["spec"]["terminationGracePeriodSeconds"]
        assert not {"ports", "args"} & set(container)
        assert template["metadata"]["annotations"]["ray.io/overwrite-container-cmd"] == "true"


def test_a_rayjobs_pods_go_when_it_ends():
    assert objects_of("rayjob")[1]["spec"]["ttlSecondsAfterFinished"] == 0
    assert objects_of("rayjob", "cluster.ttl=600")[1]["spec"]["ttlSecondsAfterFinished"] == 600


def test_the_submitter_gives_up_on_a_lost_head_before_the_operator_does():
    """After 300 s without the head, the operator fails the job and does not retry it."""
    spec = objects_of("rayjob", "cluster.head_patch={spec: {affinity: {nodeAffinity: {}}}}")[1]["spec"]
    submitter = spec["submitterPodTemplate"]["spec"]
    probe, retries = submitter["containers"][0]["livenessProbe"], spec["submitterConfig"]["backoffLimit"]
    each = probe["periodSeconds"] * probe["failureThreshold"] + probe["timeoutSeconds"]
    back_off = sum(10 * 2**retry for retry in range(retries))
    assert (retries + 1) * (each + probe["terminationGracePeriodSeconds"]) + back_off < 240
    assert submitter["restartPolicy"] == "Never" and set(submitter["affinity"]) == {"nodeAffinity", "podAntiAffinity"}


@pytest.mark.parametrize("kind", OBJECT_KINDS)
def test_labels_reach_every_object_and_pod_and_autoscalers_leave_the_pods_alone(kind):
    patch = "cluster.job_patch={metadata: {annotations: {owner: me}}, spec: {managedBy: example.com/queue}}"
    objects = objects_of(kind, "cluster.labels={example.com/team: nlp, budget: 2026}", patch)
    for each in [*objects, *pod_templates(objects)]:
        assert each["metadata"]["labels"] == {"example.com/team": "nlp", "budget": "2026", "raytrain/run": "notes"}
    for template in pod_templates(objects):
        assert template["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] == "true"
        assert template["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"
    assert objects[-1]["metadata"]["annotations"] == {"owner": "me"}
    assert objects[-1]["spec"]["managedBy"] == "example.com/queue"


@pytest.mark.parametrize(("kind", "flag"), [("rayjob", "--batch-scheduler"), ("pytorchjob", "--gang-scheduler-name")])
def test_the_operators_flag_for_volcano_is_named(kind, flag):
    said = []
    manifest(load_job(JOB, ["cluster.queue=gpus", "cluster.scheduler=volcano"]), kind, said.append, planned=False)
    assert any(f"{flag}=volcano" in notice.text for notice in said)


@pytest.mark.parametrize("kind", OBJECT_KINDS)
def test_the_gpu_and_rdma_are_for_the_workers_and_the_priority_and_the_cache_for_all(kind):
    keys = ["cluster.gpu=NVIDIA-L4", "cluster.rdma={rdma/ib: 1}", "cluster.priority=urgent", "cluster.deadline=900"]
    objects = objects_of(kind, *keys, CLAIM, "cluster.model_cache=/mnt/raytrain/cache")
    for pod in (template["spec"] for template in pod_templates(objects)):
        (container,) = pod["containers"]
        trains = container["name"] not in ("ray-head", "ray-job-submitter")
        assert pod.get("nodeSelector") == ({"nvidia.com/gpu.product": "NVIDIA-L4"} if trains else None)
        assert [each.get("rdma/ib") for each in container["resources"].values()] == ["1" if trains else None] * 2
        assert pod["priorityClassName"] == "urgent"
        if container["name"] != "ray-job-submitter":
            assert environment(container)["XDG_CACHE_HOME"] == "/mnt/raytrain/cache"
    spec = objects[-1]["spec"]
    assert spec.get("runPolicy", spec).get("activeDeadlineSeconds") == (None if kind == "raycluster" else 900)


@pytest.mark.parametrize(("kind", "field"), [("rayjob", "ray.io/priority-class-name"), ("pytorchjob", "priorityClass")])
def test_volcano_is_told_the_priority(kind, field):
    keys = "cluster.queue=gpus", "cluster.priority=urgent"
    assert f"{field}: urgent" in text_of(kind, *keys, "cluster.scheduler=volcano")
    assert f"{field}:" not in text_of(kind, *keys)


def test_names_become_distinct_labels():
    names = [
        "notes",
        "Notes",
        "notes_v1.2",
        "notes-v1-2",
        "7b",
        "_",
        "é",
        "a" * 47,
        "a" * 48,
        "a" * 49,
        "a" * 39 + "_" * 20,
    ]
    labels = [objects_of("rayjob", f"name={name}")[1]["metadata"]["name"] for name in names]
    assert labels[0] == "notes" and len(set(labels)) == len(names)
    assert all(re.fullmatch(r"[a-z]([a-z0-9-]{0,45}[a-z0-9])?", label) for label in labels)
    assert carried(objects_of("rayjob", "name=run")).name == "run"  # the default, and not the file's stem


@pytest.mark.parametrize("kind", OBJECT_KINDS)
def test_queues(kind):
    assert objects_of(kind, "cluster.queue=gpus")[-1]["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "gpus"
    volcano = text_of(kind, "cluster.queue=gpus", "cluster.scheduler=volcano")
    assert "kueue" not in volcano and re.search(r"(volcano.sh/queue-name|queue): gpus", volcano)
    assert "volcano" not in text_of(kind, "cluster.scheduler=volcano")


@pytest.mark.parametrize("kind", OBJECT_KINDS)
def test_users_text_stays_text_and_out_of_commands(kind):
    job = JOB | {"name": "a (b) c", "data": {"train": f"s3://bucket/{AWKWARD}", "system": AWKWARD, "prompt": AWKWARD}}
    job["cluster"] = JOB["cluster"] | {"env": {"HOME": "/x", "NOTE": AWKWARD}}
    objects = objects_of(kind, job=job)
    assert carried(objects).data == load_job(job).data and carried(objects).name == "a (b) c"
    containers = [template["spec"]["containers"][0] for template in pod_templates(objects)]
    assert {environment(each)["NOTE"] for each in containers if "env" in each} == {AWKWARD}
    commands = [objects[-1]["spec"].get("entrypoint", ""), *(" ".join(each.get("command", [])) for each in containers)]
    first = "env --block-signal=TERM python -m raytrain_app.launch.pod"
    train = "-m raytrain_app train /etc/raytrain/job.yaml"
    of_ray = {f"python {train}", f"{first}.ray_node head", f"{first}.ray_node worker"}
    assert set(commands) <= {"", *of_ray, f"{first}.torchrun_node torchrun {train}"}


@pytest.mark.slow
@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.text(
        st.sampled_from(" \t\n\r\x85\u2028\ufeff#:-'\"|>y0oe.1") | st.characters(exclude_categories=["Cs"]), min_size=1
    )
)
def test_any_text_comes_through_the_config_map(text):
    assert carried(objects_of("raycluster", job=JOB | {"data": JOB["data"] | {"system": text}})).data.system == text


def test_variables_keep_their_spelling(tmp_path):
    (tmp_path / "job.yaml").write_text(
        yaml.safe_dump(JOB | {"cluster": None}).replace(
            "cluster: null", "cluster: {image: i, env: {A: 1.10, B: 007, C: false}}"
        )
    )
    (container,) = pod_templates(objects_of("pytorchjob", "cluster.env.D=1e3", job=tmp_path / "job.yaml"))[0]["spec"][
        "containers"
    ]
    assert [environment(container)[name] for name in "ABCD"] == ["1.10", "007", "false", "1e3"]


def test_a_local_chat_template_is_written_in(tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages }}\n")
    assert (
        carried(objects_of("rayjob", f"data.chat_template={tmp_path}/chat.jinja")).data.chat_template
        == "{{ messages }}\n"
    )


@pytest.mark.parametrize("kind", [*OBJECT_KINDS, "pipeline"])
def test_secrets_go_by_reference(kind, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "in-the-environment")
    text = text_of(kind, "cluster.secrets={HF_TOKEN: my-hub/my-key}", "cluster.env.TOKENIZERS_PARALLELISM=false")
    assert "my-hub" in text and "my-key" in text and "in-the-environment" not in text


@pytest.mark.parametrize(
    "override",
    [
        "cluster.env={HF_TOKEN: hunter2}",
        "cluster.env.AWS_SECRET_ACCESS_KEY=hunter2",
        "cluster.env.HTTPS_PROXY=http://me:hunter2@proxy",
        "cluster.env.BLOB_ACCESS=sv=2024&sig=hunter2",
        "cluster.env=[HF_TOKEN=hunter2]",
        f"cluster.secrets={{HF_TOKEN: hf_hunter2{'a' * 30}}}",
        "cluster.secrets={KEY: hunter2+Z/Z}",
        "cluster.worker_patch={spec: {containers: [{env: [{name: WANDB_API_KEY, value: hunter2}]}]}}",
        "cluster.pipeline.publish=s3://me:hunter2@bucket/models",
        "storage=s3://me:hunter2@bucket/runs",
    ],
)
def test_a_secret_in_the_job_is_refused_and_not_repeated(override):
    with pytest.raises(JobError, match=rf"^{override.split('=')[0].split('.')[0]}") as caught:
        load_job(JOB, [override])
    assert "hunter2" not in str(caught.value)


def mounting(role, source, **mount):
    spec = {
        "volumes": [{"name": "v", **source}],
        "containers": [{"volumeMounts": [{"name": "v", "mountPath": "/v", **mount}]}],
    }
    return f"cluster.{role}_patch={json.dumps({'spec': spec})}"


NFS = {"nfs": {"server": "files", "path": "/"}}


@pytest.mark.parametrize(
    "overrides",
    [
        ["data.train=org/set", "data.eval={path: org/set, split: test}", "storage=gs://bucket/runs"],
        [CLAIM, "storage=/mnt/raytrain", "data.train=/mnt/raytrain/*.jsonl", "model.path=/mnt/raytrain/model"],
        ["cluster.image_paths=[/opt/x]", "data.train=/opt/x/a.jsonl", "model.path=/opt/x/model"],
        [mounting("head", NFS), mounting("worker", NFS), "storage=/v/runs"],
        [mounting("head", NFS, readOnly=True), "data.train=file:///v/a.jsonl"],
        ["storage=s3://bucket/runs?endpoint_override=minio.storage:9000"],
    ],
)
def test_what_pods_can_reach_is_kept_as_written(overrides):
    job, found = load_job(JOB, overrides), carried(objects_of("rayjob", *overrides))
    assert (found.storage, found.data, found.model) == (job.storage, job.data, job.model)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["cluster.image=null"], "cluster.image: missing"),
        (["cluster.image=a b"], "cluster.image: 'a b' is not valid"),
        (["cluster.namespace=My_Team"], "cluster.namespace: .* lower-case"),
        (["cluster.memory=64GB"], "cluster.memory: .* such as 64Gi"),
        (["cluster.gpu=H100"], "cluster.gpu: .* such as NVIDIA-H100-80GB-HBM3, .*kubectl get nodes"),
        (["cluster.gpu=Tesla-T4", "parallel.device=cpu"], "cluster.gpu: the job runs on cpu"),
        (["cluster.gpu_label=pool"], "cluster.gpu: missing"),
        (["cluster.rdma=rdma/ib"], "cluster.rdma: .* such as {rdma/ib: 1}"),
        (["cluster.rdma={ib: 1}"], "cluster.rdma: .* such as {rdma/ib: 1}"),
        (["cluster.deadline=0"], "cluster.deadline: .* from 1 up"),
        (["cluster.model_cache=/tmp/cache"], "cluster.model_cache: .* set cluster.volume_claim"),
        ([CLAIM, "cluster.model_cache=/mnt/raytrain/c", "cluster.env.HF_HOME=/x"], "cluster.env.HF_HOME: .* one out"),
        (["cluster.disk=1TB"], "cluster.disk: .* such as 64Gi"),
        (["cluster.labels={team: a b}"], "cluster.labels: .* such as {team: nlp}"),
        (["cluster.labels={a/b/c: d}"], "cluster.labels: .* such as {team: nlp}"),
        (["cluster.job_patch={backoffLimit: 1}"], "did you mean spec.backoffLimit"),
        (["cluster.job_patch={spec: null}"], "cluster.job_patch: .* a RayJob's shape"),
        (["cluster.job_patch={metadata: {name: other}}"], "set name or cluster.namespace"),
        (["cluster.job_patch={metadata: {annotations: {a: 1}}}"], "has 1; put it in quotes"),
        (["cluster.job_patch={spec: {entrypoint: ls}}"], "the command and the pod templates stay"),
        (["cluster.job_patch={spec: {rayClusterSpec: {workerGroupSpecs: []}}}"], "the pod templates stay"),
        (["cluster.worker_patch={spec: {containers: [{resources: {limits: {memory: lots}}}]}}"], "shape"),
        (["cluster.workers_per_node=3"], "cluster.workers_per_node: 3 does not divide 4 workers; use 1, 2 or 4"),
        (["storage=~/ray_results"], "storage: .* cluster.volume_claim"),
        (["storage=/mnt/raytrain/runs"], "storage: "),
        ([CLAIM, "storage=/mnt/raytrain/../runs"], "storage: "),
        ([CLAIM, "storage=/mnt/raytrain2"], "storage: "),
        (["cluster.image_paths=[/opt/x]", "storage=/opt/x/runs"], "storage: "),
        ([mounting("head", NFS), "storage=/v/runs"], "storage: "),
        ([mounting("head", NFS), mounting("worker", NFS, subPath="a"), "storage=/v/runs"], "storage: "),
        ([*(mounting(role, {"emptyDir": {}}) for role in ("head", "worker")), "storage=/v"], "storage: "),
        ([*(mounting(role, NFS, readOnly=True) for role in ("head", "worker")), "storage=/v"], "storage: "),
        (["storage=s3://bucket/runs?endpoint_override=localhost:9000"], "storage: .* the pod itself"),
        (["data.train=data/train.jsonl"], "data.train: a pod can't reach data/train.jsonl"),
        ([CLAIM, "data.eval=[s3://bucket/a.csv, /home/me/b.csv]"], "data.eval: a pod can't reach /home/me/b.csv"),
        (["data.chat_template=/no/such.jinja"], "data.chat_template: a pod can't reach"),
        (["model.path=./model"], "model.path: a pod can't reach"),
        ([mounting("head", NFS), "model.path=/v/model"], "model.path: a pod can't reach"),
        (["model.init_from=runs/earlier"], "model.init_from: a pod can't reach"),
        (["cluster.env.RAY_ADDRESS=x"], "cluster.env: RAY_ADDRESS is the operator's"),
        (["cluster.head_patch={nodeSelector: {a: b}}"], "did you mean spec.nodeSelector"),
        (["cluster.head_patch={spec: {containers: {env: 1}}}"], "cluster.head_patch: .* shape"),
        (["cluster.head_patch={spec: {nodeSelector: {a: 1}}}"], "has 1; put it in quotes"),
        (["cluster.head_patch={spec: {tolerations: [spot]}}"], "cluster.head_patch: .* shape"),
        (["cluster.head_patch={spec: {containers: [{volumeMounts: [{name: job}]}]}}"], "cluster.head_patch: .* shape"),
        ([CLAIM, "cluster.volume_path=/etc/raytrain"], "cluster.volume_path: the pods need"),
        (["cluster.env.AZURE_STORAGE_KEY=abc"], "looks like a secret"),
        (["cluster.head_patch={spec: null}"], "cluster.head_patch: .* shape"),
        (["cluster.worker_patch={metadata: {annotations: null}}"], "depends on the annotation ray.io/overwrite"),
        (["cluster.head_patch={spec: {restartPolicy: Always}}"], "restartPolicy"),
        (["cluster.head_patch={spec: {containers: [{args: [x]}]}}"], "keeps its own command"),
        (["cluster.head_patch={spec: {containers: [{name: main, env: []}]}}"], "main has no image"),
        (["cluster.head_patch={spec: {containers: [{volumeMounts: [{name: v, mountPath: /v}]}]}}"], "not a volume"),
    ],
)
def test_a_wrong_job_is_refused(overrides, message):
    with pytest.raises(JobError, match=message):
        text_of("rayjob", *overrides)


@pytest.mark.parametrize(
    ("kind", "overrides", "message"),
    [
        ("rayjobs", [], "did you mean rayjob"),
        ("pytorchjob", ["parallel.workers=[2, 4]"], "only Ray's kinds are elastic"),
        ("trainjob", ["cluster.env.PET_NNODES=2"], "PET_NNODES is the operator's"),
        ("trainjob", ["storage=runs"], "storage: "),
        ("pipeline", ["cluster.secrets=[s3]"], "needs each variable named"),
        ("pipeline", ["cluster.pipeline.train=in_place"], "one pod for all 4 workers"),
        ("pipeline", ["cluster.pipeline.publish=models"], "cluster.pipeline.publish: .* not on a volume"),
        ("pipeline", ["cluster.pipeline.publish=s3://bucket/runs/"], "where the run already is"),
    ],
)
def test_what_a_kind_cannot_do_is_refused(kind, overrides, message):
    with pytest.raises(JobError, match=message):
        text_of(kind, *overrides)


def test_a_patch_merges_into_its_own_role():
    ours = {"env": [{"name": "A", "value": "2"}], "resources": {"limits": {"memory": "1Gi", "rdma/ib": 1}}}
    patch = {"spec": {"securityContext": {"fsGroup": None}, "containers": [{"name": "side", "image": "i"}, ours]}}
    overrides = ["cluster.env={A: 1, B: 1}", f"cluster.worker_patch={json.dumps(patch)}"]
    head, worker = (template["spec"] for template in pod_templates(objects_of("raycluster", *overrides)))
    assert [each["name"] for each in worker["containers"]] == ["ray-worker", "side"]
    assert [environment(pod["containers"][0])[name] for pod in (head, worker) for name in "AB"] == list("1121")
    assert "fsGroup" in head["securityContext"] and "fsGroup" not in worker["securityContext"]
    assert worker["containers"][0]["resources"]["requests"] == {
        "cpu": "8",
        "memory": "1Gi",
        "nvidia.com/gpu": "2",
        "ephemeral-storage": "50Gi",
    }


@pytest.mark.parametrize(
    ("patch", "requests", "limits"),
    [
        ("limits: {nvidia.com/gpu: null, amd.com/gpu: 2}", "8 48Gi 50Gi", "8 48Gi 2"),
        ("limits: {cpu: null}", "8 48Gi 2 50Gi", "48Gi 2"),
        ("requests: {memory: 0.1Ti, cpu: 500m}", "500m 0.1Ti 2 50Gi", "8 0.1Ti 2"),
        ("limits: {ephemeral-storage: 9Gi}", "8 48Gi 2 9Gi", "8 48Gi 2 9Gi"),
    ],
)
def test_requests_and_limits_stay_valid_together(patch, requests, limits):
    override = f"cluster.worker_patch={{spec: {{containers: [{{resources: {{{patch}}}}}]}}}}"
    resources = pod_templates(objects_of("raycluster", override))[1]["spec"]["containers"][0]["resources"]
    assert [" ".join(map(str, resources[kind].values())) for kind in ("requests", "limits")] == [requests, limits]


def test_a_raycluster_leaves_the_data_to_submit_but_not_the_storage():
    assert objects_of("raycluster", "data.train=train.jsonl", "cluster.env.HF_HUB_DISABLE_IMPLICIT_TOKEN=1")
    with pytest.raises(JobError, match="storage: "):
        text_of("raycluster", "storage=runs")


def test_a_port_on_the_head_keeps_the_usual_ones_and_the_submitter_goes_with_the_head():
    patch = "{spec: {nodeSelector: {pool: steady}, containers: [{image: other, ports: [{containerPort: 6006}]}]}}"
    head, _, submitter = pod_templates(objects_of("rayjob", f"cluster.head_patch={patch}", "cluster.pull_secrets=[r]"))
    assert {port["containerPort"] for port in head["spec"]["containers"][0]["ports"]} == {6006, 6379, 8265, 10001}
    assert submitter["spec"]["nodeSelector"] == {"pool": "steady"}
    assert submitter["spec"]["containers"][0]["image"] == "other"
    assert submitter["spec"]["imagePullSecrets"] == [{"name": "r"}]


def test_the_command_needs_no_network_torch_or_ray(tmp_path):
    script = "import sys; sys.modules.update(ray=None, torch=None, kfp=None); from raytrain_app.cli.main import main; "
    script += "sys.addaudithook(lambda event, _: event.startswith('socket.') and sys.exit(event)); main()"
    command = [sys.executable, "-c", script, "manifest", write_job(tmp_path / "job.yaml", JOB)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == text_of("rayjob") and "2 pods of 2 GPUs" in done.stderr
    assert "these are guesses: cluster.memory, cluster.disk, cluster.grace" in done.stderr
    done = subprocess.run([*command, "--kind", "pipeline"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "") and "raytrain[pipelines]" in done.stderr


def test_the_ready_manifests_and_the_dockerfile_are_in_step(pytestconfig):
    root = pytestconfig.rootpath
    generated = runpy.run_path(str(root / "kuberay/generate.py"))["generated"]()
    assert {path: path.read_text() for path in generated} == generated, "run make kuberay"
    assert set(root.glob("kuberay/*.yaml")) < set(generated)
    assert not any("Guessed" in text for text in generated.values())
    tested = (root / "constraints.txt").read_text()
    assert f"\nray=={image.RAY_VERSION}\n" in tested and f"Python {image.PYTHON_VERSION}." in tested
    for job in map(load_job, root.glob("kuberay/jobs/*.yaml")):
        assert job.data.train.startswith("s3://") or (root / job.data.train.replace("/opt/raytrain", "jobs")).is_file()


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("index", ["", "http://wheels.test/a b"])
def test_the_image_takes_torch_from_the_given_index_on_either_device(pytestconfig, device, index):
    """Runs the Dockerfile's own line in a shell, with a `pip` that prints its arguments."""
    dockerfile = (pytestconfig.rootpath / "kuberay/Dockerfile").read_text().replace("\\\n", "")
    assert len(re.findall(r"(?m)^FROM ", dockerfile)) == 1  # a builder without BuildKit builds every stage
    (line,) = re.findall(r"(?m)^RUN (.*TORCH_INDEX.*)", dockerfile)
    script = f'pip() {{ printf "%s|" "$@"; }}; {line}'
    done = subprocess.run(["/bin/sh", "-c", script], env={"DEVICE": device, "TORCH_INDEX": index}, capture_output=True)
    assert done.returncode == (device == "cpu" and not index)
    assert (f"|torch|--index-url|{index}|".encode() in done.stdout) == bool(index)


@pytest.mark.parametrize("kind", ["rayjob", "pytorchjob", "trainjob"])
def test_a_check_runs_once_on_the_same_pods_under_its_own_name_and_needs_no_data(kind):
    job = load_job(JOB, ["data.train=only/on/this/machine.jsonl"])
    text = manifest(job, kind, lambda _: None, planned=False, check=True)
    checking, training = list(yaml.safe_load_all(text)), objects_of(kind)
    assert re.search(r"raytrain_app[\s-]+check[\s-]+/etc/raytrain/job.yaml", text)
    assert all(each["metadata"]["name"].startswith("notes-check") for each in checking)
    assert load_job(yaml.safe_load(checking[0]["data"]["job.yaml"])).parallel.retries == 0
    ours, theirs = (
        [pod["spec"]["containers"][0]["resources"] for pod in pod_templates(each)] for each in (checking, training)
    )
    assert ours == theirs
    with pytest.raises(JobError, match="--check: a pipeline has no one command"):
        manifest(job, "pipeline", lambda _: None, planned=False, check=True)


def test_torchruns_nodes_and_processes_add_up_to_the_workers():
    layout = ["parallel.workers=6", "cluster.workers_per_node=2"]
    pytorchjob, trainjob = (objects_of(kind, *layout)[-1]["spec"] for kind in ("pytorchjob", "trainjob"))
    nodes = sum(role["replicas"] for role in pytorchjob["pytorchReplicaSpecs"].values())
    assert (nodes, pytorchjob["nprocPerNode"]) == (3, "2")
    assert (trainjob["trainer"]["numNodes"], trainjob["trainer"]["numProcPerNode"]) == (3, 2)
