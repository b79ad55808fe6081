import yaml

from raytrain_app import load_job
from raytrain_app.launch.kubernetes import manifest

JOB = {
    "name": "notes",
    "storage": "s3://bucket/runs",
    "model": {"path": "org/model"},
    "data": {"train": "s3://bucket/train.jsonl"},
    "parallel": {"workers": 4},
    "cluster": {"image": "team/raytrain:1", "workers_per_node": 2},
}
OBJECT_KINDS = ["rayjob", "raycluster", "pytorchjob", "trainjob"]
SERVER = [
    "objective=grpo",
    "sampling={server: 'http://vllm:9000', server_folder: /mnt/raytrain/weights}",
    "cluster.volume_claim=runs",
    "cluster.server={gpus: 2}",
]
AWKWARD = "a 'b' \"c\" $(touch x) $(HOME) $$ `d` ${E} && {{$.f}} \\n\n  g: h\n---\n\u2028\x85é #"


def text_of(kind, *overrides, job=JOB):
    """Reads no model, so the sizes that the job leaves to `auto` are guesses."""
    return manifest(load_job(job, overrides), kind, lambda _: None, planned=False)


def objects_of(kind, *overrides, job=JOB):
    return list(yaml.safe_load_all(text_of(kind, *overrides, job=job)))


def pod_templates(value):
    if isinstance(value, dict) and "containers" in value.get("spec", {}):
        return [value]
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [template for each in inside for template in pod_templates(each)]
