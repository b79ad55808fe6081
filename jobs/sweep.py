"""Sweeps a job's learning rate with Ray Tune, and stops the worse trials early.

    python jobs/sweep.py JOB STORAGE RATE [RATE ...]

The job needs eval data. Each trial is a run of its own in STORAGE, so a stopped trial can be continued later.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from queue import Queue

from ray import tune
from ray.tune.schedulers import ASHAScheduler

import raytrain_app


class Evaluations(raytrain_app.Callback):
    """Queues a run's evaluations, and stops the run when it is told to."""

    def __init__(self, metric: str) -> None:
        self.metric = metric
        self.queue: Queue[dict[str, float] | None] = Queue()
        self.should_stop = False

    def on_evaluation(self, step: int, metrics: dict[str, float]) -> None:
        if step:
            self.queue.put({"step": step, self.metric: metrics[self.metric]})

    def on_step(self, step: int, metrics: dict[str, float]) -> bool:
        return self.should_stop


class Trial(tune.Trainable):
    """Trains in a thread. Tune would kill a trial that is a plain function, but it waits for `cleanup`."""

    def setup(self, config: dict[str, float], job: raytrain_app.Job, folder: str, metric: str) -> None:
        os.chdir(folder)  # the job's relative paths start there
        rate = config["learning_rate"]
        overrides = {"name": f"rate-{rate:g}", "train.learning_rate": rate}
        self.evaluations = Evaluations(metric)
        self.run = ThreadPoolExecutor().submit(raytrain_app.train, job, overrides, callbacks=[self.evaluations])
        self.run.add_done_callback(lambda _: self.evaluations.queue.put(None))

    def step(self) -> dict[str, float]:
        if evaluation := self.evaluations.queue.get():
            return evaluation
        metric = self.evaluations.metric
        return {metric: self.run.result().metrics[metric], "done": True}

    def cleanup(self) -> None:
        self.evaluations.should_stop = True
        wait([self.run])


def sweep(job_file: str, storage: str, rates: list[float]) -> float:
    """Returns the learning rate whose trial reached the lowest eval loss, or for grpo the highest eval reward."""
    storage = str(Path(storage).absolute())
    job = raytrain_app.load_job(job_file, {"storage": storage})
    job = raytrain_app.load_job(job, {"eval.every": job.eval.every or "epoch"})
    metric, mode = ("eval_reward", "max") if job.online else ("eval_loss", "min")
    tuner = tune.Tuner(
        tune.with_parameters(Trial, job=job, folder=str(Path.cwd()), metric=metric),
        param_space={"learning_rate": tune.grid_search(rates)},
        tune_config=tune.TuneConfig(
            metric=metric,
            mode=mode,
            scheduler=ASHAScheduler(max_t=10**6, grace_period=1, reduction_factor=2),
            max_concurrent_trials=1,  # raise this if the cluster has room for several runs' workers
        ),
        run_config=tune.RunConfig(
            name=".tune", storage_path=storage, checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False)
        ),
    )
    return tuner.fit().get_best_result().config["learning_rate"]


if __name__ == "__main__":
    print(f"The best learning rate is {sweep(sys.argv[1], sys.argv[2], [float(rate) for rate in sys.argv[3:]]):g}.")
