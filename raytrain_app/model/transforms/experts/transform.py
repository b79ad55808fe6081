"""The transform that divides a mixture's experts among the ranks of an expert group.

A rank's share is an ordinary FSDP parameter on a mesh of its own, so FSDP needs no special case. Only checkpoints and
exports see the share as part of one tensor.
"""

import math

from transformers import PreTrainedModel

from raytrain_app.config.schema.job import Job
from raytrain_app.errors import JobError, either
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.transforms.base import Build, Purpose, Transform
from raytrain_app.model.transforms.experts import divisible_experts, fused_experts, has_experts
from raytrain_app.model.transforms.experts.forward import keep_share
from raytrain_app.model.transforms.experts.group import ExpertGroup
from raytrain_app.model.transforms.experts.verification import why_not_balanced


class DivideExperts(Transform):
    purposes = Purpose.SHARDED

    def check(self, job: Job, source: ModelSource, model: PreTrainedModel) -> None:
        _check_expert_groups(job.parallel.experts, model)
        if not job.train.balancing_loss:
            return
        fault = why_not_balanced(source.config(), source.trust_remote_code)
        if fault:
            raise JobError(f"train.balancing_loss: {fault}; use 0.")

    def notes(self, job: Job, source: ModelSource) -> list[str]:
        if not job.model.lora or job.model.lora.experts or not has_experts(source.config()):
            return []
        left = "neither adapted nor quantised" if job.model.quantize else "not adapted"
        return [f"Fused experts are {left}, unless you set model.lora.experts: true."]

    def apply(self, build: Build) -> None:
        assert build.sharding
        mesh = build.sharding.mesh
        divided = divisible_experts(build.model, mesh.layout.experts)
        for experts in divided:
            experts.group = ExpertGroup.of(mesh)
            experts.varies_by_pack = True  # in the sizes of its all-to-all, so its block is not compiled
            keep_share(experts)
        build.divided += divided


def _check_expert_groups(size: int, model: PreTrainedModel) -> None:
    if size == 1:
        return
    counts = [experts.num_experts for experts in fused_experts(model).values()]
    if not counts:
        raise JobError("parallel.experts: this model has no fused experts to divide; use 1.")
    count = math.gcd(*counts)
    if count % size:
        divisors = either(n for n in range(1, count + 1) if count % n == 0)
        raise JobError(f"parallel.experts: {size} does not divide this model's {count} experts; use {divisors}.")
