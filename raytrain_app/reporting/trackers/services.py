"""TensorBoard, MLflow and Weights & Biases behind one interface. Each finds its run again by the run's id."""

import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from raytrain_app.config.schema.job import Job
from raytrain_app.config.working_folder import is_in_ray_job
from raytrain_app.run.folder import Record, RunFolder
from raytrain_app.run.identity import flat
from raytrain_app.storage.location import Location, node_cache

Steps = list[tuple[int, dict[str, float]]]

_VALUES_IN_AN_MLFLOW_BATCH = 1000
_LONGEST_MLFLOW_NAME = 240


class Tracker(Protocol):
    last_step: int  # the latest step that the service has
    warning: str | None = None  # for the user, about where the records go

    def send(self, steps: Steps) -> None: ...

    def close(self, is_finished: bool) -> None: ...


def _settings(job: Job) -> dict[str, Any]:
    left_out = {"cluster", "report", "profile"}
    if not job.online:  # only an online objective samples as it trains
        left_out.add("sampling")
    return dict(flat(job.model_dump(exclude=left_out)))


class TensorBoard(Tracker):
    """Writes one event file in the run's folder. Each command starts that file again."""

    def __init__(self, job: Job, record: Record, folder: RunFolder) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self.last_step = 0
        self._folder = folder.tensorboard
        folder.delete_tensorboard_events()
        self._local = Path(self._folder if self._folder.is_local else tempfile.mkdtemp())
        self._writer = EventFileWriter(str(self._local))

    def send(self, steps: Steps) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary

        for step, values in steps:
            summary = Summary(value=[Summary.Value(tag=name, simple_value=value) for name, value in values.items()])
            self._writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))
        self._writer.flush()
        if not self._folder.is_local:
            for file in self._local.iterdir():
                (self._folder / file.name).upload(file)

    def close(self, is_finished: bool) -> None:
        self._writer.close()
        if not self._folder.is_local:
            shutil.rmtree(self._local)


def _default_store_warning() -> str | None:
    """Returns a warning if the working folder, where MLflow writes by default, won't outlast the run."""
    is_in_pod = "KUBERNETES_SERVICE_HOST" in os.environ
    if not (is_in_pod or is_in_ray_job(Location.of("."))):
        return None
    return (
        f"Warning: MLFLOW_TRACKING_URI is not set, so MLflow writes to {Path.cwd()}, which is lost with this "
        f"{'pod' if is_in_pod else 'Ray job'}. Set it to a server; the same command then sends every step again."
    )


def _mlflow_name(name: str) -> str:
    """Returns a name that MLflow takes: a short, plain relative path. A reward may log a metric under any name."""
    plain = re.sub(r"[^/\w.\- :]", "_", name.replace("@", "_at_"))[:_LONGEST_MLFLOW_NAME]
    return "/".join(re.sub(r"^\.+|^$", "_", part) for part in plain.split("/"))


def _mlflow_batches(steps: Steps) -> Iterator[Steps]:
    """Yields whole steps in batches that MLflow stores whole or not at all, so that no step is left half sent."""
    size = max(1, _VALUES_IN_AN_MLFLOW_BATCH // max(len(values) for _, values in steps))
    for start in range(0, len(steps), size):
        yield steps[start : start + size]


class MLflow(Tracker):
    _TAG = "raytrain.run"

    def __init__(self, job: Job, record: Record, folder: RunFolder) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient, is_tracking_uri_set
        from mlflow.entities import Param

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        self.warning = None if is_tracking_uri_set() else _default_store_warning()
        client = MlflowClient()
        self._client = client
        found = client.get_experiment_by_name(job.report.project)
        experiment = found.experiment_id if found else client.create_experiment(job.report.project)
        runs = client.search_runs([experiment], f"tags.`{self._TAG}` = '{record.id}'")
        if runs:
            self._id = runs[0].info.run_id
            client.update_run(self._id, "RUNNING")
        else:
            self._id = client.create_run(experiment, tags={self._TAG: record.id}, run_name=job.name).info.run_id
            settings = [(name, str(value)[:500]) for name, value in _settings(job).items() if name.count(".") < 3]
            client.log_batch(self._id, params=[Param(*setting) for setting in settings])
        self.last_step = max((each.step for each in client.get_metric_history(self._id, "seconds")), default=0)

    def send(self, steps: Steps) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        for batch in _mlflow_batches(steps):
            metrics = [
                Metric(_mlflow_name(name), value, now, step) for step, values in batch for name, value in values.items()
            ]
            self._client.log_batch(self._id, metrics=metrics, synchronous=True)

    def close(self, is_finished: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if is_finished else "KILLED")


class WeightsAndBiases(Tracker):
    """Logs to W&B. Offline there is no server to ask for the last step, so the run's folder records that step."""

    def __init__(self, job: Job, record: Record, folder: RunFolder) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        place = os.environ.get("WANDB_DIR") or Path(folder.path if folder.path.is_local else node_cache())
        # W&B would monitor the system and capture the output of this command, not of a worker, so both are off.
        unwatched = dict.fromkeys(("x_disable_stats", "x_disable_meta", "x_disable_machine_info", "disable_git"), True)
        settings = wandb.Settings(console="off", silent=True, **unwatched)
        wandb.setup(wandb.Settings(login_timeout=1))  # nobody is waiting to answer its prompt
        self._run = wandb.init(
            project=job.report.project,
            entity=job.report.entity,
            tags=job.report.tags or None,
            name=job.name,
            id=record.id,
            resume="allow",
            reinit="create_new",
            config=_settings(job),
            dir=place,
            settings=settings,
        )
        if self._run.disabled and os.environ.get("WANDB_MODE") != "disabled":
            raise RuntimeError("it is not logged in; set WANDB_API_KEY, or WANDB_MODE=offline")
        self._step_file = folder.offline_step if self._run.offline else None
        if self._step_file is None:
            self.last_step = max(0, self._run.step - 1)
        else:
            self.last_step = int(self._step_file.read_bytes()) if self._step_file.exists() else 0

    def send(self, steps: Steps) -> None:
        for step, values in steps:
            self._run.log(values, step=step, commit=True)
        if self._step_file:
            self._step_file.write_bytes(b"%d" % steps[-1][0])

    def close(self, is_finished: bool) -> None:
        self._run.finish(exit_code=0 if is_finished else 1)


TRACKERS: dict[str, Callable[[Job, Record, RunFolder], Tracker]] = {
    "tensorboard": TensorBoard,
    "mlflow": MLflow,
    "wandb": WeightsAndBiases,
}
