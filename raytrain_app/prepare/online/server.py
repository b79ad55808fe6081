"""Refuses the models that a server can't sample from."""

from raytrain_app.config.schema.job import Job
from raytrain_app.config.schema.server import check_server_keys
from raytrain_app.errors import JobError
from raytrain_app.model.load.source import ModelSource


def check_server(job: Job, source: ModelSource, *, training: bool) -> None:
    check_server_keys(job, training=training)
    obstacle = _obstacle(source) if job.sampling.server else None
    if obstacle:
        raise JobError(f"sampling.server: {obstacle}; remove it, and the workers sample.")


def _obstacle(source: ModelSource) -> str | None:
    config = source.config()
    if source.kind.head != "tokens":
        return "this model generates no text"
    if config.is_encoder_decoder:
        return "only a decoder can sample on a server, and this model is an encoder-decoder"
    if source.processor:
        return "a server is sent only token ids, and this job has images"
    if source.quantization:
        return "the model's files are quantised, so a server would not compute with the weights that the workers have"
    if config.get_text_config().vocab_size != source.base_config().get_text_config().vocab_size:
        return "model.add_tokens grows the embeddings, which a server can't do while it runs"
    return None
