"""The job file's keys and their types. docs/job-file.md says what each one does."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from raytrain_app.job.errors import counted, either
from raytrain_app.job.kinds import OBJECTIVES, OPTIMIZERS

Auto = Literal["auto"]
Count = Annotated[int, Field(gt=0)]
Amount = Annotated[float, Field(ge=0)]
Seconds = Annotated[float, Field(ge=1, le=10**6)]
Text = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Text], Field(min_length=1)]
Precision = Literal["fp32", "bf16", "fp16"]
Shard = Literal["all", "node", "data", "context", "none"] | Count
Recompute = Literal["auto", "none", "all"] | Count
Metric = Literal["exact_match", "rouge", "bleu", "tool_calls"]
FunctionName = Annotated[str, Field(pattern=r"^\w+(\.\w+)*:\w+(\.\w+)*$")]
Interval = Count | Literal["epoch"] | None


def _key(default: Any, accepts: str) -> Any:
    """Returns a field whose `description` completes the error message "use ..."."""
    return Field(default, description=accepts)


def _where(is_valid: Callable[[Any], bool]) -> AfterValidator:
    def check(value: Any) -> Any:
        if not is_valid(value):
            raise ValueError("not valid")
        return value

    return AfterValidator(check)


Phase = Annotated[Amount, _where(lambda length: length < 1 or length == int(length))]
_PHASE = "a fraction of the run below 1, or a whole number of steps"
_COUNT = "a whole number above 0"
_SECONDS = "a number of seconds from 1 to 1,000,000"
_INTERVAL = "a number of steps, epoch, or null"
_FLAG = "true or false"
_TEMPLATE = 'a template in quotes, such as "{question}"'


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class LoraSection(Section):
    rank: Count = _key(16, _COUNT)
    alpha: Annotated[float, Field(gt=0)] = _key(32.0, "a number above 0")
    dropout: Annotated[float, Field(ge=0, lt=1)] = _key(0.0, "a number from 0 to below 1")
    targets: Literal["all-linear"] | Names = _key("all-linear", "all-linear or a list like [q_proj, v_proj]")
    dora: bool = _key(False, _FLAG)
    rslora: bool = _key(False, _FLAG)
    also_train: list[Text] = _key([], "a list of modules, such as [embed_tokens, lm_head]")


class ModelSection(Section):
    path: Text = _key(..., "a hub name, a folder or a URI")
    revision: Text | None = _key(None, "a branch, tag or commit of the hub model, in quotes")
    config: dict[str, JsonValue] = _key({}, "a mapping such as {attention_dropout: 0.1}")
    lora: LoraSection | None = _key(None, "a mapping such as {rank: 16, alpha: 32}, or null")
    quantize: Literal["nf4"] | None = _key(None, "nf4 or null")
    freeze: list[Text] = _key([], 'a list of names or patterns, such as [embed_tokens, "layers.[0-7]"]')
    add_tokens: list[Text] = _key([], 'a list such as ["<tool>", "</tool>"]')
    init_from: Text | None = _key(None, "the folder or URI of an earlier run")
    trust_remote_code: bool = _key(False, _FLAG)

    @model_validator(mode="after")
    def _is_one_method(self) -> "ModelSection":
        if self.quantize and not self.lora:
            raise ValueError(
                "model.quantize: 4-bit weights can't be trained, so an adapter has to be; "
                "add model.lora: {}, or use null."
            )
        if self.freeze and self.lora:
            raise ValueError(
                "model.freeze: LoRA freezes the base already; "
                "choose what trains with model.lora.targets and model.lora.also_train."
            )
        return self


FORM_KEYS = ("prompt", "completion", "text", "messages")
MOST_REPEATS = 1000


class RowReading(Section):
    """The keys that say how a row is read. The `data` section sets them for all sources, and a source for itself."""

    prompt: Text | None = _key(None, _TEMPLATE)
    completion: Text | None = _key(None, _TEMPLATE)
    text: Text | None = _key(None, _TEMPLATE)
    messages: Text | None = _key(None, "the name of the column that holds the chat")
    system: Text | None = _key(None, "text in quotes, or null")
    references: Text | None = _key(None, "the name of a column that holds a list of right answers")

    def refuse_several_forms(self, key: str) -> None:
        forms = [name for name in ("prompt" if self.prompt else "completion", *FORM_KEYS[2:]) if getattr(self, name)]
        if len(forms) > 1:
            raise ValueError(f"{key}.{forms[1]}: {key}.{forms[0]} already says how to read a row; keep one of the two.")


class _SourceRows(Section):
    path: Text = _key(..., "a file, folder, glob, URI or hub data set")
    config: Text | None = _key(None, "the name of one of the data set's configurations")
    split: Text | None = _key(None, 'the name of one of the data set\'s splits, or a slice such as "train[:10%]"')
    revision: Text | None = _key(None, "a branch, tag or commit of the hub data set, in quotes")
    format: Literal["auto", "json", "jsonl", "csv", "tsv", "parquet", "xlsx", "text", "lines"] = _key(
        "auto", "auto, json, jsonl, csv, tsv, parquet, xlsx, text or lines"
    )
    columns: Names | None = _key(None, "a list such as [question, answer]")
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = _key(None, 'one character, such as ";"')
    encoding: Text | None = _key(None, "the name of an encoding, such as shift_jis")
    sheet: Text | None = _key(None, "the name of one of the workbook's sheets")
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")] | None = _key(
        None, "a name made of up to 64 letters, digits, dots, dashes and underscores"
    )
    repeat: Annotated[float, Field(gt=0, le=MOST_REPEATS)] = _key(1.0, f"a number above 0, up to {MOST_REPEATS:,}")
    limit: Annotated[int, Field(gt=0, lt=2**62)] | None = _key(None, f"{_COUNT}, or null")


class SourceSection(RowReading, _SourceRows):
    """One source: which rows to take, and how to read them. The last base's keys are written first."""


