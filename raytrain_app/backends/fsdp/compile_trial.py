"""The start-up comparison of compiled code with eager, on the run's own model and first micro-batch."""

import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from raytrain_app.backends.fsdp.engine import FsdpEngine
from raytrain_app.data.examples import Example
from raytrain_app.errors import JobError, first_line
from raytrain_app.objectives.base import Objective
from raytrain_app.objectives.outputs import OfOutputs
from raytrain_app.parallel.mesh import all_gather_objects
from raytrain_app.parallel.sharding import local_shard

# Relative tolerances of the loss and of the whole gradient. In half precision a fused kernel rounds less often than
# eager code, which moves a deep model's gradient by several percent.
_TOLERANCES = {"fp32": (1e-4, 1e-3), "bf16": (2e-2, 0.2), "fp16": (1e-2, 0.1)}
_FP16_SCALE = 256
_SECONDS_TO_MEET = 20  # for which a rank whose pass has failed waits for the others to end theirs


def compile_fault(engine: FsdpEngine, objective: Objective[Any], examples: Sequence[Example]) -> str | None:
    """Returns why the compiled model can't be trusted, after which it may be unusable. This is a collective."""
    assert engine.compiler
    precision = engine.execution.precision
    targets = sum(example.targets for example in examples)
    loss_scale = (_FP16_SCALE if precision == "fp16" else 1) / targets
    loss_of = partial(objective.trial_loss, scale=loss_scale)
    loss, gradients = _forward_backward(replace(engine, compiler=None), examples, loss_of)
    meeting = dist.new_group(backend="gloo")  # the other groups may be left in the middle of a collective
    try:
        compiled_loss, compiled_gradients = _forward_backward(engine, examples, loss_of)
    except Exception as failure:  # whatever generated code raises
        faults = _faults_after_a_crash(first_line(failure), meeting)
    else:
        faults = all_gather_objects(engine.compiler.fault, meeting)
    fault = next(filter(None, faults), None)
    if fault:
        return fault

    errors = (compiled - eager for compiled, eager in zip(compiled_gradients, gradients, strict=True))
    squares = [sum(float(tensor.norm()) ** 2 for tensor in tensors) for tensors in (errors, gradients)]
    by_rank = engine.mesh.gather(compiled_loss, loss, *squares)
    compiled_loss, loss, squared_error, squared_norm = by_rank.sum(0).tolist()
    if not math.isfinite(loss + squared_norm):  # there is nothing to compare with, and the step will say so
        return None
    loss_tolerance, gradient_tolerance = _TOLERANCES[precision]
    if not abs(compiled_loss - loss) <= loss_tolerance * loss:
        return f"its loss is {abs(compiled_loss / loss - 1):.2%} from eager's"
    if not squared_error <= gradient_tolerance**2 * squared_norm:
        return f"its gradient is {math.sqrt(squared_error / squared_norm):.2%} from eager's"
    return None


def _faults_after_a_crash(fault: str, meeting: dist.ProcessGroup) -> list[str | None]:
    """Returns every rank's fault. Raises if some rank is still in its pass, where it would wait for this one."""
    meeting.set_timeout(timedelta(seconds=_SECONDS_TO_MEET))
    try:
        return all_gather_objects(fault, meeting)
    except RuntimeError:
        raise JobError(
            f"train.compile: compiled code failed on rank {dist.get_rank()}, and not on all ranks ({fault}); "
            "run the same command with train.compile=false."
        ) from None


def _forward_backward(
    engine: FsdpEngine, examples: Sequence[Example], loss_of: OfOutputs
) -> tuple[float, list[torch.Tensor]]:
    """Returns the loss and takes the gradients off the model. Two sets fit, as the optimizer has no state yet."""
    torch.manual_seed(0)
    loss = engine.forward_backward(engine.micro_batches(examples)[0], loss_of, is_last=True)
    gradients = [local_shard(parameter.grad) for parameter in engine.model.parameters() if parameter.grad is not None]
    engine.model.zero_grad()
    return loss.item(), gradients
