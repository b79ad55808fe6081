"""Writes rows as JSONL, CSV, Parquet or an Excel workbook, one batch at a time."""

from collections.abc import Callable

from raytrain_app.storage.upload import BinaryWriter
from raytrain_app.tools.inference.output.parquet import write_parquet
from raytrain_app.tools.inference.output.rows import Rows
from raytrain_app.tools.inference.output.text import write_csv, write_jsonl
from raytrain_app.tools.inference.output.workbook import write_workbook

Writer = Callable[[Rows, BinaryWriter], list[str]]  # returns notes on the values that the format could not keep

WRITERS: dict[str, Writer] = {
    ".jsonl": write_jsonl,
    ".csv": write_csv,
    ".parquet": write_parquet,
    ".xlsx": write_workbook,
}