Sources = Text | SourceSection | Annotated[list[Text | SourceSection], Field(min_length=1)]
_SOURCES = "a file, folder, glob, URI or hub data set, a mapping such as {path: org/name, split: test}, or a list"


class _DataSources(Section):
    train: Sources = _key(..., _SOURCES)
    eval: Sources | None = _key(None, _SOURCES)
    eval_fraction: Annotated[float, Field(gt=0, lt=1)] | None = _key(None, "a number between 0 and 1, such as 0.05")


class DataSection(RowReading, _DataSources):
    targets: Literal["replies", "last", "all"] = _key("replies", "replies, last or all")
    special_tokens: Literal["keep", "text"] = _key("keep", "keep or text")
    chat_template: Text | None = _key(None, "chatml, a Jinja file, or the template itself")
    chat_template_args: dict[str, JsonValue] = _key({}, "a mapping such as {enable_thinking: false}")
    bad_rows: Literal["error", "skip"] = _key("error", "error or skip")
    max_length: Auto | Count = _key("auto", f"auto or {_COUNT}")
    max_target_length: Auto | Count = _key("auto", f"auto or {_COUNT}")
    overlong: Literal["error", "drop", "truncate"] = _key("error", "error, drop or truncate")
    shuffle: bool = _key(True, _FLAG)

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
OptimizerKind = Annotated[str, _where(lambda name: name in OPTIMIZERS)]


class OptimizerSection(Section):
    kind: OptimizerKind = _key("adamw", either(OPTIMIZERS))
    betas: Annotated[list[Annotated[float, Field(ge=0, lt=1)]], Field(min_length=2, max_length=2)] = _key(
        list(BETAS), "two numbers from 0 to below 1, such as [0.9, 0.95]"
    )
    eps: Annotated[float, Field(ge=1e-30)] = _key(EPS, "a number of at least 1e-30, such as 1e-8")


