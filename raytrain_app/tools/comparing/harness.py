"""Runs lm-evaluation-harness tasks, through that library, on a model that is loaded whole in this process."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any

import torch

from raytrain_app.config.schema.job import Job
from raytrain_app.data.chat.choice import read_template
from raytrain_app.data.chat.serving import default_system
from raytrain_app.errors import JobError, RunError, first_line, suggest
from raytrain_app.model.kinds.choice import source_of
from raytrain_app.model.load.base import DTYPES
from raytrain_app.model.load.whole import load_for_inference
from raytrain_app.model.transforms.tuning import tuning_method_for
from raytrain_app.prepare.used_model.finished import UsedModel
from raytrain_app.reporting.streams import stdout_to_stderr
from raytrain_app.tools.inference.local_model import local_device, local_precision
from raytrain_app.training.evaluation.evaluator import Evaluation
from raytrain_app.training.evaluation.jackknife import MOST_GROUPS

_BATCH_SIZE = 8
_NO_FILTER = "none"

Samples = list[dict[str, Any]]  # the harness's log of a task: an entry for each document and filter
TaskMetrics = dict[str, dict[str, Any]]  # by task or group, and then by the harness's "metric,filter"


@dataclass(frozen=True)
class Harness:
    """Tasks by their names in the harness, or as the YAML files that define them."""

    tasks: Sequence[str]
    limit: int | None = None  # documents of each task
    shots: int | None = None
    as_chat: bool = False
    include_path: str | None = None  # a folder of the user's own tasks and groups

    def check(self, job: Job) -> None:
        """Raises `JobError` for all that is wrong with the tasks, before any model is loaded."""
        if not job.objective_settings.generates:
            raise JobError(f"--tasks: they score language models, and this is {job.objective_settings.model_name}.")
        if find_spec("lm_eval") is None:
            raise JobError("--tasks: this needs lm-evaluation-harness; pip install 'raytrain[harness]'.")
        if self.include_path and not Path(self.include_path).is_dir():
            raise JobError(f"--include-path: there is no folder {self.include_path}; give one that holds YAML tasks.")
        with stdout_to_stderr():
            loaded = self._loaded
        for name, task in loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False):
                raise JobError(f"--tasks: {name} runs the model's code; run it with lm_eval itself, in a sandbox.")

    def evaluate(self, used: UsedModel, job: Job) -> Evaluation:
        """Scores the model that `job` loads. The metrics are named `TASK/METRIC`, with any filter after a comma."""
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        source, tokenizer = source_of(job, recorded=used.recorded)
        if tokenizer is None:
            raise JobError("--tasks: the model has no tokenizer; add its files.")
        if self.as_chat:
            if job.data.chat_template:
                tokenizer.chat_template = read_template(job.data.chat_template)
            if not tokenizer.chat_template:
                raise JobError("--as-chat: the model has no chat template; set data.chat_template, or remove it.")
        device = local_device(job.parallel.device, "evaluate --tasks")
        if job.parallel.threads != "auto":
            torch.set_num_threads(job.parallel.threads)
        dtype = DTYPES[local_precision(job, source.config(), device)]
        batch_size = _BATCH_SIZE if job.eval.batch_size == "auto" else job.eval.batch_size
        try:
            with stdout_to_stderr():
                model = load_for_inference(source, tuning_method_for(job, source), dtype, device)
                results = simple_evaluate(
                    HFLM(
                        model,
                        tokenizer=tokenizer,
                        batch_size=batch_size,
                        chat_template_args=job.data.chat_template_args,
                    ),
                    tasks=self._roots,
                    task_manager=self._manager,
                    num_fewshot=self.shots,
                    limit=self.limit,
                    apply_chat_template=self.as_chat,
                    system_instruction=default_system(job.data) if self.as_chat else None,
                    bootstrap_iters=0,
                )
        except torch.OutOfMemoryError:
            raise RunError(
                "--tasks: the model has to fit one GPU for the harness, and memory ran out; set eval.batch_size=1, "
                "or run lm_eval on the export with its vllm backend."
            ) from None
        samples = results["samples"]
        most_documents = max(len({sample["doc_id"] for sample in each}) for each in samples.values())
        groups = range(min(MOST_GROUPS, most_documents))
        left_out = [self._named(self._without(samples, group)) for group in groups]
        return Evaluation(self._named(results["results"]), [], left_out=left_out)

    @cached_property
    def _manager(self) -> Any:
        from lm_eval.tasks import TaskManager

        # Indexing the harness's own thousands of files is slow.
        own = TaskManager(include_path=self.include_path, include_defaults=False)
        if all(Path(task).is_file() or task in own.all_subtasks for task in self.tasks):
            return own
        return TaskManager(include_path=self.include_path)

    @cached_property
    def _loaded(self) -> dict[str, Any]:
        known = self._manager.all_tasks
        for task in self.tasks:
            if task not in known and not Path(task).is_file():
                advice = suggest(task, known)
                advice = advice if advice.endswith("?") else "lm_eval ls tasks lists them."
                raise JobError(f"--tasks: there is no task or YAML file {task}; {advice}")
        try:
            return self._manager.load(list(self.tasks))
        except Exception as error:  # whatever a task's definition or its data set raises
            raise JobError(
                f"--tasks: can't load {', '.join(self.tasks)} ({first_line(error)}); "
                "check the task's definition and your access to its data set, and give a group by --include-path."
            ) from None

    @cached_property
    def _roots(self) -> list[Any]:
        """The loaded groups and tasks that belong to no other group. Both models are given the same objects."""
        loaded = self._loaded
        members = {name for names in loaded["group_map"].values() for name in names}
        return [item for name, item in (loaded["groups"] | loaded["tasks"]).items() if name not in members]

    def _without(self, samples: dict[str, Samples], group: int) -> TaskMetrics:
        """Aggregates the documents' scores as the harness does, without one group of them."""
        by_task: TaskMetrics = {}
        for name, task in self._loaded["tasks"].items():
            kept = [sample for sample in samples[name] if sample["doc_id"] % MOST_GROUPS != group]
            values = defaultdict(list)
            for sample in kept:
                for metric in sample["metrics"]:
                    values[metric, sample["filter"]].append(sample[metric])
            aggregate = task.aggregation()
            by_task[name] = {
                f"{metric},{kind}": aggregate[metric](each)
                for (metric, kind), each in values.items()
                if metric in aggregate
            }
            by_task[name]["sample_len"] = len({sample["doc_id"] for sample in kept})
        return by_task | {name: each.aggregate(by_task) for name, each in self._loaded["groups"].items()}

    def _named(self, metrics: TaskMetrics) -> dict[str, float]:
        named = {}
        for name in (*self._loaded["groups"], *self._loaded["tasks"]):
            for key, value in metrics.get(name, {}).items():
                if "," in key and "_stderr," not in key and isinstance(value, Real):
                    named[f"{name}/{key.removesuffix(f',{_NO_FILTER}')}"] = float(value)
        return named
