"""The FSDP root of a classifier. The model's own head runs, on one pooled hidden state for each example of a pack.

Each family of encoder has its own head, and all of them read only the first token or the mean.
"""

from contextlib import ExitStack

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.utils import ModelOutput

from raytrain_app.model.kinds import output_layer
from raytrain_app.model.kinds.backbones import is_an_encoder
from raytrain_app.model.kinds.classifiers.last_block import LastBlock
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.model.packed.micro_batch import MicroBatch
from raytrain_app.model.parts import arguments_of
from raytrain_app.parallel.transfer import to_device


def trial_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Returns a summed loss that depends on every output, for comparing two ways to run a model. It trains nothing.

    logits: [examples, outputs]; labels: [examples]. The added zero gives a single output something to differ from.
    """
    return F.cross_entropy(F.pad(logits, (0, 1)), labels, reduction="sum")


class ClassifierWithLoss(ModelWithLoss):
    _last_block: LastBlock | None = None

    def skip_unread_tokens(self) -> None:
        if self._packing:
            self._last_block = LastBlock(self.model)

    def summed_loss(self, batch: MicroBatch, factor: float = 1.0) -> Tensor:
        labels = to_device(np.concatenate([example.labels for example in batch.pack]), batch.targets.device)
        return trial_loss(self.pooled_logits(batch), labels) * factor

    def pooled_logits(self, batch: MicroBatch) -> Tensor:
        """Returns [examples, classes] in float32. Every context-parallel rank gets all of the pack's examples."""
        if not self._packing:
            options = {"use_cache": False} if "use_cache" in arguments_of(self.model) else {}
            return self.model(**self.inputs_of(batch), **options).logits.float()
        self._packing.begin(batch)
        if self._last_block:
            self._last_block.rows = batch.scored
        if is_an_encoder(self.model.config):
            return self._through_own_head(batch).float()
        hidden = self._run(self.model.base_model, batch).last_hidden_state
        return output_layer(self.model)(_pooled(hidden, batch)[:, 0]).float()

    def trace(self, batch: MicroBatch) -> None:
        self.pooled_logits(batch)

    def _through_own_head(self, batch: MicroBatch) -> Tensor:
        """Runs the whole model, and shows its head a batch of examples that are one token long."""

        def before_pooler(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            return _pooled(inputs[0], batch)

        def after_backbone(_: nn.Module, __: object, output: ModelOutput) -> None:
            output.last_hidden_state = _pooled(output.last_hidden_state, batch)

        with ExitStack() as hooks:
            pooler = getattr(self.model.base_model, "pooler", None)
            if pooler:
                hooks.enter_context(pooler.register_forward_pre_hook(before_pooler))
            hooks.enter_context(self.model.base_model.register_forward_hook(after_backbone))
            return self.model(**batch.inputs).logits


def _pooled(hidden: Tensor, batch: MicroBatch) -> Tensor:
    """Turns [1, slice tokens, hidden] into [examples, 1, hidden]."""
    positions = batch.scored[to_device(batch.entries, hidden.device)]
    rows = hidden[0].index_select(0, positions).float()
    owners = to_device(batch.owners, rows.device)
    sums = rows.new_zeros(len(batch.pack), rows.shape[1]).index_add(0, owners, rows)
    means = batch.context.sum(sums.flatten()).view_as(sums) / batch.counts[:, None]
    return means.to(hidden.dtype)[:, None]
