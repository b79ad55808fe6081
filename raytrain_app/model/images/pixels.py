"""Turns a micro-batch's images into tensors in background threads, while the model works on earlier ones."""

import os
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import torch

from raytrain_app.data.examples import Example
from raytrain_app.data.images.augmentation import augmented
from raytrain_app.data.images.decoding import decode
from raytrain_app.model.images.processor import Processor

Tensors = dict[str, torch.Tensor]

_MOST_THREADS = 16


class Pixels:
    """The model's inputs that come from images. This is not a dataclass, or FSDP would search it for tensors."""

    def __init__(self, tensors: Tensors, filling: Sequence[Future[None]]) -> None:
        self._tensors = tensors
        self._filling = filling

    @classmethod
    def from_one_task(cls, make: Callable[[], Tensors]) -> "Pixels":
        tensors: Tensors = {}
        return cls(tensors, [_threads().submit(lambda: tensors.update(make()))])

    @classmethod
    def of_rows(
        cls, processor: Processor, examples: Sequence[Example], augment: Collection[str], pinned: bool = False
    ) -> "Pixels":
        """Starts to fill a classifier's batch, a row for each example. The row is black if the example has no image."""

        def fill(row: int, example: Example) -> None:
            inputs = blank
            if example.images:
                image = augmented(decode(example.images[0]), augment, example.draw)
                inputs = processor.classifier_inputs(image)
            for name, value in inputs.items():
                tensors[name][row].numpy()[...] = value.numpy()  # torch's copy would start threads of its own

        def batch_like(value: torch.Tensor) -> torch.Tensor:
            # Convolutions are fastest if a pixel's channels are adjacent, and they pass that layout on.
            layout = torch.channels_last if value.ndim == 3 else torch.contiguous_format
            return torch.empty(len(examples), *value.shape, dtype=value.dtype, pin_memory=pinned, memory_format=layout)

        blank = processor.blank_inputs()
        tensors = {name: batch_like(value) for name, value in blank.items()}
        return cls(tensors, [_threads().submit(fill, *item) for item in enumerate(examples)])

    def wait(self) -> Tensors:
        for task in self._filling:
            task.result()
        return self._tensors

    def on(self, device: torch.device, dtype: torch.dtype) -> Tensors:
        moved = {name: value.to(device, non_blocking=True) for name, value in self.wait().items()}
        return {name: value.to(dtype) if value.is_floating_point() else value for name, value in moved.items()}


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS), "images")


os.register_at_fork(after_in_child=_threads.cache_clear)  # a forked process has none of the threads
