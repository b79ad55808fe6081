"""Chooses a group's best reply, or its best and its worst, and writes them as a row that training reads."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np

from raytrain_app.config.schema.evaluation import SamplingSection
from raytrain_app.data.formats import meanings
from raytrain_app.data.formats.forms import ALPACA, TEXT, TOKENISED, Forms
from raytrain_app.data.formats.templates import Template
from raytrain_app.data.rows import find_column, folded
from raytrain_app.rewards import Dialogue, Group, Message, SampledReply, Task, Values
from raytrain_app.rewards.tasks import TaskReader

Columns = dict[str, Any]
_WORDS_OF_A_PROMPT = (meanings.PROMPT, meanings.TEXT, meanings.CONTEXT, meanings.HALF_OF_A_PAIR)
_MARKER = "\0"


class LeftOut(Enum):
    """Why a row gives nothing to train on. Each value completes "N rows had ..."."""

    UNFINISHED = "only replies that were cut or blank"
    UNSCORED = "no reply that a reward applies to"
    TOO_LOW = "no reply that reaches sampling.min_reward"
    NO_SIGNAL = "no reply that scores above another"


def choose(replies: Sequence[SampledReply], totals: Values, sampling: SamplingSection) -> list[int] | LeftOut:
    """Returns the sample to keep, or the chosen and the rejected one. Of equals, the first is taken.

    A reply that was cut is never kept, since training would end it with a stop token that the model did not write.
    """
    whole = [at for at, reply in enumerate(replies) if reply.finish == "stop" and (reply.answer or reply.calls)]
    if not whole:
        return LeftOut.UNFINISHED
    rewards = {at: total for at, total in enumerate(totals) if at in whole and total is not None}
    if not rewards:
        return LeftOut.UNSCORED
    best = max(rewards, key=rewards.__getitem__)
    if sampling.min_reward is not None and rewards[best] < sampling.min_reward:
        return LeftOut.TOO_LOW
    worse = [at for at in rewards if rewards[at] < rewards[best] and _said(replies[at]) != _said(replies[best])]
    if sampling.keep == "pair":
        return [best, min(worse, key=rewards.__getitem__)] if worse else LeftOut.NO_SIGNAL
    is_good = worse or rewards[best] > 0 or sampling.min_reward is not None
    return [best] if is_good else LeftOut.NO_SIGNAL


def _said(reply: SampledReply) -> list[Message]:
    return reply.dialogue.through_last_reply if reply.dialogue else [reply.as_turn]


def training_row(
    group: Group, totals: Values, samples: list[int], prompt: Sequence[int], reader: TaskReader
) -> Columns:
    """Returns the row for one sample, or for a pair of them.

    The input row goes under `origin`, where its own answer can neither be trained on nor stop a job as unread.
    """
    task = group.task
    replies = [group.replies[sample] for sample in samples]
    if replies[0].dialogue:
        row = _as_episodes([reply.dialogue for reply in replies if reply.dialogue])
    elif task.form == TOKENISED:
        row = _as_tokens(prompt, replies, reader)
    elif task.form == TEXT:
        row = _named("text", [f"{task.prompt}{reply.after(str(task.prompt))}" for reply in replies])
    elif isinstance(task.prompt, str):
        row = _as_texts(task, task.prompt, replies, reader.prompt_forms(task.columns))
    else:
        row = _as_chat(task, replies, reader.encoder.forms)
    row |= {"chat_template_kwargs": task.template_arguments} if task.template_arguments else {}
    row |= reader.encoder.columns_of_named_files(task.columns)
    origin = {name: value for name, value in task.columns.items() if value is not None}
    rewards = _named("reward", [totals[sample] for sample in samples], "reward_")
    return row | rewards | {"origin": origin}


def _named(alone: str, values: Sequence[Any], prefix: str = "") -> Columns:
    """Puts one value in the column `alone`, or two in the columns of a pair."""
    if len(values) == 1:
        return {alone: values[0]}
    return {f"{prefix}chosen": values[0], f"{prefix}rejected": values[1]}


def _as_tokens(prompt: Sequence[int], replies: list[SampledReply], reader: TaskReader) -> Columns:
    if len(replies) == 2:
        return {"prompt_ids": list(prompt), "chosen_ids": replies[0].ids, "rejected_ids": replies[1].ids}
    example = reader.encoder.example_class.from_reply(np.array(prompt, np.int32), np.array(replies[0].ids, np.int32))
    return {"input_ids": example.input_ids.tolist(), "labels": example.labels.tolist()}


def _as_episodes(dialogues: list[Dialogue]) -> Columns:
    first = dialogues[0]
    history = _as_history(first.prompt)
    row: Columns = {"messages": [*history, *first.through_last_reply]}
    if len(dialogues) == 2:
        row = {"messages": history, **_named("", [dialogue.through_last_reply for dialogue in dialogues])}
    return row | ({"tools": first.tools} if first.tools else {})


def _as_history(messages: list[Message]) -> list[Message]:
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in messages]


def _as_chat(task: Task, replies: list[SampledReply], forms: Forms) -> Columns:
    history = _as_history(task.messages)
    row: Columns = {"messages": [*history, replies[0].as_turn]}
    if len(replies) == 2:
        row = {"messages": history, **_named("", [[reply.as_turn] for reply in replies])}
    if forms.data.messages and forms.data.messages.isidentifier():  # so that the run's own job reads the row too
        row[forms.data.messages] = row["messages"]
    return row | ({"tools": task.tools} if task.tools else {})


def _as_texts(task: Task, prompt: str, replies: list[SampledReply], forms: Forms | None) -> Columns:
    """Writes the texts as the model saw them, for a job with no templates, and as the run's templates read them."""
    texts = [reply.after(prompt) for reply in replies]
    system = {"system": task.system} if task.system else {}
    if forms and _would_be_applied_twice(forms):
        return system | {"query": prompt, **_named("response", texts)}
    row = system | {"instruction" if task.form == ALPACA else "prompt": prompt, **_named("completion", texts)}
    if forms is None:
        return row
    own = _columns_of_prompt(task.columns, prompt, forms.prompt)
    if own and len(texts) == 1 and forms.data.completion:
        own = _column_of_completion(texts[0], Template("data.completion", forms.data.completion)) | own
    return own | row


