"""The checkpoint's own processor, loaded from its files as the export will have them, with the job's changes."""

import json
import math
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers as tf
from transformers import PretrainedConfig

from raytrain_app.errors import JobError, first_line, suggest
from raytrain_app.model.compat import without_video
from raytrain_app.model.images import READING
from raytrain_app.model.load.files import Files

if TYPE_CHECKING:
    from PIL.Image import Image

PIXELS_IN_A_TOKEN = 16 * 16  # an image classifier's input counts as one token for this many pixels, as in a ViT
TYPE_IDS = ("token_type_ids", "mm_token_type_ids")  # inputs that are 1 at the image tokens

_OF_IMAGES = "preprocessor_config.json"
_OF_ALL = "processor_config.json"
_NOT_OF_IMAGES = re.compile(r"_class$|_type$|^auto_map$|template|video|audio|feature_extractor")


@dataclass(frozen=True)
class Processor:
    """Describes a model's processor. Only this description is pickled; each process loads the processor once."""

    files: Files
    changes: str  # `model.processor`, as JSON
    trust_remote_code: bool
    token_id: int  # of the token that holds an image's features, or -1 for an image classifier

    @classmethod
    def of(cls, config: PretrainedConfig) -> "Processor":
        folder, small, *rest = getattr(config, READING)
        return cls(Files(folder, tuple(small), (), ""), *rest)

    def mark(self, config: PretrainedConfig) -> None:
        """Records this processor in the config, where `of` finds it."""
        own = [self.changes, self.trust_remote_code, self.token_id]
        setattr(config, READING, [str(self.files.folder()), list(self.files.small), *own])

    @property
    def loaded(self) -> "tf.ProcessorMixin | tf.BaseImageProcessor":
        return _loaded(self, json.dumps(self.changed_files()))

    @property
    def of_images(self) -> "tf.BaseImageProcessor":
        """The part that makes pixels. A classifier's processor is no more than that."""
        return getattr(self.loaded, "image_processor", self.loaded)

    def image_keys(self) -> set[str]:
        return _keys_taken_by(self.of_images)

    @property
    def placeholder(self) -> str:
        return str(self.loaded.image_token)

    def description(self) -> list[Any]:
        return [self.loaded.to_dict(), type(self.of_images).__name__]

    def image_settings(self) -> dict[str, Any]:
        """Returns the settings that decide what is made of an image, by their names in `model.processor`."""
        settings = json.loads(self.loaded.to_json_string())
        settings |= settings.pop("image_processor", {})
        return {name: value for name, value in settings.items() if not _NOT_OF_IMAGES.search(name)}

    def changed_files(self) -> dict[str, dict[str, Any]]:
        """Returns the JSON files that differ from the checkpoint's, by name."""
        return _changed_files(self)

    def expansion(self, image: "Image") -> list[int]:
        """Returns the tokens that replace this image's placeholder."""
        return self._run([image])["input_ids"][0].tolist()

    def chat_inputs(self, images: Sequence["Image"]) -> dict[str, torch.Tensor]:
        """Returns the model's inputs for these images, other than those with a value for each token."""
        inputs = self._run(images)
        return {name: inputs[name] for name in inputs if name not in ("input_ids", "attention_mask", *TYPE_IDS)}

    def type_ids(self, input_ids: torch.Tensor, token_id: int) -> dict[str, torch.Tensor]:
        """Returns the inputs by which the model's own forward pass tells image tokens from text."""
        return dict.fromkeys(_type_id_names(self), (input_ids == token_id).long())

    def classifier_inputs(self, image: "Image") -> dict[str, torch.Tensor]:
        """Returns an image classifier's inputs for one image, without a batch dimension."""
        inputs = self.loaded(images=image.convert("L") if _is_grey(self) else image, return_tensors="pt")
        return {name: value[0] for name, value in inputs.items()}

    def blank_inputs(self) -> dict[str, torch.Tensor]:
        """Returns `classifier_inputs` of a black image. Every image's have the same shapes."""
        return _blank_inputs(self)

    def tokens_per_image(self) -> int:
        return math.ceil(self.blank_inputs()["pixel_values"].shape[-2:].numel() / PIXELS_IN_A_TOKEN)

    def check(self) -> None:
        """Raises `JobError` unless the processor loads, and gives inputs that can be batched."""
        try:
            if self.token_id < 0:
                _blank_inputs(self)
            else:
                _type_id_names(self)
        except JobError:
            raise
        except Exception as error:  # transformers has no one type for a processor that it can't read or run
            if self.changes != "{}":
                raise JobError(f"model.processor: {first_line(error)}; change that value.") from None
            raise JobError(
                f"model.path: can't run the image processor of {self.files.location} ({first_line(error)}); "
                "check its files, and install any library that it names."
            ) from None

    def _run(self, images: Sequence["Image"]) -> "tf.BatchFeature":
        text = self.placeholder * len(images)
        return self.loaded(text=[text], images=[list(images)], add_special_tokens=False, return_tensors="pt")


