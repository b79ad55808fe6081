"""Compares what a row's weights ask to have trained with what the job trains."""

from collections.abc import Collection, Iterator
from typing import Any

from raytrain_app.data.chat.fields.unused import Unused
from raytrain_app.data.chat.messages import WEIGHT_KEYS, WEIGHTS, Chat, Message

_NOT_A_REPLY = (
    "asks to train on a message that is not the assistant's; set it to 0 or false, or train on every token with "
    "data.targets: all"
)
_ALL_TARGETS = "leaves text out of the loss, and data.targets: all trains on every token; set data.targets: replies"
_WHOLE_REPLIES = "leaves part of a reply out of the loss, and this model takes only whole replies; take it out"
_NOT_A_FLAG = "is neither true nor false; make it one of them"
_OTHER_SPELLING = "marks a reply that should not be trained on; give that message weight: 0"
# Other trainers' keys that are not read as weights, each with the value that leaves a reply out.
_MASKS = {"masked": True, "mask": True, "loss_mask": False, "step_loss_mask": False}


def given_weights(message: Message, parts: list[dict[str, Any]]) -> list[tuple[str, Any]]:
    """Returns the name and the value of each weight that a row gives a message or its parts."""
    weights = [(f"message.{key}", message[key]) for key in WEIGHT_KEYS if key in message]
    for part in parts:
        weights += [(f"part.{key}", part[key]) for key in WEIGHT_KEYS if part.get(key) is not None]
    details = message.get("train_detail")
    if isinstance(details, list):
        weights += [("message.train_detail", bool(each.get("train"))) for each in details if isinstance(each, dict)]
    return weights


def unread_masks(reply: Message) -> Iterator[Unused]:
    for key, leaves_out in _MASKS.items():
        if reply.get(key) == leaves_out:
            yield Unused(f"message.{key}", _OTHER_SPELLING)


def unused_weights(chat: Chat, targets: Collection[int], trains_all: bool, masks_parts: bool) -> Iterator[Unused]:
    """Yields the weights that have no effect. `targets` are the indices of the replies that are trained."""
    for turn, message in enumerate(chat.messages):
        for name, value in message.get(WEIGHTS, ()):
            is_of_a_part = name.startswith("part.") or name == "message.train_detail"
            if value not in (0, 1):
                yield Unused(name, _NOT_A_FLAG if isinstance(value, str) else "")
            elif trains_all:
                if not value:
                    yield Unused(name, _ALL_TARGETS)
            elif message["role"] != "assistant":
                if value:
                    yield Unused(name, _NOT_A_REPLY)
            elif turn not in targets:
                if value or is_of_a_part or len(message[WEIGHTS]) > 1:  # something else has made the reply context
                    yield Unused(name)
            elif is_of_a_part and not value and not masks_parts:
                yield Unused(name, _WHOLE_REPLIES)
