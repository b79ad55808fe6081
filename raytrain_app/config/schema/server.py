"""The rules for `sampling.server` that need no model."""

from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

from pydantic import Field

from raytrain_app.config.schema.fields import where
from raytrain_app.config.schema.model import ModelSection
from raytrain_app.errors import JobError

if TYPE_CHECKING:
    from raytrain_app.config.schema.job import Job

ADAPTER_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the values of vLLM's --max-lora-rank
_TEMPERATURES = (0.01, 2.0)  # vLLM raises a lower one, and refuses a higher one


def _has_host_and_port(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0 and url.isascii()
    except ValueError:
        return False


ServerUrl = Annotated[str, Field(pattern=r"^https?://[^\s/?#@]+(/[^\s?#]*)?$"), where(_has_host_and_port)]


def can_be_an_adapter(model: ModelSection) -> bool:
    """Tells whether vLLM computes this adapter as the workers do. Any other is merged into the whole model."""
    lora = model.lora
    if lora is None or model.quantize:
        return False
    return not (lora.dora or lora.also_train or lora.experts) and lora.rank <= ADAPTER_RANKS[-1]


def server_folder(job: "Job") -> str:
    return job.sampling.server_folder or job.storage


def check_server_keys(job: "Job", *, training: bool) -> None:
    """Raises `JobError` if the job has a server that training or predicting would not use, or could not."""
    sampling = job.sampling
    if not sampling.server:
        return
    if training and not job.online:
        raise JobError(
            f"sampling.server: {job.objective_settings.kind} samples nothing while it trains, and evaluation stays on "
            "the workers; remove it, and give it to raytrain predict as an override."
        )
    if "://" in server_folder(job).removeprefix("file://"):
        raise JobError(
            f"sampling.server_folder: the server loads weights from a disk, and {server_folder(job)} is not one; "
            "give a folder that the workers and the server have at the same path."
        )
    least, most = _TEMPERATURES
    if sampling.resolved_temperature() and not least <= sampling.resolved_temperature() <= most:
        raise JobError(f"sampling.temperature: a server samples only from {least:g} to {most:g}; use such a number.")
    if job.model.weights == "random" or any("drop" not in key for key in job.model.config):
        key = "weights" if job.model.weights == "random" else "config"
        raise JobError(
            f"model.{key}: a server takes the model's shape from the files that it starts on; "
            "train an sft stage with this key and start both on its export, or remove sampling.server."
        )
