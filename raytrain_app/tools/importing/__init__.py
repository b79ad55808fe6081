"""`raytrain import`: translates an Axolotl or LLaMA-Factory config into a job file."""

import re
from pathlib import Path

from raytrain_app.config.loading import MAX_JOB_BYTES, parse_yaml
from raytrain_app.config.unknown_keys import other_trainer
from raytrain_app.errors import JobError
from raytrain_app.tools.importing import axolotl, llama_factory
from raytrain_app.tools.importing.hiding import with_secrets_hidden
from raytrain_app.tools.importing.sources import share_ignored_columns
from raytrain_app.tools.importing.translation import Translation

_TRANSLATORS = {"Axolotl": axolotl.translate, "LLaMA-Factory": llama_factory.translate}


def import_config(file: Path, workers: int | None) -> Translation:
    """Translates the config in `file`. `workers` is the number of GPUs that the config ran on."""
    try:
        with file.expanduser().open("rb") as opened:
            config = parse_yaml(opened.read(MAX_JOB_BYTES + 1), file)
    except OSError as error:
        raise JobError(f"{file}: {error.strerror}; give the path of a YAML config.") from None
    except JobError as error:
        # YAML reads an unquoted password that starts with ! or * as a tag or an alias, and quotes it in the error.
        raise JobError(re.sub(r"(tag|alias|handle) (['\"]).*\2", r"\1", str(error))) from None
    trainer = other_trainer(config)
    if not trainer:
        raise JobError(f"{file}: this has neither Axolotl's base_model nor LLaMA-Factory's model_name_or_path.")
    translation = Translation(trainer, file, with_secrets_hidden(config), workers)
    _TRANSLATORS[trainer](translation)
    share_ignored_columns(translation)
    translation.finish()
    return translation
