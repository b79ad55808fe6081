"""Measures the activation bytes and FLOPs of a model, as functions of the sequence lengths in a pack.

Both are linear in the pack's `terms`, so dry runs with placeholder weights on a few short packs give the coefficients.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from raytrain_app.data.examples import Example
from raytrain_app.data.packing import Cost, Pack
from raytrain_app.data.prefixes import unshared_suffixes
from raytrain_app.job.schema import Job, traits_of
from raytrain_app.model.architectures import architecture_of, collator_for
from raytrain_app.model.attention.relative_bias import EncoderDecoderSpans
from raytrain_app.model.base import DTYPES
from raytrain_app.model.building import meta_model
from raytrain_app.model.frozen import FrozenModel
from raytrain_app.model.placeholders import DryRunMode, is_placeholder, use_placeholder_weights
from raytrain_app.model.probe import seeded_on_one_thread
from raytrain_app.model.score_head import gives_scores, output_layer
from raytrain_app.model.source import ModelSource
from raytrain_app.model.tuning import tuning_method_for
from raytrain_app.model.units import blocks, cost_of, fsdp_units
from raytrain_app.model.with_loss import ModelWithLoss

Coefficients = NDArray[np.float64]  # [..., terms]: the dot product with a pack's `terms` gives bytes or FLOPs
Kind = Literal["trained", "frozen", "quantized"]
Shapes = Counter[tuple[int, int, Kind]]  # counts parameters by (rows, elements in a row, kind)

TOKENS, PAIRS, DECODER_TOKENS = 1, 2, 3  # indices into `terms`
_OUTSIDE = -1  # the index, after the blocks, for whatever lies outside them
# (source, target) lengths of the examples in each dry run. A decoder has only the first length, and needs three runs.
_TRIALS = ((8, 8), (16, 8), (24, 8), (8, 16), (8, 24), (16, 16))


def terms(pack: Sequence[Example], share: bool = False, max_keys: float = np.inf) -> NDArray[np.float64]:
    """Returns [1, tokens computed, query-key pairs, decoder tokens, decoder pairs, cross-attention pairs].

    The last three are zero except for an encoder-decoder. Attention over more than `max_keys` keys adds no pairs.
    """
    total = np.array([1.0, 0, 0, 0, 0, 0])
    for suffix in unshared_suffixes(pack, share):
        source, target = len(suffix.positions), suffix.example.decoder_tokens
        source_keys, target_keys = (keys if keys <= max_keys else 0 for keys in (suffix.positions.stop, target))
        total += (0, source, source * source_keys, target, target * target_keys, target * source_keys)
    return total


@dataclass(frozen=True)
class Footprint:
    """What the estimates need to know about a model. A block is one of its repeated layers."""

    root: Shapes  # the parameters of the root FSDP unit: the embeddings, the head and the like
    units: list[Shapes]  # the parameters of each other FSDP unit
    vocabulary: int
    hidden: int
    heads: int
    kv_heads: int
    head_is_trained: bool
    head_is_tied: bool
    itemsize: int  # bytes in an element of the compute dtype
    optimizer_bytes: int  # of the whole optimizer state
    temporary_weights: int  # elements of the weights that a layer makes and drops: dequantised, or merged for DoRA
    packed: bool
    can_share_prefixes: bool
    is_random: bool  # the forward pass draws random numbers, as dropout does
    cost: Cost
    saved: Coefficients  # [blocks, terms]: bytes saved for the backward pass
    inputs: Coefficients  # [blocks, terms]: bytes of the block's input, which is all that gradient checkpointing saves
    kv: Coefficients  # [blocks, terms]: bytes of keys and values
    largest: Coefficients  # [blocks, terms]: bytes of the largest tensor saved
    outside: Coefficients  # [terms]: bytes saved outside the blocks
    flops: Coefficients  # [terms]: FLOPs, without the head's
    forward: Coefficients  # [terms]: those of the forward pass alone
    teacher: "Footprint | None"
    extra_passes: int  # that each step makes without gradients

    def parameters(self, trained_only: bool = False) -> int:
        shapes = (item for unit in (self.root, *self.units) for item in unit.items())
        return sum(count * rows * row for (rows, row, kind), count in shapes if kind == "trained" or not trained_only)

    def checkpoint_bytes(self) -> int:
        return 4 * self.parameters(trained_only=True) + self.optimizer_bytes

    def step_flops(self, examples: Sequence[Example], share: bool = False) -> float:
        """Returns the FLOPs that any layout needs: shared prefixes count once; recomputation and padding don't."""
        targets = sum(suffix.targets for suffix in unshared_suffixes(examples, share))
        head = 2 * self.vocabulary * self.hidden * (2 + self.head_is_trained)
        own = float(self.flops[1:] @ terms(examples, share)[1:]) + head * targets
        passes = [self] * self.extra_passes + ([self.teacher] if self.teacher else [])
        return own + sum(model.forward_flops(examples, share) for model in passes)

    def forward_flops(self, examples: Sequence[Example], share: bool = False) -> float:
        """Returns the FLOPs of a forward pass without gradients."""
        targets = sum(suffix.targets for suffix in unshared_suffixes(examples, share))
        return float(self.forward[1:] @ terms(examples, share)[1:]) + 2 * self.vocabulary * self.hidden * targets


