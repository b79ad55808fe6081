"""The FSDP root, which runs the backbone and the head in one forward pass.

A hook takes the LM head's input from the model's own forward pass, so whatever a model does before its head remains its
own code.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from raytrain_app.model.kinds import kind_of, output_layer
from raytrain_app.model.loss.chunked import (
    ChunkLoss,
    Head,
    LogitRule,
    LogitsOfTargets,
    chunk_loss,
    head_log_probabilities,
    head_loss,
)
from raytrain_app.model.loss.distribution import UNCHANGED, Decoding
from raytrain_app.model.packed.hooks import Packing
from raytrain_app.model.packed.micro_batch import CachedPass, MicroBatch
from raytrain_app.model.products import decoding_linear, linear
from raytrain_app.model.transforms.experts import fused_experts
from raytrain_app.model.transforms.experts.forward import take_over
from raytrain_app.model.transforms.experts.routing import balancing_losses


class ModelWithLoss(nn.Module):
    def __init__(self, model: PreTrainedModel, packed: bool) -> None:
        super().__init__()
        self.model = model
        self.packed = packed
        self.chunk_loss: ChunkLoss = chunk_loss
        self._rule = LogitRule.of(model.config)
        self._packing = Packing(model) if packed and kind_of(model.config).reads_tokens else None
        self.records_routers = False  # so that `balancing_losses` can follow a pass with gradients
        self._router_logits: Sequence[Tensor] = ()
        for experts in fused_experts(model).values():
            take_over(experts)
        self.train(model.training)  # so that this module's mode is always that of all its parts

    def forward(self, batch: MicroBatch | CachedPass, *arguments: Any, output: Callable[..., Any] | None = None) -> Any:
        """Calls one of this module's methods, by default `summed_loss`, so that FSDP's hooks surround it."""
        method: Callable[..., Any] = output or self.summed_loss
        return method(batch, *arguments)

    def summed_loss(self, batch: MicroBatch, factor: float = 1.0) -> Tensor:
        """Returns `factor` times the summed loss of the batch's targets: a differentiable zero if it has none."""
        if not self.packed:
            return F.cross_entropy(self._own_logits(batch), batch.targets, reduction="sum") * factor
        head = Head.of(self.model)
        return head_loss(self._scored(batch), head, batch.targets, self._rule, batch.counts * factor, self.chunk_loss)

    def log_probabilities(self, batch: MicroBatch, decoding: Decoding = UNCHANGED) -> Tensor:
        """Returns the log-probability of each of the batch's targets: [targets]."""
        if not self.packed:
            drawn = batch.targets[:, None]
            return decoding.log_softmax(self._own_logits(batch), drawn).gather(1, drawn).squeeze(1)
        head = Head.of(self.model)
        return head_log_probabilities(self._scored(batch), head, batch.targets, self._rule, self.chunk_loss, decoding)

    def pooled_logits(self, batch: MicroBatch) -> Tensor:
        """Returns [examples, outputs]. Every context-parallel rank gets all of the pack's examples."""
        raise TypeError("a language model's head does not pool")

    def target_logits(self, batch: MicroBatch) -> LogitsOfTargets:
        """Runs the backbone, and returns a function that runs the head on some targets. FSDP leaves it gathered."""
        if not self.packed:
            return self._own_logits(batch).__getitem__
        hidden = self._scored(batch)
        weight, bias = Head.of(self.model)
        return lambda rows: self._rule.apply(linear(hidden[rows].to(weight.dtype), weight, bias))

    def next_logits(self, step: CachedPass) -> Tensor:
        """Returns the logits that follow each token of a decoding step: fp32 [sequences, vocabulary]."""
        hidden = self.hidden_states(step)
        weight, bias = Head.of(self.model)
        return self._rule.apply(decoding_linear(hidden.to(weight.dtype), weight, bias))

    def chunked_loss(self, batch: MicroBatch, factor: float, loss_of_chunk: ChunkLoss) -> Tensor:
        """Returns `factor` times a summed loss. `loss_of_chunk` is given the targets' indices in place of their ids."""
        rows = torch.arange(len(batch.targets), device=batch.targets.device)
        factors = batch.counts * factor
        if self.packed:
            head = Head.of(self.model)
            return head_loss(self._scored(batch), head, rows, self._rule, factors, loss_of_chunk)
        logits = self._own_logits(batch)
        copy = logits.detach().clone()  # since `loss_of_chunk` may overwrite its logits
        loss, gradient = loss_of_chunk(copy, rows[:, None], factors[:, None], LogitRule(), logits.requires_grad)
        return loss if gradient is None else loss + ((logits - logits.detach()) * gradient).sum()

    def hidden_states(self, batch: MicroBatch | CachedPass) -> Tensor:
        """Returns what the model's own forward pass would give its head: [slice tokens, hidden]."""
        if self._packing:
            self._packing.begin(batch)
        taken: list[Tensor] = []

        def take(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            taken.append(inputs[0].squeeze(0))
            return inputs[0][:, :0]  # leaves the head nothing to do

        with self.model.get_output_embeddings().register_forward_pre_hook(take):
            self._run(self.model, batch)
        return taken.pop()

    def balancing_losses(self, batch: MicroBatch) -> Tensor:
        """Returns each example's load-balancing loss in the pass that has just run on this batch: [examples]."""
        logits = self._router_logits
        self._router_logits = ()
        return balancing_losses(logits, self.model.config.get_text_config().num_experts_per_tok, batch)

    def generate(self, **inputs: Any) -> Tensor:
        return (self._packing or self.model).generate(**inputs)

    def inputs_of(self, batch: MicroBatch | CachedPass) -> dict[str, Any]:
        """Returns the model's keyword arguments, with any pending ones in the precision that the model computes in."""
        if batch.pending is None:
            return batch.inputs
        head = output_layer(self.model).weight
        return batch.inputs | batch.pending.on(head.device, head.dtype)

    def skip_unread_tokens(self) -> None:
        """Makes eager code skip work that the head does not depend on, if there is much."""

    def trace(self, batch: MicroBatch) -> None:
        """Runs what a forward pass runs before any chunked loss, for a dry run."""
        if self.packed:
            self.hidden_states(batch)
        else:
            self._run(self.model, batch)

    def _run(self, module: nn.Module, batch: MicroBatch | CachedPass) -> ModelOutput:
        if not (self.records_routers and torch.is_grad_enabled()):
            return module(**self.inputs_of(batch), use_cache=False)
        output = module(**self.inputs_of(batch), use_cache=False, output_router_logits=True)
        self._router_logits = output.router_logits
        return output

    def _scored(self, batch: MicroBatch) -> Tensor:
        return self.hidden_states(batch).index_select(0, batch.scored)

    def _own_logits(self, batch: MicroBatch) -> Tensor:
        return self._run(self.model, batch).logits.flatten(0, 1)[batch.scored].float()
