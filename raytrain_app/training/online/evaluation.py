"""The evaluation of an online objective: the rewards of the model's greedy reply to each held-out prompt."""

from collections.abc import Collection, Iterable, Sequence

from raytrain_app.data.dataset import Examples
from raytrain_app.data.examples import Example
from raytrain_app.generation.limits import eval_limit
from raytrain_app.generation.parsing import ReplyParser
from raytrain_app.model.loss.distribution import GREEDY, Decoding
from raytrain_app.training.evaluation.scores import (
    Generation,
    is_exact_match,
    pass_rates,
    passed_by_first_reward,
    score,
)
from raytrain_app.training.online import metrics
from raytrain_app.training.online.rollouts import Rollouts, ScoredGroup
from raytrain_app.training.worker import Worker


def evaluated_groups(
    worker: Worker, prompts: Sequence[Example], step: int, samples: int = 1, decoding: Decoding = GREEDY
) -> list[ScoredGroup]:
    """Every call draws from the same streams, so that a score differs only as the model does. This is a collective."""
    job = worker.job
    rewards = worker.spec.online_rewards
    assert rewards
    rollouts = Rollouts(worker, worker.generator, eval_limit(job, None))
    streams = [[(job.seed, number, sample, 0) for sample in range(samples)] for number in range(len(prompts))]
    return rollouts.score(rewards.evaluation, prompts, rollouts.sample(prompts, streams, decoding), step)


class EvalRollouts:
    """The scored reply to each row of the eval set, and its samples for pass@k. Making it is a collective."""

    def __init__(self, worker: Worker, examples: Examples, step: int) -> None:
        job = worker.job
        self._spec = worker.spec
        self._rows = examples.row_numbers().tolist()
        self._parser = ReplyParser(worker.spec.source.tokenizer(), worker.spec.reply_format)
        prompts = examples.take(range(len(examples)))
        self._greedy = evaluated_groups(worker, prompts, step)
        self._sampled = []
        if job.eval.pass_at:
            count = max(job.sampling.n, *job.eval.pass_at.values())
            self._sampled = evaluated_groups(worker, prompts, step, count, Decoding.of(job.sampling, must_vary=True))

    def generations(self) -> list[Generation]:
        greedy = [self._generation(group) for group in self._greedy]
        sampled = [self._generation(group, sample) for group in self._sampled for sample in range(len(group.episodes))]
        return greedy + sampled

    def scores(self, numbers: Iterable[int]) -> dict[str, float]:
        """Returns the job's built-in metrics over these examples."""
        numbers = list(numbers)
        settings = self._spec.job.eval
        groups = [self._greedy[number] for number in numbers]
        scores = metrics.of_evaluation(groups)
        with_references = [self._generation(group) for group in groups if group.task.references]
        if with_references:
            scores |= score(settings.metrics, with_references)
        if self._sampled:
            outcomes = [passed_by_first_reward(self._sampled[number].scores) for number in numbers]
            scores |= pass_rates(settings.pass_at, outcomes)
        return scores

    def own_scores(self, numbers: Iterable[int], taken: Collection[str]) -> dict[str, float]:
        """Returns the user's metrics over these examples. `taken` names the others that the evaluation reports."""
        answers = {self._rows[number]: self._greedy[number].episodes[0].reply.answer for number in numbers}
        return self._spec.own_metrics.score(answers, taken) if self._spec.own_metrics else {}

    def _generation(self, group: ScoredGroup, sample: int | None = None) -> Generation:
        episode = group.episodes[sample or 0]
        reply = episode.reply
        prompt = self._parser.tokenizer.decode(list(episode.turns[0].prompt))
        messages = reply.dialogue.messages if reply.dialogue else None
        reward = group.scores.totals[sample or 0]
        references = group.task.references
        right = is_exact_match(self._spec.job.eval.metrics, reply.answer, references)
        return Generation(prompt, reply.answer, references, reply.finish, sample, reward, messages, right)
