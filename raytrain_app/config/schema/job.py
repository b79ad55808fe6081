"""The job file's keys and their types. docs/job-file.md says what each one does."""

from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, model_validator

from raytrain_app.config.registry import OBJECTIVES, OPTIMIZERS, ObjectiveKind, RowKind, objectives_for
from raytrain_app.config.schema.cluster import ClusterSection
from raytrain_app.config.schema.fields import COUNT, FLAG, Auto, Count, Names, Section, Text, field, where
from raytrain_app.config.schema.model import ModelSection
from raytrain_app.config.schema.objective import ObjectiveName, ObjectiveSection, objective_settings
from raytrain_app.errors import counted, either

Amount = Annotated[float, Field(ge=0)]
Seconds = Annotated[float, Field(ge=1, le=10**6)]
Precision = Literal["fp32", "bf16", "fp16"]
Shard = Literal["all", "node", "data", "context", "none"] | Count
Recompute = Literal["auto", "none", "all"] | Count
Metric = Literal["exact_match", "rouge", "bleu", "tool_calls"]
FunctionName = Annotated[str, Field(pattern=r"^\w+(\.\w+)*:\w+(\.\w+)*$")]
Interval = Count | Literal["epoch"] | None


Phase = Annotated[Amount, where(lambda length: length < 1 or length == int(length))]
_PHASE = "a fraction of the run below 1, or a whole number of steps"
_SECONDS = "a number of seconds from 1 to 1,000,000"
_INTERVAL = "a number of steps, epoch, or null"
_TEMPLATE = 'a template in quotes, such as "{question}"'


FORM_KEYS = ("prompt", "completion", "text", "messages")
JUDGING_KEYS: dict[str, tuple[RowKind, ...]] = {
    "chosen": ("pairs",),
    "rejected": ("pairs",),
    "label": ("verdicts", "classes"),
}
# By kind of row: the keys that it does not read, and what to use instead.
_UNREAD_KEYS: dict[RowKind, tuple[tuple[str, ...], str]] = {
    "replies": ((), ""),
    "pairs": (("completion", "text", "image"), "data.prompt with data.chosen and data.rejected"),
    "verdicts": (("text", "image"), "data.prompt with data.completion"),
    "classes": (("prompt", "completion", "messages", "system", "references"), "data.text or data.image"),
}
MOST_REPEATS = 1000


class RowReading(Section):
    """The keys that say how a row is read. The `data` section sets them for all sources, and a source for itself."""

    prompt: Text | None = field(None, _TEMPLATE)
    completion: Text | None = field(None, _TEMPLATE)
    text: Text | None = field(None, _TEMPLATE)
    messages: Text | None = field(None, "the name of the column that holds the chat")
    system: str | None = field(None, 'text in quotes, "" for none, or null')
    references: Text | None = field(None, "the name of a column that holds a list of right answers")
    chosen: Text | None = field(None, _TEMPLATE)
    rejected: Text | None = field(None, _TEMPLATE)
    label: Text | None = field(None, _TEMPLATE)
    image: Text | None = field(None, "the name of the column that holds the image, or a list of images")
    image_root: Text | None = field(None, "the folder or URI in which the paths of images start")

    def refuse_several_forms(self, key: str) -> None:
        forms = [name for name in ("prompt" if self.prompt else "completion", *FORM_KEYS[2:]) if getattr(self, name)]
        if len(forms) > 1:
            raise ValueError(f"{key}.{forms[1]}: {key}.{forms[0]} already says how to read a row; keep one of the two.")


