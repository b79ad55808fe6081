"""The FSDP root: backbone and head in one forward pass."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrain_app.model.attention import SPAN_ATTENTION
from raytrain_app.model.attention.relative_bias import route_spans
from raytrain_app.model.compat import attention_of, set_attention
from raytrain_app.model.distillation import Divergence, TeacherLogits
from raytrain_app.model.head import ChunkLoss, LogitRule, chunk_loss, head_log_probabilities, head_loss, weights_of
from raytrain_app.model.micro_batch import MicroBatch
from raytrain_app.model.products import linear
from raytrain_app.model.score_head import entry_module, gives_scores, score_heads


class ModelWithLoss(nn.Module):
    def __init__(self, model: Any, packed: bool) -> None:
        super().__init__()
        self.model = model
        self.packed = packed
        self.chunk_loss: ChunkLoss = chunk_loss
        self._rule = LogitRule.of(model.config)
        self._own_attention = attention_of(model)
        if packed:
            set_attention(model, SPAN_ATTENTION)
            route_spans(model)
        self.train(model.training)  # so that this module's mode is always that of all its parts

    def forward(self, batch: MicroBatch, *arguments: Any, output: Callable[..., Any] | None = None) -> Any:
        """Calls one of this module's methods, by default `summed_loss`, so that FSDP's hooks surround it."""
        return (output or self.summed_loss)(batch, *arguments)

    def summed_loss(self, batch: MicroBatch, factor: float = 1.0) -> Tensor:
        """Returns `factor` times the summed loss of the batch's targets: a differentiable zero if it has none."""
        if not self.packed:
            return F.cross_entropy(self._own_logits(batch), batch.targets, reduction="sum") * factor
        head = self.model.get_output_embeddings()
        return head_loss(self._scored(batch), head, batch.targets, self._rule, batch.counts * factor, self.chunk_loss)

    def log_probabilities(self, batch: MicroBatch) -> Tensor:
        """Returns the log-probability of each of the batch's targets: [targets]."""
        if not self.packed:
            return -F.cross_entropy(self._own_logits(batch), batch.targets, reduction="none")
        head = self.model.get_output_embeddings()
        return head_log_probabilities(self._scored(batch), head, batch.targets, self._rule, self.chunk_loss)

    def scores(self, batch: MicroBatch) -> Tensor:
        """Returns a reward model's score at each of the batch's scored positions: [targets]."""
        (head,) = score_heads(self.model).values()
        return head(self._scored(batch)).squeeze(1).float()

    def teacher_logits(self, batch: MicroBatch) -> TeacherLogits:
        """Runs the backbone, and returns a function that runs the head on some targets. FSDP leaves it gathered."""
        if not self.packed:
            return self._own_logits(batch).__getitem__
        hidden = self._scored(batch)
        weight, bias = weights_of(self.model.get_output_embeddings())
        return lambda rows: self._rule.apply(linear(hidden[rows].to(weight.dtype), weight, bias))

    def distillation_loss(self, batch: MicroBatch, factor: float, divergence: Divergence) -> Tensor:
        """Returns `factor` times the summed distillation loss of the batch's targets."""
        rows, factors = torch.arange(len(batch.targets), device=batch.targets.device), batch.counts * factor
        if self.packed:
            head = self.model.get_output_embeddings()
            return head_loss(self._scored(batch), head, rows, self._rule, factors, divergence)
        logits = self._own_logits(batch)
        given = (logits.detach().clone(), rows[:, None], factors[:, None], LogitRule())
        loss, gradient = divergence(*given, logits.requires_grad)
        return loss if gradient is None else loss + ((logits - logits.detach()) * gradient).sum()

    def hidden_states(self, batch: MicroBatch) -> Tensor:
        """Returns what the model's own forward pass would give its head: [slice tokens, hidden]."""
        if gives_scores(self.model.config):
            return entry_module(self.model)(**batch.inputs, use_cache=False).last_hidden_state.flatten(0, 1)
        taken: list[Tensor] = []

        def take(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            taken.append(inputs[0].squeeze(0))
            return inputs[0][:, :0]  # leaves the head nothing to do

        with self.model.get_output_embeddings().register_forward_pre_hook(take):
            self.model(**batch.inputs, use_cache=False)
        return taken.pop()

    def generate(self, **inputs: Any) -> Tensor:
        """Generates with the model's own attention, which supports its cache and padding."""
        if not self.packed:
            return self.model.generate(**inputs)
        set_attention(self.model, self._own_attention)
        try:
            return self.model.generate(**inputs)
        finally:
            set_attention(self.model, SPAN_ATTENTION)

    def _scored(self, batch: MicroBatch) -> Tensor:
        return self.hidden_states(batch).index_select(0, batch.scored)

    def _own_logits(self, batch: MicroBatch) -> Tensor:
        return self.model(**batch.inputs, use_cache=False).logits.flatten(0, 1)[batch.scored].float()
