"""The file that `raytrain evaluate --output` saves its replies in."""

from pathlib import Path

from raytrain_app.errors import JobError, RunError
from raytrain_app.prepare.files.inputs import data_inputs, model_inputs
from raytrain_app.prepare.files.output import check_output_file
from raytrain_app.storage.location import Location, cause_of
from raytrain_app.storage.output_files import write_output
from raytrain_app.training.evaluation.evaluator import Evaluation
from raytrain_app.training.spec import RunSpec


def check_replies_file(path: Path, spec: RunSpec) -> None:
    """Raises `JobError` unless the evaluation has replies to save, and saving them at `path` loses nothing."""
    job = spec.job
    if not job.evaluates_replies:
        raise JobError("--output: there are no replies without eval.metrics; add 'eval.metrics=[exact_match]'.")
    if not _is_stream(path):
        output = Location.of(path)
        inputs = [*model_inputs(job, spec.source), *data_inputs(job)]
        check_output_file(output, spec.folder.path, inputs)


def write_replies_file(path: Path, evaluation: Evaluation) -> None:
    if not evaluation.generations:
        raise RunError(f"--output: the eval loss is not finite, so there are no replies; {path} is left as it was.")
    content = evaluation.generations_as_jsonl().encode()
    try:
        if _is_stream(path):
            path.write_bytes(content)
        else:
            write_output(Location.of(path), lambda stream: stream.write(content))
    except OSError as error:
        raise RunError(f"--output: can't write {path} ({cause_of(error)}); choose another place.") from None


def _is_stream(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device()
