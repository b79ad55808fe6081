"""Checks of a whole run on the job's storage: saving, resuming and exporting. Every rank calls each check."""

import torch
from transformers import PreTrainedModel

from raytrain_app.backends.tasks import run_training
from raytrain_app.model.load.files import find_files
from raytrain_app.parallel.mesh import on_rank_zero
from raytrain_app.reporting.events import StepDone
from raytrain_app.reporting.stored_run import read_lines
from raytrain_app.tools.check import reference
from raytrain_app.tools.check.hardware import STORAGE_ADVICE
from raytrain_app.tools.check.miniature import DISTINCT_ROWS, SAVED_STEP, STEPS
from raytrain_app.tools.check.numerics import VERSIONS_ADVICE
from raytrain_app.tools.check.results import Check
from raytrain_app.training.checkpoints.catalog import Catalog
from raytrain_app.training.spec import RunSpec
from raytrain_app.training.worker import Host, QuietHost


def check_resume(spec: RunSpec, host: Host) -> Check:
    """Trains to the end, and then again from the checkpoint that was saved in the background."""

    def keep_and_rewind() -> list[float | None]:
        losses = [line["loss"] for line in read_lines(spec.folder.metrics)]
        rewind(spec)
        return losses[SAVED_STEP:]

    def compare() -> Check:
        steps = [event.metrics for event in quiet.events if isinstance(event, StepDone)]
        if len(steps) != STEPS - SAVED_STEP:
            return Check("resume", False, f"the checkpoint of step {SAVED_STEP} could not be used", STORAGE_ADVICE)
        ratios = [step["loss"] / (loss or torch.nan) for step, loss in zip(steps, unbroken, strict=True)]
        error = max(abs(ratio - 1) for ratio in ratios)
        detail = f"after a save and a restart, losses are {error:.1e} from an unbroken run's"
        return Check.of("resume", error <= tolerance_of_loss(spec), detail, VERSIONS_ADVICE)

    run_training(spec, QuietHost(host))
    unbroken = on_rank_zero(keep_and_rewind)
    quiet = QuietHost(host)
    run_training(spec, quiet)
    return on_rank_zero(compare)


def check_export(spec: RunSpec, host: Host) -> Check:
    """Checks the loss of the exported model. Call it after `check_resume`, which leaves a finished run."""

    def compare() -> Check:
        result = spec.folder.result()
        assert result and spec.train
        model = load_export(spec)
        with torch.no_grad():
            exported = reference.mean_loss(spec, model, spec.train.take_rows(range(DISTINCT_ROWS))).item()
        start = result.metrics["initial_eval_loss"]
        end = result.metrics["eval_loss"]
        ok = abs(exported - end) <= min(tolerance_of_loss(spec) * start, abs(start - end) / 4)
        detail = f"plain transformers gives it a loss of {exported:.4f}; training went from {start:.4f} to {end:.4f}"
        return Check.of("export", ok, detail, VERSIONS_ADVICE)

    return on_rank_zero(compare)


def rewind(spec: RunSpec) -> None:
    """Takes the finished run back to its checkpoint of `SAVED_STEP`."""
    spec.folder.result_file.delete()
    Catalog(spec.folder.checkpoints, spec.record.id).newest_first()[0].delete()


def load_export(spec: RunSpec) -> PreTrainedModel:
    result = spec.folder.result()
    assert result and result.model
    return reference.load(find_files("storage", result.model), spec.source.config(), spec.source.trust_remote_code)


def tolerance_of_loss(spec: RunSpec) -> float:
    """Returns the relative tolerance for a loss. A GPU sums some gradients in no fixed order."""
    return 1e-4 if spec.job.train.precision == "fp32" else 5e-3