class _SourceRows(Section):
    path: Text = field(..., "a file, folder, glob, URI or hub data set")
    config: Text | None = field(None, "the name of one of the data set's configurations")
    split: Text | None = field(None, 'the name of one of the data set\'s splits, or a slice such as "train[:10%]"')
    revision: Text | None = field(None, "a branch, tag or commit of the hub data set, in quotes")
    format: Literal["auto", "json", "jsonl", "csv", "tsv", "parquet", "xlsx", "text", "lines", "images"] = field(
        "auto", "auto, json, jsonl, csv, tsv, parquet, xlsx, text, lines or images"
    )
    columns: Names | None = field(None, "a list such as [question, answer]")
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = field(None, 'one character, such as ";"')
    encoding: Text | None = field(None, "the name of an encoding, such as shift_jis")
    sheet: Text | None = field(None, "the name of one of the workbook's sheets")
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")] | None = field(
        None, "a name made of up to 64 letters, digits, dots, dashes and underscores"
    )
    repeat: Annotated[float, Field(gt=0, le=MOST_REPEATS)] = field(1.0, f"a number above 0, up to {MOST_REPEATS:,}")
    limit: Annotated[int, Field(gt=0, lt=2**62)] | None = field(None, f"{COUNT}, or null")


class SourceSection(RowReading, _SourceRows):
    """One source: which rows to take, and how to read them. The last base's keys are written first."""


Sources = Text | SourceSection | Annotated[list[Text | SourceSection], Field(min_length=1)]
_SOURCES = "a file, folder, glob, URI or hub data set, a mapping such as {path: org/name, split: test}, or a list"


class _DataSources(Section):
    train: Sources = field(..., _SOURCES)
    eval: Sources | None = field(None, _SOURCES)
    eval_fraction: Annotated[float, Field(gt=0, lt=1)] | None = field(None, "a number between 0 and 1, such as 0.05")


class DataSection(RowReading, _DataSources):
    targets: Literal["replies", "last", "all"] = field("replies", "replies, last or all")
    special_tokens: Literal["keep", "text"] = field("keep", "keep or text")
    chat_template: Text | None = field(None, "chatml, a Jinja file, or the template itself")
    chat_template_args: dict[str, JsonValue] = field({}, "a mapping such as {enable_thinking: false}")
    bad_rows: Literal["error", "skip"] = field("error", "error or skip")
    max_length: Auto | Count = field("auto", f"auto or {COUNT}")
    max_target_length: Auto | Count = field("auto", f"auto or {COUNT}")
    overlong: Literal["error", "drop", "truncate"] = field("error", "error, drop or truncate")
    shuffle: bool = field(True, FLAG)
    augment: list[Literal["crop", "flip"]] = field([], "a list out of [crop, flip]")

    @model_validator(mode="after")
    def _one_of_each(self) -> "DataSection":
        if self.eval and self.eval_fraction:
            raise ValueError("data.eval_fraction: data.eval already names the eval set; keep one of the two.")
        self.refuse_several_forms("data")
        for part in ("train", "eval"):
            sources = listed(getattr(self, part))
            for index, source in enumerate(sources):
                key = f"data.{part}[{index}]" if len(sources) > 1 else f"data.{part}"
                source.refuse_several_forms(key)
                if part == "eval" and source.repeat != 1:
                    raise ValueError(f"{key}.repeat: evaluation counts each row once; use limit to take fewer rows.")
        return self


BETAS, EPS = (0.9, 0.999), 1e-8
OptimizerKind = Annotated[str, where(lambda name: name in OPTIMIZERS)]


class OptimizerSection(Section):
    kind: OptimizerKind = field("adamw", either(OPTIMIZERS))
    betas: Annotated[list[Annotated[float, Field(ge=0, lt=1)]], Field(min_length=2, max_length=2)] = field(
        list(BETAS), "two numbers from 0 to below 1, such as [0.9, 0.95]"
    )
    eps: Annotated[float, Field(ge=1e-30)] = field(EPS, "a number of at least 1e-30, such as 1e-8")


