"""An export's chat template, and the settings by which a server parses the replies that it leads to."""

import json
from datetime import date
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from raytrain_app.config.schema.data import DataSection
from raytrain_app.data.chat.choice import choose_template
from raytrain_app.data.chat.messages import Chat
from raytrain_app.data.chat.replies.response_template import SampleReplies
from raytrain_app.data.chat.serving import default_system, with_default_system, without_default_system
from raytrain_app.data.chat.template import QUESTION, ChatTemplate, Refused
from raytrain_app.data.tokenize.vocabulary import Vocabulary
from raytrain_app.model.load.files.folder import TEMPLATES_FOLDER
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.load.tokenizer import SETTINGS_FILE, read_settings
from raytrain_app.training.export.companions.json_files import update_json

_PROCESSOR_TEMPLATE = "chat_template.json"
_ANY_DAY = date(2025, 1, 1)  # for a template that prints the date; no exported file depends on it


def write_template(folder: Path, source: ModelSource, data: DataSection, tokenizer: PreTrainedTokenizerBase) -> None:
    """Writes the template of training, with the run's system prompt as its default, unless that is the base's."""
    template = choose_template(data, tokenizer)
    if template is None:
        return
    is_replaced = bool(data.chat_template or data.chat_template_args)
    served = _as_served(template, data, tokenizer)
    without_system = data.model_copy(update={"system": None})
    if not is_replaced and served == choose_template(without_system, tokenizer):
        return
    # Libraries look in both of these places, and would choose the other files over them.
    (folder / "chat_template.jinja").write_text(served, encoding="utf-8")
    update_json(folder / SETTINGS_FILE, {"chat_template": served})
    for name in ("default", "tool_use"):
        (folder / TEMPLATES_FOLDER / f"{name}.jinja").unlink(missing_ok=True)
    of_processor = folder / _PROCESSOR_TEMPLATE
    if is_replaced or source.processor:
        of_processor.unlink(missing_ok=True)
    elif of_processor.exists():  # a run on text alone did not use it, and only it may know how to write an image
        own = json.loads(of_processor.read_bytes())["chat_template"]
        update_json(of_processor, {"chat_template": _as_served(without_default_system(own), data, tokenizer)})


def write_response_template(folder: Path, data: DataSection, vocabulary: Vocabulary) -> None:
    """Keeps the base's settings for parsing replies if they fit the template, and otherwise derives new ones."""
    settings = read_settings(folder)
    tokenizer = vocabulary.needed_tokenizer
    template = choose_template(data, tokenizer)
    own = settings.get("response_template")
    if template is None or (own and not data.chat_template):
        return
    samples = SampleReplies(ChatTemplate(template, tokenizer, _ANY_DAY), vocabulary)
    served = samples.served_template(own, has_other_template=True)
    if own and served is own:
        return
    if data.chat_template:  # `response_schema` is the same setting in earlier releases of transformers
        update_json(folder / SETTINGS_FILE, {}, removed=("response_template", "response_schema"))
    if served:
        update_json(folder / SETTINGS_FILE, {"response_template": served})


def _as_served(template: str, data: DataSection, tokenizer: PreTrainedTokenizerBase) -> str:
    system = default_system(data)
    if system is None:
        return template
    trained = ChatTemplate(template, tokenizer, _ANY_DAY)
    try:
        trained.text(Chat([QUESTION]).with_system(system), as_prompt=True)
    except Refused:  # the template takes no system message, so the run's rows were not chats
        return template
    return with_default_system(template, system, trained.wants_parts)
