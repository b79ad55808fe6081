"""Expert parallelism: each rank of a group holds some of a layer's experts, and tokens travel to them and back."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from raytrain_app.parallel.exchange import Waiting, all_to_all
from raytrain_app.parallel.mesh import Mesh

# Takes rows that are sorted by expert, [rows, features], and each expert's number of rows. Returns a row for each.
RunExperts = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class ExpertGroup:
    """Rank i of the group holds the i-th run of consecutive experts."""

    group: dist.ProcessGroup
    waiting: Waiting

    @classmethod
    def of(cls, mesh: Mesh) -> "ExpertGroup":
        assert mesh.experts is not None
        return cls(mesh.experts.get_group("experts"), mesh.stopwatch.waiting)

    @property
    def size(self) -> int:
        return self.group.size()

    def run(self, rows: Tensor, counts: Tensor, run_local: RunExperts) -> Tensor:
        """Does for all experts what `run_local` does for this rank's. This is a collective, and drops no row."""
        ranks = self.size
        asked = counts.view(ranks, -1)  # [to each rank, for each of its experts]
        given = all_to_all(asked, [1] * ranks, [1] * ranks, self.group, self.waiting)
        sent, received = torch.stack([asked.sum(1), given.sum(1)]).tolist()  # the host has to know the sizes
        rows = all_to_all(rows, sent, received, self.group, self.waiting)

        local_experts = torch.arange(asked.shape[1], device=rows.device).repeat(ranks)
        by_expert = local_experts.repeat_interleave(given.flatten(), output_size=len(rows)).argsort(stable=True)
        outputs = run_local(rows.index_select(0, by_expert), given.sum(0)).index_select(0, by_expert.argsort())
        return all_to_all(outputs, received, sent, self.group, self.waiting)
