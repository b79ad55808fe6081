"""The model's replies to the eval set, and their scores."""

import json
from collections.abc import Collection, Iterable
from dataclasses import replace
from statistics import fmean
from typing import Any

from raytrain_app.data.dataset import Examples
from raytrain_app.data.examples import Example
from raytrain_app.generation import Completion, Prompt, ReplyRequest
from raytrain_app.generation.limits import cut_replies_note, eval_limit
from raytrain_app.generation.parsing import Parsed, ReplyParser, are_the_right_calls
from raytrain_app.model.loss.distribution import Decoding
from raytrain_app.reporting.events import Notice
from raytrain_app.rewards import Group, Scores
from raytrain_app.rewards.text_metrics import matches_exactly
from raytrain_app.training.evaluation.scores import (
    Generation,
    is_exact_match,
    pass_rates,
    passed_by_first_reward,
    score,
)
from raytrain_app.training.worker import Worker


class EvalReplies:
    """The model's greedy reply to each distinct prompt of the eval set, and its samples for pass@k.

    Making this object is a collective.
    """

    def __init__(self, worker: Worker, examples: Examples) -> None:
        self._spec = worker.spec
        self._scorer = worker.scorer
        self._rows = examples.row_numbers().tolist()
        self._parser = ReplyParser(worker.spec.source.tokenizer(), worker.spec.reply_format)
        self._asked: dict[int, tuple[Prompt, list[str]]] = {}  # each scored example's prompt and references
        self._calling: dict[int, list[tuple[Prompt, dict[str, Any]]]] = {}  # each example's turns with tool calls
        for number, example in enumerate(examples.take(range(len(examples)))):
            if example.references != []:
                asked, reply = (tokens.tolist() for tokens in example.last_turn())
                prompt = example.prompt(asked)
                self._asked[number] = prompt, example.references or [self._parser.parse(prompt, reply).answer]
            if example.calls and "tool_calls" in worker.job.eval.metrics:
                self._calling[number] = _turns_with_calls(example)
        self._limit = eval_limit(worker.job, worker.spec.record.longest_reply)
        self._replied = self._greedy_replies(worker)
        self._sampled = self._samples(worker)
        self._greedy_scores: dict[Prompt, Scores] = {}
        self._sample_scores: dict[Prompt, Scores] = {}
        replies = [*self._replied.values(), *(reply for group in self._sampled.values() for reply in group)]
        cut = sum(reply.finish == "length" for reply in replies)
        if cut:
            worker.report(Notice(cut_replies_note(cut, len(replies), self._limit, "eval.max_new_tokens")))

    def _greedy_replies(self, worker: Worker) -> dict[Prompt, Completion]:
        settings = worker.job.eval
        if not worker.spec.own_metrics and set(settings.metrics) <= set(settings.pass_at):
            return {}
        turns = [*self._asked.values(), *(turn for turns in self._calling.values() for turn in turns)]
        prompts = list(dict.fromkeys(prompt for prompt, _ in turns))
        replies = worker.generator.generate([ReplyRequest(prompt, self._limit) for prompt in prompts])
        return dict(zip(prompts, replies, strict=True))

    def _samples(self, worker: Worker) -> dict[Prompt, list[Completion]]:
        """Every evaluation draws from the same streams, so that its score differs only as the model does."""
        job = worker.job
        if not job.eval.pass_at:
            return {}
        count = max(job.sampling.n, *job.eval.pass_at.values())
        prompts = list(self._references(self._asked))
        requests = [
            ReplyRequest(prompt, self._limit, (job.seed, number, sample))
            for number, prompt in enumerate(prompts)
            for sample in range(count)
        ]
        replies = worker.generator.generate(requests, Decoding.of(job.sampling, must_vary=True))
        return {prompt: replies[number * count : (number + 1) * count] for number, prompt in enumerate(prompts)}

    def apply_rewards(self, step: int) -> None:
        """Scores the replies with the job's rewards, if a metric needs them. This is a collective."""
        rewards = self._spec.rewards
        if rewards is None:
            return
        job = self._spec.job
        references = self._references(self._asked)
        rows = {prompt: self._rows[number] for number, (prompt, _) in reversed(self._asked.items())}

        def group(prompt: Prompt, replies: list[Completion]) -> Group:
            task = replace(rewards.tasks[rows[prompt]], references=references[prompt])
            sampled = [self._parser.sampled_reply(prompt, reply) for reply in replies]
            return Group(task, sampled, self._limit, step, job.train.steps)

        greedy = [(prompt, [self._replied[prompt]]) for prompt in references if "reward" in job.eval.metrics]
        scores = self._scorer.score(rewards.rewards, [group(*each) for each in (*greedy, *self._sampled.items())])
        self._greedy_scores = dict(zip((prompt for prompt, _ in greedy), scores, strict=False))
        self._sample_scores = dict(zip(self._sampled, scores[len(greedy) :], strict=True))

    def generations(self) -> list[Generation]:
        """Returns every reply that was scored: the last turns, then the other turns with calls, then the samples."""
        references = self._references(self._asked)
        calls: dict[Prompt, list[str]] = {}
        for prompt, turn in (turn for turns in self._calling.values() for turn in turns):
            if prompt not in references:
                calls.setdefault(prompt, []).append(turn["text"])
        generations = self._judged(references | calls)
        for prompt, replies in self._sampled.items():
            scores = self._sample_scores.get(prompt)
            passed = dict(enumerate(self._passed(prompt, references[prompt])))
            for sample, reply in enumerate(replies):
                generation = self._generation(prompt, reply, references[prompt])
                reward = scores.totals[sample] if scores else None
                generations.append(replace(generation, sample=sample, reward=reward, right=passed.get(sample)))
        return generations

    def _judged(self, references: dict[Prompt, list[str]]) -> list[Generation]:
        """Returns the greedy replies, each with whether it is right. A turn with calls is judged by its calls."""
        expected: dict[Prompt, list[dict[str, Any]]] = {}
        for prompt, turn in (turn for turns in self._calling.values() for turn in turns):
            expected.setdefault(prompt, []).append(turn)
        prompts = [prompt for prompt in references if prompt in self._replied]
        judged = []
        for prompt, generation in zip(prompts, self._greedy(references), strict=True):
            right = is_exact_match(self._spec.job.eval.metrics, generation.text, generation.references)
            if prompt in expected:
                parsed = self._parsed(prompt)
                right = any(are_the_right_calls(parsed, turn["calls"], turn["text"]) for turn in expected[prompt])
            judged.append(replace(generation, right=right))
        return judged

    def scores(self, numbers: Iterable[int]) -> dict[str, float]:
        """Returns the job's built-in metrics over these examples."""
        numbers = list(numbers)
        references = self._references(numbers)
        generations = self._greedy(references)
        scores = score(self._spec.job.eval.metrics, generations) if generations else {}
        turns = [turn for number in numbers for turn in self._calling.get(number, ())]
        if turns:
            hits = (are_the_right_calls(self._parsed(prompt), each["calls"], each["text"]) for prompt, each in turns)
            scores["tool_calls"] = 100 * fmean(hits)
        rewards = [each.reward for each in generations if each.reward is not None]
        if rewards:
            scores["reward"] = fmean(rewards)
        return scores | self._pass_rates(references)

    def own_scores(self, numbers: Iterable[int], taken: Collection[str]) -> dict[str, float]:
        """Returns the user's metrics over these examples. `taken` names the others that the evaluation reports."""
        prompts = {self._rows[number]: self._asked[number][0] for number in numbers if number in self._asked}
        if not (self._spec.own_metrics and prompts):
            return {}
        return self._spec.own_metrics.score(
            {row: self._parsed(prompt).answer for row, prompt in prompts.items()}, taken
        )

    def _pass_rates(self, references: dict[Prompt, list[str]]) -> dict[str, float]:
        outcomes = [self._passed(prompt, texts) for prompt, texts in references.items() if prompt in self._sampled]
        return pass_rates(self._spec.job.eval.pass_at, outcomes)

    def _passed(self, prompt: Prompt, references: list[str]) -> list[bool]:
        """Tells which samples pass. The list is empty if the first reward applies to none."""
        if prompt not in self._sample_scores:
            answers = (self._parser.parse(prompt, reply.tokens).answer for reply in self._sampled[prompt])
            return [matches_exactly(answer, references) for answer in answers]
        return passed_by_first_reward(self._sample_scores[prompt])

    def _references(self, numbers: Iterable[int]) -> dict[Prompt, list[str]]:
        """Returns each distinct prompt of these examples, in order, with its rows' references."""
        references: dict[Prompt, list[str]] = {}
        for prompt, texts in (self._asked[number] for number in numbers if number in self._asked):
            references.setdefault(prompt, []).extend(texts)
        return references

    def _greedy(self, references: dict[Prompt, list[str]]) -> list[Generation]:
        generations = []
        for prompt, texts in references.items():
            if prompt in self._replied:
                scores = self._greedy_scores.get(prompt)
                generation = self._generation(prompt, self._replied[prompt], texts)
                generations.append(replace(generation, reward=scores.totals[0] if scores else None))
        return generations

    def _generation(self, prompt: Prompt, reply: Completion, references: list[str]) -> Generation:
        answer = self._parser.parse(prompt, reply.tokens).answer
        return Generation(self._parser.tokenizer.decode(list(prompt)), answer, references, reply.finish)

    def _parsed(self, prompt: Prompt) -> Parsed:
        return self._parser.parse(prompt, self._replied[prompt].tokens)


def _turns_with_calls(example: Example) -> list[tuple[Prompt, dict[str, Any]]]:
    tokens = example.input_ids.tolist()
    turns = json.loads(example.calls or "[]")
    if example.images:  # the prompt of an earlier turn may lack some of the images
        turns = [turn for turn in turns if turn["start"] == example.reply_start]
    return [(example.prompt(tokens[: turn["start"]]), turn) for turn in turns if (turn["start"] or 0) < len(tokens)]
