"""Turns the workers' parts into what `predict` writes for each row: its replies are scored, and all or some kept."""

import pickle
import tempfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, repeat
from typing import IO

from raytrain_app.config.schema.evaluation import SamplingSection
from raytrain_app.config.schema.job import Job
from raytrain_app.data.readers import Data
from raytrain_app.errors import JobError, counted
from raytrain_app.generation import Completion
from raytrain_app.generation.limits import cut_replies_note, sampling_limit
from raytrain_app.generation.parsing import ReplyParser
from raytrain_app.objectives.base import FINISH, Columns
from raytrain_app.prepare.rewards import opened_rewards, tasks_in
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.rewards import Group, Reward, RewardError, SampledReply, Scores
from raytrain_app.rewards.loading import TaskSummary
from raytrain_app.rewards.scoring import Scorer
from raytrain_app.rewards.stored_tasks import reply_from_json
from raytrain_app.rewards.tasks import TaskReader
from raytrain_app.run.folder import finite
from raytrain_app.storage.location import storage_errors
from raytrain_app.tools.inference.keeping import LeftOut, choose, training_row
from raytrain_app.tools.inference.task import EPISODE, REPLIES, TOKENS, Parts
from raytrain_app.training.spec import RunSpec

_GROUPS_AT_ONCE = 256
_KEPT = "The replies are kept, so the same command then scores them without generating again."


@dataclass(frozen=True)
class PredictionRewards:
    """A prediction's checked rewards, and how its rows are read for them."""

    rewards: tuple[Reward, ...]
    readers: list[TaskReader]  # for each source
    rows: TaskSummary

    @classmethod
    def open(cls, spec: RunSpec, data: Data, readers: Iterable[TaskReader]) -> "PredictionRewards | None":
        """Returns None if the job has no rewards. Raises `JobError` if one can't score these rows."""
        if not spec.job.scores_predictions:
            return None
        readers = list(readers)
        rows = TaskSummary.of(task for _, task, _ in tasks_in(data, readers, _predicted_rows(spec)))
        rewards = opened_rewards(*spec.job.eval_rewards, rows, spec.agent)
        if not rewards and spec.job.sampling.keep != "all":
            raise JobError("sampling.rewards: sampling.keep chooses by reward; give one, such as [exact_match].")
        if not rewards:
            return None
        if spec.job.sampling.keep == "all" and len(rewards) > 1:
            _refuse_taken([f"reward_{reward.name}" for reward in rewards], rows.columns)
        return cls(rewards, readers, rows)


def _refuse_taken(added: Iterable[str], columns: Collection[str]) -> None:
    taken = [name for name in added if name in columns]
    if taken:
        raise JobError(f"INPUT: there is a column {taken[0]} already, which would be lost; rename it.")


def sampling_columns(job: Job) -> list[str]:
    """Returns the columns that `sampling` adds to an input row, besides those of each reward."""
    sampling = job.sampling
    if sampling.keep != "all":
        return []
    columns = ["sample"] if sampling.n > 1 else []
    return [*columns, "reward"] if job.scores_predictions else columns


class Results:
    """The output rows of each predicted input row. They lie in a temporary file, since a writer reads them twice."""

    def __init__(self, file: IO[bytes], stands_alone: bool) -> None:
        self.stands_alone = stands_alone  # whether these are whole rows, and not columns to add to the input's
        self.columns: dict[str, None] = {}
        self._file = file
        self._count = 0

    def add(self, number: int, rows: list[Columns]) -> None:
        pickle.dump((number, rows), self._file)
        self.columns |= {name: None for row in rows for name in row}
        self._count += 1

    def by_row(self) -> Iterator[list[Columns]]:
        """Yields the output rows of each input row in turn, without end. A row that was not predicted has nulls."""
        empty: Columns = {} if self.stands_alone else dict(self.columns)
        unpredicted = [] if self.stands_alone else [empty]
        self._file.seek(0)
        following = 0
        for _ in range(self._count):
            number, rows = pickle.load(self._file)
            yield from repeat(unpredicted, number - following)
            yield [empty | row for row in rows]
            following = number + 1
        yield from repeat(unpredicted)


@contextmanager
def results_of(
    spec: RunSpec, parts: Parts, scoring: PredictionRewards | None, data: Data, report: Report
) -> Iterator[Results]:
    sampling = spec.job.sampling
    tally = _Tally()
    with tempfile.TemporaryFile() as file:
        results = Results(file, stands_alone=sampling.keep != "all")
        replies = _replies_in(parts, sampling, tally)
        if scoring:
            replies = _scored(spec, scoring, data, replies, tally, report)
        for number, rows in replies:
            results.add(number, [{name: value for name, value in row.items() if name != TOKENS} for row in rows])
        if tally.cut:
            limit = sampling_limit(spec.job, spec.record.longest_reply)
            report(Notice(cut_replies_note(tally.cut, tally.replies, limit, "sampling.max_new_tokens")))
        if scoring:
            _report_rewards(sampling, parts.prompts, tally, report)
        if not results.stands_alone:
            order = ["sample", *spec.objective.prediction_columns, *results.columns]
            results.columns = {name: None for name in order if name in results.columns}
        yield results


