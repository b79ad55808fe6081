"""Estimates how long a run's steps take, from their arithmetic and the devices' speed."""

from statistics import fmean

import torch

from raytrain_app.config.resolved import Execution
from raytrain_app.config.schema.job import Job
from raytrain_app.model.load.base import DTYPES
from raytrain_app.planning.devices import Device, peak_flops, rated_flops_of
from raytrain_app.planning.estimates.footprint import Footprint
from raytrain_app.planning.workload import Workload

# The share of the peak that a run is taken to reach. docs/planning.md says where each comes from.
_UTILISATION = {"cpu": 0.3, "cuda": 0.35, "xla": 0.35}


def estimate_seconds(
    job: Job, execution: Execution, model: Footprint, workload: Workload, device: Device | None, devices: int
) -> tuple[float | None, str]:
    """Returns the seconds that all steps take, or None, and a sentence that says what that rests on."""
    dtype = DTYPES[execution.precision]
    kind = execution.device
    if not workload.steps:
        return None, "The run's time is unknown, since its number of steps is."
    rated = rated_flops_of(device.name, dtype) if device and kind != "cpu" else None
    if kind == "cpu" and device and device.kind == "cpu":
        peak = peak_flops(torch.device("cpu"), dtype, torch.get_num_threads())
        speed = f"{peak / 1e9:,.0f} GFLOP/s, as measured on this machine"
    elif device and rated:
        peak = rated * devices
        speed = f"the {rated / 1e12:,.0f} TFLOP/s that each {device.name} is rated at"
    else:
        return None, "To estimate the run's time, add --device with a GPU's name."
    share = execution.share_prefixes and not workload.is_made_up
    flops = fmean(model.step_flops(step, share) for step in workload.first_steps)
    every = execution.recompute if isinstance(execution.recompute, int) else {"none": 0, "all": 1}[execution.recompute]
    if every:
        flops *= 1 + 1 / (3 * every)  # a recomputed layer runs its forward pass twice
    seconds = workload.steps * flops / (_UTILISATION[kind] * peak)
    extra = "Start-up, evaluation and saving are extra."
    if job.objective_settings.uses_reference:
        forward = fmean(model.forward_flops(step, share) for step in workload.first_steps)
        epochs = job.train.epochs if job.train.steps is None else 1
        passes = 1 / max(1, epochs) + model.extra_passes  # rows are scored once, and each step's KL examples are new
        seconds *= 1 + passes * forward / flops
        extra = f"The reference's pass is included. {extra}"
    basis = f"That is {flops / 1e12:,.3g} TFLOP a step, at an assumed {_UTILISATION[kind]:.0%} of {speed}. {extra}"
    return seconds, basis
