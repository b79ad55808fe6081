"""Decides whether a model can be packed and split, by trying both on a narrow copy with random weights."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from raytrain_app.data.examples import Example
from raytrain_app.job.errors import JobError, first_line
from raytrain_app.model.architectures import architecture_of, collator_for
from raytrain_app.model.building import meta_model, random_model
from raytrain_app.model.with_loss import ModelWithLoss
from raytrain_app.parallel.context import Peers

VOCABULARY, _HEADS, _ROWS = 96, 4, (23, 7, 13)
_MOST_PARAMETERS = 400_000_000
_FIRST_LAYERS = 8
_CEILINGS = {
    r"vocab_size": VOCABULARY,
    r"_token_id$": 1,
    r"intermediate_size|ffn_dim|ffn_hidden_size|^d_ff$|^n_inner$|_lora_rank$": 16,
    # Shorter than the rows, so that a window which exists only in the model's mask shows.
    r"(^|_)(sliding_window|window_size|chunk_size|floor_scale|index_topk)$": 5,
    r"soft_?cap": 0.5,
    r"^initializer_range$": 0.03,
}


@contextmanager
def seeded_on_one_thread(seed: int = 0) -> Iterator[None]:
    """Runs seeded and on one thread, which suits small tensors. The caller's random state is left alone."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.manual_seed(seed)
            yield
    finally:
        torch.set_num_threads(threads)


def why_not_packable(config: Any, trust_remote_code: bool, first_layers_only: bool = False) -> str | None:
    """Returns why the packed and split gradients are not the model's own, or None if they are.

    `first_layers_only` trusts a model whose first layers pass, which will do for a plan but not for training.
    """
    if first_layers_only and (first := shallow(config)) and not why_not_packable(first, trust_remote_code):
        return None
    with seeded_on_one_thread():
        try:
            return _compare(with_narrow_layers(config), trust_remote_code)
        except JobError:
            raise
        except Exception as error:  # any failure means that packing can't be trusted
            return f"a small copy of it fails when packed: {first_line(error)}"


def shallow(config: Any) -> Any | None:
    """Returns the config with its first layers only, or None if it has no more."""
    layers = vars(config).get("num_hidden_layers", 0)
    if layers <= _FIRST_LAYERS:
        return None
    config = copy.deepcopy(config)
    by_layer = {name: value for name, value in vars(config).items() if isinstance(value, list) and len(value) == layers}
    vars(config).update({name: value[:_FIRST_LAYERS] for name, value in by_layer.items()})
    config.num_hidden_layers = _FIRST_LAYERS
    return config


def with_narrow_layers(config: Any) -> Any:
    """Returns a narrow copy of the config. It keeps every layer, and the head size, on which much else depends."""
    config = copy.deepcopy(config)
    config.architectures = None  # a reward model's backbone is tried as a language model
    for name in config.sub_configs:
        if getattr(config, name) is not None:
            setattr(config, name, with_narrow_layers(getattr(config, name)))
    heads = getattr(config, "num_attention_heads", None)
    if isinstance(heads, int) and heads > _HEADS and hasattr(config, "hidden_size"):
        if key_heads := getattr(config, "num_key_value_heads", None):
            config.num_key_value_heads = _HEADS if key_heads == heads else min(key_heads, 2)
        config.hidden_size = config.hidden_size // heads * _HEADS
        config.num_attention_heads = _HEADS
    for name, value in list(vars(config).items()):
        for pattern, ceiling in _CEILINGS.items():
            if type(value) in (int, float) and value > ceiling and re.search(pattern, name):
                setattr(config, name, ceiling)
    return config


def is_small(config: Any, trust_remote_code: bool) -> bool:
    return meta_model(copy.deepcopy(config), trust_remote_code).num_parameters() <= _MOST_PARAMETERS


def perturbed_model(config: Any, trust_remote_code: bool) -> Any:
    model = random_model(config, trust_remote_code, "eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)  # a zero or a one would hide what it multiplies
    return model


def _compare(config: Any, trust_remote_code: bool) -> str | None:
    if not is_small(config, trust_remote_code):
        return "its config can't be shrunk enough to check"
    model = perturbed_model(config, trust_remote_code)
    architecture = architecture_of(config)
    random = np.random.default_rng(0)
    rows = [random.integers(2, VOCABULARY // 2, length, dtype=np.int32) for length in _ROWS]
    rows[1][:3], rows[2][:9] = rows[0][:3], rows[0][:9]
    examples = list(map(architecture.rows.example_class.synthetic, rows, rows[::-1]))
    architecture.check_masking(model, torch.from_numpy(rows[0]).long()[None])

    expected = gradients_of(model, torch.stack([own_loss(model, example) for example in examples]).sum())
    floor = 1e-5 * torch.nn.utils.get_total_norm(expected.values())
    root = ModelWithLoss(model, packed=True)
    for how, peers in (("packed", Peers()), ("split", Peers(2, held=(0, 1)))):
        batch = collator_for(config, torch.device("cpu"), peers=peers, share_prefixes=peers.count > 1)(examples)
        for name, gradient in gradients_of(model, root(batch)).items():
            if not (gradient - expected[name]).norm() <= 1e-3 * expected[name].norm() + floor:
                return f"when {how}, the gradient of {name} is not the model's own"
    return None


def own_logits(model: Any, example: Example) -> torch.Tensor:
    """Returns an example's logits, by the model's own forward pass: [positions, vocabulary]."""
    inputs = {name: torch.tensor(tokens).long()[None] for name, tokens in example.model_inputs().items()}
    return model(**inputs, use_cache=False).logits[0]


def own_loss(model: Any, example: Example) -> torch.Tensor:
    return F.cross_entropy(own_logits(model, example), torch.tensor(example.next_tokens()).long(), reduction="sum")


def gradients_of(model: Any, loss: torch.Tensor) -> dict[str, torch.Tensor]:
    named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return dict(zip(named, torch.autograd.grad(loss, list(named.values()), materialize_grads=True), strict=True))
