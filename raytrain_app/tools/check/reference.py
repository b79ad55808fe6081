"""The reference: one process, plain `transformers` with eager attention, fp32, one unpadded example at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers import logging
from transformers.pytorch_utils import Conv1D

from raytrain_app.config.schema.job import traits_of
from raytrain_app.config.schema.model import LoraSection
from raytrain_app.data.examples import IGNORED, Example
from raytrain_app.model.images.pixels import Pixels
from raytrain_app.model.images.processor import Processor
from raytrain_app.model.kinds.heads import gives_classes, gives_scores, new_head_weights
from raytrain_app.model.load.building import auto_class
from raytrain_app.model.load.files import Files
from raytrain_app.model.transforms.experts import matrix_names
from raytrain_app.model.transforms.quantization.choice import scale_dtype_of
from raytrain_app.model.transforms.quantization.library import bitsandbytes
from raytrain_app.model.transforms.tuning.expert_adapters import adapted_matrices
from raytrain_app.model.verify import packing as probe
from raytrain_app.objectives.step import Step, Tally, key_of, reference_values
from raytrain_app.training.spec import RunSpec

_FP16_SCALE = 1024


def load(files: Files, config: Any, trust_remote_code: bool) -> Any:
    files.weight_paths()  # fetches them, if they are not on this node
    options = {"dtype": torch.float32, "attn_implementation": "eager", "trust_remote_code": trust_remote_code}
    if gives_scores(config) or gives_classes(config):  # the base's own config has no labels, and no processor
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


def quantize(model: Any, layers: Iterable[str], dtype: torch.dtype) -> None:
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


def add_adapters(model: Any, lora: LoraSection, weights: Mapping[str, torch.Tensor]) -> None:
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

    model: Any
    examples: Sequence[Example]
    teacher: Any = None
    peers: int = 1

    def summed_loss(self, scale: float) -> torch.Tensor:
        return -self.log_probabilities().sum() * scale

    def log_probabilities(self) -> torch.Tensor:
        return -torch.stack([probe.own_loss(self.model, example) for example in self.examples]).double()

    def scores(self) -> torch.Tensor:
        tokens = (torch.tensor(example.input_ids).long()[None] for example in self.examples)
        return torch.cat([self.model(input_ids=each, use_cache=False).logits[0] for each in tokens]).double()

    def class_logits(self) -> torch.Tensor:
        if self.model.training:  # batch normalisation then takes the step as one batch
            return self.model(
                **Pixels.of_rows(Processor.of(self.model.config), self.examples, ()).wait()
            ).logits.float()
        return torch.stack([probe.own_logits(self.model, example) for example in self.examples]).float()

    def distillation_loss(
        self, scale: float, temperature: float, sft_weight: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        def softened(model: Any) -> torch.Tensor:
            logits = [probe.own_logits(model, each)[each.next_tokens() != IGNORED] for each in self.examples]
            return (torch.cat(logits).float() / temperature).log_softmax(-1)

        divergence = F.kl_div(softened(self.model), softened(self.teacher).detach(), reduction="sum", log_target=True)
        cross_entropy = self.summed_loss(1)
        loss = (1 - sft_weight) * temperature**2 * divergence + sft_weight * cross_entropy
        return loss * scale, torch.stack([divergence.double(), cross_entropy])


def start_of(spec: RunSpec) -> Any:
    """Returns the model that the run starts from, without any adapter."""
    source = spec.source
    model = load(source.files, source.config(), source.trust_remote_code)
    if gives_scores(model.config):
        model.load_state_dict(new_head_weights(model, source.seed), strict=False)
    quantize(model, spec.tuning_method.quantized_layers(model), scale_dtype_of(source))
    return model


def mean_loss(spec: RunSpec, model: Any, examples: Sequence[Example]) -> torch.Tensor:
    """Returns the loss of the job's objective, with every model that it needs run plainly."""
    objective, probes = spec.objective, spec.objective.probes(examples)
    references, ratios, teacher = {}, np.zeros(0), None
    with torch.no_grad():
        if traits_of(spec.job).uses_reference:
            scored = PlainOutputs(start_of(spec), [*examples, *probes])
            references = dict(zip(map(key_of, scored.examples), scored.log_probabilities().tolist(), strict=True))
        if probes:
            ratios = PlainOutputs(model, probes).log_probabilities().numpy() - reference_values(references, probes)
    if spec.teacher:
        teacher = load(spec.teacher.source.files, spec.teacher.source.config(), spec.source.trust_remote_code)
    step = Step(1 / objective.denominator(examples), references, ratios, Tally())
    return objective.loss(PlainOutputs(model, examples, teacher), step)


def loss_and_gradients(
    spec: RunSpec, model: Any, examples: Sequence[Example], autocast: torch.dtype | None = None
) -> tuple[float, dict[str, torch.Tensor]]:
    model.train(spec.job.model.batch_norm == "batch")
    scale = _FP16_SCALE if autocast == torch.float16 else 1
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        loss = mean_loss(spec, model, examples)
        if coefficient := float(spec.job.train.balancing_loss):
            loss = loss + coefficient * torch.stack([probe.own_balancing_loss(model, each) for each in examples]).mean()
    return loss.item(), {name: each / scale for name, each in probe.gradients_of(model, loss * scale).items()}
