"""Decides whether a model can be packed and split, by trying both on a narrow copy with random weights.

The copy keeps every layer, so no list of layer patterns is needed. Both context slices are computed in one process, so
the driver can refuse a layout before any worker starts.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from transformers import PretrainedConfig, PreTrainedModel

from raytrain_app.data.examples import Example
from raytrain_app.errors import JobError, first_line
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.load.building import meta_model, random_model
from raytrain_app.model.parts import attention_layers
from raytrain_app.model.verify.narrowing import VOCABULARY, narrow_configs, shallow
from raytrain_app.parallel.context import ContextParallelGroup

_ROWS = (23, 7, 13)
_MOST_PARAMETERS = 400_000_000
_CPU = torch.device("cpu")


class NoSmallCopyError(Exception):
    """No narrow copy of the model runs by its own forward pass. That is the probe's fault, and not the model's."""


@dataclass(frozen=True)
class Obstacle:
    reason: str
    is_untested: bool = False  # the probe could not try the model, which may well be fit for packing

    def __str__(self) -> str:
        return f"raytrain could not test it, since {self.reason}" if self.is_untested else self.reason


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


def why_not_packable(
    config: PretrainedConfig, trust_remote_code: bool, first_layers_only: bool = False
) -> Obstacle | None:
    """Returns why the packed and split gradients are not known to be the model's own, or None if they are.

    `first_layers_only` trusts a model whose first layers pass, which will do for a plan but not for training.
    """
    obstacles = []
    for each, is_tried_shallow in kind_of(config).configs_to_try(config):
        if is_tried_shallow:
            obstacles.append(_tried(shallow(each) or each, trust_remote_code))
        elif not (first_layers_only and _first_layers_pass(each, trust_remote_code)):
            obstacles.append(_tried(each, trust_remote_code))
    return next(filter(None, obstacles), None)


def _first_layers_pass(config: PretrainedConfig, trust_remote_code: bool) -> bool:
    first_layers = shallow(config)
    return first_layers is not None and _tried(first_layers, trust_remote_code) is None


def _tried(config: PretrainedConfig, trust_remote_code: bool) -> Obstacle | None:
    with seeded_on_one_thread():
        try:
            model = small_copy(config, trust_remote_code)
            examples = trial_examples(model.config)
            kind = kind_of(model.config)
            kind.check_masking(model, torch.from_numpy(examples[0].input_ids).long()[None])
            examples = kind.trial_examples(model, examples)
            losses = [kind.own_loss(model, example) for example in examples]
            expected = gradients_of(model, torch.stack(losses).sum())
        except JobError:
            raise
        except NoSmallCopyError as error:
            return Obstacle(str(error), is_untested=True)
        except Exception as error:  # whatever the model's own code raises
            return Obstacle(f"a small copy of it fails even unpacked: {first_line(error)}", is_untested=True)
        try:
            return _difference(model, examples, expected)
        except Exception as error:  # any failure means that packing can't be trusted
            return Obstacle(f"it fails when packed: {first_line(error)}")


def small_copy(config: PretrainedConfig, trust_remote_code: bool, expert_parts: int = 1) -> PreTrainedModel:
    """Returns the narrowest copy of the model that runs, with random weights, or raises `NoSmallCopyError`."""
    return next(model for _, model in _small_copies(config, trust_remote_code, expert_parts))


def small_config(config: PretrainedConfig, trust_remote_code: bool, expert_parts: int = 1) -> PretrainedConfig:
    """Returns the config of `small_copy`, which for a vision-language model includes the tower."""
    return next(narrow for narrow, _ in _small_copies(config, trust_remote_code, expert_parts))


def _small_copies(
    config: PretrainedConfig, trust_remote_code: bool, expert_parts: int
) -> Iterator[tuple[PretrainedConfig, PreTrainedModel]]:
    fault = "its config can't be shrunk enough"
    for narrow in narrow_configs(config, expert_parts):
        try:
            if meta_model(copy.deepcopy(narrow), trust_remote_code).num_parameters() > _MOST_PARAMETERS:
                continue
            model = perturbed_model(copy.deepcopy(narrow), trust_remote_code)
            with torch.no_grad():
                is_finite = kind_of(model.config).own_loss(model, trial_examples(narrow)[1]).isfinite()
        except Exception as error:  # whatever the model's own code raises
            fault = f"a small copy of it fails even unpacked: {first_line(error)}"
            continue
        if is_finite:
            yield narrow, model
        fault = "a small copy of it has no finite loss"
    raise NoSmallCopyError(fault)


def perturbed_model(config: PretrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    model = random_model(config, trust_remote_code, "eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)  # a zero or a one would hide what it multiplies
        for layer in attention_layers(model):
            # Gemma 4 leaves its scores unscaled. With random weights, rounding alone would then decide the gradient.
            has_query_norm = getattr(getattr(layer, "q_norm", None), "weight", None) is not None
            if has_query_norm and getattr(layer, "scaling", 0) == 1:
                layer.q_norm.weight /= len(layer.q_norm.weight) ** 0.5
    return model


def trial_examples(config: PretrainedConfig) -> list[Example]:
    random = np.random.default_rng(0)
    rows = [random.integers(2, VOCABULARY // 2, length, dtype=np.int32) for length in _ROWS]
    rows[1][:3] = rows[0][:3]  # so that there are prefixes to share
    rows[2][:9] = rows[0][:9]
    return list(map(kind_of(config).rows.example_class.synthetic, rows, rows[::-1]))


def _difference(model: PreTrainedModel, examples: list[Example], expected: dict[str, torch.Tensor]) -> Obstacle | None:
    floor = 1e-5 * torch.nn.utils.get_total_norm(expected.values())
    kind = kind_of(model.config)
    root = kind.root(model, packed=True)
    root.skip_unread_tokens()
    groups = {"packed": ContextParallelGroup()}
    if not kind.cannot_split:
        groups["split"] = ContextParallelGroup(2, local_ranks=(0, 1))
    elif kind.can_share_prefixes:
        groups["sharing prefixes"] = ContextParallelGroup()
    for how, context in groups.items():
        share = how != "packed" and kind.can_share_prefixes
        batch = kind.collator(model.config, _CPU, context=context, share_prefixes=share)(examples)
        for name, gradient in gradients_of(model, root(batch)).items():
            if not (gradient - expected[name]).norm() <= 1e-3 * expected[name].norm() + floor:
                return Obstacle(f"when {how}, the gradient of {name} is not the model's own")
    return None


def gradients_of(model: PreTrainedModel, loss: torch.Tensor) -> dict[str, torch.Tensor]:
    named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return dict(zip(named, torch.autograd.grad(loss, list(named.values()), materialize_grads=True), strict=True))
