"""Generation from a finished run, in one process with plain `transformers`. Prompts are built as in training."""

import json
from typing import Any

import torch

from raytrain_app.data.forms import forms_by_source
from raytrain_app.data.rows import BadRow
from raytrain_app.inference.finished import FinishedRun
from raytrain_app.job.errors import JobError
from raytrain_app.job.schema import updated
from raytrain_app.model.architectures import architecture_of
from raytrain_app.model.building import auto_class
from raytrain_app.model.source import ModelSource, resolve_source
from raytrain_app.model.tuning import tuning_method_for
from raytrain_app.training.evaluation.generation import greedy, reply_parts, room_to_reply


class Generator:
    def __init__(self, run: FinishedRun, base: bool = False) -> None:
        job = run.job if base else run.job_of_export()
        if job.model.init_from is None:  # then the weights already have any added tokens, or never had them
            job = updated(job, model={"add_tokens": []})
        source, self._tokenizer = resolve_source(job.model)
        self._config = source.config()
        encoder = architecture_of(self._config).rows(run.job.data, source.vocabulary(self._tokenizer), run.started)
        (_, forms), *others = forms_by_source(run.job.data, "data.train", run.job.data.train)
        self._encoder = encoder if others else encoder.reading(forms)
        self._form = run.form
        self._stops = source.stop_ids(run.exported("generation_config.json").get("eos_token_id"))
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        model = _load_model(source, "auto" if self._device.type == "cuda" else torch.float32)
        tuning_method_for(job, source).load_for_inference(model)
        self._model = model.to(self._device).eval()

    def answer(self, text: str, max_new_tokens: int) -> str:
        try:
            prompt = self._encoder.encode_prompt(self._fill_prompt(text), self._form)
        except BadRow as error:
            raise JobError(f"PROMPT: {error}") from None
        room = room_to_reply(self._config, len(prompt), max_new_tokens)
        if room < 1:
            raise JobError(f"PROMPT: its {len(prompt)} tokens leave the model no room to reply; shorten it.")
        (reply,) = greedy(self._model, self._config, [prompt], room, self._stops, self._device)
        return reply_parts(self._tokenizer, self._encoder.reply_format, prompt, reply)[1]

    def _fill_prompt(self, text: str) -> str:
        template = self._encoder.forms.prompt
        names = template.fields
        if len(names) <= 1:
            return template.fill(dict.fromkeys(names, text))
        try:
            return template.fill(dict(json.loads(text)))
        except (ValueError, TypeError):
            example = json.dumps(dict.fromkeys(names, "..."))
            raise BadRow(f"the run's data.prompt has several columns; give a JSON object: {example}") from None


def _load_model(source: ModelSource, dtype: torch.dtype | str) -> Any:
    source.files.weight_paths()  # downloads the weights if they are not on this machine
    config, base_config = source.config(), source.base_config()
    rows, stored_rows = config.get_text_config().vocab_size, base_config.get_text_config().vocab_size
    config.get_text_config().vocab_size = stored_rows
    model = auto_class(config).from_pretrained(
        source.files.folder(), config=config, dtype=dtype, trust_remote_code=source.trust_remote_code
    )
    if rows > stored_rows:  # added tokens, whose rows the adapter holds
        model.resize_token_embeddings(rows)
    return model
