"""Rows through the encoder, and back into text."""

from dataclasses import replace
from datetime import date
from functools import cache
from itertools import groupby

from raytrain_app.config.schema.data import DataSection
from raytrain_app.data.examples import Origin, record_batch
from raytrain_app.data.formats.accounting import Accounting
from raytrain_app.data.preparation import Preparer
from raytrain_app.data.rows import Row
from raytrain_app.data.tokenize.chunks import Chunk, ChunkEncoder
from raytrain_app.data.tokenize.decoder import DecoderRows
from raytrain_app.data.tokenize.encoder import Lengths
from raytrain_app.data.tokenize.encoder_decoder import EncoderDecoderRows
from raytrain_app.data.tokenize.stats import DataStats
from raytrain_app.data.tokenize.vocabulary import Vocabulary
from raytrain_app.storage.location import Location
from tests.support.models import tiny_tokenizer
from tests.support.templates import replies_in, stops_of, template, tokenizer_for_all

_usual_tokenizer = cache(tiny_tokenizer)


def encoder_for(tokenizer=None, pair=False, stops=(), **data):
    tokenizer = tokenizer or _usual_tokenizer()
    rows = EncoderDecoderRows if pair else DecoderRows
    vocabulary = Vocabulary(tokenizer, len(tokenizer), tuple(tokenizer.convert_tokens_to_ids(list(stops))))
    return rows(DataSection(train="-", **data), vocabulary, date.today())


def encoder_under(name, **data):
    """An encoder with one of TRL's templates."""
    return encoder_for(tokenizer_for_all(), stops=stops_of(name), chat_template=template(name), **data)


def under_earlier_rules(encoder):
    """The same encoder, for a run that began before the fields of chats were accounted for."""
    return type(encoder)(encoder.data, replace(encoder.vocabulary, tokenisation=3), date.today())


def decoded(example, tokenizer):
    """The example's text, and its runs of targets."""
    runs = [list(run) for is_target, run in groupby(example.labels.tolist(), lambda label: label != -100) if is_target]
    return tokenizer.decode(example.input_ids), [tokenizer.decode(run) for run in runs]


def encode(row, tokenizer=None, pair=False, **data):
    encoder = encoder_for(tokenizer, pair, **data)
    (example,) = encoder.encode(row).examples
    return decoded(example, encoder.vocabulary.tokenizer)


def served(row, tokenizer=None, **data):
    """Each reply of a row, as the text before it and its own."""
    encoder = encoder_for(tokenizer, **data)
    decode = encoder.vocabulary.tokenizer.decode
    return [(decode(context), decode(reply)) for context, reply in replies_in(encoder.encode(row).examples)]


def prepared(path, tokenizer=None, *, limits=(100, 100), pair=False, storage=None, parallel_map=map, **data):
    chunks = ChunkEncoder(encoder_for(tokenizer or _usual_tokenizer(None), pair, **data), Lengths(*limits))
    return Preparer(chunks, Location.of(storage or path.parent / "runs"), parallel_map).prepare("data.train", str(path))


def everything(examples):
    return examples.take(range(len(examples)))


def accounted(encoder, encode_row, row, accounting=None):
    """A row's examples as plain values, and the statistics of reading it."""
    chunks = ChunkEncoder(encoder, Lengths(4096, 4096), encode_row, accounting or Accounting())
    stats = DataStats()
    ((examples, _),) = chunks.examples_by_row(Chunk([Row("rows.jsonl, line 1", row, 1)], encoder.forms), stats)
    return record_batch(examples, [Origin(0, False, 0)] * len(examples)).to_pylist(), stats
