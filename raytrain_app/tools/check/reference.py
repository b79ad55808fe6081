"""The reference: one process, plain `transformers` with eager attention, fp32, one unpadded example at a time."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from transformers import PretrainedConfig, PreTrainedModel, logging
from transformers.pytorch_utils import Conv1D

from raytrain_app.config.schema.model import LoraSection
from raytrain_app.data.examples import IGNORED, Example
from raytrain_app.model.bitsandbytes_import import bitsandbytes
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.load.building import auto_class
from raytrain_app.model.load.files import Files
from raytrain_app.model.loss.chunked import LogitsOfTargets
from raytrain_app.model.loss.distribution import UNCHANGED, Decoding
from raytrain_app.model.packed.micro_batch import Targets, TokenValues
from raytrain_app.model.transforms.experts import matrix_names
from raytrain_app.model.transforms.experts.adapters import adapted_matrices
from raytrain_app.model.transforms.experts.verification import own_balancing_loss
from raytrain_app.model.transforms.quantization.choice import scale_dtype_of
from raytrain_app.model.verify import packing
from raytrain_app.objectives.online.tokens import SampledTokens
from raytrain_app.objectives.outputs import TokenLoss
from raytrain_app.objectives.step import Step, Tally, key_of, reference_values
from raytrain_app.parallel.context import ContextParallelGroup
from raytrain_app.training.spec import RunSpec

_FP16_SCALE = 1024
# A checked KL term's reference has the trained weights times this, which is exactly undone since it is a power of two.
STARTING_SCALE = 0.5


def load(files: Files, config: PretrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    """Loads a model with plain `transformers`, in fp32 and with eager attention."""
    files.weight_paths()  # fetches them, if they are not on this node
    options = {"dtype": torch.float32, "attn_implementation": "eager", "trust_remote_code": trust_remote_code}
    if kind_of(config).head != "tokens":  # the base's own config has no labels, and no processor
        options["config"] = config
    with quiet_loading():  # or a new head is reported as missing
        return auto_class(config).from_pretrained(files.folder(), use_kernels=False, **options).eval()


@contextmanager
def quiet_loading() -> Iterator[None]:
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def quantize(model: PreTrainedModel, layers: Iterable[str], dtype: torch.dtype) -> None:
    """Replaces each layer's weight by what bitsandbytes' own round trip through NF4 makes of it."""
    for layer in map(model.get_submodule, layers):
        if hasattr(layer, "weight"):
            weights = [layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data]
        else:
            weights = [expert for name in matrix_names(layer) for expert in getattr(layer, name).data]
        for weight in weights:
            rounded = weight.to(dtype).float().contiguous()
            codes, state = bitsandbytes().quantize_4bit(rounded, blocksize=64, quant_type="nf4")
            weight.copy_(bitsandbytes().dequantize_4bit(codes, state))


def add_adapters(model: PreTrainedModel, lora: LoraSection, weights: Mapping[str, torch.Tensor]) -> None:
    """Adds peft's own LoRA layers to the modules that `weights` names, and loads `weights` into them."""
    from peft import LoraConfig, inject_adapter_in_model

    adapted = (name.partition(".lora_A")[0].removesuffix(".base_layer") for name in weights if ".lora_A" in name)
    layers = [name for name in adapted if hasattr(model.get_submodule(name), "weight")]
    options: dict[str, Any] = {"use_dora": lora.dora, "use_rslora": lora.rslora}
    options["target_parameters"] = adapted_matrices(model, lora) or None
    options["fan_in_fan_out"] = isinstance(model.get_submodule(layers[0]), Conv1D)
    inject_adapter_in_model(LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=layers, **options), model)
    model.load_state_dict(weights, strict=False)


