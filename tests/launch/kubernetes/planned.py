"""Llama 3's plans, and the manifests that follow from them."""

import json
import tempfile
from pathlib import Path
from unittest.mock import patch

from raytrain_app import load_job
from raytrain_app.launch.kubernetes import KINDS, manifest
from raytrain_app.prepare import plan as planning
from tests.launch.kubernetes.jobs import pod_templates
from tests.planning.llamas import llama_job


def stored_llama(folder, size):
    """A job on 16 GPUs whose model is behind a URI, so that each pod copies the weights, which are in bf16."""
    job = llama_job(folder, size)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    return job | {
        "storage": "s3://bucket/runs",
        "model": {"path": folder.as_uri()},
        "parallel": {"workers": 16, "device": "cuda"},
        "cluster": {"image": "raytrain", "image_paths": [str(folder)]},
    }


def training_pods(objects):
    specs = [template["spec"] for template in pod_templates(objects)]
    return [spec for spec in specs if spec["containers"][0]["name"] not in ("ray-head", "ray-job-submitter")]


def planned_manifests(size, method, offload):
    """Returns the plan, and each kind's manifest. Planning takes seconds, so the kinds share one real plan."""
    real, plans = planning.make_plan, {}

    def remembered(job, device):
        key = (job.model_dump_json(), device)
        if key not in plans:
            plans[key] = real(job, device)
        return plans[key]

    with tempfile.TemporaryDirectory() as folder:
        overrides = [f"parallel.offload={offload}", *["model.lora={}"] * (method == "lora")]
        job = load_job(stored_llama(Path(folder), size), overrides)
        with patch.object(planning, "make_plan", remembered):
            texts = {kind: manifest(job, kind, lambda _: None) for kind in KINDS}
        return real(job, None), texts
