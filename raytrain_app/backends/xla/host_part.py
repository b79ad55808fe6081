"""A host's part of a weight, in the form that torch's Distributed Checkpoint writes and reads."""

from collections.abc import Sequence

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType


class HostPart(torch.Tensor):
    """A tensor with the whole weight's shape and one part's memory. Its methods are the checkpoint's hooks."""

    held: torch.Tensor
    place: ChunkStorageMetadata

    @classmethod
    def of(cls, values: torch.Tensor, shape: Sequence[int], place: Sequence[slice]) -> torch.Tensor:
        """Wraps a part, unless it is the whole weight. Of hosts that hold the same values, only one writes them."""
        if values.shape == tuple(shape):
            return values
        part = values.new_empty(()).expand(*shape).as_subclass(cls)
        offsets = torch.Size(each.start for each in place)
        part.held = values
        part.place = ChunkStorageMetadata(offsets, values.shape)
        return part

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [self.place] if self.held.numel() else []

    def __create_write_items__(self, name: str, _: object) -> list[WriteItem]:
        data = TensorWriteData(self.place, TensorProperties.create_from_tensor(self.held), self.shape)
        item = WriteItem(MetadataIndex(name, self.place.offsets), WriteItemType.SHARD, tensor_data=data)
        return [item] if self.held.numel() else []

    def __get_tensor_shard__(self, _: MetadataIndex) -> torch.Tensor:
        return self.held


def values_of(part: torch.Tensor) -> torch.Tensor:
    return part.held if isinstance(part, HostPart) else part