class TrainSection(Section):
    batch_size: Count = _key(16, _COUNT)
    epochs: Count | Annotated[float, Field(gt=0)] = _key(1, "a number above 0")
    steps: Count | None = _key(None, f"{_COUNT}, or null")
    optimizer: OptimizerKind | OptimizerSection = _key(
        "adamw", f"{either(OPTIMIZERS)}, or a mapping such as {{kind: adamw, betas: [0.9, 0.95]}}"
    )
    learning_rate: Auto | Amount = _key("auto", "auto or a number such as 2e-5")
    min_learning_rate: Amount = _key(0.0, "a number from 0 up, such as 2e-6")
    schedule: Literal["cosine", "linear", "constant", "wsd"] = _key("cosine", "cosine, linear, constant or wsd")
    warmup: Phase = _key(0.03, _PHASE)
    decay: Phase = _key(0.1, _PHASE)
    weight_decay: Amount = _key(0.0, "a number from 0 up")
    clip_norm: Amount | None = _key(1.0, "a number above 0, or null for no clipping")
    precision: Auto | Precision = _key("auto", "auto, fp32, bf16 or fp16")
    micro_tokens: Auto | Count = _key("auto", f"auto or {_COUNT}")
    recompute: Recompute = _key("auto", "auto, none, all, or N for every Nth block")
    share_prefixes: Auto | bool = _key("auto", "auto, true or false")
    compile: Auto | bool = _key("auto", "auto, true or false")


class ParallelSection(Section):
    workers: Auto | Count | Annotated[list[Count], Field(min_length=2, max_length=2)] = _key(
        "auto", f"auto, {_COUNT}, or a range such as [2, 8]"
    )
    device: Literal["auto", "cpu", "cuda", "xla"] = _key("auto", "auto, cpu, cuda or xla")
    context: Count = _key(1, _COUNT)
    shard: Shard = _key("all", "all, node, data, context, none or a number of workers")
    wrap: Literal["block"] | Names | Count = _key(
        "block", "block, a list of module classes such as [LlamaMLP], or a number of parameters"
    )
    reshard: bool | Literal["step"] = _key(True, "true, false or step")
    offload: bool = _key(False, _FLAG)
    threads: Auto | Count = _key("auto", f"auto or {_COUNT}")
    retries: Annotated[int, Field(ge=0)] = _key(3, "a whole number from 0 up")
    wait: Seconds = _key(600.0, _SECONDS)
    timeout: Seconds = _key(600.0, _SECONDS)

    @model_validator(mode="after")
    def _layout_is_possible(self) -> "ParallelSection":
        if isinstance(self.workers, int) and (problem := self.layout_problem(self.workers)):
            raise ValueError(problem)
        if isinstance(self.workers, list) and self.workers != sorted(self.workers):
            raise ValueError(f"parallel.workers: a range is [min, max]; use {sorted(self.workers)}.")
        return self

    def layout_problem(self, workers: int) -> str | None:
        """Returns why this layout does not fit `workers`, or None if it fits."""
        for key, size in (("context", self.context), ("shard", self.shard)):
            if isinstance(size, int) and workers % size:
                divisors = either(n for n in range(1, min(workers, 4096) + 1) if workers % n == 0)
                return (
                    f"parallel.{key}: {size} does not divide {counted(workers, 'worker')}; "
                    f"use {divisors}, or change parallel.workers."
                )
        return None


class CheckpointSection(Section):
    minutes: Annotated[float, Field(gt=0)] | None = _key(10.0, "a number above 0, or null")
    every: Interval = _key(None, _INTERVAL)
    keep: Count = _key(2, _COUNT)


# The built-in scores, and what `eval.metrics` must list for each.
_SCORES = {
    name: name.rstrip("12L") for name in ("loss", "exact_match", "bleu", "rouge1", "rouge2", "rougeL", "tool_calls")
}


class EvalSection(Section):
    every: Interval = _key(None, _INTERVAL)
    metrics: list[Metric | FunctionName] = _key(
        [], "a list out of [exact_match, rouge, bleu, tool_calls], or of your own functions as module:function"
    )
    max_new_tokens: Count = _key(128, _COUNT)
    batch_size: Count = _key(16, _COUNT)
    best: Literal["loss", "exact_match", "bleu", "rouge1", "rouge2", "rougeL", "tool_calls"] | Text = _key(
        "loss", "the name of a metric, such as loss or exact_match"
    )
    patience: Count | None = _key(None, "a number of evaluations, or null")

    @model_validator(mode="after")
    def _can_stop_early(self) -> "EvalSection":
        if self.patience and not self.every:
            raise ValueError("eval.patience: stopping early needs evaluations on the way; set eval.every.")
        return self


