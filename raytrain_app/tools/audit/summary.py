"""An audit's result: the counts, and the first rows of each kind of finding."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from raytrain_app.data.copies.exact import NONE, RowIndices
from raytrain_app.data.copies.near import texts_of
from raytrain_app.errors import counted, printable
from raytrain_app.reporting.amounts import figure
from raytrain_app.reporting.preview import label_text
from raytrain_app.tools.audit.findings import Findings, place_of
from raytrain_app.tools.audit.preparing import PreparedAudit

_WORST_SHOWN = 10
_OTHERS_SHOWN = 5
_EXCERPT = 80  # characters of each part of a row
_PERCENTILES = (50, 90, 95, 99)

ShownRow = dict[str, Any]  # the columns of `--output`, and `text`


@dataclass(frozen=True)
class Audit:
    """What `raytrain audit --json` prints. A count is of training rows, and includes no row that gave no example."""

    rows: int
    unused_rows: int  # bad, overlong or otherwise left out
    exact_copies: int
    near_copies: int
    conflicts: int
    exact_leaks: int
    near_leaks: int
    doubted_labels: int
    loss_percentiles: dict[str, float]
    worst: list[ShownRow]
    median_ifd: float | None
    unrelated_replies: list[ShownRow]  # those with the highest ifd
    wrong_labels: list[ShownRow]
    first_copies: list[ShownRow]
    first_conflicts: list[ShownRow]
    first_leaks: list[ShownRow]
    cleaned_rows: int | None

    @classmethod
    def of(cls, audit: PreparedAudit, findings: Findings, cleaned_rows: int | None) -> "Audit":
        def shown(rows: RowIndices, most: int = _OTHERS_SHOWN) -> list[ShownRow]:
            return [_shown_row(audit, findings, row) for row in rows[:most].tolist()]

        overlaps = findings.overlaps
        copies = overlaps.copies
        leaks = overlaps.leaks
        losses = np.zeros(0) if findings.losses is None else findings.losses
        worst_first = np.argsort(-losses, kind="stable")
        measured = losses[np.isfinite(losses)]
        has_ifd = np.flatnonzero(~np.isnan(findings.ifds))
        ifds = findings.ifds[has_ifd]
        return cls(
            rows=len(findings.numbers),
            unused_rows=audit.inputs.prepared["train"].stats.rows - len(findings.numbers),
            exact_copies=int(copies.is_exact.sum()),
            near_copies=int((copies.is_found & ~copies.is_exact).sum()),
            conflicts=int((overlaps.conflicts != NONE).sum()),
            exact_leaks=int(leaks.is_exact.sum()),
            near_leaks=int((leaks.is_found & ~leaks.is_exact).sum()),
            doubted_labels=len(findings.likely_labels),
            loss_percentiles={str(at): float(np.percentile(measured, at)) for at in _PERCENTILES if len(measured)},
            worst=shown(worst_first, _WORST_SHOWN),
            median_ifd=float(np.median(ifds)) if len(ifds) else None,
            unrelated_replies=shown(has_ifd[np.argsort(-ifds, kind="stable")], _WORST_SHOWN),
            wrong_labels=shown(worst_first[np.isin(worst_first, list(findings.likely_labels))], _WORST_SHOWN),
            first_copies=shown(np.flatnonzero(copies.is_found)),
            first_conflicts=shown(np.flatnonzero(overlaps.conflicts != NONE)),
            first_leaks=shown(np.flatnonzero(leaks.is_found)),
            cleaned_rows=cleaned_rows,
        )

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _lines(self) -> Iterator[str]:
        unused = f", and {self.unused_rows:,} more that training leaves out" if self.unused_rows else ""
        yield f"Audited {counted(self.rows, 'row')}{unused}."
        if self.loss_percentiles:
            spread = ", ".join(f"{at}% up to {figure(loss)}" for at, loss in self.loss_percentiles.items())
            yield f"\nLoss: {spread}"
        # A wrong label has a high loss, so the two lists would be much the same.
        if self.wrong_labels:
            yield f"The model disagrees with {counted(self.doubted_labels, 'label')}. The likeliest to be wrong:"
        elif self.worst:
            yield "The highest:"
        for row in self.wrong_labels or self.worst:
            label = "" if row["likely_label"] is None else f"  likelier: {_one_line(str(row['likely_label']))}"
            yield f"  {figure(row['loss']):>7}  {row['source_row']}{label}"
            yield f"           {row['text']}"
        if self.unrelated_replies:
            yield f"\nReplies that follow least from their prompts, by ifd (the median is {figure(self.median_ifd)}):"
        for row in self.unrelated_replies:
            yield f"  {figure(row['ifd']):>7}  {row['source_row']}"
            yield f"           {row['text']}"
        yield f"\nCopies of an earlier row: {self.exact_copies:,} exact, {self.near_copies:,} near"
        yield from _matched(self.first_copies, "repeats", "duplicate_of")
        yield f"\nRows that ask the same as another, but answer differently: {self.conflicts:,}"
        yield from _matched(self.first_conflicts, "conflicts with", "conflicts_with")
        yield f"\nRows that are also in the eval data: {self.exact_leaks:,} exact, {self.near_leaks:,} near"
        yield from _matched(self.first_leaks, "is", "in_eval")
        if self.cleaned_rows is not None:
            yield f"\nThe cleaned file has {self.cleaned_rows:,} of these rows."


def _matched(rows: list[ShownRow], verb: str, column: str) -> Iterator[str]:
    for row in rows:
        yield f"  {row['source_row']} {verb} {row[column]}"
        yield f"           {row['text']}"


def _shown_row(audit: PreparedAudit, findings: Findings, row: int) -> ShownRow:
    (examples,) = findings.rows.take_whole_rows([row])
    tokenizer = audit.model.tokenizer
    prompt, *replies = texts_of([examples], tokenizer)[0].parts if tokenizer is not None else [""]
    classes = audit.model.job.objective_settings.class_names
    if classes:
        replies = [label_text(examples[0], classes)]
    # A prompt's end is its own, while its start is often a system prompt.
    prompt = _one_line(prompt)
    parts = [f"…{prompt[-_EXCERPT:]}" if len(prompt) > _EXCERPT else prompt]
    parts += [f"{reply[:_EXCERPT]}…" if len(reply) > _EXCERPT else reply for reply in map(_one_line, replies)]
    return {
        "source_row": place_of(findings.rows, row),
        **findings.columns(row),
        "text": " ⇒ ".join(filter(None, parts)),
    }


def _one_line(text: str) -> str:
    return " ".join(text.split())
