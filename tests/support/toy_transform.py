"""A whole transform in one file: it freezes every MLP's last matrix."""

from unittest.mock import patch

from raytrain_app.model import transforms
from raytrain_app.model.transforms.base import Transform


class FreezeDownProjections(Transform):
    def notes(self, job, source):
        return ["The down projections are frozen."]

    def apply(self, build):
        for name, parameter in build.model.named_parameters():
            if "down_proj" in name:
                parameter.requires_grad = False


def registered():
    adapt, *later = transforms.TRANSFORMS
    return [patch.object(transforms, "TRANSFORMS", [adapt, f"{__name__}:FreezeDownProjections", *later])]
