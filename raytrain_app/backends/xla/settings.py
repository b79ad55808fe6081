"""Resolves the `auto` settings of a run on XLA. It needs no `torch_xla`."""

from dataclasses import replace

from raytrain_app.config.resolved import Execution
from raytrain_app.config.schema.job import Job
from raytrain_app.planning.choices import tokens_for_one_pass


def execution_of(
    job: Job, hosts: int, devices: int, default_precision: str, example_tokens: int | None, cores: int = 1
) -> Execution:
    """Returns how the job runs on XLA. `example_tokens` is the examples' size, if all have the same."""
    train = job.train
    execution = Execution.of(
        job,
        workers=hosts,
        device="xla",
        precision=default_precision if train.precision == "auto" else train.precision,
        threads=cores if job.parallel.threads == "auto" else job.parallel.threads,
        share_prefixes=False,
        compile=False,  # XLA compiles whole steps itself
    )
    if example_tokens and job.model.batch_norm == "batch":
        one_pass = tokens_for_one_pass(train.batch_size, train.micro_tokens, devices, example_tokens)
        return replace(execution, micro_tokens=one_pass)
    return execution
