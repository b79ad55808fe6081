"""Skips most of a classifier's last block. After its attention, only the tokens that the head reads still matter."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from transformers import PreTrainedModel

from raytrain_app.model.parts import attention_layers, blocks, mixers
from raytrain_app.model.transforms.experts import has_experts


class LastBlock:
    """Runs the block's linear layers after its attention on the `rows` alone, and leaves zeros at the other tokens."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.rows: Tensor | None = None  # of the running pack
        self._before_attention: set[nn.Module] = set()  # the first pass shows which layers these are
        self._has_attended = False
        layers = blocks(model)
        config = model.config.get_text_config()
        is_used_once = len(layers) == len(attention_layers(model)) == getattr(config, "num_hidden_layers", None)
        if not is_used_once or has_experts(model.config) or mixers(model):  # ALBERT runs one block many times
            return
        (attention,) = attention_layers(layers[-1])
        attention.after_attention = partial(setattr, self, "_has_attended", True)
        for layer in _outermost_linear_layers(layers[-1]):
            layer.forward = partial(self._run_linear, layer, layer.forward)

    def _run_linear(self, layer: nn.Module, forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        if not self._has_attended:
            self._before_attention.add(layer)
        if layer in self._before_attention or self.rows is None or inputs.ndim != 3:
            return forward(inputs)
        outputs = forward(inputs.index_select(1, self.rows))
        return outputs.new_zeros(*inputs.shape[:2], outputs.shape[2]).index_copy_(1, self.rows, outputs)


def _outermost_linear_layers(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.Linear) or hasattr(module, "base_layer"):
        return [module]
    return [layer for child in module.children() for layer in _outermost_linear_layers(child)]
