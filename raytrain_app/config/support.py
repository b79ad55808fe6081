"""The one table of which objective, model, input and device go together. Refusals and the docs' table come from it."""

from dataclasses import astuple, dataclass, fields, replace

from raytrain_app.errors import JobError, either

DECODER = "a decoder"
ENCODER_DECODER = "an encoder-decoder"
VISION_LANGUAGE = "a vision-language model"
ENCODER = "an encoder"
IMAGE_MODEL = "an image model"

TEXT = "text"
IMAGES = "images"

_LANGUAGE_MODELS = (DECODER, ENCODER_DECODER, VISION_LANGUAGE)
_OTHER_TUNING = ("dpo", "simpo", "orpo", "kto", "reward", "distill", "grpo")
_FSDP = ("cpu", "cuda")
_ANY_DEVICE = (*_FSDP, "xla")


class UnsupportedError(JobError):
    """The job asks for a combination that is not in the table."""


@dataclass(frozen=True)
class Support:
    """A row of the table. Any one value of each field goes with any one value of the others."""

    objectives: tuple[str, ...]
    models: tuple[str, ...]
    inputs: tuple[str, ...]
    devices: tuple[str, ...]


SUPPORTED = [
    Support(("sft",), _LANGUAGE_MODELS, (TEXT,), _ANY_DEVICE),
    # XLA's graphs give only a summed cross-entropy or a classifier's logits, and these objectives need more.
    Support(_OTHER_TUNING, _LANGUAGE_MODELS, (TEXT,), _FSDP),
    # Chats with images have other shapes in every batch, and XLA would compile each.
    Support(("sft", *_OTHER_TUNING), (VISION_LANGUAGE,), (IMAGES,), _FSDP),
    Support(("classify",), (ENCODER, DECODER, VISION_LANGUAGE), (TEXT,), _ANY_DEVICE),
    Support(("classify",), (IMAGE_MODEL,), (IMAGES,), _ANY_DEVICE),
]


@dataclass(frozen=True)
class Combination:
    """What a job asks for. A field that is not known yet is None, and goes with anything."""

    objective: str | None
    model: str | None = None
    input: str | None = None
    device: str | None = None

    @property
    def is_supported(self) -> bool:
        return any(map(self._is_in, SUPPORTED))

    def problem(self) -> str | None:
        """Returns why the combination is refused and what would work, or None if it is supported."""
        with_model = Combination(self.objective, self.model)
        if not with_model.is_supported:
            return with_model._wrong_model()
        with_input = replace(self, device=None)
        if not with_input.is_supported:
            return with_input._wrong_input()
        return None if self.is_supported else self._wrong_device()

    def require(self) -> None:
        problem = self.problem()
        if problem:
            raise UnsupportedError(problem)

    def _wrong_model(self) -> str:
        advice = ""
        if (self.objective, self.model) == ("classify", ENCODER_DECODER):
            advice = " It classifies by writing the label, so use sft with the label as data.completion."
        return (
            f"model.path: {self.objective} does not train {self.model}; give {self._choices('model')}, "
            f"or set objective to {self._choices('objective')}.{advice}"
        )

    def _wrong_input(self) -> str:
        fixes = ["remove data.image"]
        if self.model == VISION_LANGUAGE:
            fixes = ["set model.vision: none to train on the text alone"]
        if self._choices("objective"):
            fixes.append(f"set objective to {self._choices('objective')}")
        if self._choices("model"):
            fixes.append(f"give {self._choices('model')}")
        key = "model.vision" if self.model == VISION_LANGUAGE else "data.image"
        return f"{key}: {self.objective} does not train {self.model} on {self.input}; {', or '.join(fixes)}."

    def _wrong_device(self) -> str:
        has_objective = Combination(self.objective, device=self.device).is_supported
        what = f"{self.objective} for {self.model} on {self.input}" if has_objective else self.objective
        return f"parallel.device: {self.device} does not run {what}; use {self._choices('device')}."

    def _choices(self, name: str) -> str:
        """Lists the values of one field that would go with the others."""
        position = [each.name for each in fields(self)].index(name)
        rows = filter(replace(self, **{name: None})._is_in, SUPPORTED)
        values = dict.fromkeys(value for row in rows for value in astuple(row)[position])
        return either(values) if values else ""

    def _is_in(self, row: Support) -> bool:
        return all(value is None or value in values for value, values in zip(astuple(self), astuple(row), strict=True))


def as_markdown() -> str:
    """Returns the table as docs/models.md has it."""
    lines = ["| `objective` | `model.path` | Input | `parallel.device` |", "|---|---|---|---|"]
    for row in SUPPORTED:
        objectives = ", ".join(f"`{name}`" for name in row.objectives)
        devices = ", ".join(f"`{name}`" for name in row.devices)
        lines.append(f"| {objectives} | {either(row.models)} | {either(row.inputs)} | {devices} |")
    return "\n".join(lines)