def _would_be_applied_twice(forms: Forms) -> bool:
    """Tells whether the run's templates would add their words again to the columns that hold the finished texts."""
    templates = {"prompt": forms.prompt, "completion": Template("data.completion", forms.data.completion or "")}
    return any(
        folded(field) in templates and template.text != f"{{{name}}}"
        for name, template in templates.items()
        for field in template.fields
    )


def _columns_of_prompt(columns: Mapping[str, Any], prompt: str, template: Template) -> Columns:
    """Returns the columns that the template reads, unless a job with no templates would take one for something else."""
    own = {}
    for field in template.fields:
        name = find_column(columns, field)
        if name is None:
            return {}
        meaning = meanings.meaning_of(folded(name))
        is_in_prompt = isinstance(columns[name], str) and columns[name] in prompt
        if meaning and not (meaning in _WORDS_OF_A_PROMPT and is_in_prompt):
            return {}
        own[name] = columns[name]
    return own


def _column_of_completion(text: str, template: Template) -> Columns:
    """Returns the value from which a template with one column makes this text, if there is such a value."""
    if len(template.fields) != 1 or meanings.meaning_of(folded(template.fields[0])) not in (None, meanings.REPLY):
        return {}
    before, _, after = template.fill({template.fields[0]: _MARKER}).partition(_MARKER)
    inner = text.strip().removeprefix(before.lstrip()).removesuffix(after.rstrip())
    if not (before or after):
        inner = text
    return {template.fields[0]: inner} if f"{before}{inner}{after}".strip() == text.strip() else {}