class TrainSection(Section):
    batch_size: Count = field(16, COUNT)
    epochs: Count | Annotated[float, Field(gt=0)] = field(1, "a number above 0")
    steps: Count | None = field(None, f"{COUNT}, or null")
    optimizer: OptimizerKind | OptimizerSection = field(
        "adamw", f"{either(OPTIMIZERS)}, or a mapping such as {{kind: adamw, betas: [0.9, 0.95]}}"
    )
    learning_rate: Auto | Amount = field("auto", "auto or a number such as 2e-5")
    min_learning_rate: Amount = field(0.0, "a number from 0 up, such as 2e-6")
    schedule: Literal["cosine", "linear", "constant", "wsd"] = field("cosine", "cosine, linear, constant or wsd")
    warmup: Phase = field(0.03, _PHASE)
    decay: Phase = field(0.1, _PHASE)
    weight_decay: Amount = field(0.0, "a number from 0 up")
    clip_norm: Amount | None = field(1.0, "a number above 0, or null for no clipping")
    balancing_loss: Auto | Amount = field(
        0.0, "0 for none, auto for the model's own coefficient, or a number like 0.01"
    )
    precision: Auto | Precision = field("auto", "auto, fp32, bf16 or fp16")
    micro_tokens: Auto | Count = field("auto", f"auto or {COUNT}")
    recompute: Recompute = field("auto", "auto, none, all, or N for every Nth block")
    share_prefixes: Auto | bool = field("auto", "auto, true or false")
    compile: Auto | bool = field("auto", "auto, true or false")


class ParallelSection(Section):
    workers: Auto | Count | Annotated[list[Count], Field(min_length=2, max_length=2)] = field(
        "auto", f"auto, {COUNT}, or a range such as [2, 8]"
    )
    device: Literal["auto", "cpu", "cuda", "xla"] = field("auto", "auto, cpu, cuda or xla")
    context: Count = field(1, COUNT)
    shard: Shard = field("all", "all, node, data, context, none or a number of workers")
    experts: Count = field(1, COUNT)
    wrap: Literal["block"] | Names | Count = field(
        "block", "block, a list of module classes such as [LlamaMLP], or a number of parameters"
    )
    reshard: bool | Literal["step"] = field(True, "true, false or step")
    offload: bool = field(False, FLAG)
    threads: Auto | Count = field("auto", f"auto or {COUNT}")
    retries: Annotated[int, Field(ge=0)] = field(3, "a whole number from 0 up")
    wait: Seconds = field(600.0, _SECONDS)
    timeout: Seconds = field(600.0, _SECONDS)

    @model_validator(mode="after")
    def _layout_is_possible(self) -> "ParallelSection":
        if isinstance(self.workers, int) and (problem := self.layout_problem(self.workers)):
            raise ValueError(problem)
        if isinstance(self.workers, list) and self.workers != sorted(self.workers):
            raise ValueError(f"parallel.workers: a range is [min, max]; use {sorted(self.workers)}.")
        return self

    def group_sizes(self) -> dict[str, int]:
        """Returns the sizes that have to divide the number of workers, by key."""
        sizes = {"context": self.context, "shard": self.shard, "experts": self.experts}
        return {key: size for key, size in sizes.items() if isinstance(size, int)}

    def layout_problem(self, workers: int) -> str | None:
        """Returns why this layout does not fit `workers`, or None if it fits."""
        for key, size in self.group_sizes().items():
            if workers % size:
                divisors = either(n for n in range(1, min(workers, 4096) + 1) if workers % n == 0)
                return (
                    f"parallel.{key}: {size} does not divide {counted(workers, 'worker')}; "
                    f"use {divisors}, or change parallel.workers."
                )
        return None


class CheckpointSection(Section):
    minutes: Annotated[float, Field(gt=0)] | None = field(10.0, "a number above 0, or null")
    every: Interval = field(None, _INTERVAL)
    keep: Count = field(2, COUNT)


# The built-in scores, and what `eval.metrics` must list for each.
_SCORES = {
    name: name.rstrip("12L") for name in ("loss", "exact_match", "bleu", "rouge1", "rouge2", "rougeL", "tool_calls")
}


