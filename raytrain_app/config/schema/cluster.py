"""The job file's `cluster` section, which describes its Kubernetes pods."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, JsonValue

from raytrain_app.config.schema.fields import COUNT, Auto, Count, Section, Text, field

_OBJECT_NAME = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"
Image = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.:/@-]*$")]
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
ResourceName = Annotated[str, Field(pattern=rf"^{_OBJECT_NAME}/{_LABEL_TEXT}$")]
GPU_PRODUCT_LABEL = "nvidia.com/gpu.product"  # set by NVIDIA's GPU Feature Discovery
_SIZE = "auto or a size such as 64Gi"
_NAME = "a Kubernetes name, made of lower-case letters, digits and dashes"
_PATCH = "part of a pod template, such as {spec: {nodeSelector: {pool: gpu}}}"


class PipelineSection(Section):
    train: Literal["rayjob", "pytorchjob", "in_place"] = field("rayjob", "rayjob, pytorchjob or in_place")
    publish: Text | None = field(None, "a URI, or a folder on the volume")


class ServerSection(Section):
    image: Image = field("vllm/vllm-openai:v0.36.0", "a container image that has the vllm command")
    gpus: Count = field(1, COUNT)
    cpus: Count = field(8, COUNT)
    memory: Size = field("64Gi", "a size such as 64Gi")
    arguments: list[Setting] = field([], "a list of vLLM's arguments, such as [--max-model-len=8192]")
    patch: dict[str, JsonValue] = field({}, _PATCH)


class ClusterSection(Section):
    image: Image | None = field(None, "a container image, such as my-registry/raytrain:cuda")
    image_paths: list[PodPath] = field([], "a list of absolute paths, such as [/opt/models]")
    namespace: Label | None = field(None, _NAME)
    workers_per_node: Auto | Count = field("auto", f"auto or {COUNT}")
    gpu: Annotated[str, Field(pattern=rf"^{_LABEL_TEXT}$")] | None = field(
        None, "the nodes' value of cluster.gpu_label, such as NVIDIA-H100-80GB-HBM3"
    )
    gpu_label: LabelKey = field(GPU_PRODUCT_LABEL, "a node label, such as cloud.google.com/gke-accelerator")
    rdma: dict[ResourceName, Count] = field({}, "a resource and each pod's amount of it, such as {rdma/ib: 1}")
    tpu: Literal["v5e", "v5p", "v6e"] | None = field(None, "v5e, v5p or v6e")
    topology: Annotated[str, Field(pattern=r"^[1-9][0-9]?(x[1-9][0-9]?){1,2}$")] | None = field(
        None, "the chips along each side of a TPU slice, such as 4x4 or 2x2x4"
    )
    cpus: Auto | Count = field("auto", f"auto or {COUNT}")
    memory: Auto | Size = field("auto", _SIZE)
    disk: Auto | Size = field("auto", _SIZE)
    env: dict[Variable, Setting] = field({}, "a mapping of variables to text, such as {NCCL_DEBUG: WARN}")
    secrets: list[ObjectName] | dict[Variable, SecretKey] = field(
        [], "a list of Secrets' names, or a mapping of variables to SECRET/KEY, such as {HF_TOKEN: hub/token}"
    )
    pull_secrets: list[ObjectName] = field([], "a list of Secrets' names")
    volume_claim: ObjectName | None = field(None, _NAME)
    volume_path: PodPath = field("/mnt/raytrain", "an absolute path")
    model_cache: PodPath | None = field(None, "a folder on the volume, such as /mnt/raytrain/cache")
    service_account: ObjectName | None = field(None, _NAME)
    queue: Label | None = field(None, _NAME)
    scheduler: Literal["kueue", "volcano"] = field("kueue", "kueue or volcano")
    priority: ObjectName | None = field(None, "the name of a PriorityClass")
    deadline: Annotated[int, Field(ge=1, lt=2**31)] | None = field(None, "a whole number of seconds from 1 up")
    grace: Auto | Annotated[int, Field(ge=30, le=10**6)] = field("auto", "auto or a whole number of seconds from 30 up")
    ttl: Annotated[int, Field(ge=0, le=10**6)] = field(0, "a whole number of seconds from 0 up")
    labels: dict[LabelKey, LabelValue] = field(
        {}, "a mapping such as {team: nlp}, with up to 63 letters, digits, dots, dashes and underscores on each side"
    )
    job_patch: dict[str, JsonValue] = field(
        {}, "part of the job's object, such as {spec: {activeDeadlineSeconds: 600}}"
    )
    head_patch: dict[str, JsonValue] = field({}, _PATCH)
    worker_patch: dict[str, JsonValue] = field({}, _PATCH)
    server: ServerSection | None = field(None, "a mapping such as {gpus: 2}, or null")
    pipeline: PipelineSection = PipelineSection()
