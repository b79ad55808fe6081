"""Recognises rows that were made for preference tuning or classification, which supervised tuning would misread."""

from collections.abc import Iterator

from raytrain_app.config.schema.objective import objectives_for
from raytrain_app.data.rows import Cells, UnfitJob
from raytrain_app.errors import either

LABEL_COLUMNS = ("label", "kto_tag")  # these say whether an unpaired reply is good
PAIRS = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"), ("chosen_ids", "rejected_ids"))
_REJECTED = ("rejected", "rejected_response", "rejected_messages")


def is_marked_bad(cells: Cells) -> bool:
    """Tells whether a row with an answer is marked false, as KTO data marks an answer to avoid."""
    return "text" not in cells.names and any(_as_boolean(cells[name]) is False for name in LABEL_COLUMNS)


def refuse_preferences(cells: Cells) -> None:
    for better, worse in PAIRS:
        if cells[better] is not None and cells[worse] is not None:
            reply = cells[better]
            is_chat = isinstance(reply, list) and len(reply) > 1
            how = f"data.messages: {better}" if is_chat else f'data.prompt, and data.completion: "{{{better}}}"'
            if isinstance(reply, dict | list) and not is_chat:
                how = f"data.prompt and data.completion to the fields that hold the question and the text of {better}"
            raise UnfitJob(
                f"this is preference data, with the columns {better} and {worse}, and the objective learns from one "
                f"answer; set objective to {either(objectives_for('pairs'))}, or to train on the better answers alone, "
                f"set {how}."
            )


def unused_columns(cells: Cells, is_text: bool) -> Iterator[str]:
    """Yields a description of each column that the row's author probably meant to be trained on."""
    if cells["label"] is not None and (is_text or _as_boolean(cells["label"]) is None):
        warning = "a label, as in classification data, which is not trained on"
        if is_text:
            warning += (
                '; to teach the label, set objective: classify, or data.prompt: "{text}" and data.completion: "{label}"'
            )
        yield warning
    for name in _REJECTED:
        if cells[name] is not None:
            yield f"a {name} column, as in preference data, which is not trained on"


def _as_boolean(value: object) -> bool | None:
    """Returns the boolean in a cell, which a table holds as text. A number may be a class, so it gives None."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.strip().lower())
    return value if isinstance(value, bool) else None
