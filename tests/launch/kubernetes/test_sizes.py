"""Pods are sized from the job's plan."""

import re

import pytest
import yaml
from kubernetes.utils import parse_quantity

from raytrain_app import JobError, load_job
from raytrain_app.launch.kubernetes import manifest
from raytrain_app.planning.display import format_plan
from raytrain_app.prepare.plan import make_plan
from tests.launch.kubernetes.jobs import JOB
from tests.launch.kubernetes.planned import stored_llama, training_pods

GIB = 1 << 30


@pytest.fixture
def small(tmp_path):
    """Llama 3 8B with one block: 1.27 billion parameters, on two pods of one GPU."""
    job = stored_llama(tmp_path, "8B")
    overrides = ["model.config={num_hidden_layers: 1}", "parallel.workers=2", "cluster.workers_per_node=1"]
    return load_job(job, [*overrides, "parallel.offload=true"])


def plan(job, overrides=(), device=None):
    """As a manifest makes it, without reading the remote data."""
    return make_plan(load_job(job, overrides), device)


def made(job, *overrides, kind="rayjob"):
    """Returns the manifest, and all that the command says besides."""
    said = []
    text = manifest(load_job(job, overrides), kind, said.append)
    return text, "\n".join(notice.text for notice in said)


@pytest.mark.parametrize(
    ("kind", "override", "message"),
    [
        ("rayjob", "cluster.memory=24Gi", r"cluster.memory: 24Gi is too small .* needs \d+Gi \(workers [\d.]+ GiB, "),
        ("rayjob", "cluster.disk=10G", r"cluster.disk: 10G is too small .* needs 10Gi \(base model 2.4 GiB, "),
        ("rayjob", "cluster.worker_patch={spec: {containers: [{resources: {limits: {memory: 2e10}}}]}}", "too small"),
        (
            "trainjob",
            "cluster.worker_patch={spec: {containers: [{resources: {limits: {ephemeral-storage: 9Gi}}}]}}",
            "cluster.worker_patch, ephemeral-storage: 9Gi is too small",
        ),
    ],
)
def test_a_size_that_is_set_and_too_small_is_refused(small, kind, override, message):
    with pytest.raises(JobError, match=message):
        made(small, override, kind=kind)


def test_the_size_that_a_refusal_names_is_kept_and_a_short_grace_is_only_warned_of(small):
    with pytest.raises(JobError) as caught:
        made(small, "cluster.memory=1Gi")
    memory = re.search(r"needs (\w+)", str(caught.value))[1]
    text, said = made(small, f"cluster.memory={memory}", "cluster.disk=10Gi", "cluster.grace=100")
    (spec,) = training_pods(list(yaml.safe_load_all(text)))
    requests = spec["containers"][0]["resources"]["requests"]
    assert (requests["memory"], requests["ephemeral-storage"]) == (memory, "10Gi")
    assert spec["terminationGracePeriodSeconds"] == 100
    assert "cluster.grace is 100 s, and stopping may take 213 s" in said


def test_the_gpu_and_the_model_cache_feed_the_plan(small):
    assert plan(small, ["cluster.gpu=NVIDIA-A100-SXM4-40GB"]).device == "A100-40GB"
    assert plan(small, ["cluster.gpu=NVIDIA-H200"], device="L4").device == "L4"
    cached = ["cluster.volume_claim=runs", "cluster.model_cache=/mnt/raytrain/cache", "cluster.gpu=NVIDIA-Z9"]
    unknown = plan(small, cached)
    assert unknown.fits is None and unknown.pod.disk_bytes == 5 * GIB
    on_the_gpu = "parallel.offload=false", "parallel.shard=none"  # 16 bytes for each of 1.27 billion parameters
    assert "does not fit cluster.gpu" in made(small, *on_the_gpu, "cluster.gpu=NVIDIA-L4")[1]
    assert "Warning" not in made(small, *on_the_gpu, "cluster.gpu=NVIDIA-H200")[1]


def test_a_pipeline_that_trains_in_place_has_memory_for_all_its_workers(small):
    text, _ = made(small, "cluster.workers_per_node=auto", "cluster.pipeline.train=in_place", kind="pipeline")
    resources = next(yaml.safe_load_all(text))["deploymentSpec"]["executors"]["exec-train"]["container"]["resources"]
    assert (
        parse_quantity(resources["resourceMemoryLimit"]) > plan(small, ["cluster.workers_per_node=2"]).pod.memory_bytes
    )


def test_the_plan_shows_a_pods_needs_and_counts_only_its_own_disk(small):
    shown = format_plan(plan(small, device="H100"))
    assert "Needs of a pod or node with 1 worker" in shown and re.search(
        r"It fits .* also has .* GiB of CPU memory", shown
    )
    moved = ["cluster.volume_claim=runs", "cluster.env.XDG_CACHE_HOME=/mnt/raytrain/cache"]
    assert plan(small, moved).pod.disk_bytes == 5 * GIB


def test_cpu_workers_may_have_less_memory_than_their_fastest_setting_takes(small):
    on_cpus = load_job(small, ["parallel={workers: 2, device: cpu}", "data.max_length=256", "model.lora={}"])
    on_cpus = load_job(on_cpus, ["train.precision=fp32", "model.config={num_hidden_layers: 2, vocab_size: 1000}"])
    fastest, smallest = (plan(on_cpus, device=device).pod.memory_bytes for device in ("1TiB", "1MiB"))
    assert smallest + 100e6 < fastest
    assert made(on_cpus, f"cluster.memory={(smallest >> 20) + 10}Mi")
    with pytest.raises(JobError, match="too small"):
        made(on_cpus, f"cluster.memory={int(0.98 * smallest) >> 20}Mi")


def test_without_the_models_config_the_manifest_says_which_sizes_are_guesses():
    text, said = made(
        JOB,
        "model.path=/opt/no/model",
        "data.train=/opt/no/rows",
        "cluster.image_paths=[/opt/no]",
        "cluster.memory=1Gi",
    )
    assert text.startswith("# Guessed") and text.partition("\n")[0].endswith(": cluster.disk, cluster.grace.")
    assert "/opt/no/model is not a folder" in said and "these are guesses: cluster.disk, cluster.grace." in said


@pytest.mark.slow
@pytest.mark.parametrize("name", ["elastic-spot", "llama3-8b-context"])
def test_the_ready_jobs_for_llama_set_sizes_that_are_enough(name, tmp_path, pytestconfig):
    model = stored_llama(tmp_path, "8B")["model"]["path"]
    job = pytestconfig.rootpath / f"kuberay/jobs/{name}.yaml"
    in_the_image = f"model.path={model}", f"data.train={tmp_path}/absent.jsonl", f"cluster.image_paths=[{tmp_path}]"
    assert "Warning" not in made(job, *in_the_image)[1]
