"""The transform that holds QLoRA's frozen layers in 4 bits."""

from raytrain_app.config.schema.job import Job
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.transforms.base import Build, Purpose, Transform
from raytrain_app.model.transforms.quantization.choice import quantize_layers, quantized_weights, scale_dtype_of
from raytrain_app.model.transforms.quantization.requantizing import quantized_base_note


class Quantize(Transform):
    """An export reads its frozen weights from the base's files, so it needs none of this."""

    purposes = Purpose.SHARDED | Purpose.WHOLE | Purpose.PLAN

    def notes(self, job: Job, source: ModelSource) -> list[str]:
        note = quantized_base_note(source, is_qlora=bool(job.model.quantize))
        return [note] if note else []

    def apply(self, build: Build) -> None:
        weights = quantized_weights(build.layers_in_4_bits)
        build.weights_in_4_bits = [(layer, name.rpartition(".")[2]) for name, layer in weights.items()]
        if build.purpose != Purpose.PLAN:  # in a dry run, plain layers save the same activations
            quantize_layers(build.layers_in_4_bits.values(), scale_dtype_of(build.source), build.dtype)
