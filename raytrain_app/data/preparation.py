"""A data file into the examples that a run trains or evaluates on."""

from dataclasses import dataclass, replace
from pathlib import Path

from raytrain_app.data.encoding import RowEncoder
from raytrain_app.data.examples import Example, Examples
from raytrain_app.data.rows import BadRow, read_rows
from raytrain_app.job.errors import JobError, counted


@dataclass(frozen=True)
class Lengths:
    """How long an example may be, and what becomes of a longer one."""

    max_length: int
    max_target_length: int  # an encoder-decoder's labels; for a decoder, the same as max_length
    overlong: str
    why: str = ""  # where the limit is the model's, the reason


@dataclass(frozen=True)
class Prepared:
    examples: Examples
    tokens: int
    target_tokens: int
    longest: int
    dropped: int
    truncated: int

    def summary(self) -> str:
        kept = [(len(self.examples), "example"), (self.tokens, "token"), (self.target_tokens, "target")]
        lost = [(self.dropped, "dropped"), (self.truncated, "truncated")]
        parts = [counted(*each) for each in kept] + [f"{counted(n, 'overlong row')} {how}" for n, how in lost if n]
        return ", ".join(parts)


def prepare(key: str, path: Path, encoder: RowEncoder, lengths: Lengths) -> Prepared:
    kept: list[Example] = []
    overlong: list[str] = []
    truncated = 0
    for row in read_rows(key, path):
        try:
            example = encoder.encode(row.columns)
        except BadRow as error:
            raise JobError(f"{row.place}: {error}") from None
        if excess := _excess(example, lengths):
            overlong.append(f"{row.place} has {excess}")
            example = replace(
                example,
                input_ids=example.input_ids[: lengths.max_length],
                labels=example.labels[: lengths.max_target_length],
            )
            if lengths.overlong != "truncate" or not example.targets:
                continue
            truncated += 1
        kept.append(example)

    if overlong and lengths.overlong == "error":
        raise JobError(
            f"{key}: {len(overlong):,} of {len(overlong) + len(kept):,} rows are too long; {overlong[0]}. "
            "Set data.overlong to drop or truncate, or raise the limit if the model allows."
        )
    if not kept and overlong:
        raise JobError(f"{key}: no row has a target within the length limit; {overlong[0]}. Raise the limit.")
    if not kept:
        raise JobError(f"{key}: {path} has no rows; put one JSON object on each line.")
    return Prepared(
        Examples.of(kept),
        tokens=sum(example.tokens for example in kept),
        target_tokens=sum(example.targets for example in kept),
        longest=max(max(len(example.input_ids), len(example.labels)) for example in kept),
        dropped=len(overlong) - truncated,
        truncated=truncated,
    )


def _excess(example: Example, lengths: Lengths) -> str | None:
    if len(example.input_ids) > lengths.max_length:
        return f"{len(example.input_ids)} tokens, past data.max_length of {lengths.max_length}{lengths.why}"
    if len(example.labels) > lengths.max_target_length:
        return f"{len(example.labels)} target tokens, past data.max_target_length of {lengths.max_target_length}"
    return None
