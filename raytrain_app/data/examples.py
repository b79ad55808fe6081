"""Examples: rows as tokens, held in an Arrow table."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

IGNORED = -100

Tokens = NDArray[np.int32]

_SCHEMA = pa.schema(
    [
        ("input_ids", pa.large_list(pa.int32())),
        ("labels", pa.large_list(pa.int32())),
        ("reference", pa.large_string()),
    ]
)


@dataclass(frozen=True, eq=False)
class Example:
    """`input_ids` and `labels` as `transformers` means them.

    For a decoder they are equally long and unshifted. For an encoder-decoder they are the source
    and the target.
    """

    input_ids: Tokens
    labels: Tokens
    encoder_decoder: bool = False
    reference: str | None = field(default=None, repr=False)  # the last reply as the row wrote it

    @property
    def tokens(self) -> int:
        return len(self.input_ids) + len(self.labels) * self.encoder_decoder

    @property
    def targets(self) -> int:
        """Nothing precedes a decoder's first token, so it is never a target."""
        return int(np.count_nonzero(self.labels[0 if self.encoder_decoder else 1 :] != IGNORED))


@dataclass(frozen=True)
class Examples:
    table: pa.Table
    encoder_decoder: bool

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Examples":
        columns = {name: [getattr(example, name) for example in examples] for name in _SCHEMA.names}
        return cls(pa.table(columns, schema=_SCHEMA), examples[0].encoder_decoder)

    def __len__(self) -> int:
        return self.table.num_rows

    def take(self, rows: Iterable[int]) -> list[Example]:
        input_ids, labels, references = self.table.columns
        return [
            Example(
                input_ids[row].values.to_numpy(),
                labels[row].values.to_numpy(),
                self.encoder_decoder,
                references[row].as_py(),
            )
            for row in rows
        ]

    def fingerprint(self) -> str:
        """Of the tokens, so it follows the tokenizer and templates but not the file's name or line ends."""
        digest = hashlib.sha256()
        for example in self.take(range(len(self))):
            for tokens in (example.input_ids, example.labels):
                digest.update(len(tokens).to_bytes(8, "little") + tokens.astype("<i4").tobytes())
        return f"{len(self)} examples, tokens {digest.hexdigest()[:16]}"
