"""What a page of several runs says: which is best, in what they differ, and where their replies do."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from raytrain_app.reporting.best_score import differing_keys, rankings
from raytrain_app.reporting.page import facts
from raytrain_app.reporting.page.findings import Finding, Verdict, findings_of, verdict_of
from raytrain_app.reporting.page.replies import Cards, StoredReply, card_of, has_more_replies, labelled, replies_of
from raytrain_app.reporting.page.scores import Score, scores_of, words_for
from raytrain_app.reporting.page.turns import prompt_turns
from raytrain_app.reporting.stored_run import StoredRun

_MOST_SETTINGS_IN_THE_RANKING = 4  # more get a table of their own


@dataclass(frozen=True)
class Ranked:
    position: int  # in the list of runs
    rank: int | None  # None if no other run's score can be compared with this run's


@dataclass(frozen=True)
class Comparison:
    runs: Sequence[StoredRun]
    names: list[str]
    groups: list[list[Ranked]]  # of runs whose scores can be compared, best first; then those with no score

    @classmethod
    def of(cls, runs: Sequence[StoredRun]) -> "Comparison":
        names = [run.job.name for run in runs]
        names = [name if names.count(name) == 1 else f"{name} ({at + 1})" for at, name in enumerate(names)]
        keys = {at: run.best.sort_key for at, run in enumerate(runs) if run.best}
        groups = []
        for group in rankings([run.best for run in runs]):
            in_order = [keys[at] for at in group]
            groups.append([Ranked(at, in_order.index(keys[at]) + 1 if len(group) > 1 else None) for at in group])
        unscored = [Ranked(at, None) for at in range(len(runs)) if at not in keys]
        return cls(runs, names, [*groups, unscored] if unscored else groups)

    @property
    def in_order(self) -> list[int]:
        return [ranked.position for group in self.groups for ranked in group]

    @property
    def winners(self) -> list[int]:
        """The best run of each group, with any that tie with it."""
        return [ranked.position for group in self.groups for ranked in group if ranked.rank == 1]

    @cached_property
    def differences(self) -> facts.Table:
        settings = facts.settings(self.runs)
        return {key: cells for key, cells in settings.items() if len(set(cells)) > 1 and key not in ("name", "storage")}

    @property
    def ranking_settings(self) -> facts.Table:
        """The settings that differ, if they are few enough to be columns of the ranking."""
        return self.differences if len(self.differences) <= _MOST_SETTINGS_IN_THE_RANKING else {}

    @cached_property
    def scores(self) -> list[dict[str, Score]]:
        """Each run's scores without the diagnostics, by the words that name them."""
        return [{each.words: each for each in scores_of(run) if not each.meaning.is_diagnostic} for run in self.runs]

    @property
    def score_names(self) -> list[str]:
        return list(dict.fromkeys(words for at in self.in_order for words in self.scores[at]))

    def best_words(self, position: int) -> str:
        run = self.runs[position]
        return words_for(run.job, run.best.metric) if run.best else ""

    @property
    def verdict(self) -> Verdict:
        scored = [run.best for run in self.runs if run.best]
        if len(scored) < 2:
            text = "Fewer than two of them have an eval score. Set data.eval, the same for each."
            return Verdict("unsure", "These runs can't be ranked", text)
        keys = ", ".join(differing_keys(scored))
        if keys and not self.winners:
            text = f"Their scores measure different things, since they differ in {keys}."
            return Verdict("unsure", "These runs can't be ranked", text)
        if keys:
            text = f"Not all scores measure the same thing, since the runs differ in {keys}."
            return Verdict("unsure", "Each group of runs is ranked on its own", text)
        return self._verdict_on_one_group()

    def _verdict_on_one_group(self) -> Verdict:
        winners = self.winners
        first = winners[0]
        best = self.runs[first].best
        assert best
        words = self.best_words(first)
        title = f"{self.names[first]} is the best run"
        sentences = [f"Its eval {words} is {best.shown}, at step {best.step:,}."]
        if len(winners) > 1:
            title = f"{len(winners)} runs tie for the best score"
            sentences = [f"Their eval {words} is {best.shown}."]
        score = self.scores[first].get(words)
        gain = score.meaning.gain(score.before, best.value) if score else None
        is_no_gain = gain is not None and gain <= 0
        if score and gain is not None:
            lead = "That is no gain: before" if is_no_gain else "Before"
            sentences.append(f"{lead} training it was {score.shown_before}.")
        for ranked in self.groups[0][len(winners) :][:1]:
            runner_up = self.runs[ranked.position].best
            assert runner_up
            sentences.append(f"The next run is {self.names[ranked.position]}, with {runner_up.shown}.")
        return Verdict("bad" if is_no_gain else "good", title, " ".join(sentences))

    @property
    def findings(self) -> list[tuple[list[int], Finding]]:
        """Returns each finding with its runs. What several runs share, such as their data's faults, is given once."""
        found: dict[str, tuple[list[int], Finding]] = {}
        for at in self.in_order:
            for finding in self._findings_of(at):
                found.setdefault(repr((finding.text, finding.details)), ([], finding))[0].append(at)
        return [*(([], finding) for finding in self._of_the_range()), *found.values()]

    def _findings_of(self, position: int) -> Iterator[Finding]:
        run = self.runs[position]
        verdict = verdict_of(run)
        if run.state != "finished" or verdict.tone == "bad":
            yield Finding(f"{verdict.title}. {verdict.text}")
        left_out = ["replies", "confusions"]  # the scores already compare those
        is_beaten = bool(self.winners) and position not in self.winners
        for finding in findings_of(run):
            is_minor = is_beaten and (finding.section == "curves" or finding.details)  # its own report has it
            if finding.section not in left_out and not is_minor:
                yield replace(finding, section=None)

    def _of_the_range(self) -> Iterator[Finding]:
        """Says so if the best run has the lowest or the highest of three or more numbers that were tried."""
        if len(self.winners) != 1:
            return
        (winner,) = self.winners
        for key, cells in self.ranking_settings.items():
            try:
                numbers = list(map(float, cells))
            except ValueError:
                continue
            end = {min(numbers): "lowest", max(numbers): "highest"}.get(numbers[winner])
            if end and len(set(numbers)) > 2 and key != "seed":
                yield Finding(f"The best run has the {end} {key} that was tried, so a better one may lie beyond it.")

    @cached_property
    def cards(self) -> Cards:
        """The replies of all runs to the prompts of the best run that has any. Its own reply decides the tags."""
        replies = {at: replies_of(self.runs[at])[1] for at in self.in_order}
        first = next((at for at in replies if replies[at]), self.in_order[0])
        cards = []
        for number, judged in replies[first].items():
            givers: dict[str, tuple[StoredReply, list[int]]] = {}
            for at, by_number in replies.items():
                reply = by_number.get(number)
                if reply and _is_to_the_same_question(reply, judged):
                    content = reply.model_dump_json(include={"text", "messages", "right", "reward"})
                    givers.setdefault(content, (reply, []))[1].append(at)
            shown = [labelled("", reply, runs) for reply, runs in givers.values()]
            cards.append(card_of(number, judged, shown, ["differ"] if len(shown) > 1 else []))
        return Cards.of(cards, has_more_replies(self.runs[first]))


def _is_to_the_same_question(reply: StoredReply, other: StoredReply) -> bool:
    """Compares the prompts without their templates and system prompts, in which runs may differ."""
    if reply.prompt == other.prompt:
        return True
    own, others = ([turn for turn in prompt_turns(each.prompt) if turn.role != "system"] for each in (reply, other))
    return own == others
