"""Checks that a teacher or a reference can be shown the images of the model that trains."""

import numpy as np
import torch

from raytrain_app.config.schema.job import Job, ModelSection
from raytrain_app.data.examples import Example
from raytrain_app.data.images.decoding import decode
from raytrain_app.errors import JobError
from raytrain_app.model.images.trial import noise_png, with_an_image
from raytrain_app.model.kinds.choice import can_see, with_processor
from raytrain_app.model.load.frozen import FrozenModel
from raytrain_app.model.load.source import ModelSource
from raytrain_app.run.record import Record

_TRIAL_SIZE = (224, 84)
_OTHER_FIX = "use a model of the same family and image size, or set model.vision: none to train on the text alone"


def shown_images(model: ModelSection, job: Job, finished: tuple[Job, Record] | None) -> ModelSection:
    """Returns the frozen model's section with the job's changes to the processor, and any that its export holds."""
    changes = (finished[0].model.processor if finished else {}) | job.model.processor
    vision = "train" if model.vision == "train" else "frozen"  # a starting adapter may reach into the tower
    return model.model_copy(update={"vision": vision, "processor": changes})


def with_own_processor(model: ModelSection, source: ModelSource) -> ModelSource:
    if not can_see(source):
        raise JobError(
            f"{source.files.location} has no vision tower, so it can't see the data's images; use a vision-language "
            "model, or set model.vision: none to train on the text alone."
        )
    return with_processor(model, source)


def check_same_images(source: ModelSource, frozen: FrozenModel) -> None:
    """Raises `JobError` unless both models take the same tokens for an image, and a teacher the same inputs too."""
    ours = source.processor
    theirs = frozen.source.processor
    assert ours and theirs
    other_settings = theirs.image_settings()
    for name, value in ours.image_settings().items():
        if other_settings.get(name, value) != value:
            raise JobError(
                f"{frozen.key}: its processor's {name} is {other_settings[name]}, and that of the model that trains is "
                f"{value}, so their image tokens would differ; set model.processor.{name}, which applies to both, or "
                "use a model with the same processor."
            )
    image = noise_png(*_TRIAL_SIZE)
    if (ours.token_id, ours.expansion(decode(image))) != (theirs.token_id, theirs.expansion(decode(image))):
        raise JobError(f"{frozen.key}: it has other tokens for an image than the model that trains; {_OTHER_FIX}.")
    if frozen.is_teacher and _packed_inputs(source, image) != _packed_inputs(frozen.source, image):
        raise JobError(f"{frozen.key}: it takes an image in another form than the model that trains; {_OTHER_FIX}.")


def _packed_inputs(source: ModelSource, image: bytes) -> tuple[dict[str, bytes], bool]:
    """Returns what the image adds to a micro-batch, and whether its tokens attend to each other both ways."""
    config = source.config()
    tokens = np.ones(4, np.int32)
    example = with_an_image(config, Example.synthetic(tokens, tokens), image)
    cpu = torch.device("cpu")
    batch = source.kind.collator(config, cpu)([example])
    assert batch.pending
    inputs = batch.pending.on(cpu, torch.float32)
    return {name: value.numpy().tobytes() for name, value in inputs.items()}, batch.inputs["spans"].full is not None
