"""The transform that freezes parameters and adds adapters."""

from raytrain_app.model.transforms.base import Build, Transform


class Adapt(Transform):
    def apply(self, build: Build) -> None:
        build.layers_in_4_bits = build.method.layers_in_4_bits(build.model)  # by their names without adapters
        build.method.apply(build.model, build.dtype)
