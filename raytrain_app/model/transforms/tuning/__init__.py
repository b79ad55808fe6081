"""Tuning methods. `method.py` has their protocol."""

from raytrain_app.config.schema.fields import Auto
from raytrain_app.config.schema.job import Job, JobT
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.transforms.tuning.full import FullTuning
from raytrain_app.model.transforms.tuning.method import TuningMethod


def tuning_method_for(job: Job, source: ModelSource) -> TuningMethod:
    # Imported here, since both use packages that import this package's other modules.
    from raytrain_app.model.transforms.quantization.qlora import QLora
    from raytrain_app.model.transforms.tuning.lora import Lora

    model = job.model
    if model.lora:
        method = QLora if model.quantize else Lora
        return method(model.lora, source, job.seed)
    return FullTuning(model.freeze, bool(model.add_tokens), model.vision == "frozen")


def with_train_tokens(job: JobT, tokens: Auto | list[str]) -> JobT:
    """Returns the job with this value of `model.lora.train_tokens`, if it has LoRA."""
    lora = job.model.lora
    return job.derived(model={"lora": dict(lora) | {"train_tokens": tokens}}) if lora else job
