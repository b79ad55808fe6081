"""The model's replies to the eval set, and their scores."""

import json
from collections.abc import Collection, Iterable
from statistics import fmean
from typing import Any

from raytrain_app.data.examples import Example, Examples
from raytrain_app.generation import Prompt, ReplyRequest
from raytrain_app.generation.parsing import Parsed, ReplyParser, are_the_right_calls
from raytrain_app.training.evaluation.scores import Generation, score
from raytrain_app.training.worker import Worker


class EvalReplies:
    """The model's reply to each distinct prompt of the eval set. Making this object is a collective."""

    def __init__(self, worker: Worker, examples: Examples) -> None:
        self._spec = worker.spec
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
        turns = [*self._asked.values(), *(turn for turns in self._calling.values() for turn in turns)]
        prompts = list(dict.fromkeys(prompt for prompt, _ in turns))
        replies = worker.generator.generate(
            [ReplyRequest(prompt, worker.job.eval.max_new_tokens) for prompt in prompts]
        )
        self._replied = dict(zip(prompts, replies, strict=True))

    def to(self, numbers: Iterable[int]) -> list[Generation]:
        """Returns a reply to each distinct prompt of these examples, in order, with its rows' references."""
        references: dict[Prompt, list[str]] = {}
        for prompt, texts in (self._asked[number] for number in numbers if number in self._asked):
            references.setdefault(prompt, []).extend(texts)
        decode = self._parser.tokenizer.decode
        return [
            Generation(decode(list(prompt)), self._parsed(prompt).answer, texts) for prompt, texts in references.items()
        ]

    def scores(self, numbers: Iterable[int], taken: Collection[str]) -> dict[str, float]:
        """Returns the job's metrics over these examples. `taken` names the others that the evaluation reports."""
        numbers = list(numbers)
        generations = self.to(numbers)
        scores = score(self._spec.job.eval.metrics, generations) if generations else {}
        turns = [turn for number in numbers for turn in self._calling.get(number, ())]
        if turns:
            hits = (are_the_right_calls(self._parsed(prompt), each["calls"], each["text"]) for prompt, each in turns)
            scores["tool_calls"] = 100 * fmean(hits)
        if self._spec.own_metrics and generations:
            prompts = {self._rows[number]: self._asked[number][0] for number in numbers if number in self._asked}
            answers = {row: self._parsed(prompt).answer for row, prompt in prompts.items()}
            scores |= self._spec.own_metrics.score(answers, built_in=[*taken, *scores])
        return scores

    def _parsed(self, prompt: Prompt) -> Parsed:
        return self._parser.parse(prompt, self._replied[prompt].tokens)


def _turns_with_calls(example: Example) -> list[tuple[Prompt, dict[str, Any]]]:
    tokens = example.input_ids.tolist()
    turns = json.loads(example.calls or "[]")
    if example.images:  # the prompt of an earlier turn may lack some of the images
        turns = [turn for turn in turns if turn["start"] == example.reply_start]
    return [(example.prompt(tokens[: turn["start"]]), turn) for turn in turns if (turn["start"] or 0) < len(tokens)]