class _Tally:
    def __init__(self) -> None:
        self.replies = 0
        self.cut = 0
        self.scored = 0
        self.total_reward = 0.0
        self.left_out: Counter[LeftOut] = Counter()


def _predicted_rows(spec: RunSpec) -> set[int]:
    assert spec.eval
    return set(spec.eval.row_numbers().tolist())


def _replies_in(parts: Parts, sampling: SamplingSection, tally: _Tally) -> Iterator[tuple[int, list[Columns]]]:
    with storage_errors(parts.folder):
        for number, columns in parts.read():
            replies = columns.get(REPLIES, [columns])
            tally.replies += len(replies)
            tally.cut += sum(reply.get(FINISH) == "length" for reply in replies)
            if sampling.n > 1:
                replies = [{"sample": sample, **reply} for sample, reply in enumerate(replies)]
            yield number, replies


def _scored(
    spec: RunSpec,
    scoring: PredictionRewards,
    data: Data,
    replies: Iterator[tuple[int, list[Columns]]],
    tally: _Tally,
    report: Report,
) -> Iterator[tuple[int, list[Columns]]]:
    report(Notice(f"Scoring the replies with {', '.join(reward.name for reward in scoring.rewards)}"))
    rows = _groups(spec, scoring, data, replies)
    with Scorer(scoring.rewards) as scorer:
        for batch in iter(lambda: list(islice(rows, _GROUPS_AT_ONCE)), []):
            try:
                all_scores = scorer.score([row.group for row in batch])
            except RewardError as error:
                raise RewardError(f"{error} {_KEPT}") from None
            for row, scores in zip(batch, all_scores, strict=True):
                totals = [total for total in scores.totals if total is not None]
                tally.scored += len(totals)
                tally.total_reward += sum(totals)
                yield row.number, _kept(row, scores, spec.job.sampling, tally)


@dataclass(frozen=True)
class _SampledRow:
    number: int
    group: Group
    replies: list[Columns]
    prompt: Sequence[int]
    reader: TaskReader


def _groups(
    spec: RunSpec, scoring: PredictionRewards, data: Data, replies: Iterator[tuple[int, list[Columns]]]
) -> Iterator[_SampledRow]:
    assert spec.eval
    parser = ReplyParser(spec.source.tokenizer(), spec.reply_format)
    limit = sampling_limit(spec.job, spec.record.longest_reply)
    max_turns = spec.agent.max_turns if spec.agent else 1
    tasks = tasks_in(data, scoring.readers, _predicted_rows(spec))
    for position, ((number, task, reader), (_, columns)) in enumerate(zip(tasks, replies, strict=True)):
        (example,) = spec.eval.take_rows([position])
        prompt = example.last_turn()[0].tolist()
        sampled = [_stored_reply(each[TOKENS], prompt, parser) for each in columns]
        group = Group(scoring.rows.with_all_columns(task), sampled, limit, max_turns=max_turns)
        yield _SampledRow(number, group, columns, prompt, reader)


def _stored_reply(stored: Columns, prompt: list[int], parser: ReplyParser) -> SampledReply:
    if EPISODE in stored:
        return reply_from_json(stored[EPISODE])
    return parser.sampled_reply(prompt, Completion(stored["tokens"], stored["stop_token"], []))


def _kept(row: _SampledRow, scores: Scores, sampling: SamplingSection, tally: _Tally) -> list[Columns]:
    if sampling.keep == "all":
        details = (scores.values if len(scores.values) > 1 else {}) | scores.extras
        added = {"reward": scores.totals} | {f"reward_{name}": values for name, values in details.items()}
        _refuse_taken(added, row.group.task.columns)
        return [
            reply | finite({name: values[sample] for name, values in added.items()})
            for sample, reply in enumerate(row.replies)
        ]
    chosen = choose(row.group.replies, scores.totals, sampling)
    if isinstance(chosen, LeftOut):
        tally.left_out[chosen] += 1
        return []
    return [training_row(row.group, scores.totals, chosen, row.prompt, row.reader)]


def _report_rewards(sampling: SamplingSection, rows: int, tally: _Tally, report: Report) -> None:
    if tally.scored:
        report(Notice(f"The mean reward is {tally.total_reward / tally.scored:.4g}."))
    if tally.scored < tally.replies:
        report(Notice(f"Warning: no reward applies to {tally.replies - tally.scored:,} of {tally.replies:,} replies."))
    if sampling.keep == "all":
        return
    reasons = "".join(f"; {counted(count, 'row')} had {why.value}" for why, count in tally.left_out.most_common())
    kept = rows - tally.left_out.total()
    if not kept:
        keys = "sampling.keep=all" if sampling.min_reward is None else "sampling.keep=all sampling.min_reward=null"
        raise JobError(
            f"sampling.keep: there is nothing to train on{reasons}. With {keys}, the same command writes the replies "
            "and their rewards without generating again."
        )
    what = "the best reply" if sampling.keep == "best" else "a pair"
    report(Notice(f"Kept {what} for {kept:,} of {counted(rows, 'row')}{reasons}."))
