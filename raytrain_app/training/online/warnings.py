"""Tells the user when an online run is learning nothing, or its episodes break."""

from collections.abc import Sequence

from raytrain_app.errors import counted
from raytrain_app.reporting.events import Notice
from raytrain_app.training.online.rollouts import ScoredGroup
from raytrain_app.training.worker import Worker

STEPS_BEFORE_A_WARNING = 10


class Warnings:
    def __init__(self, worker: Worker) -> None:
        self.steps_without_signal = 0  # in a row, up to now
        self._worker = worker
        self._causes: set[str] = set()

    def after_step(self, step: int, groups: Sequence[ScoredGroup], has_signal: bool) -> None:
        self._name_broken_episodes(groups)
        count = 0 if has_signal else self.steps_without_signal + 1
        self.steps_without_signal = count
        tens, rest = divmod(count, STEPS_BEFORE_A_WARNING)
        is_due = tens.bit_count() == 1 and not rest  # after 10 steps, 20, 40 and so on
        if is_due or count == step == self._worker.job.train.steps:
            learning = f"for {counted(count, 'step')}, no reply has scored above another to the same prompt"
            self._worker.report(Notice(f"Warning: the run is learning nothing: {learning}. {_advice(groups)}"))

    def _name_broken_episodes(self, groups: Sequence[ScoredGroup]) -> None:
        for group in groups:
            for episode in group.episodes:
                dialogue = episode.reply.dialogue
                if dialogue and dialogue.broken_by and dialogue.broken_by not in self._causes:
                    self._causes.add(dialogue.broken_by)
                    ended = f"an episode for {group.task.place} ended early, since {dialogue.broken_by}"
                    self._worker.report(Notice(f"Warning: {ended}. episodes/broken_ratio counts such episodes."))


def _advice(groups: Sequence[ScoredGroup]) -> str:
    totals = [total for group in groups for total in group.scores.totals if total is not None]
    replies = [episode.reply for group in groups for episode in group.episodes]
    if not totals:
        return "Every reward is None; check the rewards with raytrain data."
    if all(len({tuple(episode.reply.ids) for episode in group.episodes}) == 1 for group in groups):
        return (
            "A prompt's replies are all the same; raise sampling.temperature or, if they are right, use harder prompts."
        )
    if sum(reply.finish == "length" for reply in replies) > len(replies) / 2:
        return (
            "Most replies are cut short; raise sampling.max_new_tokens, or train with sft first, on replies that end."
        )
    return (
        f"The mean reward is {sum(totals) / len(totals):.3g}; read the replies in the run's rollouts. If they are all "
        "wrong, train with sft first, use easier prompts, give partial credit or raise objective.group_size. If they "
        "are all right, use harder prompts."
    )
