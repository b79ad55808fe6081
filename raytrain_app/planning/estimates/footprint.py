"""Measures the activation bytes and FLOPs of a model, as functions of the sequence lengths in a pack.

Both are linear in the pack's `terms`, so dry runs with placeholder weights on a few short packs give the coefficients.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from transformers import PretrainedConfig

from raytrain_app.config.resolved import Execution
from raytrain_app.config.schema.job import Job
from raytrain_app.data.batching.packing import Cost
from raytrain_app.data.batching.prefixes import unshared_suffixes
from raytrain_app.data.examples import Example
from raytrain_app.model.kinds import input_layer, kind_of, output_layer
from raytrain_app.model.kinds.towers import tower_parameters
from raytrain_app.model.load.base import DTYPES
from raytrain_app.model.load.building import meta_model
from raytrain_app.model.load.frozen import FrozenModel
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.model.parts import blocks
from raytrain_app.model.transforms import transformed
from raytrain_app.model.transforms.base import Build, Purpose
from raytrain_app.model.transforms.experts import fused_experts
from raytrain_app.model.transforms.tuning import tuning_method_for
from raytrain_app.model.transforms.units import cost_of, fsdp_units
from raytrain_app.model.verify.packing import seeded_on_one_thread
from raytrain_app.model.verify.placeholders import use_placeholder_weights
from raytrain_app.planning.estimates.dry_run import IN_MIXERS, MIXER_TOKENS, DryRun, Figures
from raytrain_app.planning.estimates.rewards import reward_model_bytes
from raytrain_app.planning.experts.dry_run import ROUTED, watch_experts

Coefficients = NDArray[np.float64]  # [..., terms]: the dot product with a pack's `terms` gives bytes or FLOPs
Kind = Literal["trained", "frozen", "4-bit"]
Shapes = Counter[tuple[int, int, Kind]]  # counts parameters by (rows, elements in a row, kind)

TOKENS, SCORES, DECODER_TOKENS = 1, 2, 3  # indices into `terms`
# (source, target) lengths of the examples in each dry run. A decoder has only the first length, and needs three runs.
_TRIALS = ((8, 8), (16, 8), (24, 8), (8, 16), (8, 24), (16, 16))


def terms(pack: Sequence[Example], share: bool = False, max_keys: float = np.inf) -> NDArray[np.float64]:
    """Returns [1, tokens computed, attention scores, decoder tokens, decoder scores, cross-attention scores].

    The last three are zero except for an encoder-decoder. Attention over more than `max_keys` keys adds no scores.
    """
    total = np.array([1.0, 0, 0, 0, 0, 0])
    for suffix in unshared_suffixes(pack, share):
        source = len(suffix.positions)
        target = suffix.example.decoder_tokens
        source_keys, target_keys = (keys if keys <= max_keys else 0 for keys in (suffix.positions.stop, target))
        total += (0, source, source * source_keys, target, target * target_keys, target * source_keys)
    return total


@dataclass(frozen=True)
class Footprint:
    """What the estimates need to know about a model. A block is one of its repeated layers."""

    root: Shapes  # the parameters of the root FSDP unit: the embeddings, the head and the like
    units: list[Shapes]  # the parameters of each other FSDP unit
    experts: list[Shapes]  # those of the fused experts in the root and in each unit, which the above leave out
    vocabulary: int
    hidden: int
    heads: int
    kv_heads: int
    head_is_trained: bool
    head_is_tied: bool
    itemsize: int  # bytes in an element of the compute dtype
    optimizer_bytes: int  # of the whole optimizer state
    temporary_weights: int  # elements that a layer makes and drops: weights unpacked from 4 bits, or merged for DoRA
    packed: bool
    can_compile: bool
    can_split: bool  # under context parallelism
    can_share_prefixes: bool
    is_random: bool  # the forward pass draws random numbers, as dropout does
    cost: Cost
    saved: Coefficients  # [blocks, terms]: bytes saved for the backward pass
    inputs: Coefficients  # [blocks, terms]: bytes of the block's input, which is all that gradient checkpointing saves
    kv: Coefficients  # [blocks, terms]: bytes of keys and values
    largest: Coefficients  # [blocks, terms]: bytes of the largest tensor saved
    routed: Coefficients  # [blocks, terms]: bytes of the rows that go to experts
    mixed: NDArray[np.float64]  # [blocks]: bytes that token mixers save for each token of their examples
    mixer_inputs: NDArray[np.float64]  # [blocks]: bytes of the mixers' input for each token
    outside: Coefficients  # [terms]: bytes saved outside the blocks
    flops: Coefficients  # [terms]: FLOPs, without the head's
    forward: Coefficients  # [terms]: those of the forward pass alone
    teacher: "Footprint | None"
    extra_passes: int  # that each step makes without gradients
    reward_model_bytes: int  # which only each node's first worker holds

    def parameters(self, trained_only: bool = False) -> int:
        shapes = self._all_shapes().items()
        return sum(count * rows * row for (rows, row, kind), count in shapes if kind == "trained" or not trained_only)

    def largest_parameter(self) -> int:
        """Returns the number of elements in the largest parameter."""
        return max(rows * row for rows, row, _ in self._all_shapes())

    def frozen(self) -> "Footprint":
        """Returns the footprint of the same model when none of its parameters is trained."""

        def freeze(shapes: Shapes) -> Shapes:
            frozen: Shapes = Counter()
            for (rows, row, kind), count in shapes.items():
                frozen[rows, row, "frozen" if kind == "trained" else kind] += count
            return frozen

        units = list(map(freeze, self.units))
        return replace(self, root=freeze(self.root), units=units, experts=list(map(freeze, self.experts)))

    def _all_shapes(self) -> Shapes:
        return sum((self.root, *self.units, *self.experts), Counter())

    @property
    def expert_count(self) -> int:
        """The most ranks that the experts can be divided among, or 0 if there are none."""
        return math.gcd(*(rows for shapes in self.experts for rows, _, _ in shapes))

    def checkpoint_bytes(self) -> int:
        return 4 * self.parameters(trained_only=True) + self.optimizer_bytes

    def step_flops(self, examples: Sequence[Example], share: bool = False) -> float:
        """Returns the FLOPs that any layout needs: shared prefixes count once; recomputation and padding don't."""
        targets = sum(suffix.targets for suffix in unshared_suffixes(examples, share))
        head = 2 * self.vocabulary * self.hidden * (2 + self.head_is_trained)
        own = float(self.flops[1:] @ terms(examples, share)[1:]) + head * targets
        passes = [self] * self.extra_passes
        if self.teacher:
            passes.append(self.teacher)
        return own + sum(model.forward_flops(examples, share) for model in passes)

    def forward_flops(self, examples: Sequence[Example], share: bool = False) -> float:
        """Returns the FLOPs of a forward pass without gradients."""
        targets = sum(suffix.targets for suffix in unshared_suffixes(examples, share))
        return float(self.forward[1:] @ terms(examples, share)[1:]) + 2 * self.vocabulary * self.hidden * targets


