"""Checks of an online objective's whole run, whose loss may be zero and whose evaluations give none.

Every rank calls each check.
"""

import copy
import math

import numpy as np
import torch
from transformers import PreTrainedModel

from raytrain_app.backends.tasks import run_training, start_worker
from raytrain_app.generation import ReplyRequest
from raytrain_app.model.loss.distribution import Decoding
from raytrain_app.parallel.mesh import on_rank_zero
from raytrain_app.reporting.events import StepDone
from raytrain_app.tools.check import reference
from raytrain_app.tools.check.hardware import STORAGE_ADVICE
from raytrain_app.tools.check.miniature import DISTINCT_ROWS, SAVED_STEP
from raytrain_app.tools.check.numerics import VERSIONS_ADVICE
from raytrain_app.tools.check.results import Check
from raytrain_app.tools.check.whole_run import load_export, rewind, tolerance_of_loss
from raytrain_app.training.batches import batch_source_for
from raytrain_app.training.checkpoints.checkpointer import Checkpointer
from raytrain_app.training.optim.step import Updater
from raytrain_app.training.preflight import begin_attempt
from raytrain_app.training.spec import RunSpec
from raytrain_app.training.worker import Host, QuietHost


def check_resume(spec: RunSpec, host: Host) -> Check:
    """Trains to the end, and then repeats the last step from the checkpoint that was saved in the background.

    No later step follows, since a GPU's rounding in the repeated update could flip one of its sampled tokens.
    """
    unbroken: list[tuple[bytes, PreTrainedModel]] = []  # on rank 0
    samples = spec.folder.rollouts / f"step-{SAVED_STEP + 1:06}.jsonl"

    def keep_and_rewind() -> None:
        # A copy, since the loaded weights may be mapped from files that the second run replaces.
        unbroken.append((samples.read_bytes(), copy.deepcopy(load_export(spec))))
        samples.delete()
        rewind(spec)

    def compare() -> Check:
        if sum(isinstance(event, StepDone) for event in quiet.events) != 1:
            return Check("resume", False, f"the checkpoint of step {SAVED_STEP} could not be used", STORAGE_ADVICE)
        ((expected_samples, expected),) = unbroken
        are_same = samples.read_bytes() == expected_samples
        error = _distance(load_export(spec), expected) / _distance(reference.start_of(spec), expected)
        detail = (
            f"after a save and a restart, the samples {'are the same' if are_same else 'differ'}, "
            f"and what the weights have learned is {error:.1e} from an unbroken run's"
        )
        # Adam turns the rounding of a tiny gradient into a whole step.
        tolerance = 1e-3 if spec.job.train.precision == "fp32" else 5e-2
        return Check.of("resume", are_same and error <= tolerance, detail, VERSIONS_ADVICE)

    run_training(spec, QuietHost(host))
    on_rank_zero(keep_and_rewind)
    quiet = QuietHost(host)
    run_training(spec, quiet)
    return on_rank_zero(compare)


def check_export(spec: RunSpec, host: Host) -> Check:
    """Compares the export with the last checkpoint, on that checkpoint's own replies. Call it after `check_resume`."""
    quiet = QuietHost(host)
    spec, attempt = begin_attempt(spec, quiet)
    assert spec.train
    prompts = spec.train.take_rows(range(DISTINCT_ROWS))
    limit = int(spec.job.sampling.max_new_tokens)
    requests = [ReplyRequest(tuple(each.last_turn()[0].tolist()), limit, (row,)) for row, each in enumerate(prompts)]
    worker = start_worker(spec, quiet)
    with worker.resources:
        Checkpointer(worker, Updater.of(worker), batch_source_for(worker), attempt).restore()
        replies = worker.generator.generate(requests, Decoding(temperature=1.0))

    @torch.no_grad()
    def compare() -> Check:
        examples = [
            prompt.from_reply(np.array(request.prompt, np.int32), np.array(reply.sampled, np.int32))
            for prompt, request, reply in zip(prompts, requests, replies, strict=True)
        ]
        trained = torch.tensor([value for reply in replies for value in reply.log_probabilities])

        def error_of(model: PreTrainedModel) -> float:
            values = reference.PlainOutputs(model, examples).token_log_probabilities().values
            return (values - trained).abs().mean().item()

        error = error_of(load_export(spec))
        moved = error_of(reference.start_of(spec))
        ok = error <= min(tolerance_of_loss(spec) * trained.abs().mean().item(), moved / 4)
        detail = (
            f"plain transformers gives it log-probabilities that are {error:.1e} from the trained model's; "
            f"training moved them by {moved:.1e}"
        )
        return Check.of("export", ok, detail, VERSIONS_ADVICE)

    return on_rank_zero(compare)


def _distance(first: PreTrainedModel, second: PreTrainedModel) -> float:
    pairs = zip(first.parameters(), second.parameters(), strict=True)
    return math.sqrt(sum((one - other).double().square().sum().item() for one, other in pairs))
