"""The replies to the eval set as cards: each has a prompt, its replies, and the tags by which the page filters it."""

import re
import zlib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher

from pydantic import BaseModel, ConfigDict, ValidationError

from raytrain_app.reporting.amounts import cut
from raytrain_app.reporting.online.chats import ShownTurn, StoredMessage
from raytrain_app.reporting.page.turns import prompt_turns
from raytrain_app.reporting.stored_run import SAMPLES, Line, StoredRun

_FIRST_SHOWN = 5  # cards under each filter, until the reader asks for all
_WORD = re.compile(r"\w+|\s+|.")


def checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


class StoredReply(BaseModel):
    """A line of generations.jsonl, or what starts.jsonl keeps of a reply from before training."""

    model_config = ConfigDict(allow_inf_nan=False)

    text: str
    prompt: str = ""
    references: list[str] = []
    messages: list[StoredMessage] | None = None  # of an episode, whose last reply is `text`
    finish: str | None = None
    sample: int | None = None
    reward: float | None = None
    right: bool | None = None
    prompt_checksum: int | None = None
    text_checksum: int | None = None


@dataclass(frozen=True)
class LabelledReply:
    label: str
    reply: StoredReply
    runs: list[int] = field(default_factory=list)  # in a comparison, the positions of the runs that gave it
    marked: list[tuple[str, bool]] = field(default_factory=list)  # its text in parts, True where the reference differs


@dataclass(frozen=True)
class Card:
    number: int  # of its line in generations.jsonl
    prompt: list[ShownTurn]
    replies: list[LabelledReply]
    reference: str | None
    tags: list[str]


@dataclass(frozen=True)
class Cards:
    cards: list[Card]
    system: ShownTurn | None  # the system prompt, if every prompt begins with the same one
    is_partial: bool  # whether the eval set may have more replies

    @classmethod
    def of(cls, cards: list[Card], is_partial: bool) -> "Cards":
        """Puts the worse and the wrong replies first, and takes out a system prompt that all share."""
        cards = sorted(cards, key=lambda card: ("worse" not in card.tags, "wrong" not in card.tags))
        openings = [card.prompt[0] if card.prompt else None for card in cards]
        system = openings[0] if openings else None
        if not system or system.role != "system" or any(opening != system for opening in openings):
            return cls(cards, None, is_partial)
        return cls([replace(card, prompt=card.prompt[1:]) for card in cards], system, is_partial)

    @property
    def counts(self) -> Counter[str]:
        return Counter(tag for card in self.cards for tag in card.tags)

    def with_classes(self) -> list[tuple[Card, str]]:
        """Returns each card with its CSS classes: each of its tags, and whether it is among the first with that tag."""
        seen: Counter[str] = Counter()
        classed = []
        for card in self.cards:
            seen.update(card.tags)
            first = [f"first-{tag}" for tag in card.tags if seen[tag] <= _FIRST_SHOWN]
            classed.append((card, " ".join([*(f"is-{tag}" for tag in card.tags), *first])))
        return classed

    @property
    def tags_with_more(self) -> list[str]:
        return [tag for tag, count in self.counts.items() if count > _FIRST_SHOWN]


def cards_of(run: StoredRun) -> Cards:
    before, after = replies_of(run)
    cards = []
    for number, reply in after.items():
        earlier = before.get(number)
        replies = [labelled("After training" if earlier else "Reply", reply)]
        if earlier:
            label = "Last reply before training" if reply.messages and not earlier.messages else "Before training"
            replies.insert(0, LabelledReply(label, earlier))
        cards.append(card_of(number, reply, replies, _tags_of_change(earlier, reply) if earlier else []))
    return Cards.of(cards, has_more_replies(run))


def card_of(number: int, judged: StoredReply, replies: list[LabelledReply], tags: Sequence[str]) -> Card:
    own_tags = {"all": True, "wrong": judged.right is False, "cut": judged.finish == "length"}
    tags = [*(tag for tag, applies in own_tags.items() if applies), *tags]
    return Card(number + 1, prompt_turns(judged.prompt), replies, next(iter(judged.references), None), tags)


def has_more_replies(run: StoredRun) -> bool:
    if len(run.generations) < SAMPLES:
        return False
    return ("sample" in run.generations[0]) == ("sample" in run.generations[-1])  # samples follow the greedy replies


def replies_of(run: StoredRun) -> tuple[dict[int, StoredReply], dict[int, StoredReply]]:
    """Returns each prompt's reply before and after training, by line: the greedy one, or else the first sample."""
    stored = _validated(run.generations)
    after = {number: reply for number, reply in stored.items() if reply.sample is None}
    after = after or {number: reply for number, reply in stored.items() if reply.sample == 0}
    before = {
        number: reply
        for number, reply in _validated(run.initial_replies).items()
        if number in after and reply.prompt_checksum in (None, checksum(after[number].prompt))
    }
    rewards = [reply.reward for reply in (*before.values(), *after.values()) if reply.reward is not None]
    if rewards and min(rewards) >= 0 and max(rewards) == 1:  # on any other scale, no reward is known to be full marks
        return _judged_by_reward(before), _judged_by_reward(after)
    return before, after


def _validated(lines: Sequence[Line]) -> dict[int, StoredReply]:
    """Passes over any line that has been edited into something else."""
    replies = {}
    for number, line in enumerate(lines):
        with suppress(ValidationError):
            replies[number] = StoredReply.model_validate(line)
    return replies


def _judged_by_reward(replies: dict[int, StoredReply]) -> dict[int, StoredReply]:
    judged = dict(replies)
    for number, reply in replies.items():
        if reply.right is None and reply.reward is not None:
            judged[number] = reply.model_copy(update={"right": reply.reward == 1})
    return judged


def _tags_of_change(before: StoredReply, after: StoredReply) -> list[str]:
    is_same = cut(before.text) == cut(after.text) and before.text_checksum in (None, checksum(after.text))
    if before.messages and after.messages:
        is_same = before.messages == after.messages
    tags = [] if is_same else ["changed"]
    for earlier, later in ((before.right, after.right), (before.reward, after.reward)):
        if earlier is not None and later is not None and earlier != later:
            return [*tags, "better" if later > earlier else "worse"]
    return tags


def labelled(label: str, reply: StoredReply, runs: Sequence[int] = ()) -> LabelledReply:
    """Marks the words of a wrong reply that its reference lacks, if the two are mostly alike."""
    marked: list[tuple[str, bool]] = []
    if reply.right is False and reply.references and not reply.messages:
        words = _WORD.findall(cut(reply.text))
        matcher = SequenceMatcher(None, words, _WORD.findall(cut(reply.references[0])))
        if matcher.ratio() > 0.5:
            marked = [("".join(words[start:end]), kind != "equal") for kind, start, end, _, _ in matcher.get_opcodes()]
    return LabelledReply(label, reply, list(runs), marked)
