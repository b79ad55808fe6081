"""The rules of one episode. It is a Python generator, so that many episodes advance independently on one thread."""

import uuid
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, TypeVar

import numpy as np

from raytrain_app.data.chat.messages import Message
from raytrain_app.data.rows import BadRow
from raytrain_app.episodes import EpisodeError
from raytrain_app.episodes.agent import Agent
from raytrain_app.episodes.environments.pool import Crashed, Pool
from raytrain_app.episodes.environments.runner import Outcome
from raytrain_app.episodes.episode import Episode, SampledTurn
from raytrain_app.errors import first_line
from raytrain_app.generation import Completion, Prompt, ReplyRequest
from raytrain_app.generation.parsing import Call
from raytrain_app.rewards import Dialogue, Task
from raytrain_app.rewards.processes import Failed

T = TypeVar("T")
# An episode yields a request and is sent the reply, or yields a function that may block and is sent its result.
Need = ReplyRequest | Callable[[], Any]
Steps = Generator[Need, Any, T]

MALFORMED = "Error: the tool call could not be parsed. Write it again in the required format."
_TRIES_TO_START = 3


@dataclass(eq=False)
class Player:
    """Plays one episode. Whoever runs its steps calls `end` afterwards, however they ended."""

    agent: Agent
    pool: Pool
    task: Task
    stream: tuple[int, ...]  # keys the random streams of its turns and of its environment
    max_new_tokens: int  # in each turn
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    messages: list[Message] = field(default_factory=list)  # the whole chat so far
    _turns: list[SampledTurn] = field(default_factory=list)
    _calls: list[Call] = field(default_factory=list)
    _attempted_calls: int = 0
    _failures: int = 0
    broken_by: str | None = None
    _has_crashed: bool = False
    _environment: bytes | None = None

    @property
    def tools(self) -> list[dict[str, Any]] | None:
        return self.agent.schemas or None

    def play(self) -> Steps[Episode]:
        yield from self.begin()
        prompt = list(self.messages)
        finish = yield from self.take_turns()
        reward = yield from self._finish()
        dialogue = Dialogue(
            prompt,
            self.messages[len(prompt) :],
            self.tools,
            self._attempted_calls,
            self._failures,
            self.broken_by,
            reward,
            self._environment,
        )
        reply = self.agent.parser.sampled_reply(self._turns[-1].prompt, self._turns[-1].completion)
        ids = [token for turn in self._turns for token in turn.completion.sampled]
        return Episode(self._turns, replace(reply, ids=ids, finish=finish, calls=self._calls, dialogue=dialogue))

    def begin(self) -> Steps[None]:
        observation = yield from self._start()
        *earlier, last = self.task.messages
        self.messages = [*earlier, last | {"content": last["content"] + observation}]

    def _start(self) -> Steps[str]:
        """Resets the environment, and returns the text that it adds to the prompt."""
        seed = int(np.random.SeedSequence(self.stream).generate_state(1)[0])
        for tries_left in reversed(range(_TRIES_TO_START)):
            try:
                return (yield from self._ask("start", seed, self.task.columns)).text or ""
            except Failed as failure:
                if not (tries_left and isinstance(failure, Crashed)):
                    raise self._error("As it started", failure) from None
        raise AssertionError

    def take_turns(self, with_responses: bool = True) -> Steps[Literal["stop", "length"]]:
        """Samples replies and acts on them, until one ends the episode or a limit does."""
        finish: Literal["stop", "length"] = "length"
        for _ in range(self.agent.max_turns):
            prompt = self._next_prompt()
            if prompt is None:
                break
            limit = min(self.max_new_tokens, self.agent.max_length - len(prompt))
            completion: Completion = yield ReplyRequest(prompt, limit, (*self.stream, len(self._turns)), self.key)
            self._turns.append(SampledTurn(prompt, completion))
            calls, is_malformed = self._read(prompt, completion)
            finish = "length" if calls or is_malformed else completion.finish
            try:
                if completion.finish == "length":
                    break
                if is_malformed:
                    self._refuse_call()
                elif calls:
                    yield from self._run(calls)
                elif not (with_responses and self.agent.responds and (yield from self._respond())):
                    break
            except Crashed as crash:
                self._note(crash)
                return "length"
        return finish

    def end(self) -> None:
        self.pool.end(self.key)

    def _next_prompt(self) -> Prompt | None:
        """Returns None if the episode can't go on. Only a first prompt that the template refuses is an error."""
        try:
            prompt = self.agent.prompt(self.messages, self.tools, self.task.template_arguments)
        except BadRow as error:
            if not self._turns:
                raise EpisodeError(f"{self.task.place}: {error}") from None
            self.broken_by = f"the chat template refused a turn ({first_line(error)})"
            return None
        if len(prompt) < self.agent.max_length:
            return prompt
        if not self._turns:  # the rewards still get a whole group, in which this reply is empty
            self.broken_by = "the environment's text made the prompt longer than data.max_length"
            self._turns.append(SampledTurn(prompt, Completion([], None, [])))
            self.messages.append({"role": "assistant", "content": ""})
        return None

    def _read(self, prompt: Prompt, completion: Completion) -> tuple[list[Call], bool]:
        """Adds the reply to the chat. Returns its calls, and whether it begins one that can't be parsed."""
        agent = self.agent
        parsed = agent.parser.read(prompt, completion)
        message = parsed.as_turn()
        calls = parsed.calls if "tool_calls" in message and self.tools else []
        opener = agent.call_opener if self.tools else None
        unparsed = parsed.content if calls else agent.parser.after_reasoning(completion.tokens)
        is_malformed = bool(opener and opener in unparsed)
        if is_malformed or not calls:
            calls = []
            message = replace(parsed, content=parsed.answer).as_turn()
        self.messages.append(agent.without_special_tokens(message))
        return agent.without_special_tokens(calls), is_malformed

    def _refuse_call(self) -> None:
        """The message is the user's, since many templates refuse a tool's result that follows no call."""
        self._attempted_calls += 1
        self._failures += 1
        self.messages.append({"role": "user", "content": MALFORMED})

    def _run(self, calls: list[Call]) -> Steps[None]:
        for call in calls:
            self._attempted_calls += 1
            self._calls.append(call)
            try:
                outcome = yield from self._ask("call", call["name"], call["arguments"])
            except Crashed as crash:
                if self.agent.code.environment:
                    self._failures += 1
                    raise
                # Plain functions keep no state, so the episode goes on in a new process.
                outcome = Outcome(str({"error": f"The tool {crash.problem.partition(' (')[0]}."}), has_failed=True)
                yield from self._start()
            self._failures += outcome.has_failed
            name = self.agent.as_plain_text(call["name"])
            self.messages.append({"role": "tool", "name": name, "content": outcome.text or ""})

    def _respond(self) -> Steps[bool]:
        """Adds the environment's response to the last reply. Returns False if it ends the episode instead."""
        try:
            outcome = yield from self._ask("respond", self.messages[-1]["content"])
        except Crashed:
            raise
        except Failed as failure:
            raise self._error("In respond", failure) from None
        if outcome.text is not None:
            self.messages.append({"role": "user", "content": outcome.text})
        return outcome.text is not None

    def _finish(self) -> Steps[float | None]:
        if not self.agent.code.environment or self._has_crashed:
            return None
        try:
            reward, self._environment = yield partial(self.pool.request, self.key, "finish", (), self.agent.timeout)
        except Crashed as crash:
            self._note(crash)
            return None
        except Failed as failure:
            raise self._error("As it ended", failure) from None
        return reward

    def _ask(self, method: str, *arguments: Any) -> Steps[Outcome]:
        outcome: Outcome = yield partial(self.pool.request, self.key, method, arguments, self.agent.timeout)
        self._environment = outcome.environment
        # The environment's own words may well mention a tag, such as <think>.
        defused = self.agent.as_plain_text if method == "call" else self.agent.without_special_tokens
        return replace(outcome, text=outcome.text and defused(outcome.text))

    def _note(self, crash: Crashed) -> None:
        self._has_crashed = True
        self.broken_by = f"the environment {crash.problem}"

    def _error(self, when: str, failure: Failed) -> EpisodeError:
        return EpisodeError(f"{self.agent.title} failed for {self.task.place}. {when}, it {failure.problem}.")


def run_alone(steps: Steps[T], reply_to: Callable[[ReplyRequest], Completion]) -> T:
    """Runs an episode's steps on this thread."""
    resume: Callable[[], Need] = partial(steps.send, None)
    while True:
        try:
            need = resume()
        except StopIteration as end:
            return end.value
        try:
            resume = partial(steps.send, reply_to(need) if isinstance(need, ReplyRequest) else need())
        except Failed as failure:
            resume = partial(steps.throw, failure)
