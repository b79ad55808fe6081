"""Estimates how long a run's steps take, from their arithmetic and the devices' speed."""

from statistics import fmean

import torch

from raytrain_app.config.resolved import Execution
from raytrain_app.config.schema.job import Job
from raytrain_app.model.load.base import DTYPES
from raytrain_app.planning.devices import Device, peak_flops, rated_flops_of
from raytrain_app.planning.estimates.footprint import Footprint
from raytrain_app.planning.plan import OnlineStep
from raytrain_app.planning.workload import Workload

# The share of the peak that a run is taken to reach. docs/planning.md says where each comes from.
_UTILISATION = {"cpu": 0.3, "cuda": 0.35, "xla": 0.35}
# A decoding pass reads all the weights for a few tokens, which takes about as long as computing this many more.
_TOKENS_PER_DECODING_PASS = {"cpu": 16, "cuda": 300}


def estimate_seconds(
    job: Job,
    execution: Execution,
    model: Footprint,
    workload: Workload,
    device: Device | None,
    devices: int,
    online: OnlineStep | None = None,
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
    extra = "Start-up, evaluation and saving are extra."
    decoding = 0.0  # the FLOPs that would take as long as the decoding passes wait for their weights
    if online:
        forward = fmean(model.forward_flops(step, share) for step in workload.first_steps)
        flops = online.updates * flops + online.has_reference * forward
        sampling = 0.0
        if online.sampling:
            example = workload.first_steps[0][0]
            per_token = model.forward_flops([example]) / example.tokens
            decoding = devices * online.decoding_passes * _TOKENS_PER_DECODING_PASS[kind] * per_token
            flops += forward
            sampling = forward + decoding
        extra = _online_basis(online, sampling / (flops + decoding))
    seconds = workload.steps * (flops + decoding) / (_UTILISATION[kind] * peak)
    if job.objective_settings.uses_reference:
        forward = fmean(model.forward_flops(step, share) for step in workload.first_steps)
        epochs = job.train.epochs if job.train.steps is None else 1
        passes = 1 / max(1, epochs) + model.extra_passes  # rows are scored once, and each step's KL examples are new
        seconds *= 1 + passes * forward / flops
        extra = f"The reference's pass is included. {extra}"
    amount = f"{flops / 1e12:,.0f}" if flops >= 1e14 else f"{flops / 1e12:.3g}"
    basis = f"That is {amount} TFLOP a step, at an assumed {_UTILISATION[kind]:.0%} of {speed}. {extra}"
    return seconds, basis


def _online_basis(online: OnlineStep, share_of_sampling: float) -> str:
    sentences = ["Every reply is taken to reach its limit, and to be trained on."]
    if online.sampling:
        sentences.append(f"Sampling takes {share_of_sampling:.0%} of the time.")
    else:
        sentences.append("The server's sampling is extra.")
    if online.has_reference:
        sentences.append("The reference's pass is included.")
    return " ".join([*sentences, "Rewards, tools, start-up, evaluation and saving are extra."])
