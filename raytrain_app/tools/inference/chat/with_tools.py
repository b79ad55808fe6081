"""A conversation in which the job's tools really run. The user takes the place of the environment's `respond`."""

import sys
from contextlib import closing
from itertools import count

from raytrain_app.data.formats.forms import PromptCompletion
from raytrain_app.episodes.agent import Agent
from raytrain_app.episodes.environments.pool import ProcessPool
from raytrain_app.episodes.playing import Player, run_alone
from raytrain_app.errors import printable
from raytrain_app.generation import Completion, ReplyRequest
from raytrain_app.rewards import Task
from raytrain_app.tools.inference.chat.terminal import Streamer, typed_lines
from raytrain_app.tools.inference.local_model import LocalModel


def chat_with_tools(model: LocalModel, agent: Agent, max_new_tokens: int) -> None:
    names = ", ".join(schema["function"]["name"] for schema in agent.schemas) or "no tools"
    print(f"The model can run {names} on this machine. /clear starts again, and /exit or Ctrl-D ends.", file=sys.stderr)
    player = None
    lines = count()
    with closing(ProcessPool(agent.code)) as pool:
        for line in typed_lines():
            if line in ("/exit", "/quit"):
                return
            if line == "/clear":
                if player:
                    player.end()
                player = None
                continue
            _, content = model.questions.read_message(line)
            text = content.prompt if isinstance(content, PromptCompletion) else line
            if player:
                player.messages.append({"role": "user", "content": text})
            else:
                task = Task("the chat", {}, text, model.questions.system)
                player = Player(agent, pool, task, (model.job.seed, next(lines)), max_new_tokens)
                run_alone(player.begin(), lambda request: model.complete(request).completion)
            _take_turns(model, player)


def _take_turns(model: LocalModel, player: Player) -> None:
    shown = len(player.messages)

    def show_results() -> None:
        nonlocal shown
        for message in player.messages[shown:]:
            if message["role"] != "assistant":
                print(printable(f"[{message.get('name', 'error')}] {message['content']}"), file=sys.stderr)
        shown = len(player.messages)

    def reply_to(request: ReplyRequest) -> Completion:
        show_results()
        streamer = Streamer(model.tokenizer)
        reply = model.complete(request, streamer.put)
        streamer.end()
        return reply.completion

    finish = run_alone(player.take_turns(with_responses=False), reply_to)
    show_results()
    if player.broken_by:
        print(printable(f"The chat can't go on, since {player.broken_by}; type /clear."), file=sys.stderr)
    elif finish == "length":
        print("The model was stopped by --max-new-tokens, objective.max_turns or its own length.", file=sys.stderr)
