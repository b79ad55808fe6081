"""A finished run's model in one process, and its replies. Prompts are built as in training."""

import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers import PretrainedConfig

from raytrain_app.config.loading import key_of, load_job
from raytrain_app.config.schema.job import Job
from raytrain_app.data.formats.forms import Content
from raytrain_app.data.formats.questions import Questions
from raytrain_app.data.readers.json.values import is_bare_chat
from raytrain_app.data.rows import BadRow, Number
from raytrain_app.episodes.agent import Agent
from raytrain_app.errors import JobError, counted
from raytrain_app.generation import Completion, GeneratorSettings, OnTokens, Prompt, ReplyRequest, fallback_note
from raytrain_app.generation.limits import chat_limit, sampling_limit
from raytrain_app.generation.local import LocalGenerator
from raytrain_app.generation.padded import room_to_reply
from raytrain_app.generation.parsing import Parsed, ReplyParser
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.kinds.choice import source_of
from raytrain_app.model.load.base import DTYPES
from raytrain_app.model.load.source import ModelSource, starting_source
from raytrain_app.model.load.starting_files import Recorded
from raytrain_app.model.load.whole import load_for_inference
from raytrain_app.model.loss.distribution import Decoding
from raytrain_app.model.transforms.fast_layers import patch_layers
from raytrain_app.model.transforms.tuning import tuning_method_for, with_train_tokens
from raytrain_app.model.verify.packing import why_not_packable
from raytrain_app.planning.choices import Hardware, choose_precision, refuse_overflowing_precision
from raytrain_app.planning.devices import has_fast_bf16
from raytrain_app.prepare.online.agent import open_agent
from raytrain_app.prepare.used_model.finished import FinishedRun
from raytrain_app.tools.inference.overrides import Command, job_for_command

_LOCATIONS = ("model.path", "model.init_from")


@dataclass(frozen=True)
class LocalReply:
    parsed: Parsed
    completion: Completion
    cut: str | None  # if it was cut, a sentence that says why


