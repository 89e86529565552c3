"""Open each artifact of a partitioned asset as a piece of one table.

Columns are matched by name. Types widen only where no digit is lost, and a part without rows does
not affect a type. Of a parquet part only the footer is read until its rows are asked for, and its
file is open only while it is being read.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from barca.store.values import arrow, frames, packing, parquet, tables
from barca.store.values.fault import ValueFault
from barca.store.values.libraries import library_of

FIX = "Annotate the parameter as `list` or `dict` to get each partition's value as it is."


@dataclass(slots=True)
class Part:
    path: str
    """Empty unless the part is parquet."""
    schema: Any
    rows: int
    table: Any = None
    """The rows, if the part is in a format that has to be read whole to learn its columns."""
    index: Any = None
    """The index that `table` lacks, if the part is a pickled pandas frame."""
    metadata: dict[bytes, bytes] | None = None
    """The schema metadata that `schema` lacks, if the part is parquet."""

    def hidden_index(self) -> Any | None:
        """Return the levels of the part's pandas index that are not among its columns, or None."""
        if self.table is not None:
            return self.index
        if hidden := [name for name in self.schema.names if name.startswith(arrow.HIDDEN)]:
            with parquet.open_file(self.path) as file:
                return frames.stored_index(file.read(hidden))
        return frames.stored_range(self.metadata)

    def batches(self) -> Iterator[Any]:
        if self.table is not None:
            yield from self.table.to_batches()
        elif self.rows:
            with parquet.open_file(self.path) as file:
                yield from file.iter_batches(use_threads=False)


def open_part(path: str | bytes, format: str) -> Part:
    if format == "parquet" and isinstance(path, str):
        with parquet.open_file(path) as file:
            schema = file.schema_arrow
            return Part(path, schema.remove_metadata(), file.metadata.num_rows, metadata=schema.metadata)
    value = packing.load(path, format, "arrow" if format == "csv" else None)
    records = [value] if type(value) is dict else value
    if library_of(value):
        table = tables.to_arrow(value)
    elif format == "json" and type(records) is list and all(type(record) is dict for record in records):
        table = _from_records(records)
    else:
        raise ValueFault(f"a partition holds a {type(value).__name__}, not a table or JSON records. {FIX}")
    index = frames.hidden_index(value) if library_of(value) == "pandas" else None
    return Part("", table.schema, table.num_rows, table, index)


def column_types(parts: list[Part]) -> dict[str, Any]:
    """Return the type of each column of the combined table, in order of first appearance."""
    import pyarrow as pa

    seen: dict[str, dict[bool, dict[Any, None]]] = {}
    for part in parts:
        for name, kind in zip(part.schema.names, part.schema.types, strict=True):
            found = seen.setdefault(name, {True: {}, False: {}})
            if not pa.types.is_null(kind):
                found[part.rows > 0][kind] = None
    return {
        name: _widest(name, list(seen[name][True]) or list(seen[name][False])[:1] or [pa.null()])
        for name in arrow.shown(seen)
    }


def cast(column: Any, field: Any) -> Any:
    import pyarrow as pa

    if column.type == field.type:
        return column
    try:
        return column.cast(field.type)
    except pa.ArrowException as error:
        raise ValueFault(
            f"column `{field.name}` is {column.type} in one partition and {field.type} in others: {error}. "
            f"Give it one type. {FIX}"
        ) from error


def _widest(name: str, kinds: list[Any]) -> Any:
    import pyarrow as pa

    if len(kinds) == 1:
        return kinds[0]
    problem = f"column `{name}` differs between partitions: {', '.join(map(str, kinds))}. Give it one type."
    kinds = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds]
    kinds = [pa.large_string() if pa.types.is_string_view(kind) else kind for kind in kinds]
    if any(map(pa.types.is_decimal, kinds)) or (
        pa.uint64() in kinds and any(map(pa.types.is_signed_integer, kinds))
    ):
        kinds = [pa.decimal128(20, 0) if pa.types.is_integer(kind) else kind for kind in kinds]
    try:
        schemas = [pa.schema([(name, kind)]) for kind in kinds]
        widest = pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException as error:
        raise ValueFault(f"{problem} {FIX}") from error
    # Arrow checks each cast from integer to float, but rounds decimals silently.
    if "decimal256(" in str(widest) or any(
        str(k).count("decimal") > str(widest).count("decimal") for k in kinds
    ):
        raise ValueFault(f"{problem} {FIX}")
    return widest


def _from_records(records: list[dict[str, Any]]) -> Any:
    import pyarrow as pa

    columns = {}
    for name in dict.fromkeys(name for record in records for name in record):
        cells = [record.get(name) for record in records]
        kinds = set(map(type, cells)) - {type(None)}
        if kinds == {int} and any(cell is not None and not -(2**63) <= cell < 2**63 for cell in cells):
            cells = [None if cell is None else Decimal(cell) for cell in cells]
        try:
            if len(kinds) > 1 and kinds != {int, float}:
                raise TypeError(f"it mixes {' and '.join(sorted(kind.__name__ for kind in kinds))}")
            columns[name] = pa.array(cells)
        except (pa.ArrowException, OverflowError, TypeError) as error:
            raise ValueFault(f"field `{name}` does not fit one column: {error}. {FIX}") from error
    # A table needs a column to have a length.
    return pa.table(columns or {arrow.HIDDEN: pa.nulls(len(records))})
