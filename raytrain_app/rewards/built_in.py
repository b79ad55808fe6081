"""The built-in rewards. Each scores one reply, and its keyword parameters are the job's `arguments`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from raytrain_app.rewards import Group, GroupFunction, Returned, SampledReply
from raytrain_app.rewards.text_metrics import matches_exactly, rouge_scores

_ARITHMETIC = re.compile(r"[\d)}]\s*([-+*/^\u00d7\u00f7]|\\times|\\cdot|\\div)\s*[\d({]")
_LATEX_DELIMITERS = re.compile(r"\$.+\$|\\boxed|\\[(\[]", re.DOTALL)


def exact_match(group: Group, reply: SampledReply) -> float | None:
    references = group.task.references
    return float(matches_exactly(reply.answer, references)) if references else None


def rouge(group: Group, reply: SampledReply) -> float | None:
    references = group.task.references
    return rouge_scores(reply.answer, references)["rougeL"] if references else None


def bleu(group: Group, reply: SampledReply) -> float | None:
    from sacrebleu import sentence_bleu

    references = group.task.references
    return min(1.0, sentence_bleu(reply.answer, references).score / 100) if references else None


def number(group: Group, reply: SampledReply) -> float | None:
    """Compares the reply's boxed or final number or expression with the references', by value."""
    from math_verify import parse, verify

    expected = list(filter(None, (parse(_as_math(text)) for text in group.task.references)))
    if not expected:
        return None
    given = parse(_after_mark(reply.answer))
    # Math-Verify would work out `19 + 1`, and so reward a reply that only repeats its question.
    if given and _ARITHMETIC.search(str(given[-1]).rpartition("=")[2]):
        expected = [each for each in expected if not getattr(each[0], "is_Integer", False)]
    return float(any(verify(each, given) for each in expected))


def _after_mark(text: str) -> str:
    """Returns what follows GSM8K's mark for the final answer, on the last line. Elsewhere, #### is a heading."""
    _, mark, final = text.strip().rpartition("\n")[2].rpartition("####")
    return final.strip() if mark else text


def _as_math(reference: str) -> str:
    """Puts bare LaTeX between dollar signs, without which math-verify would read only a number in it."""
    text = _after_mark(reference)
    is_bare = re.search(r"\\[a-zA-Z]|\^", text) and not _LATEX_DELIMITERS.search(text)
    return f"${text}$" if is_bare else text


def tool_calls(group: Group, reply: SampledReply) -> float | None:
    expected = group.task.calls
    if not expected:
        return None
    return float(all(reply.calls.count(call) == expected.count(call) for call in (*expected, *reply.calls)))


def has_format(group: Group, reply: SampledReply, *, pattern: str = "") -> float:
    """Tells whether the whole reply matches the pattern. Without one, it must reason and then answer."""
    if pattern:
        return float(bool(re.fullmatch(pattern, reply.text.strip(), re.DOTALL)))
    return float(bool(reply.reasoning and reply.answer))


def length(group: Group, reply: SampledReply, *, free: int = 0) -> float:
    """Is 0 up to `free` tokens, and falls in a straight line to -1 at the limit on a reply, or on all of its turns."""
    limit = group.max_new_tokens * group.max_turns
    return min(0, free - len(reply.ids)) / max(1, limit - free)


BUILT_IN: Mapping[str, Callable[..., float | None]] = {
    "exact_match": exact_match,
    "number": number,
    "rouge": rouge,
    "bleu": bleu,
    "tool_calls": tool_calls,
    "format": has_format,
    "length": length,
}
NEED_REFERENCES = ("exact_match", "number", "rouge", "bleu")


@dataclass(frozen=True)
class BuiltInFunction:
    name: str
    arguments: dict[str, Any]

    def load(self) -> GroupFunction:
        if self.name == "number":
            import math_verify  # noqa: F401 (it takes seconds, which must not count against a reply's time limit)
        return self._call

    def _call(self, group: Group) -> Returned:
        return Returned([BUILT_IN[self.name](group, reply, **self.arguments) for reply in group.replies])


def environment_reward(group: Group) -> Returned:
    """Returns what each episode's environment gave it. One that was lost gives the group's lowest, and at most 0."""
    dialogues = [reply.dialogue for reply in group.replies if reply.dialogue]
    lowest = min([0.0, *(dialogue.reward for dialogue in dialogues if dialogue.reward is not None)])
    return Returned([lowest if each.broken_by and each.reward is None else each.reward for each in dialogues])


def load_environment_reward() -> GroupFunction:
    return environment_reward