def trace(
    job: Job,
    execution: Execution,
    source: ModelSource,
    packed: bool,
    state_bytes: Callable[[nn.Module], int],
    teacher: FrozenModel | None = None,
) -> Footprint:
    """Measures the footprint of the job's model. `state_bytes` sizes the optimizer's state."""
    model = meta_model(source.config(), source.trust_remote_code)
    dtype = DTYPES[execution.precision]
    head = output_layer(model)
    # `transformers` builds and saves Flan-T5 as tied. Only the second of these keys shows that it is not.
    if any(source.settings.get(key) is False for key in ("tie_word_embeddings", "scale_decoder_outputs")):
        head.weight = nn.Parameter(torch.empty_like(head.weight))
    build = transformed(Build(Purpose.PLAN, model, source, tuning_method_for(job, source), dtype))
    cost = cost_of(model)
    use_placeholder_weights(model, dtype)
    kind = kind_of(model.config)
    with_loss = kind.root(model, packed).train(job.objective_settings.uses_dropout)

    packs, fitted_terms = _trial_packs(model.config, packed)
    with seeded_on_one_thread():
        state = torch.get_rng_state()
        trials = [_dry_run(with_loss, pack) for pack in packs]
        is_random = not torch.equal(state, torch.get_rng_state())
        in_tower = _tower_figures(with_loss, packs[0][0], source.processor is not None)
    pseudoinverse = np.linalg.pinv([terms(pack) * fitted_terms for pack in packs])
    per_token = np.eye(len(terms([])))[TOKENS]

    def fit(name: str) -> Coefficients:
        """Returns the least-squares coefficients: [blocks + 1, terms]. The last row is for outside the blocks."""
        fitted = (pseudoinverse @ np.array([trial[name] for trial in trials], float)).T.round(3).clip(0)
        return fitted + np.outer(in_tower[name], per_token) if name in in_tower else fitted

    def in_mixers(name: str) -> NDArray[np.float64]:
        """Returns each block's figure for one token."""
        return trials[0][IN_MIXERS + name][:-1] / MIXER_TOKENS

    claimed: set[nn.Parameter] = set()
    in_4_bits: set[nn.Parameter] = {getattr(layer, name) for layer, name in build.weights_in_4_bits}
    modules = (*fsdp_units(model, execution.wrap), model)
    of_experts = {parameter for experts in fused_experts(model).values() for parameter in experts.parameters()}
    *in_units, in_root = (_claim_parameters(unit, claimed) for unit in modules)
    root, *units = (_shapes(own - of_experts, in_4_bits) for own in (in_root, *in_units))
    with_dora = [module.weight for module in model.modules() if getattr(module, "lora_magnitude_vector", None)]
    heads = getattr(model.config.get_text_config(), "num_attention_heads", 1)
    teachers_footprint = None
    if teacher:
        teachers_footprint = trace(
            teacher.job_like(job), execution.for_frozen_model(), teacher.source, packed, lambda _: 0
        )
    return Footprint(
        root,
        units,
        [_shapes(own & of_experts, in_4_bits) for own in (in_root, *in_units)],
        vocabulary=head.weight.shape[0],
        hidden=head.weight.shape[1],
        heads=heads,
        kv_heads=getattr(model.config.get_text_config(), "num_key_value_heads", None) or heads,
        head_is_trained=head.weight.requires_grad or bool(source.trained_ids),
        head_is_tied=head.weight is getattr(input_layer(model), "weight", None),
        itemsize=dtype.itemsize,
        optimizer_bytes=state_bytes(model),
        temporary_weights=sum(max((each.numel() for each in weights), default=0) for weights in (in_4_bits, with_dora)),
        packed=packed,
        can_compile=packed and not kind.cannot_compile,
        can_split=packed and not kind.cannot_split,
        can_share_prefixes=packed and kind.can_share_prefixes,
        is_random=is_random,
        cost=cost,
        saved=fit("saved")[:-1],
        inputs=fit("inputs")[:-1],
        kv=fit("kv")[:-1],
        largest=fit("largest")[:-1],
        routed=fit(ROUTED)[:-1],
        mixed=in_mixers("saved"),
        mixer_inputs=in_mixers("inputs"),
        outside=fit("saved")[-1],
        flops=fit("flops").sum(0) + per_token * in_mixers("flops").sum(),
        forward=fit("forward").sum(0) + per_token * in_mixers("forward").sum(),
        teacher=teachers_footprint,
        extra_passes=job.objective_settings.extra_passes,
        reward_model_bytes=reward_model_bytes(job, execution),
    )