def blank_image(width: int, height: int) -> "Image":
    from PIL import Image

    return Image.new("RGB", (width, height))


@cache
def _loaded(processor: Processor, changed: str) -> "tf.ProcessorMixin | tf.BaseImageProcessor":
    folder = processor.files.folder()
    options = {"trust_remote_code": processor.trust_remote_code}
    with tempfile.TemporaryDirectory() as scratch:
        for name in processor.files.small:
            if "/" not in name:
                shutil.copyfile(folder / name, Path(scratch, name))
        for name, settings in json.loads(changed).items():
            Path(scratch, name).write_text(json.dumps(settings))
        if processor.token_id < 0:
            return tf.AutoImageProcessor.from_pretrained(scratch, **options)
        config = tf.AutoConfig.from_pretrained(scratch, **options)
        is_known = type(config) in tf.PROCESSOR_MAPPING
        loader = without_video(tf.PROCESSOR_MAPPING[type(config)]) if is_known else tf.AutoProcessor
        return loader.from_pretrained(scratch, **options)


@cache
def _changed_files(processor: Processor) -> dict[str, dict[str, Any]]:
    files = processor.files
    changes = json.loads(processor.changes)
    stored = {name: files.read_json(name) for name in (_OF_IMAGES, _OF_ALL) if name in files.small}
    changed = {}
    if not stored and processor.token_id < 0:
        changed[_OF_IMAGES] = _default_settings(processor)
    if not changes:
        return changed
    unchanged = _loaded(replace(processor, changes="{}"), json.dumps(changed))
    of_images = getattr(unchanged, "image_processor", unchanged)
    own_keys = set(unchanged.to_dict()) - {"image_processor"} if unchanged is not of_images else set()
    stored |= changed
    for key, value in changes.items():
        if key in own_keys:
            changed[_OF_ALL] = stored[_OF_ALL] = stored.get(_OF_ALL, {}) | {key: value}
            continue
        if not hasattr(of_images, key) and key not in _keys_taken_by(of_images):
            known = sorted({*own_keys, *of_images.to_dict()})
            raise JobError(f"model.processor.{key}: this model's processor has no such setting; {suggest(key, known)}")
        if _OF_IMAGES in stored:
            changed[_OF_IMAGES] = stored[_OF_IMAGES] = stored[_OF_IMAGES] | {key: value}
        nested = stored.get(_OF_ALL, {}).get("image_processor")
        if nested:
            changed[_OF_ALL] = stored[_OF_ALL] = stored[_OF_ALL] | {"image_processor": nested | {key: value}}
    return changed


def _keys_taken_by(of_images: "tf.BaseImageProcessor") -> set[str]:
    return set(of_images.valid_kwargs.__annotations__)


def _default_settings(processor: Processor) -> dict[str, Any]:
    """Returns the settings for a model that has only a config: its family's defaults, at the config's image size."""
    settings = json.loads(_loaded(processor, json.dumps({_OF_IMAGES: {}})).to_json_string())
    side = processor.files.read_json("config.json").get("image_size", 224)
    sizes = (key for key in ("size", "crop_size") if settings.get(key) and isinstance(side, int))
    return settings | {key: dict.fromkeys(settings[key], side) for key in sizes}


@cache
def _is_grey(processor: Processor) -> bool:
    return processor.files.read_json("config.json").get("num_channels") == 1


@cache
def _blank_inputs(processor: Processor) -> dict[str, torch.Tensor]:
    wide, tall = (processor.classifier_inputs(blank_image(*size)) for size in ((96, 48), (40, 72)))
    if any(wide[name].shape != tall[name].shape for name in wide):
        raise JobError(
            "model.processor: images come out in different sizes, so they can't be batched; give a fixed one, as in "
            "{do_resize: true, size: {height: 224, width: 224}}."
        )
    return wide


@cache
def _type_id_names(processor: Processor) -> list[str]:
    inputs = processor._run([blank_image(112, 56)])
    tokens = inputs["input_ids"]
    for name, value in inputs.items():
        is_by_token = name not in ("input_ids", "attention_mask") and value.shape[:2] == tokens.shape
        is_type_id = name in TYPE_IDS and torch.equal(value == 1, tokens == processor.token_id)
        is_token_mask = is_by_token and "mask" in name and "pixel" not in name
        if (name in TYPE_IDS or is_token_mask) and not is_type_id:
            raise JobError(
                f"model.path: this model needs {name} beside its images, which raytrain can't make; use another "
                "family, or set model.vision: none to train on the text alone."
            )
    return [name for name in TYPE_IDS if name in inputs]
