"""Episodes with a tiny random model, which can't write a tool call, and so is given a script."""

import random
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import transformers as tf

from raytrain_app.generation import Completion
from raytrain_app.generation.workers import WorkersGenerator
from tests.support import templates
from tests.support.models import save_model, tiny_tokenizer
from tests.support.online import grpo_job

ENVIRONMENTS = "tests.support.environments"
_QUESTION = {"role": "user", "content": "?"}


def save_agent_model(folder, template):
    tokenizer = templates.add_tokens(tiny_tokenizer(templates.template(template)), template)
    stops = tokenizer.convert_tokens_to_ids(templates.stops_of(template))
    save_model(folder, "llama", vocab_size=len(tokenizer), eos_token_id=stops, max_position_embeddings=4096)
    tokenizer.save_pretrained(folder)
    return str(folder)


def agent_job(folder, model, rows=None, **objective):
    rows = rows or [{"prompt": "count", "level": 1}, {"prompt": "count on, the user asks", "level": 2}]
    defaults = {"environment": f"{ENVIRONMENTS}:Counting", "rewards": [f"{ENVIRONMENTS}:by_total"], "group_size": 3}
    job = grpo_job(folder, model, rows, **defaults | objective)
    job["sampling"]["max_new_tokens"] = 4  # of the model's own; the script's come on top
    return job


def calling(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def written(tokenizer, message, stops):
    """Returns the text that a model generates for the message, through its stop token."""
    prompt = tokenizer.apply_chat_template([_QUESTION], add_generation_prompt=True, tokenize=False)
    text = tokenizer.apply_chat_template([_QUESTION, message], tokenize=False).removeprefix(prompt)
    return text[: min(text.index(stop) + len(stop) for stop in stops if stop in text)]


def varied_script(stream):
    """Each episode makes up to two calls before it answers. OWN stands for the tokens that the model draws."""
    *episode, turn = stream
    calls = random.Random(str(episode)).randrange(3)
    message = calling("step", by=turn + 1) if turn < calls else {"role": "assistant", "content": "it is OWN"}
    return message | {"reasoning_content": "so OWN", "thinking": "so OWN"}


@dataclass
class ScriptedSession:
    """The real session runs too, so the tokens that it draws depend on the weights, and on the reply's stream."""

    session: object
    tokenizer: object
    stop_ids: list
    script: object

    def __post_init__(self):
        self.requests = {}

    def __getattr__(self, name):
        return getattr(self.session, name)

    def add(self, numbered):
        numbered = dict(numbered)
        self.requests |= numbered
        self.session.add(numbered.items())

    def advance(self):
        return {number: self._scripted(number, reply) for number, reply in self.session.advance().items()}

    def _scripted(self, number, reply):
        scripted = self.script(self.requests[number].stream)
        stops = self.tokenizer.convert_ids_to_tokens(self.stop_ids)
        text = scripted + stops[0] if isinstance(scripted, str) else written(self.tokenizer, scripted, stops)
        own = [token for token in reply.tokens if token not in self.tokenizer.added_tokens_decoder]
        first, *later = (self.tokenizer.encode(part, add_special_tokens=False) for part in text.split("OWN"))
        tokens = first + [token for part in later for token in own + part]
        return Completion(tokens[:-1], tokens[-1], [-1.0] * len(tokens))


@dataclass
class Scripted:
    """Runs a task for `step_on` or `train_on` under a script, which gives the message or the text for a stream."""

    task: object
    script: object = varied_script

    def __call__(self, spec, host):
        real = WorkersGenerator.session
        tokenizer = tf.AutoTokenizer.from_pretrained(spec.source.files.folder())

        @contextmanager
        def session(generator, decoding):
            with real(generator, decoding) as opened:
                yield ScriptedSession(opened, tokenizer, spec.source.stop_ids(()), self.script)

        with patch.object(WorkersGenerator, "session", session):
            return self.task(spec, host)
