"""A finished episode, and the examples that train on it."""

from dataclasses import dataclass, replace

import numpy as np

from raytrain_app.data.examples import Example, Role, Sampled
from raytrain_app.generation import Completion, Prompt
from raytrain_app.rewards import SampledReply


@dataclass(frozen=True)
class SampledTurn:
    prompt: Prompt
    completion: Completion


@dataclass(frozen=True)
class Episode:
    """One sample for a row. Without tools or an environment, it has one turn."""

    turns: list[SampledTurn]
    reply: SampledReply

    def examples(self, like: Example, advantage: float, never_drawn: tuple[int, ...] = ()) -> list[Example]:
        """Returns examples whose targets are the sampled tokens, each after the prompt that it was sampled from.

        A turn joins the example before it if its prompt continues that example's tokens. Otherwise the template has
        rewritten the history, and the turn begins a branch. `like` is the row's example, which has its images.
        """
        branches: list[list[SampledTurn]] = []
        tokens: Prompt = ()
        for turn in (turn for turn in self.turns if turn.completion.sampled):
            if branches and turn.prompt[: len(tokens)] == tokens:
                branches[-1].append(turn)
            else:
                branches.append([turn])
            tokens = (*turn.prompt, *turn.completion.sampled)
        examples: list[Example] = []
        for branch in branches:
            *earlier, last = branch
            whole = like.from_reply(np.array(last.prompt, np.int32), np.array(last.completion.sampled, np.int32))
            for turn in earlier:
                sampled = turn.completion.sampled
                whole.labels[len(turn.prompt) : len(turn.prompt) + len(sampled)] = sampled
            by_sampler = np.concatenate([turn.completion.log_probabilities for turn in branch])
            examples.append(
                replace(
                    whole,
                    reply_start=len(last.prompt),
                    role=Role.CONTINUED if examples else Role.PLAIN,
                    images=like.images,
                    sampled=Sampled(advantage, never_drawn, by_sampler),
                )
            )
        return examples