class LocalModel:
    """A finished run's model, or with `base` the model that the run started from, loaded in this process."""

    def __init__(
        self, run: FinishedRun, base: bool = False, overrides: Iterable[str] = (), command: Command = "generate"
    ) -> None:
        objective = run.job.objective_settings
        if command == "chat" and not objective.generates:
            raise JobError(f"{run.folder.path}: {objective.model_name} can't chat; use raytrain generate or predict.")
        overrides = list(overrides)
        moves = [override for override in overrides if base and key_of(override) in _LOCATIONS]
        self.job = run.job_for_questions([override for override in overrides if override not in moves])
        self.job = job_for_command(command, self.job, overrides, run.record.threads)
        if self.job.parallel.threads != "auto":
            torch.set_num_threads(self.job.parallel.threads)
        self.device = local_device(self.job.parallel.device, command)
        unused = [key_of(each) for each in overrides if base and each not in moves and key_of(each).startswith("model")]
        if unused:
            raise JobError(f"{unused[0]}: --base loads the model as the run did; remove one of the two.")
        job = load_job(run.job, moves) if base else self.job
        if job.model.init_from is None:  # then the weights already have any added tokens, or never had them
            job = with_train_tokens(job.derived(model={"add_tokens": []}), [])
        recorded = Recorded.start_of(run.record, run.job.model) if base else Recorded(run.record.tokenisation)
        source, self.tokenizer = source_of(job, recorded=recorded)
        if base and not objective.generates and _has_a_new_head(job, source):
            raise JobError("--base: the run began with a new head, so its base would answer at random; leave it out.")
        self.source = source
        self._config = source.config()
        vocabulary = source.vocabulary(self.tokenizer)
        self.encoder = kind_of(self._config).rows(self.job.data, vocabulary, run.started)
        self.questions = Questions(self.job.data, run.form).under(run.record.tokenisation)
        self._run = run
        dtype = DTYPES[local_precision(self.job, self._config, self.device)]
        model = load_for_inference(source, tuning_method_for(job, source), dtype, self.device)
        packed = why_not_packable(self._config, source.trust_remote_code, first_layers_only=True) is None
        self.root = source.kind.root(model, packed)
        patch_layers(model, self.device)
        self._replies = 0

    @property
    def max_new_tokens(self) -> int:
        """The job's limit on a reply."""
        return sampling_limit(self.job, self._run.record.longest_reply)

    @property
    def max_new_tokens_in_chat(self) -> int:
        return chat_limit(self.job, self._run.record.longest_reply)

    @cached_property
    def _generator(self) -> LocalGenerator:
        stop_ids = self.source.stop_ids(self._run.exported("generation_config.json").get("eos_token_id"))
        batch_size = None if self.job.eval.batch_size == "auto" else self.job.eval.batch_size
        trusts = self.source.trust_remote_code
        settings = GeneratorSettings(stop_ids, self.root.packed, batch_size, trust_remote_code=trusts)
        generator = LocalGenerator(self.root, self.device, settings)
        if generator.fallback:
            print(fallback_note(generator.fallback), file=sys.stderr)
        return generator

    def answer(self, text: str, max_new_tokens: int) -> str:
        _, prompt = self.read_line(text, "PROMPT")
        return self.replies([prompt], max_new_tokens)[0].parsed.answer

    def read_line(self, text: str, place: str) -> tuple[dict[str, Any], Prompt]:
        """Reads a row that is written as JSON, or else a text. Returns the row, and its prompt."""
        row = row_in(text)
        if not self.questions.is_a_row(row):
            row = None
        try:
            form, content = self.questions.read_text(text) if row is None else self.questions.read(row)
            prompt = self._prompt(form, self.encoder.with_images(content, row or {}))
        except BadRow as error:
            raise JobError(f"{place}: {error}") from None
        return row or {"prompt": text}, prompt

    def replies(self, prompts: Sequence[Prompt], max_new_tokens: int) -> list[LocalReply]:
        """Replies to the prompts in one batch."""
        return self._generate([self._request(prompt, max_new_tokens) for prompt in prompts])

    def reply(self, form: str, content: Content, max_new_tokens: int, on_tokens: OnTokens | None = None) -> LocalReply:
        """Replies to a turn of the conversation, whose cache is kept for the next."""
        return self.complete(self._request(self._prompt(form, content), max_new_tokens, "the user's"), on_tokens)

    def complete(self, request: ReplyRequest, on_tokens: OnTokens | None = None) -> LocalReply:
        return self._generate([request], on_tokens)[0]

    def open_agent(self) -> Agent | None:
        """Returns the job's tools and environment, if it has any."""
        return open_agent(self.job, self._config, self.encoder)

    def _prompt(self, form: str, content: Content) -> Prompt:
        prompt = self.encoder.prompt(form, content)
        if room_to_reply(self._config, len(prompt), 1) < 1:
            raise BadRow(f"its {len(prompt)} tokens leave the model no room to reply; shorten it.")
        return prompt

    def _request(self, prompt: Prompt, max_new_tokens: int, conversation: str | None = None) -> ReplyRequest:
        self._replies += 1
        return ReplyRequest(prompt, max_new_tokens, (self.job.seed, self._replies), conversation)

    def _generate(self, requests: Sequence[ReplyRequest], on_tokens: OnTokens | None = None) -> list[LocalReply]:
        parser = ReplyParser(self.tokenizer, self.encoder.reply_format)
        completions = self._generator.generate(requests, Decoding.of(self.job.sampling), on_tokens)
        return [
            LocalReply(parser.read(request.prompt, completion), completion, _why_cut(request, completion))
            for request, completion in zip(requests, completions, strict=True)
        ]


def row_in(text: str) -> dict[str, Any] | None:
    """Returns the row of a prompt that is a JSON object, or a list of messages."""
    with suppress(ValueError, RecursionError):
        value = json.loads(text, parse_float=Number, strict=False)
        row = {"messages": value} if is_bare_chat(value) else value
        if isinstance(row, dict):
            return row
    return None


def _has_a_new_head(job: Job, source: ModelSource) -> bool:
    return source.has_new_classes or starting_source(job.model)[0].kind.head != source.kind.head


def _why_cut(request: ReplyRequest, completion: Completion) -> str | None:
    if completion.finish == "stop":
        return None
    cut = f"The reply was cut after {counted(len(completion.tokens), 'token')}"
    if len(completion.tokens) < request.max_new_tokens:
        return f"{cut}, since the model has no more positions; shorten what comes before it."
    return f"{cut}; raise --max-new-tokens for more."


def local_device(asked: str, command: str) -> torch.device:
    has_cuda = torch.cuda.is_available()
    if asked == "xla":
        raise JobError(f"parallel.device: {command} does not run on xla; use cpu or cuda, or raytrain predict.")
    if asked == "cuda" and not has_cuda:
        raise JobError("parallel.device: this machine has no GPU that torch can use; use cpu.")
    return torch.device("cuda" if has_cuda and asked != "cpu" else "cpu")


def local_precision(job: Job, config: PretrainedConfig, device: torch.device) -> str:
    if device.type != "cuda" and job.train.precision == "auto":
        return "fp32"
    hardware = Hardware("", 1, device.type, has_fast_bf16(device))
    precision = choose_precision(job.train.precision, config, [hardware])
    refuse_overflowing_precision(precision, config)
    return precision
