"""The protocol of a model kind. Its defaults are those of a language model that reads only text."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from raytrain_app.config.schema.data import DataSection
from raytrain_app.config.schema.job import Job
from raytrain_app.config.schema.objective import HeadKind
from raytrain_app.data.examples import Example
from raytrain_app.data.tokenize.encoder import RowEncoder
from raytrain_app.errors import JobError
from raytrain_app.model.images.pixels import Tensors
from raytrain_app.model.kinds.backbones import has_vision_tower
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.model.packed.micro_batch import Collator
from raytrain_app.model.packed.unpacked import UnpackedCollator

NO_BATCH_NORM = "model.batch_norm: this is not an image classifier with batch normalisation; remove the key."


class ModelKind(ABC):
    """A kind has no state. It is chosen by `matches`, and owns everything that differs between kinds."""

    head: ClassVar[HeadKind] = "tokens"
    rows: ClassVar[type[RowEncoder]]
    packed_collator: ClassVar[type[Collator]]
    unpacked_collator: ClassVar[type[Collator]] = UnpackedCollator
    root: ClassVar[type[ModelWithLoss]] = ModelWithLoss

    reads_tokens: ClassVar[bool] = True  # otherwise it has no embeddings, no lengths, and its own attention
    can_share_prefixes: ClassVar[bool] = False
    cannot_split: ClassVar[str | None] = None  # why context parallelism can't split an example
    cannot_compile: ClassVar[str | None] = None
    cannot_run_unpacked: ClassVar[str | None] = None
    padding_side: ClassVar[str] = "left"  # of a batch of prompts
    sizes_kept_in_trials: ClassVar[tuple[str, ...]] = ()  # the keys of the config that a narrow copy keeps

    task: ClassVar[str]  # as in AutoModelFor{task}
    peft_task: ClassVar[str | None]
    has_peft_auto_class: ClassVar[bool] = True
    pipeline_tag: ClassVar[str | None] = None  # for the model card

    @abstractmethod
    def matches(self, config: PretrainedConfig) -> bool:
        """Tells whether the config is of this kind, given that no earlier kind in `KINDS` matches."""

    # The job

    def check(self, job: Job, source: ModelSource, model: PreTrainedModel) -> None:
        """Raises `JobError` if one of the job's settings does not suit this model, which is on the meta device."""
        if job.data.augment:
            raise JobError("data.augment: only an image classifier's images are augmented; remove it.")
        if job.model.batch_norm == "batch":
            raise JobError(NO_BATCH_NORM)
        if job.model.processor and not source.processor and not has_vision_tower(model.config):
            raise JobError(
                f"model.processor: {source.files.location} does not read images; remove it, or use another model."
            )

    def check_lengths(self, data: DataSection) -> None:  # noqa: B027
        """Raises `JobError` if the job limits a length that this kind's examples don't have."""

    def notes(self, job: Job, source: ModelSource) -> list[str]:
        """Returns what the user should know of how this model is trained."""
        return []

    def default_batch_norm(self, job: Job, source: ModelSource) -> Literal["frozen", "batch"]:
        return "frozen"

    def class_names(self, config: PretrainedConfig) -> list[str]:
        return []

    def token_types(self, config: PretrainedConfig) -> int:
        """Returns how many token types the model tells apart in a pair of texts, or 0 if it is given none."""
        return 0

    def reserved_positions(self, config: PretrainedConfig) -> int:
        """Returns how many of the model's learned positions no token can have."""
        return 0

    def fixed_tokens(self, config: PretrainedConfig) -> int | None:
        """Returns the tokens that each example counts as, if all examples have one size."""
        return None

    def trainable_tokens(self, source: ModelSource, token_ids: Iterable[int]) -> set[int]:
        """Returns those of the data's special tokens whose embeddings an adapter may have to learn."""
        return set(token_ids)

    # The model

    @abstractmethod
    def auto_class(self, config: PretrainedConfig) -> type:
        """Returns the `transformers` class that builds this config with its head."""

    def collator(self, config: PretrainedConfig, device: torch.device, packed: bool = True, **options: Any) -> Collator:
        """Returns the model's collator. `options` are the optional fields of `Collator`."""
        collator = self.packed_collator if packed else self.unpacked_collator
        return collator(config, self.rows.example_class, device, **options)

    def pooling_heads(self, model: PreTrainedModel) -> dict[str, nn.Module]:
        return {}

    def output_layer(self, model: PreTrainedModel) -> Any:
        return model.get_output_embeddings()

    def entry_module(self, model: PreTrainedModel) -> nn.Module:
        """Returns a module that every forward pass calls."""
        return model

    def new_head_weights(self, model: PreTrainedModel, seed: int) -> Tensors:
        """Returns the values before training of any head that the base lacks. They depend only on the seed."""
        return {}

    def skippable_parameters(self, model: PreTrainedModel) -> set[nn.Parameter]:
        """Returns the parameters that a rank may not use in a pass, which so can't be in an FSDP unit of their own."""
        return set()

    def attention_setting(self, name: str) -> str | dict[str, str]:
        """Returns the `attn_implementation` that gives the attention over tokens this name."""
        return name

    def prepare_to_train(self, model: PreTrainedModel, source: ModelSource) -> None:  # noqa: B027
        """Makes any last change to a model that is about to be sharded."""

    # Generating

    def prompt_positions(self, prompt_tokens: int) -> int:
        """Returns how many of the decoder's positions a prompt takes up."""
        return prompt_tokens

    def inseparable_tokens(self, config: PretrainedConfig, prompt: Sequence[int]) -> int:
        """Returns how many of a prompt's first tokens the collator must be given together, or else not at all."""
        return 0

    def input_only_tokens(self, config: PretrainedConfig) -> tuple[int, ...]:
        """Returns the tokens that stand for another input, so that a reply which held one could not be trained on."""
        return ()

    def prompt_inputs(self, config: PretrainedConfig, prompts: Sequence[Sequence[int]], input_ids: Tensor) -> Tensors:
        """Returns what `generate` takes beside the tokens. input_ids: [prompts, length], on the CPU."""
        return {}

    def new_tokens(self, generated: Tensor, prompt_tokens: int) -> Tensor:
        """Returns the replies within what `generate` returned: [prompts, length]."""
        return generated[:, prompt_tokens:]

    # Trials, by the model's own forward pass

    def configs_to_try(self, config: PretrainedConfig) -> list[tuple[PretrainedConfig, bool]]:
        """Returns the configs that must pass before the model is packed, each with whether its first layers will do."""
        return [(config, False)]

    def finish_narrow_config(self, narrow: PretrainedConfig, config: PretrainedConfig, shrink_depth: bool) -> None:  # noqa: B027
        """Changes the config of a narrow copy, which by default is built as a language model."""

    def trial_examples(self, narrow_model: PreTrainedModel, examples: list[Example]) -> list[Example]:
        """Returns the examples on which a narrow copy is tried, given examples of random tokens."""
        return examples

    def tower_example(self, config: PretrainedConfig, example: Example) -> Example:
        """Returns the example with an input for the model's tower, if it has one."""
        return example

    def check_masking(self, model: PreTrainedModel, tokens: Tensor) -> None:  # noqa: B027
        """Raises `JobError` if the model would see its own targets. tokens: [1, length]."""

    def own_inputs(self, config: PretrainedConfig, example: Example) -> dict[str, Any]:
        """Returns the keyword arguments of the model's own forward pass on one example."""
        return {name: torch.tensor(tokens).long()[None] for name, tokens in example.model_inputs().items()}

    def own_logits(self, model: PreTrainedModel, example: Example) -> Tensor:
        """Returns [positions, vocabulary]."""
        return model(**self.own_inputs(model.config, example), use_cache=False).logits[0]

    def own_loss(self, model: PreTrainedModel, example: Example) -> Tensor:
        targets = torch.tensor(example.next_tokens()).long()
        return F.cross_entropy(self.own_logits(model, example), targets, reduction="sum")

    def own_pooled_logits(self, model: PreTrainedModel, examples: Sequence[Example]) -> Tensor:
        """Returns [examples, outputs]."""
        raise TypeError("a language model's head does not pool")

    # The export

    def extra_files(self, source: ModelSource, is_adapter: bool) -> dict[str, Any]:
        """Returns the content of the JSON files that an export needs besides its weights and tokenizer, by name."""
        return source.processor.changed_files() if source.processor else {}
