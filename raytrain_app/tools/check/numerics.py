"""Checks of the attention kernels, and of a step's loss and gradients against the reference."""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping

import torch

from raytrain_app.backends import backend_for
from raytrain_app.data.examples import Example
from raytrain_app.model.load.base import DTYPES
from raytrain_app.model.transforms.experts.adapters import in_peft_layout
from raytrain_app.parallel.mesh import on_rank_zero
from raytrain_app.parallel.sharding import local_shard
from raytrain_app.tools.check import reference
from raytrain_app.tools.check.miniature import DISTINCT_ROWS
from raytrain_app.tools.check.results import Check
from raytrain_app.training.batches import StepBatch, batch_source_for
from raytrain_app.training.loop import accumulate_gradients
from raytrain_app.training.optim.step import Updater
from raytrain_app.training.worker import Worker

Tensors = Mapping[str, torch.Tensor]

VERSIONS_ADVICE = "Install the versions in raytrain's constraints.txt on every node, and check again."
TIMES_AUTOCAST = 4  # autocast keeps the residual stream in fp32, so its error grows more slowly with depth


def check_kernels(worker: Worker) -> Iterator[Check]:
    """Checks the device's fast kernels; every rank calls it. `check_step` covers the portable ones."""
    for name, fault in worker.engine.kernel_faults().items():
        advice = f"A run would use a slower kernel. {VERSIONS_ADVICE}"
        yield Check.of(f"{name} kernel", not fault, fault or "equals the portable code", advice)


def check_step(name: str, worker: Worker, advice: str) -> Check:
    """Compares a training step's loss and unclipped gradients with the reference. Every rank calls it."""
    mesh = worker.mesh
    trained = [name for name, each in worker.engine.model.named_parameters() if each.requires_grad]
    adapters = nonzero_adapters(worker, trained) if worker.job.model.lora else {}
    updater = Updater.of(worker)
    batch, distinct = _step_to_check(worker)
    scaled_loss = accumulate_gradients(worker, batch.examples, 1, updater.scale, batch.micro_batches)
    gradients = {name: worker.engine.gradient(name) / updater.scale for name in trained}
    gradients = in_peft_layout(worker.engine.model, gradients)
    update = updater.step(scaled_loss, learning_rate=0.0)

    def compare() -> Check:
        spec = worker.spec
        precision = worker.execution.precision
        model = reference.start_of(spec)
        if worker.job.model.lora:
            reference.add_adapters(model, worker.job.model.lora, adapters)
        for parameter_name, parameter in model.named_parameters():
            parameter.requires_grad = parameter_name in gradients
        loss, expected = reference.loss_and_gradients(spec, model, distinct)
        norm = _norm(expected.values())
        error = _relative_error(gradients, expected)
        # A group's advantages are of order one and add up to zero, and so may an online objective's loss.
        loss_size = max(1.0, abs(loss)) if spec.job.online else abs(loss)
        # The norm comes from every rank's shards, so it also covers the replicas that were not gathered.
        loss_error = abs(update.loss - loss) / loss_size
        norm_error = abs(update.grad_norm / norm - 1)
        detail = f"loss {loss_error:.1e} and gradient {error:.1e} from the reference"
        if precision == "fp32":
            is_near = _is_each_near(gradients, expected, norm)
            ok = is_near and loss_error <= 1e-5 and norm_error <= 1e-5
        else:
            autocast_loss, autocast_gradients = reference.loss_and_gradients(spec, model, distinct, DTYPES[precision])
            autocast = _relative_error(autocast_gradients, expected)
            bound = TIMES_AUTOCAST * autocast
            loss_bound = torch.finfo(DTYPES[precision]).eps
            if not spec.job.objective_settings.is_cross_entropy:  # a difference of two sums loses more digits
                loss_bound = TIMES_AUTOCAST * max(loss_bound, abs(autocast_loss - loss) / loss_size)
            ok = error <= bound and norm_error <= bound and loss_error <= loss_bound
            detail += f", where autocast's is {autocast:.1e}"
        detail += f" ({', '.join(_features_used(worker))})"
        figures = {"loss_error": loss_error, "gradient_error": error, "norm_error": norm_error}
        json_safe = {key: value if math.isfinite(value) else None for key, value in figures.items()}
        return Check.of(name, ok, detail, advice, **json_safe)

    return on_rank_zero(compare, mesh.host_group)


def _step_to_check(worker: Worker) -> tuple[StepBatch, list[Example]]:
    """Returns the workers' batch, and as few examples as give the reference the same loss."""
    rows = worker.spec.train
    assert rows is not None
    if not worker.job.online:
        examples = rows.take(range(len(rows)))
        return StepBatch(examples, examples, []), rows.take_rows(range(DISTINCT_ROWS))
    # A batch source takes the weights that it finds as the start of the run. A KL term needs others to have a gradient.
    shards = [local_shard(each) for each in worker.engine.model.parameters() if each.requires_grad]
    reference.scale(shards, reference.STARTING_SCALE)
    batches = batch_source_for(worker)
    reference.scale(shards, 1 / reference.STARTING_SCALE)
    batch = batches.take(1, save=lambda: None)
    return batch, batch.examples


def nonzero_adapters(worker: Worker, trained: list[str]) -> Tensors:
    """Randomises LoRA's B, whose initial zeros would make A's gradients zero.

    Returns the unsharded adapters in `peft`'s layout, as the reference takes them.
    """

    def whole(name: str) -> torch.Tensor:
        return worker.engine.weights()(name, torch.float32).cpu().clone()

    for name in trained:
        if "lora_B" in name:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            worker.engine.assign(name, 0.02 * torch.randn(whole(name).shape, generator=generator))
    return in_peft_layout(worker.engine.model, {name: whole(name) for name in trained})


def _features_used(worker: Worker) -> Iterator[str]:
    """Returns the names of the features that the checked step has covered."""
    job = worker.job
    ran = {
        job.objective_settings.specific_title: job.objective_settings.kind != "sft",
        "KL term": job.online and job.online.keeps_starting_weights,
        "batch statistics": job.model.batch_norm == "batch",
        "packed" if worker.spec.packed else "unpacked": backend_for(job.parallel.device).WORKER_IS_ONE_DEVICE,
        f"context {job.parallel.context}": job.parallel.context > 1,
        f"experts {job.parallel.experts}": job.parallel.experts > 1,
        "balancing loss": job.train.balancing_loss,
        "shared prefixes": job.train.share_prefixes,
        "recomputation": job.train.recompute != "none",
        "LoRA": job.model.lora,
        "4-bit base": job.model.quantize,
        "offload": job.parallel.offload,
    }
    return (name for name, has_run in ran.items() if has_run)


def _is_each_near(actual: Tensors, expected: Tensors, total_norm: float) -> bool:
    """Tells whether every gradient equals the expected one, up to fp32's rounding."""
    return all(
        (actual[name] - each).norm() <= 1e-4 * each.norm() + 1e-6 * total_norm for name, each in expected.items()
    )


def _norm(tensors: Iterable[torch.Tensor]) -> float:
    return math.sqrt(sum(tensor.double().square().sum().item() for tensor in tensors))


def _relative_error(actual: Tensors, expected: Tensors) -> float:
    return _norm(actual[name] - each for name, each in expected.items()) / _norm(expected.values())