class SamplingSection(Section):
    temperature: Amount = _key(0.0, "0 for greedy decoding, or a number such as 0.7")
    top_p: Annotated[float, Field(gt=0, le=1)] = _key(1.0, "a number above 0, up to 1")
    top_k: Count | None = _key(None, f"{_COUNT}, or null")

    @model_validator(mode="after")
    def _has_a_temperature(self) -> "SamplingSection":
        if not self.temperature and (self.top_k or self.top_p < 1):
            raise ValueError("sampling.temperature: top_p and top_k have no effect at 0; set a number such as 1.")
        return self


class ExportSection(Section):
    checkpoint: Literal["last", "best"] = _key("last", "last or best")
    dtype: Auto | Precision = _key("auto", "auto, fp32, bf16 or fp16")
    merge: bool = _key(True, _FLAG)
    hub: Annotated[str, Field(pattern=r"^\w[\w.-]*/\w[\w.-]*$", max_length=192)] | None = _key(
        None, "a repository on the Hugging Face Hub, as owner/name"
    )
    private: bool = _key(True, _FLAG)


class ReportSection(Section):
    trackers: list[Literal["tensorboard", "mlflow", "wandb"]] = _key([], "a list out of [tensorboard, mlflow, wandb]")
    project: Text = _key("raytrain", "the name of a project or experiment")
    entity: Text | None = _key(None, "the name of a W&B team or user")
    tags: list[Annotated[str, Field(min_length=1, max_length=64)]] = _key([], "a list of short texts, such as [lora]")


_OBJECT_NAME = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"
ObjectName = Annotated[str, Field(pattern=rf"^{_OBJECT_NAME}$")]
Label = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$")]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
_AS_TEXT = BeforeValidator(lambda value: str(value).lower() if type(value) in (bool, int, float) else value)
Setting = Annotated[str, _AS_TEXT]
SecretKey = Annotated[str, Field(pattern=rf"^{_OBJECT_NAME}(/[A-Za-z0-9_.-]+)?$")]
PodPath = Annotated[str, Field(pattern=r"^/+[^/:][^:]*$")]
Size = Annotated[str, Field(pattern=r"^[1-9][0-9]*(\.[0-9]+)?[MGT]i?$")]
_LABEL_TEXT = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
LabelKey = Annotated[str, Field(pattern=rf"^({_OBJECT_NAME}/)?{_LABEL_TEXT}$")]
LabelValue = Annotated[str, Field(pattern=rf"^({_LABEL_TEXT})?$"), _AS_TEXT]
_SIZE = "auto or a size such as 64Gi"
_NAME = "a Kubernetes name, made of lower-case letters, digits and dashes"
_PATCH = "part of a pod template, such as {spec: {nodeSelector: {pool: gpu}}}"


class PipelineSection(Section):
    train: Literal["rayjob", "pytorchjob", "in_place"] = _key("rayjob", "rayjob, pytorchjob or in_place")
    publish: Text | None = _key(None, "a URI, or a folder on the volume")


class ClusterSection(Section):
    image: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.:/@-]*$")] | None = _key(
        None, "a container image, such as my-registry/raytrain:cuda"
    )
    image_paths: list[PodPath] = _key([], "a list of absolute paths, such as [/opt/models]")
    namespace: Label | None = _key(None, _NAME)
    workers_per_node: Auto | Count = _key("auto", f"auto or {_COUNT}")
    cpus: Auto | Count = _key("auto", f"auto or {_COUNT}")
    memory: Auto | Size = _key("auto", _SIZE)
    disk: Auto | Size = _key("auto", _SIZE)
    env: dict[Variable, Setting] = _key({}, "a mapping of variables to text, such as {NCCL_DEBUG: WARN}")
    secrets: list[ObjectName] | dict[Variable, SecretKey] = _key(
        [], "a list of Secrets' names, or a mapping of variables to SECRET/KEY, such as {HF_TOKEN: hub/token}"
    )
    pull_secrets: list[ObjectName] = _key([], "a list of Secrets' names")
    volume_claim: ObjectName | None = _key(None, _NAME)
    volume_path: PodPath = _key("/mnt/raytrain", "an absolute path")
    service_account: ObjectName | None = _key(None, _NAME)
    queue: Label | None = _key(None, _NAME)
    scheduler: Literal["kueue", "volcano"] = _key("kueue", "kueue or volcano")
    grace: Auto | Annotated[int, Field(ge=30, le=10**6)] = _key("auto", "auto or a whole number of seconds from 30 up")
    ttl: Annotated[int, Field(ge=0, le=10**6)] = _key(600, "a whole number of seconds from 0 up")
    labels: dict[LabelKey, LabelValue] = _key(
        {}, "a mapping such as {team: nlp}, with up to 63 letters, digits, dots, dashes and underscores on each side"
    )
    job_patch: dict[str, JsonValue] = _key({}, "part of the job's object, such as {spec: {activeDeadlineSeconds: 600}}")
    head_patch: dict[str, JsonValue] = _key({}, _PATCH)
    worker_patch: dict[str, JsonValue] = _key({}, _PATCH)
    pipeline: PipelineSection = PipelineSection()


