"""The sizes of a model's parameters in a layout: sharded, gathered, and padded as FSDP pads them."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from raytrain_app.config.resolved import Execution
from raytrain_app.model.transforms.quantization import nf4
from raytrain_app.parallel.layout import Groups, Layout
from raytrain_app.planning.estimates.footprint import Footprint, Shapes


class Unit(NamedTuple):
    """The size of some parameters, such as those of an FSDP unit when it is all-gathered."""

    trained: int  # elements
    frozen_bytes: int

    @classmethod
    def sum(cls, units: Iterable["Unit"]) -> "Unit":
        return cls(*map(sum, zip((0, 0), *units, strict=True)))

    def gathered_bytes(self, itemsize: int) -> int:
        return itemsize * self.trained + self.frozen_bytes


class Sharded(NamedTuple):
    """Parameters that have the same shard groups."""

    units: list[Unit]  # the root first
    shard_groups: Groups
    replica_groups: Groups

    @property
    def shards(self) -> int:
        return len(self.shard_groups[0])

    def without_frozen(self) -> "Sharded":
        return self._replace(units=[Unit(unit.trained, 0) for unit in self.units])


def sharded_parts(model: Footprint, layout: Layout) -> list[Sharded]:
    """Returns the parameters other than fused experts, and then a worker's share of those experts."""
    if model.expert_count % layout.experts:  # as a teacher's may not be divided
        layout = replace(layout, experts=1)
    others = [_padded(shapes, layout.shards, model.itemsize) for shapes in (model.root, *model.units)]
    experts = [_padded(shapes, layout.expert_shards, model.itemsize, layout.experts) for shapes in model.experts]
    by_share = [_transposed(replica) for replica in layout.expert_grid]  # [replica][share][shard]
    return [
        Sharded(others, layout.shard_groups, _transposed(layout.shard_groups)),
        Sharded(
            experts,
            [group for replica in by_share for group in replica],
            _transposed([[rank for group in replica for rank in group] for replica in by_share]),
        ),
    ]


def local_share(model: Footprint, layout: Layout, shards_frozen: bool = True) -> Unit:
    """Returns what one worker stores."""
    shares = []
    for part in sharded_parts(model, layout):
        trained, frozen_bytes = Unit.sum(part.units)
        shares.append(Unit(trained // part.shards, frozen_bytes // part.shards if shards_frozen else frozen_bytes))
    return Unit.sum(shares)


def gathered_units(model: Footprint, layout: Layout, offload: bool, shards_frozen: bool = True) -> list[Unit]:
    """Returns each unit's gathered copy, the root's first. Frozen parameters that are not sharded are used in place."""
    copies = (
        part.units if offload or (part.shards > 1 and shards_frozen) else part.without_frozen().units
        for part in sharded_parts(model, layout)
    )
    return [Unit.sum(parts) for parts in zip(*copies, strict=True)]


def gathered_in_training(model: Footprint, layout: Layout, execution: Execution) -> list[Unit]:
    """Returns `gathered_units` for the model that trains."""
    units = gathered_units(model, layout, execution.offload, execution.shards_frozen)
    return [Unit(0, 0)] * len(units) if execution.trains_in_place else units


def pinned_padding(model: Footprint, layout: Layout) -> int:
    """Returns the bytes that pinning adds to a worker's offloaded parameters and gradients.

    Each shard is a block of its own, which torch's pinned allocator rounds up to a power of two.
    """
    if model.expert_count % layout.experts:
        layout = replace(layout, experts=1)
    groups = [(shapes, layout.shards, None) for shapes in (model.root, *model.units)]
    of_experts = [(shapes, layout.expert_shards, layout.experts) for shapes in model.experts]
    padding = 0
    for shapes, shards, expert_shares in (*groups, *of_experts):
        for shape, count in shapes.items():
            trained, frozen_bytes = _padded(Counter([shape]), shards, model.itemsize, expert_shares)
            size = (4 * trained + frozen_bytes) // shards
            blocks = [size, size] if trained else [size]  # with its gradient
            if shape[2] == "4-bit":
                codes = round(size / nf4.BYTES_PER_VALUE / 2)
                blocks = [codes, size - codes]
            padding += count * sum((1 << (block - 1).bit_length()) - block for block in blocks if block)
    return padding


def temporary_weight_bytes(model: Footprint, layout: Layout) -> float:
    """Returns a worker's bytes of the weights that a layer makes and drops. It makes only its own experts'."""
    return model.itemsize * model.temporary_weights / layout.experts


def padded_share(model: Footprint, layout: Layout) -> float:
    """Returns the size of the parameters with FSDP's padding, relative to their size without it."""
    others, experts = (Unit.sum(part.units).gathered_bytes(model.itemsize) for part in sharded_parts(model, layout))
    plain = local_share(model, Layout([[0]], [[0]])).gathered_bytes(model.itemsize)
    return (others + experts * layout.experts) / plain


def _padded(shapes: Shapes, shards: int, itemsize: int, expert_shares: int | None = None) -> Unit:
    """Returns the parameters' size once FSDP has padded their rows to a multiple of `shards`.

    The rows of fused experts are experts, and those of any other 4-bit weight are its blocks.
    """
    sizes: Counter[str] = Counter()
    for (rows, row, kind), count in shapes.items():
        if expert_shares:
            rows //= expert_shares
        elif kind == "4-bit":
            rows = math.ceil(rows * row / nf4.BLOCK)
            row = nf4.BLOCK
        sizes[kind] += count * math.ceil(rows / shards) * shards * row
    return Unit(sizes["trained"], itemsize * sizes["frozen"] + int(nf4.BYTES_PER_VALUE * sizes["4-bit"]))


def _transposed(groups: Groups) -> Groups:
    return [list(ranks) for ranks in zip(*groups, strict=True)]