@dataclass(frozen=True)
class PlainOutputs:
    """The `Outputs` of a plain model, for all of a step's examples."""

    model: PreTrainedModel
    examples: Sequence[Example]
    teacher: PreTrainedModel | None = None
    context_size: int = 1

    @property
    def targets(self) -> Targets:
        ids = np.concatenate([example.next_tokens() for example in self.examples])
        scored = torch.from_numpy(ids[ids != IGNORED]).long()
        return Targets(scored, torch.ones_like(scored))

    def token_log_probabilities(self, decoding: Decoding = UNCHANGED) -> TokenValues:
        drawn = self.targets.ids[:, None]
        values = decoding.log_softmax(self._target_logits(self.model), drawn).gather(1, drawn).squeeze(1)
        positions = [np.flatnonzero(example.next_tokens() != IGNORED) for example in self.examples]
        owners = np.repeat(np.arange(len(positions)), list(map(len, positions)))
        return TokenValues(values.double(), owners, np.concatenate(positions), len(positions), ContextParallelGroup())

    def token_loss(self, scale: float, loss: TokenLoss | None = None) -> torch.Tensor:
        if loss is None:
            return -self.token_log_probabilities().values.sum() * scale
        return loss.plainly(self._target_logits(self.model)) * scale

    def pooled_logits(self) -> torch.Tensor:
        return kind_of(self.model.config).own_pooled_logits(self.model, self.examples)

    @torch.no_grad()
    def teacher_logits(self) -> LogitsOfTargets:
        return self._target_logits(self.teacher).__getitem__

    def _target_logits(self, model: PreTrainedModel) -> torch.Tensor:
        """Returns [targets, vocabulary]."""
        own_logits = kind_of(model.config).own_logits
        return torch.cat([own_logits(model, each)[each.next_tokens() != IGNORED] for each in self.examples]).float()


def start_of(spec: RunSpec) -> PreTrainedModel:
    """Returns the model that the run starts from, without any adapter."""
    source = spec.source
    model = load(source.files, source.config(), source.trust_remote_code)
    if source.kind.head == "score":
        model.load_state_dict(source.kind.new_head_weights(model, source.seed), strict=False)
    quantize(model, spec.tuning_method.layers_in_4_bits(model), scale_dtype_of(source))
    return model


def mean_loss(spec: RunSpec, model: PreTrainedModel, examples: Sequence[Example]) -> torch.Tensor:
    """Returns the loss of the job's objective, with every model that it needs run plainly."""
    objective = spec.objective
    if spec.job.online:
        examples = _as_just_sampled(spec, model, examples)
    kl_examples = objective.kl_examples(examples)
    references = {}
    ratios = np.zeros(0)
    teacher = None
    if spec.job.objective_settings.uses_reference:
        scored = [*examples, *kl_examples]
        references = dict(zip(map(key_of, scored), _log_probabilities(start_of(spec), scored).tolist(), strict=True))
    if kl_examples:
        ratios = _log_probabilities(model, kl_examples) - reference_values(references, kl_examples)
    if spec.teacher:
        teacher = load(spec.teacher.source.files, spec.teacher.source.config(), spec.source.trust_remote_code)
    step = Step(1 / objective.denominator(examples), references, ratios, Tally())
    return objective.loss(PlainOutputs(model, examples, teacher), step)


@torch.no_grad()
def scale(weights: Iterable[torch.Tensor], factor: float) -> None:
    for each in weights:
        each.mul_(factor)


@torch.no_grad()
def _as_just_sampled(spec: RunSpec, model: PreTrainedModel, examples: Sequence[Example]) -> list[Example]:
    """Returns the replies with their advantages, and with none of the log-probabilities that the workers found."""
    fresh = [
        replace(example, sampled=replace(example.sampled, at_start=None, before_updates=None))
        for example in examples
        if example.sampled
    ]
    if spec.job.online and spec.job.online.keeps_starting_weights:
        start = copy.deepcopy(model)
        scale((each for each in start.parameters() if each.requires_grad), STARTING_SCALE)
        SampledTokens(PlainOutputs(start, fresh), Decoding.of(spec.job.sampling, must_vary=True)).keep_as_start()
    return fresh


@torch.no_grad()
def _log_probabilities(model: PreTrainedModel, examples: Sequence[Example]) -> np.ndarray:
    return PlainOutputs(model, examples).token_log_probabilities().sum_by_example().numpy()


def loss_and_gradients(
    spec: RunSpec, model: PreTrainedModel, examples: Sequence[Example], autocast: torch.dtype | None = None
) -> tuple[float, dict[str, torch.Tensor]]:
    """Returns the job's loss on the examples, and the gradient of each parameter that trains."""
    model.train(spec.job.model.batch_norm == "batch")
    scale = _FP16_SCALE if autocast == torch.float16 else 1
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        loss = mean_loss(spec, model, examples)
        coefficient = spec.job.train.balancing_loss
        if coefficient:
            balancing_losses = torch.stack([own_balancing_loss(model, each) for each in examples])
            loss = loss + coefficient * balancing_losses.mean()
    gradients = packing.gradients_of(model, loss * scale)
    return loss.item(), {name: each / scale for name, each in gradients.items()}