class EvalSection(Section):
    every: Interval = field(None, _INTERVAL)
    metrics: list[Metric | FunctionName] = field(
        [], "a list out of [exact_match, rouge, bleu, tool_calls], or of your own functions as module:function"
    )
    max_new_tokens: Count = field(128, COUNT)
    batch_size: Count = field(16, COUNT)
    best: Literal["auto", "loss", "exact_match", "bleu", "rouge1", "rouge2", "rougeL", "tool_calls"] | Text = field(
        "auto", "the name of a metric, such as loss or exact_match"
    )
    direction: Literal["auto", "min", "max"] = field("auto", "auto, min if lower is better, or max if higher is")
    patience: Count | None = field(None, "a number of evaluations, or null")

    @model_validator(mode="after")
    def _can_stop_early(self) -> "EvalSection":
        if self.patience and not self.every:
            raise ValueError("eval.patience: stopping early needs evaluations on the way; set eval.every.")
        return self


class SamplingSection(Section):
    temperature: Amount = field(0.0, "0 for greedy decoding, or a number such as 0.7")
    top_p: Annotated[float, Field(gt=0, le=1)] = field(1.0, "a number above 0, up to 1")
    top_k: Count | None = field(None, f"{COUNT}, or null")

    @model_validator(mode="after")
    def _has_a_temperature(self) -> "SamplingSection":
        if not self.temperature and (self.top_k or self.top_p < 1):
            raise ValueError("sampling.temperature: top_p and top_k have no effect at 0; set a number such as 1.")
        return self


class ExportSection(Section):
    checkpoint: Literal["auto", "last", "best"] = field("auto", "auto, last or best")
    dtype: Auto | Precision = field("auto", "auto, fp32, bf16 or fp16")
    merge: bool = field(True, FLAG)
    hub: Annotated[str, Field(pattern=r"^\w[\w.-]*/\w[\w.-]*$", max_length=192)] | None = field(
        None, "a repository on the Hugging Face Hub, as owner/name"
    )
    private: bool = field(True, FLAG)


class ReportSection(Section):
    trackers: list[Literal["tensorboard", "mlflow", "wandb"]] = field([], "a list out of [tensorboard, mlflow, wandb]")
    project: Text = field("raytrain", "the name of a project or experiment")
    entity: Text | None = field(None, "the name of a W&B team or user")
    tags: list[Annotated[str, Field(min_length=1, max_length=64)]] = field([], "a list of short texts, such as [lora]")


class Job(Section):
    """A fine-tuning job. Build one with `load_job`, which turns mistakes into `JobError`."""

    name: Annotated[str, Field(pattern=r"^\w[\w .+=@,()-]*$", max_length=128)] = field(
        "run", "a folder name made of letters, digits, dots, dashes and underscores"
    )
    storage: Text = field("~/ray_results", "a folder or a URI")
    seed: Annotated[int, Field(ge=0, lt=2**63)] = field(0, "a whole number from 0 up")
    objective: ObjectiveName | ObjectiveSection = field(
        "sft", f"{either(OBJECTIVES)}, or a mapping such as {{kind: dpo, beta: 0.1}}"
    )
    model: ModelSection
    data: DataSection
    train: TrainSection = TrainSection()
    parallel: ParallelSection = ParallelSection()
    checkpoint: CheckpointSection = CheckpointSection()
    eval: EvalSection = EvalSection()
    sampling: SamplingSection = SamplingSection()
    export: ExportSection = ExportSection()
    report: ReportSection = ReportSection()
    profile: Count | list[Count] | None = field(None, "a step, a list of steps such as [3, 4], or null")
    cluster: ClusterSection = ClusterSection()

    @model_validator(mode="after")
    def _best_is_measured(self) -> "Job":
        metrics, own = meanings_of_best(self), traits_of(self).eval_metrics
        if self.eval.best == "auto" or not set(own).isdisjoint(metrics):
            return self
        needed = next(filter(None, map(_SCORES.get, metrics)), None)
        if needed not in ("loss", *self.eval.metrics) and (needed or not any(":" in m for m in self.eval.metrics)):
            fix = f"add {needed} to eval.metrics" if needed else f"use {either([*_SCORES, *own])}"
            raise ValueError(f"eval.best: {self.eval.best} is not measured; {fix}.")
        return self

    @model_validator(mode="after")
    def _suits_the_objective(self) -> "Job":
        objective = objective_settings(self.objective)
        name, kind = objective.kind, objective.traits
        if "teacher" in kind.defaults and not objective.teacher:
            raise ValueError(f"objective.teacher: missing; name the model that {name} learns from.")
        readings = (self.data, *listed(self.data.train), *listed(self.data.eval))
        for key, rows in JUDGING_KEYS.items():
            if kind.rows not in rows and any(getattr(reading, key) for reading in readings):
                takers = either(objectives_for(*rows))
                raise ValueError(f"data.{key}: {name} does not read it; remove it, or set objective to {takers}.")
        unread, wanted = _UNREAD_KEYS[kind.rows]
        for key in unread:
            if any(getattr(reading, key) for reading in readings):
                raise ValueError(f"data.{key}: {name} does not read it; use {wanted}.")
        if self.model.vision in ("frozen", "train") and not kind.reads_image_chats:
            raise ValueError(
                f"model.vision: {name} does not train on chats with images; use auto, or the objective sft."
            )
        if kind.rows in ("pairs", "verdicts") and self.data.targets == "all":
            raise ValueError(f"data.targets: {name} compares replies, and the prompt has no part in that; use replies.")
        if kind.extra_passes and self.train.batch_size == 1:
            raise ValueError(f"train.batch_size: {name} compares the rows of a step with each other; use 2 or more.")
        if kind.head != "tokens" and self.eval.metrics:
            raise ValueError(f"eval.metrics: {kind.model_name} generates nothing; remove them.")
        return self


