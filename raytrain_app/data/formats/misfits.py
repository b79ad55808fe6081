"""Recognises rows that were made for preference tuning, which supervised tuning would misread."""

from raytrain_app.config.schema.objective import objectives_for
from raytrain_app.data.formats.meanings import GOOD_OR_BAD, PAIRS
from raytrain_app.data.rows import Cells, UnfitJob
from raytrain_app.errors import either


def is_marked_bad(cells: Cells) -> bool:
    """Tells whether a row with an answer is marked false, as KTO data marks an answer to avoid."""
    if "text" in cells.names:
        return False
    booleans = [name for name in GOOD_OR_BAD if _as_boolean(cells.peek(name)) is not None]
    return any(_as_boolean(cells[name]) is False for name in booleans)


def refuse_preferences(cells: Cells) -> None:
    for better, worse in PAIRS:
        if cells.has(better) and cells.has(worse):
            reply = cells.peek(better)
            is_chat = isinstance(reply, list) and len(reply) > 1
            how = f"data.messages: {better}" if is_chat else f'data.prompt, and data.completion: "{{{better}}}"'
            if isinstance(reply, dict | list) and not is_chat:
                how = f"data.prompt and data.completion to the fields that hold the question and the text of {better}"
            raise UnfitJob(
                f"this is preference data, with the columns {better} and {worse}, and the objective learns from one "
                f"answer; set objective to {either(objectives_for('pairs'))}, or to train on the better answers alone, "
                f"set {how}."
            )


def _as_boolean(value: object) -> bool | None:
    """Returns the boolean in a cell, which a table holds as text. A number may be a class, so it gives None."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.strip().lower())
    return value if isinstance(value, bool) else None
