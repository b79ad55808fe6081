"""Writes rows as Parquet. A column from a Parquet or Arrow file keeps its type, and any other's is inferred."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa
from pyarrow import parquet

from raytrain_app.data.readers.cells import ArrowCell
from raytrain_app.storage.upload import BinaryWriter
from raytrain_app.tools.inference.output.rows import Rows, Unclosed, as_text, batches, encoded, plain

_MISFIT = (pa.ArrowException, OverflowError, UnicodeError)
_PYTHON_TYPES = (bool, int | float, str, bytes)  # pyarrow would turn some into others, such as true into 1.0


@dataclass
class _Column:
    """What is known of a column's values."""

    stored: set[pa.DataType | None] = field(default_factory=set)  # None stands for a value that is not from Arrow
    inferred: set[pa.DataType] = field(default_factory=set)  # the type of each batch
    is_mixed: bool = False  # whether no type holds all of the values exactly, so that they are written as text

    def add(self, values: Sequence[object]) -> None:
        self.stored |= {value.array.type if isinstance(value, ArrowCell) else None for value in values}
        values = list(map(plain, values))
        found = [kind for kind in _PYTHON_TYPES if any(isinstance(value, kind) for value in values)]
        if bool in found and all(value is None or isinstance(value, bool) for value in values):
            found = [bool]  # every bool is an int too
        self.is_mixed |= len(found) > 1
        try:
            self.inferred.add(pa.array(values).type)
        except _MISFIT:
            self.is_mixed = True

    @property
    def keeps_its_type(self) -> bool:
        return len(self.stored) == 1 and None not in self.stored

    @property
    def is_promoted(self) -> bool:
        """Whether some batches have to take another type than their own, which may not hold their values."""
        return not self.keeps_its_type and not self.is_mixed and len(self.inferred - {pa.null()}) > 1

    def settle(self) -> pa.DataType:
        """Returns the column's type, once all of its values are added."""
        if self.keeps_its_type:
            return next(iter(self.stored))
        schemas = [pa.schema({"": kind}) for kind in (pa.null(), *sorted(self.inferred, key=str))]
        try:
            kind = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except _MISFIT:
            self.is_mixed = True
        else:
            self.is_mixed |= "struct<>" in str(kind)  # which Parquet can't store
        return pa.string() if self.is_mixed else kind

    def array(self, values: Sequence[object], kind: pa.DataType) -> pa.Array:
        if self.keeps_its_type:
            null = pa.nulls(1, kind)
            return pa.concat_arrays([value.array if isinstance(value, ArrowCell) else null for value in values])
        values = list(map(plain, values))
        if self.is_mixed:
            values = [None if value is None else encoded(as_text(value)) for value in values]
        return pa.array(values, kind)


def write_parquet(rows: Rows, stream: BinaryWriter) -> list[str]:
    columns, metadata = _survey(rows)
    _try_promotions(rows, columns)
    schema = pa.schema({name: column.settle() for name, column in columns.items()}, metadata)
    with parquet.ParquetWriter(pa.PythonFile(Unclosed(stream), "w"), schema) as writer:
        for batch in batches(rows):
            arrays = [columns[each.name].array([row.get(each.name) for row in batch], each.type) for each in schema]
            writer.write_table(pa.Table.from_arrays(arrays, schema=schema))
    mixed = [name for name, column in columns.items() if column.is_mixed and not column.keeps_its_type]
    if not mixed:
        return []
    return [f"These columns are written as text, since no Parquet type holds all their values: {', '.join(mixed)}"]


def _survey(rows: Rows) -> tuple[dict[str, _Column], dict[bytes, bytes] | None]:
    """Returns the columns, and any metadata that the input's files share, such as the names of a data set's classes."""
    columns: dict[str, _Column] = defaultdict(_Column)
    found: list[dict[bytes, bytes] | None] = []
    for batch in batches(rows):
        for name in {name: None for row in batch for name in row}:
            columns[name].add([row[name] for row in batch if name in row])
        for row in batch:
            first = next(iter(row.values()), None)
            metadata = first.metadata if isinstance(first, ArrowCell) else None
            if len(found) < 2 and metadata not in found:
                found.append(metadata)
    return dict(columns), found[0] if len(found) == 1 else None


def _try_promotions(rows: Rows, columns: dict[str, _Column]) -> None:
    """Finds the columns whose common type would change a value, as a float does an id near 2^60."""
    types = {name: column.settle() for name, column in columns.items() if column.is_promoted}
    if not types:
        return
    for batch in batches(rows):
        for name, kind in types.items():
            try:
                columns[name].array([row.get(name) for row in batch], kind)
            except _MISFIT:
                columns[name].is_mixed = True