def _dry_run(root: ModelWithLoss, pack: list[Example]) -> Figures:
    return DryRun(root, [watch_experts]).run(pack)


def _trial_packs(config: PretrainedConfig, packed: bool) -> tuple[list[list[Example]], NDArray[np.bool_]]:
    """Returns the packs of the dry runs, and which of the `terms` their figures can depend on."""
    make = kind_of(config).rows.example_class.synthetic
    every_term = np.ones(len(terms([])), bool)
    fixed_tokens = kind_of(config).fixed_tokens(config)
    if fixed_tokens:
        tokens = np.zeros(fixed_tokens, np.int32)
        return [[make(tokens, tokens)] * count for count in (1, 2)], np.arange(len(every_term)) <= TOKENS
    examples = [make(np.ones(first, np.int32), np.ones(second, np.int32)) for first, second in _TRIALS]
    distinct = {(len(example.input_ids), len(example.labels)): example for example in examples}
    return [[example] * (2 if packed else 1) for example in distinct.values()], every_term


def _tower_figures(root: ModelWithLoss, text: Example, has_images: bool) -> Figures:
    """Returns the bytes that a trained vision tower's blocks save for each of its tokens. Every token counts as one."""
    tower = tower_parameters(root.model) if has_images else set()
    if not any(parameter.requires_grad for parameter in tower):
        return {}
    example = kind_of(root.model.config).tower_example(root.model.config, text)
    figures = _dry_run(root, [example])
    is_tower = [not tower.isdisjoint(block.parameters()) for block in blocks(root.model)]
    share = np.append(is_tower, False) / (example.tokens - text.tokens)
    return {name: figures[name] * share for name in ("saved", "inputs", "largest")}


def _claim_parameters(unit: nn.Module, claimed: set[nn.Parameter]) -> set[nn.Parameter]:
    """Returns the parameters that no inner unit has claimed, and adds them to `claimed`."""
    own = set(unit.parameters()) - claimed
    claimed |= own
    return own


def _shapes(parameters: set[nn.Parameter], in_4_bits: set[nn.Parameter]) -> Shapes:
    shapes: Shapes = Counter()
    for parameter in parameters:
        kind: Kind = "frozen"
        if parameter.requires_grad:
            kind = "trained"
        elif parameter in in_4_bits:
            kind = "4-bit"
        shapes[len(parameter), parameter.shape[1:].numel(), kind] += 1
    return shapes
