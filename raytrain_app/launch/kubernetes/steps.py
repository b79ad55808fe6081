"""What a pipeline's steps do. Compiled pipelines call these by name, so their signatures stay as they are.

They run the raytrain in the image, so they can be tested without a pipeline server, and download nothing when they
start.
"""

import base64
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raytrain_app import api
from raytrain_app.config.loading import load_job
from raytrain_app.errors import JobError
from raytrain_app.launch.kubernetes.deployment import MODULES_FILE, MODULES_VARIABLE
from raytrain_app.launch.kubernetes.workloads import run_to_completion
from raytrain_app.run.folder import Result, RunFolder, finite
from raytrain_app.run.ownership import export_files, replacing_export
from raytrain_app.storage.location import Location, storage_errors


@contextmanager
def _importing_users_modules() -> Iterator[None]:
    """Makes the modules that came with the pipeline importable, by this process and those that raytrain starts."""
    encoded = os.environ.get(MODULES_VARIABLE)
    if not encoded:
        yield
        return
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, MODULES_FILE)
        archive.write_bytes(base64.b64decode(encoded))
        sys.path.insert(0, str(archive))
        try:
            yield
        finally:
            sys.path.remove(str(archive))


@_importing_users_modules()
def check_data(job: str, totals: Any) -> None:
    described = api.preview(json.loads(job))
    for name in ("examples", "tokens", "target_tokens", "dropped", "truncated"):
        totals.log_metric(name, described[name])


@_importing_users_modules()
def train(job: str, objects: str) -> None:
    to_create = json.loads(objects)
    if to_create:
        run_to_completion(*to_create)
    else:
        api.train(json.loads(job))


@_importing_users_modules()
def evaluate(job: str, workers: int, scores: Any) -> None:
    """Evaluates the export, loaded afresh, rather than the weights that the workers held."""
    loaded = load_job(json.loads(job))
    result = _result_of(RunFolder.of(loaded))
    if not (loaded.data.eval or loaded.data.eval_fraction):
        print("The job has no eval data, so there is nothing to score.", file=sys.stderr)
        return
    layout = [f"parallel.workers={workers}", f"parallel.device={loaded.parallel.device}"]
    for name, value in finite(api.evaluate(result.folder, layout).metrics).items():
        if value is None:
            raise JobError(f"The export's {name} is not finite, so it is not published; try a wider export.dtype.")
        scores.log_metric(name, value)


def publish(job: str, model: Any) -> None:
    """Copies `model/` and `adapter/` to `cluster.pipeline.publish`, or else into the pipeline's own artifact."""
    loaded = load_job(json.loads(job))
    destination = loaded.cluster.pipeline.publish
    result = _result_of(RunFolder.of(loaded))
    target = Location.of(destination) / loaded.name if destination else Location.of(model.path)
    for export in (Location(path) for path in (result.model, result.adapter) if path):
        with storage_errors(target), replacing_export(target / export.name) as copy:
            for name in export_files(export):
                (export / name).download(copy / name)
    model.metadata |= {"run": result.folder, "location": str(target) if destination else model.uri, **result.metrics}
    print(f"Published to {model.metadata['location']}", file=sys.stderr)


def _result_of(folder: RunFolder) -> Result:
    """Raises for a run that was stopped in the training step's own pod. That step can't, since it would be retried."""
    result = folder.result()
    if result is None:
        raise JobError(f"{folder.path}: this run has not finished; run the pipeline again.")
    return result
