"""Tuning methods. `method.py` has their protocol."""

from raytrain_app.config.schema.job import Job
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.transforms.tuning.full import FullTuning
from raytrain_app.model.transforms.tuning.lora import Lora
from raytrain_app.model.transforms.tuning.method import TuningMethod


def tuning_method_for(job: Job, source: ModelSource) -> TuningMethod:
    model = job.model
    if model.lora:
        return Lora(model.lora, source, job.seed, bool(model.quantize))
    return FullTuning(model.freeze, bool(model.add_tokens), model.vision == "frozen")