def trace(
    job: Job,
    source: ModelSource,
    packed: bool,
    state_bytes: Callable[[nn.Module], int],
    teacher: FrozenModel | None = None,
) -> Footprint:
    """Measures the footprint of the job's model. `train.precision` must not be `auto`.

    `state_bytes` sizes the optimizer's state. Quantised layers run as plain ones, which save the same activations.
    """
    model = meta_model(source.config(), source.trust_remote_code)
    dtype = DTYPES[job.train.precision]
    head = output_layer(model)
    # `transformers` builds and saves Flan-T5 as tied. Only the second of these keys shows that it is not.
    if any(source.settings.get(key) is False for key in ("tie_word_embeddings", "scale_decoder_outputs")):
        head.weight = nn.Parameter(torch.empty_like(head.weight))
    method = tuning_method_for(job, source)
    quantized_layers = method.quantized_layers(model).values()
    method.apply(model, dtype)
    cost = cost_of(model)
    use_placeholder_weights(model, dtype)
    with_loss = ModelWithLoss(model, packed).train(traits_of(job).uses_dropout)
    architecture = architecture_of(model.config)

    make = architecture.rows.example_class.synthetic
    examples = [make(np.ones(first, np.int32), np.ones(second, np.int32)) for first, second in _TRIALS]
    distinct = {(len(example.input_ids), len(example.labels)): example for example in examples}
    packs = [[example] * (2 if packed else 1) for example in distinct.values()]
    with seeded_on_one_thread():
        state = torch.get_rng_state()
        trials = [_DryRun(with_loss).run(pack) for pack in packs]
        is_random = not torch.equal(state, torch.get_rng_state())
    pseudoinverse = np.linalg.pinv([terms(pack) for pack in packs])

    def fit(name: str) -> Coefficients:
        """Returns the least-squares coefficients: [blocks + 1, terms]. The last row is for outside the blocks."""
        return (pseudoinverse @ np.array([trial[name] for trial in trials], float)).T.round(3).clip(0)

    claimed: set[nn.Parameter] = set()
    quantized: set[Any] = {layer.weight for layer in quantized_layers}
    modules = (*fsdp_units(model, job.parallel.wrap), model)
    *units, root = (_claim_parameters(unit, claimed, quantized) for unit in modules)
    with_dora = [module.weight for module in model.modules() if getattr(module, "lora_magnitude_vector", None)]
    heads = getattr(model.config.get_text_config(), "num_attention_heads", 1)
    return Footprint(
        root,
        units,
        vocabulary=head.weight.shape[0],
        hidden=head.weight.shape[1],
        heads=heads,
        kv_heads=getattr(model.config.get_text_config(), "num_key_value_heads", None) or heads,
        head_is_trained=head.weight.requires_grad or bool(source.added_ids),
        head_is_tied=head.weight is model.get_input_embeddings().weight,
        itemsize=dtype.itemsize,
        optimizer_bytes=state_bytes(model),
        temporary_weights=sum(max((each.numel() for each in weights), default=0) for weights in (quantized, with_dora)),
        packed=packed,
        can_share_prefixes=packed and architecture.can_share_prefixes,
        is_random=is_random,
        cost=cost,
        saved=fit("saved")[:-1],
        inputs=fit("inputs")[:-1],
        kv=fit("kv")[:-1],
        largest=fit("largest")[:-1],
        outside=fit("saved")[-1],
        flops=fit("flops").sum(0),
        forward=fit("forward").sum(0),
        teacher=trace(teacher.job_like(job), teacher.source, packed, lambda _: 0) if teacher else None,
        extra_passes=traits_of(job).extra_passes,
    )


