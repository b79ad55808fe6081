"""Generation from a finished run, in one process with plain `transformers`. Prompts are built as in training."""

import json
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch

from raytrain_app.config.loading import key_of, load_job
from raytrain_app.data.formats.forms import Content
from raytrain_app.data.formats.questions import Questions
from raytrain_app.data.readers.json.values import is_bare_chat
from raytrain_app.data.rows import BadRow, Number
from raytrain_app.errors import JobError
from raytrain_app.generation import Decoding, GeneratorSettings, OnTokens, ReplyRequest, fallback_note
from raytrain_app.generation.local import LocalGenerator
from raytrain_app.generation.padded import room_to_reply
from raytrain_app.generation.parsing import Parsed, ReplyParser
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.kinds.choice import source_of
from raytrain_app.model.load.base import DTYPES
from raytrain_app.model.load.starting_files import Recorded
from raytrain_app.model.load.whole import load_for_inference
from raytrain_app.model.transforms.fast_layers import patch_layers
from raytrain_app.model.transforms.tuning import tuning_method_for, with_train_tokens
from raytrain_app.model.verify.packing import why_not_packable
from raytrain_app.planning.choices import Hardware, choose_precision, refuse_overflowing_precision
from raytrain_app.planning.devices import has_fast_bf16
from raytrain_app.prepare.finished import FinishedRun

_LOCATIONS = ("model.path", "model.init_from")


class LocalModel:
    """A finished run's model, or with `base` the model that the run started from, loaded in this process."""

    def __init__(self, run: FinishedRun, base: bool = False, overrides: Iterable[str] = ()) -> None:
        objective = run.job.objective_settings
        if not objective.generates:
            raise JobError(f"{run.folder.path}: {objective.model_name} generates nothing; use raytrain predict.")
        overrides = list(overrides)
        moves = [override for override in overrides if base and key_of(override) in _LOCATIONS]
        self.job = run.job_for_questions([override for override in overrides if override not in moves])
        job = load_job(run.job, moves) if base else self.job
        if job.model.init_from is None:  # then the weights already have any added tokens, or never had them
            job = with_train_tokens(job.derived(model={"add_tokens": []}), [])
        recorded = Recorded.start_of(run.record, run.job.model) if base else Recorded(run.record.tokenisation)
        source, self.tokenizer = source_of(job, recorded=recorded)
        self._config = source.config()
        vocabulary = source.vocabulary(self.tokenizer)
        self.encoder = kind_of(self._config).rows(self.job.data, vocabulary, run.started)
        self.questions = Questions(self.job.data, run.form).under(run.record.tokenisation)
        self._parser = ReplyParser(self.tokenizer, self.encoder.reply_format)
        stop_ids = source.stop_ids(run.exported("generation_config.json").get("eos_token_id"))
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        dtype = DTYPES[self._precision()]
        model = load_for_inference(source, tuning_method_for(job, source), dtype, self._device)
        packed = why_not_packable(self._config, source.trust_remote_code, first_layers_only=True) is None
        root = source.kind.root(model, packed)
        patch_layers(model, self._device)
        settings = GeneratorSettings(stop_ids, packed, trust_remote_code=source.trust_remote_code)
        self._generator = LocalGenerator(root, self._device, settings)
        if self._generator.fallback:
            print(fallback_note(self._generator.fallback), file=sys.stderr)
        self._replies = 0

    def _precision(self) -> str:
        if self._device.type != "cuda":
            return "fp32"
        hardware = Hardware("", 1, "cuda", has_fast_bf16(self._device))
        precision = choose_precision(self.job.train.precision, self._config, [hardware])
        refuse_overflowing_precision(precision, self._config)
        return precision

    def answer(self, text: str, max_new_tokens: int) -> str:
        return self.reply_to_line(text, max_new_tokens)[1].answer

    def reply_to_line(self, text: str, max_new_tokens: int) -> tuple[dict[str, Any], Parsed]:
        """Replies to a row that is written as JSON, or else to a text. Returns the row too."""
        row = self._row_in(text)
        try:
            form, content = self.questions.read_text(text) if row is None else self.questions.read(row)
            content = self.encoder.with_images(content, row or {})
            reply = self.reply(form, content, max_new_tokens)
        except BadRow as error:
            raise JobError(f"PROMPT: {error}") from None
        return row or {"prompt": text}, reply

    def reply(self, form: str, content: Content, max_new_tokens: int, on_tokens: OnTokens | None = None) -> Parsed:
        prompt = self.encoder.prompt(form, content)
        if room_to_reply(self._config, len(prompt), max_new_tokens) < 1:
            raise BadRow(f"its {len(prompt)} tokens leave the model no room to reply; shorten it.")
        self._replies += 1
        request = ReplyRequest(prompt, max_new_tokens, (self.job.seed, self._replies), conversation="the user's")
        (reply,) = self._generator.generate([request], Decoding.of(self.job.sampling), on_tokens)
        return self._parser.parse(prompt, reply.tokens)

    def _row_in(self, text: str) -> dict[str, Any] | None:
        with suppress(ValueError, RecursionError):
            value = json.loads(text, parse_float=Number, strict=False)
            row = {"messages": value} if is_bare_chat(value) else value
            if self.questions.is_a_row(row):
                return row
        return None
