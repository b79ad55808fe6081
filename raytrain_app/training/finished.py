"""Opening a finished run: to evaluate it again, or to talk to it."""

import json
from collections.abc import Iterable
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import torch

from raytrain_app.data.encoding import RowEncoder, Vocabulary
from raytrain_app.data.rows import BadRow
from raytrain_app.job.errors import JobError
from raytrain_app.job.loading import load_job
from raytrain_app.job.run_folder import RunFolder
from raytrain_app.job.schema import Job, updated
from raytrain_app.model.files import ADAPTER, MODEL
from raytrain_app.model.skeleton import auto_class
from raytrain_app.model.source import ModelSource, resolve_source
from raytrain_app.training.generation import greedy, reply_text, room_to_reply


def open_run(run: str) -> tuple[RunFolder, Job]:
    """`run` is a run's folder, or its name in the default storage."""
    places = (Path(run).expanduser(), Path(Job.model_fields["storage"].default).expanduser() / run)
    for folder in (RunFolder(place.resolve()) for place in places):
        if stored := folder.stored():
            if folder.result() is None:
                raise JobError(f"{folder.path}: this run has not finished; run its train command again.")
            return folder, stored[0]
    raise JobError(f"{run}: there is no run here; give the folder that holds job.yaml.")


def job_of_export(folder: RunFolder, job: Job, overrides: Iterable[str] = ()) -> Job:
    """The run's job, starting from what it exported, and laid out for wherever it runs now."""
    if folder.model.is_dir():
        model: dict[str, Any] = {"path": str(folder.model), "trust_remote_code": job.model.trust_remote_code}
    else:
        adapter = json.loads((folder.adapter / ADAPTER.config).read_text(encoding="utf-8"))
        start = {"path": adapter["base_model_name_or_path"], "revision": adapter["revision"]}
        model = job.model.model_dump() | start | {"init_from": str(folder.adapter)}
    job = updated(job, train={"precision": "auto", "micro_tokens": "auto"}, eval={"every": None})
    return load_job({**job.model_dump(exclude={"parallel"}), "model": model}, overrides)


class Answerer:
    """One process and plain `transformers`, with prompts laid out as they were in training."""

    def __init__(self, folder: RunFolder, job: Job, base: bool) -> None:
        start = job.model if base else job_of_export(folder, job).model
        source, self._tokenizer = resolve_source(start)
        self._config = source.config()
        vocabulary = Vocabulary(
            self._tokenizer, self._config.get_text_config().vocab_size, self._config.is_encoder_decoder
        )
        self._encoder = RowEncoder(job.data, vocabulary, date.today())
        exported = json.loads(
            ((folder.model if folder.model.is_dir() else folder.adapter) / "generation_config.json").read_bytes()
        )
        self._stops = source.stop_ids(exported.get("eos_token_id"))
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._model = self._load(source).to(self._device).eval()

    def answer(self, text: str, max_new_tokens: int) -> str:
        try:
            prompt = self._encoder.encode_prompt(self._encoder.prompt.fill(self._columns(text)))
        except BadRow as error:
            raise JobError(f"PROMPT: {error}") from None
        room = room_to_reply(self._config, len(prompt), max_new_tokens)
        if room < 1:
            raise JobError(f"PROMPT: its {len(prompt)} tokens leave the model no room to reply; shorten it.")
        (reply,) = greedy(self._model, self._config, [prompt], room, self._stops, self._device)
        return reply_text(self._tokenizer, reply)

    def _columns(self, text: str) -> dict[str, Any]:
        names = self._encoder.prompt.columns
        if len(names) <= 1:
            return dict.fromkeys(names, text)
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError):
            example = json.dumps(dict.fromkeys(names, "..."))
            raise BadRow(f"the run's data.prompt has several columns; give a JSON object: {example}") from None

    def _load(self, source: ModelSource) -> Any:
        source.files.weight_paths()  # fetches them, if they are not on this machine
        config, stored = source.config(), replace(source, settings=source.files.read_json(MODEL.config)).config()
        size, config.get_text_config().vocab_size = (
            config.get_text_config().vocab_size,
            stored.get_text_config().vocab_size,
        )
        model = auto_class(config).from_pretrained(
            source.files.folder(),
            config=config,
            dtype="auto" if self._device.type == "cuda" else torch.float32,
            trust_remote_code=source.trust_remote_code,
        )
        if size > stored.get_text_config().vocab_size:  # added tokens, whose rows the adapter holds
            model.resize_token_embeddings(size)
        if source.adapter is None:
            return model
        from peft import PeftModel

        return PeftModel.from_pretrained(model, source.adapter.weight_paths()[0].parent)