def _claim_parameters(unit: nn.Module, claimed: set[nn.Parameter], quantized: set[nn.Parameter]) -> Shapes:
    """Returns the shapes of the parameters that no inner unit has claimed, and adds those parameters to `claimed`."""
    own = set(unit.parameters()) - claimed
    claimed |= own
    shapes: Shapes = Counter()
    for parameter in own:
        kind: Kind = "trained" if parameter.requires_grad else "quantized" if parameter in quantized else "frozen"
        shapes[len(parameter), parameter.shape[1:].numel(), kind] += 1
    return shapes


class _DryRun:
    """A forward pass with placeholder weights that counts the bytes saved and the FLOPs of each block."""

    def __init__(self, root: ModelWithLoss) -> None:
        self._root = root
        self._blocks = blocks(root.model)
        self._figures: dict[str, Any] = defaultdict(lambda: np.zeros(len(self._blocks) + 1))
        self._block = _OUTSIDE
        self._mode = DryRunMode()
        self._seen = weakref.WeakSet(parameter.untyped_storage() for parameter in root.parameters())
        self._outputs: dict[Any, list[tuple[int, Any]]] = defaultdict(list)  # (block, output), by kind of block

    def run(self, pack: Pack) -> dict[str, Any]:
        """Returns an array for each figure, with an entry for each block and a last one for outside the blocks."""
        model = self._root.model
        batch = collator_for(model.config, torch.device("cpu"), self._root.packed)(pack)
        if spans := batch.inputs.get("spans"):
            for each in vars(spans).values() if isinstance(spans, EncoderDecoderSpans) else [spans]:
                each.gather = self._gather
        with ExitStack() as stack:
            for index, block in enumerate(self._blocks):
                block.forward = partial(self._forward, index, block.forward)
                stack.callback(delattr, block, "forward")
            head = output_layer(model)
            stack.enter_context(head.register_forward_pre_hook(lambda *_: self._move_to(_OUTSIDE)))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._save, lambda saved: saved))
            stack.enter_context(self._mode)
            if self._root.packed or gives_scores(model.config):
                self._root.hidden_states(batch)
            else:
                model(**batch.inputs, use_cache=False)
        return self._figures

    def _forward(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs two blocks of each kind, as the first may pay for tensors that all share. The rest copy the second."""
        hidden = args[0] if args else kwargs["hidden_states"]
        shapes = tuple((name, each.shape, each.requires_grad) for name, each in self._blocks[index].named_parameters())
        outputs = self._outputs[hidden.shape, hidden.requires_grad, shapes]
        if len(outputs) == 2:
            second, output = outputs[1]
            for figures in self._figures.values():
                figures[index] = figures[second]
            return output
        self._figures["inputs"][index] = hidden.nbytes
        self._move_to(index)
        output = forward(*args, **kwargs)
        outputs.append((index, output))
        self._move_to(_OUTSIDE)
        return output

    def _move_to(self, block: int) -> None:
        self._figures["flops"][self._block] += self._mode.flops
        self._figures["forward"][self._block] += self._mode.forward_flops
        self._mode.flops = self._mode.forward_flops = 0
        self._block = block

    def _gather(self, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        self._figures["kv"][self._block] += key.nbytes + value.nbytes
        return key, value

    def _save(self, tensor: torch.Tensor) -> None:
        """Counts a tensor that autograd saves, and discards it, since there will be no backward pass."""
        if not is_placeholder(tensor) and (storage := tensor.untyped_storage()) not in self._seen:
            self._seen.add(storage)
            self._figures["saved"][self._block] += storage.nbytes()
            self._figures["largest"][self._block] = max(self._figures["largest"][self._block], storage.nbytes())
