"""A safetensors checkpoint under the model's own parameter names, read some rows at a time."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import nn
from transformers import PreTrainedModel

from raytrain_app.errors import JobError
from raytrain_app.model.compat import StoredWeight, computed_parameters, in_natural_order, match_keys
from raytrain_app.model.load.weight_files import ALL_ROWS, WeightFiles

_CHUNK_ELEMENTS = 1 << 22


class Weights:
    def __init__(
        self,
        files: WeightFiles,
        model: PreTrainedModel,
        grown_vocabulary: bool,
        head: Mapping[str, torch.Tensor],
        replaced: Collection[str] = (),
    ) -> None:
        """Indexes the checkpoint, and unties what it stores apart: a config can't be trusted on that (Flan-T5).

        `head` has the values of a new head. Each is used if the checkpoint has none of its shape, or it is `replaced`.
        """
        self._config = model.config
        self.stored = files.stored  # meta tensors, by checkpoint key
        self.read_key = files.read
        self.origins: dict[str, StoredWeight] = {}  # by parameter or buffer name
        self.unused: list[str] = []  # the keys that the model has no place for
        self._stored_shapes: dict[str, torch.Size] = {}
        self._kept: dict[tuple[str, int | None, int | None], torch.Tensor] = {}  # by `read_for_two`
        self._match_names(model)
        self._resolve_ties(model)
        self._model_shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self._computed = computed_parameters(model, self.origins.keys())
        new = [name for name in head if name in replaced or self._stored_shapes.get(name) != head[name].shape]
        self._add_head({name: head[name] for name in new})
        self._check(model, files, grown_vocabulary)

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        """Returns rows of a parameter, in the checkpoint's dtype. Rows of added tokens are the mean of the others."""
        if name in self._computed:
            return self._computed[name][rows]
        tensor = self._read_stored(name, rows)
        if name == "final_logits_bias":  # [1, vocabulary], in BART's family; an added token has no bias
            return nn.functional.pad(tensor, (0, self._model_shapes[name][1] - tensor.shape[1]))
        missing = len(range(self._model_shapes[name][0])[rows]) - len(tensor) if tensor.ndim else 0
        if not missing:
            return tensor
        total = sum(chunk.sum(0, keepdim=True, dtype=torch.float64) for chunk in self._chunks(name))
        mean = torch.as_tensor(total / self._stored_shapes[name][0]).to(tensor.dtype)
        return torch.cat([tensor, mean.expand(missing, *tensor.shape[1:])])

    def read_for_two(self, name: str, rows: slice) -> torch.Tensor:
        """Returns rows that two consecutive parameters are made from. The second call takes the first one's tensor."""
        key = (name, rows.start, rows.stop)
        if key in self._kept:
            return self._kept.pop(key)
        self._kept.clear()
        self._kept[key] = self.read(name, rows)
        return self._kept[key]

    def _add_head(self, head: Mapping[str, torch.Tensor]) -> None:
        """Makes the checkpoint seem to hold the head, in the dtype of its largest tensor, so that exports have it."""
        dtype = max(self.stored.values(), key=torch.numel).dtype
        self._computed |= head
        for name, tensor in head.items():
            self.stored[name] = tensor.to("meta", dtype)
            self.origins[name] = StoredWeight(None, {name: [name]}, [name])

    def _match_names(self, model: PreTrainedModel) -> None:
        found = match_keys(model, self.stored)
        used = {key for origin in found.values() for key in origin.all_keys}
        self.unused = [key for key in in_natural_order(self.stored) if key not in used]
        for first_name, origin in found.items():
            origin.names.append(first_name)
            shapes = origin.convert(self._config, self.stored.__getitem__)
            origin.names += [name for name in shapes if name != first_name]
            self.origins |= dict.fromkeys(origin.names, origin)
            self._stored_shapes |= {name: tensor.shape for name, tensor in shapes.items()}

    def _read_stored(self, name: str, rows: slice) -> torch.Tensor:
        origin = self.origins[name]
        if origin.converter is None:
            return self.read_key(origin.first_key, rows)
        if origin.stacks_module_list:
            shape = self._stored_shapes[name]
            if not range(shape[0])[rows]:
                return torch.empty(0, *shape[1:])
            return origin.convert(self._config, self.read_key, members=rows)[origin.names[0]]
        converted = origin.convert(self._config, self.read_key)
        tensor = converted[name if name in converted else origin.names[0]]
        return tensor[rows] if tensor.ndim else tensor

    def _chunks(self, name: str) -> Iterator[torch.Tensor]:
        shape = self._stored_shapes[name]
        rows = max(1, _CHUNK_ELEMENTS // shape[1:].numel())
        return (self._read_stored(name, slice(start, start + rows)) for start in range(0, shape[0], rows))

    def _resolve_ties(self, model: PreTrainedModel) -> None:
        sharing: dict[nn.Parameter, list[str]] = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            sharing[parameter].append(name)
        for parameter, names in sharing.items():
            stored = [name for name in names if name in self.origins]
            if len(names) == 1 or not stored:
                continue
            for name in names:
                if name in stored[1:] and not self._equal(name, stored[0]):
                    owner, _, attribute = name.rpartition(".")
                    setattr(model.get_submodule(owner), attribute, nn.Parameter(torch.empty_like(parameter)))
                    continue
                shared = self.origins[stored[0]]
                if name in stored[1:]:
                    shared.keys |= self.origins[name].keys
                self.origins[name] = shared
                self._stored_shapes[name] = self._stored_shapes[stored[0]]

    def _equal(self, name: str, other: str) -> bool:
        if self._stored_shapes[name] != self._stored_shapes[other]:
            return False
        chunks = zip(self._chunks(name), self._chunks(other), strict=True)
        return all(torch.equal(left, right) for left, right in chunks)

    def _check(self, model: PreTrainedModel, files: WeightFiles, grown_vocabulary: bool) -> None:
        folder = files.folder
        vocabulary = getattr(model.config.get_text_config(), "vocab_size", 0)
        for name, parameter in model.named_parameters():
            if name in self._computed:
                continue
            if name not in self.origins:
                raise JobError(
                    f"model.path: {folder} has no weights for {name}; give a whole {type(model).__name__} "
                    "checkpoint, and leave sizes out of model.config."
                )
            files.check_readable(self.origins[name].first_key, name)
            stored = self._stored_shapes[name]
            wanted = parameter.shape
            grown = grown_vocabulary and wanted[0] == vocabulary > stored[0] and wanted[1:] == stored[1:]
            if stored != wanted and not grown:
                raise JobError(
                    f"model.path: {name} is {list(stored)} in {folder}, but the config makes it {list(wanted)}; "
                    "leave sizes out of model.config, or mend config.json."
                )