def listed(sources: Sources | None) -> list[SourceSection]:
    items = sources if isinstance(sources, list) else [sources] if sources else []
    return [SourceSection(path=item) if isinstance(item, str) else item for item in items]


def traits_of(job: Job) -> ObjectiveKind:
    return objective_settings(job.objective).traits


def meanings_of_best(job: Job) -> list[str]:
    """Returns the metrics that `eval.best` may name, since it may begin with the name of an eval source."""
    names = [source.name for source in listed(job.data.eval or job.data.train) if source.name]
    return [job.eval.best, *(job.eval.best.removeprefix(f"{name}_") for name in names)]


def built_in_metrics(job: Job) -> list[str]:
    """Returns the names of raytrain's own metrics that the job's evaluations report."""
    scores = [name for name, needed in _SCORES.items() if needed in ("loss", *job.eval.metrics)]
    return [*scores, *traits_of(job).eval_metrics]


def model_locations(job: Job) -> dict[str, str]:
    """Returns every model that the job names, by its key."""
    named = [("model.path", job.model.path), ("model.init_from", job.model.init_from)]
    return {key: path for key, path in filter(None, [*named, objective_settings(job.objective).other_model]) if path}


def optimizer_settings(optimizer: str | OptimizerSection) -> OptimizerSection:
    return OptimizerSection(kind=optimizer) if isinstance(optimizer, str) else optimizer


def profiled_steps(job: Job) -> list[int]:
    return [job.profile] if isinstance(job.profile, int) else job.profile or []


def exported_folders(job: Job) -> list[str]:
    """Returns which of `model/` and `adapter/` the job exports."""
    if job.model.lora is None:
        return ["model"]
    return ["model", "adapter"] if job.export.merge else ["adapter"]


def updated(job: Job, **sections: dict[str, Any]) -> Job:
    """Returns a copy with resolved values filled in: `updated(job, train={"steps": 3})`."""
    current = {**dict(job), "objective": objective_settings(job.objective)}
    changed = {name: current[name].model_copy(update=keys) for name, keys in sections.items()}
    return job.model_copy(update=changed)


def with_train_tokens(job: Job, tokens: Auto | list[str]) -> Job:
    lora = job.model.lora
    return updated(job, model={"lora": lora and lora.model_copy(update={"train_tokens": tokens})})
