"""Checks before the model loads: that the workers' versions match, they share storage, and may write the run."""

import time
from dataclasses import dataclass, replace

import torch.distributed as dist

from raytrain_app.config.schema.job import Job, JobT
from raytrain_app.errors import JobError, RaytrainError
from raytrain_app.model.transforms.tuning import with_train_tokens
from raytrain_app.parallel.mesh import all_gather_objects, on_rank_zero, waiting_for_all
from raytrain_app.run import attempts
from raytrain_app.run.folder import RunFolder
from raytrain_app.storage.location import storage_errors
from raytrain_app.training.spec import RunSpec, library_versions
from raytrain_app.training.worker import Host

_SECONDS_TO_APPEAR = 10  # a network file system may cache a folder's listing


@dataclass(frozen=True)
class Attempt:
    folder: RunFolder
    name: str

    def refuse_if_replaced(self) -> None:
        self.folder.attempts.refuse_if_replaced(self.name)

    def replace_old_run(self, job: Job) -> None:
        """Deletes the run that `--fresh` replaces, now that this one has a checkpoint. This is a collective."""
        with waiting_for_all():
            if dist.get_rank() == 0:
                self.refuse_if_replaced()
                self.folder.replace_old_run(job)

    def keep_precision(self, precision: str) -> None:
        """Records the precision that `auto` chose, so that later attempts compute in the same one."""
        stored = self.folder.stored()
        if not stored:
            return
        job, record = stored
        if job.train.precision == "auto":
            self.folder.store(job.derived(train={"precision": precision}), record)


def begin_attempt(spec: RunSpec, host: Host) -> tuple[RunSpec, Attempt]:
    """Returns the spec with what earlier attempts resolved, and this attempt. This is a collective."""
    try:
        _check_versions(spec, host)
        _check_storage(spec.folder, host)
        problem = None
    except RaytrainError as error:
        problem = error
    problem = next(filter(None, all_gather_objects(problem)), None)
    if problem:
        raise problem

    def begin() -> tuple[RunSpec, Attempt]:
        attempt = Attempt(spec.folder, spec.folder.attempts.begin_workers())
        job = spec.job
        stored = spec.folder.stored()
        if stored:
            job = with_choices_of_workers(job, stored[0])
        stored = spec.folder.same_run(job, spec.record)
        if not stored:
            raise JobError(f"name: {spec.folder.job_file} has gone; run the command again.")
        earlier, stored_record = stored
        record = replace(spec.record, id=stored_record.id)
        return replace(spec, job=job, earlier=earlier, record=record), attempt

    return on_rank_zero(begin)


def with_choices_of_workers(job: JobT, earlier: Job) -> JobT:
    """Keeps those values of `auto` that an earlier attempt's workers chose, and that the result depends on."""
    if job.train.precision == "auto":
        job = job.derived(train={"precision": earlier.train.precision})
    if job.model.lora and earlier.model.lora and job.model.lora.train_tokens == "auto":
        job = with_train_tokens(job, earlier.model.lora.train_tokens)
    return job


def _check_versions(spec: RunSpec, host: Host) -> None:
    for name, installed in library_versions().items():
        expected = spec.record.versions.get(name, installed)
        # The build after the + is ignored, since a head without GPUs may have torch's CPU build.
        if name != "python" and installed.partition("+")[0] != expected.partition("+")[0]:
            raise JobError(
                f"Node {host.node} has {name} {installed}, but the command runs with {expected}; "
                "install the same versions on every node."
            )


def _check_storage(folder: RunFolder, host: Host) -> None:
    """Checks that this node can write, and sees the driver's randomly named file, which no copy of the folder has."""
    deadline = time.monotonic() + (_SECONDS_TO_APPEAR if folder.path.is_local else 0)
    trial_file = folder.path / attempts.FOLDER / f".{folder.token}-{dist.get_rank()}"
    with storage_errors(folder.path, f"node {host.node} "):
        while not folder.attempts.own_markers():
            if time.monotonic() > deadline:
                raise JobError(
                    f"storage: node {host.node} can't see {folder.path}; "
                    "use a folder that every node mounts at that path, or object storage."
                )
            time.sleep(1)
        trial_file.write_bytes(b"")
        trial_file.delete()