class Job(Section):
    """A fine-tuning job. Build one with `load_job`, which turns mistakes into `JobError`."""

    name: Annotated[str, Field(pattern=r"^\w[\w .+=@,()-]*$", max_length=128)] = _key(
        "run", "a folder name made of letters, digits, dots, dashes and underscores"
    )
    storage: Text = _key("~/ray_results", "a folder or a URI")
    seed: Annotated[int, Field(ge=0, lt=2**63)] = _key(0, "a whole number from 0 up")
    objective: Annotated[str, _where(lambda name: name in OBJECTIVES)] = _key("sft", either(OBJECTIVES))
    model: ModelSection
    data: DataSection
    train: TrainSection = TrainSection()
    parallel: ParallelSection = ParallelSection()
    checkpoint: CheckpointSection = CheckpointSection()
    eval: EvalSection = EvalSection()
    sampling: SamplingSection = SamplingSection()
    export: ExportSection = ExportSection()
    report: ReportSection = ReportSection()
    profile: Count | list[Count] | None = _key(None, "a step, a list of steps such as [3, 4], or null")
    cluster: ClusterSection = ClusterSection()

    @model_validator(mode="after")
    def _best_is_measured(self) -> "Job":
        names = [source.name for source in listed(self.data.eval or self.data.train) if source.name]
        metrics = [self.eval.best, *(self.eval.best.removeprefix(f"{name}_") for name in names)]
        needed = next(filter(None, map(_SCORES.get, metrics)), None)
        if needed not in ("loss", *self.eval.metrics) and (needed or not any(":" in m for m in self.eval.metrics)):
            fix = f"add {needed} to eval.metrics" if needed else f"use {either(_SCORES)}"
            raise ValueError(f"eval.best: {self.eval.best} is not measured; {fix}.")
        return self


def listed(sources: Sources | None) -> list[SourceSection]:
    items = sources if isinstance(sources, list) else [sources] if sources else []
    return [SourceSection(path=item) if isinstance(item, str) else item for item in items]


def optimizer_settings(optimizer: str | OptimizerSection) -> OptimizerSection:
    return OptimizerSection(kind=optimizer) if isinstance(optimizer, str) else optimizer


def profiled_steps(job: Job) -> list[int]:
    return [job.profile] if isinstance(job.profile, int) else job.profile or []


def exported_folders(job: Job) -> list[str]:
    """Returns which of `model/` and `adapter/` the job exports."""
    if job.model.lora is None:
        return ["model"]
    return ["model", "adapter"] if job.export.merge else ["adapter"]


def describe_method(model: ModelSection) -> str:
    """Describes which weights train, for the report and the model card."""
    lora = model.lora
    if lora is None:
        return f"Fine-tuning with {', '.join(model.freeze)} frozen" if model.freeze else "Full fine-tuning"
    name = f"{'Rank-stabilised ' * lora.rslora}{'Q' * bool(model.quantize)}{'DoRA' if lora.dora else 'LoRA'}"
    base = f" on a 4-bit {model.quantize.upper()} base" if model.quantize else ""
    whole = f", with {', '.join(lora.also_train)} trained whole" if lora.also_train else ""
    return f"{name} of rank {lora.rank} and alpha {lora.alpha:g}{base}{whole}"


def updated(job: Job, **sections: dict[str, Any]) -> Job:
    """Returns a copy with resolved values filled in: `updated(job, train={"steps": 3})`."""
    changed = {name: getattr(job, name).model_copy(update=keys) for name, keys in sections.items()}
    return job.model_copy(update=changed)
