"""The changes that are made to a model before it trains, in one order that loading, planning and exporting follow."""

from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raytrain_app.model.transforms.base import Build, Transform

# These are import paths, since the transforms use the rest of this package.
TRANSFORMS = [
    "raytrain_app.model.transforms.tuning.transform:Adapt",
    "raytrain_app.model.transforms.sharding:AddLoss",
    "raytrain_app.model.transforms.quantization.transform:Quantize",
    "raytrain_app.model.transforms.experts.transform:DivideExperts",
    "raytrain_app.model.transforms.sharding:Compile",
    "raytrain_app.model.transforms.sharding:RecomputeBlocks",
    "raytrain_app.model.transforms.sharding:ShardModel",
]


def transforms() -> list["Transform"]:
    return list(map(_transform_at, TRANSFORMS))


def transformed(build: "Build") -> "Build":
    """Applies each transform that serves the build's purpose, in place."""
    for transform in transforms():
        if build.purpose in transform.purposes:
            transform.apply(build)
    return build


@cache
def _transform_at(path: str) -> "Transform":
    return resolve_name(path)()
