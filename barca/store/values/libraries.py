"""Recognise tables and run lazy ones, without importing a library the step did not use.

A value can only belong to a library that is already in `sys.modules`. A DuckDB relation stands
for its result as an Arrow table; a column that Arrow would corrupt is refused.
"""

import sys
from collections.abc import Generator
from typing import Any

from barca.store.values.fault import ValueFault

BATCH_ROWS = 16_384
_TABLES = (
    ("polars", ("DataFrame", "LazyFrame")),
    ("pandas", ("DataFrame",)),
    ("pyarrow", ("Table",)),
    ("duckdb", ("DuckDBPyRelation",)),
)
_NOT_IN_ARROW = {"time with time zone", "bit", "bignum", "varint", "variant"}
_WIDE = {"hugeint", "uhugeint"}
_NESTED = {"list", "array", "struct", "tuple", "map", "union"}


def library_of(value: object) -> str | None:
    """Return the name of the package that a table belongs to, or None for any other value."""
    for library, classes in _TABLES:
        if (module := sys.modules.get(library)) is not None:
            for name in classes:
                # Another thread may be half-way through importing the module.
                if isinstance(value, getattr(module, name, ())):
                    return library
    return None


def reader_of(value: object) -> str:
    """Return the reader that gives a table of this kind, or "" for any other value."""
    library = library_of(value)
    if library == "polars" and isinstance(value, sys.modules["polars"].LazyFrame):
        return "lazy"
    return "arrow" if library == "pyarrow" or is_stream(value) else library or ""


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def type_name(value: object) -> str:
    """Return the name of a value's class, as the user would write it."""
    return class_name(type(value)).removeprefix("builtins.")


def quoted(column: str) -> str:
    """Return a column name as a SQL identifier."""
    return '"' + column.replace('"', '""') + '"'


def literal(text: str) -> str:
    """Return a string as a SQL literal."""
    return "'" + text.replace("'", "''") + "'"


def is_stream(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("pyarrow"), "RecordBatchReader", ()))


def is_query(value: object) -> bool:
    """Return whether a value is a table that has yet to be computed or read."""
    return reader_of(value) in ("lazy", "duckdb") or is_stream(value)


def drained(value: Any) -> Any:
    """Read an Arrow stream, which can be read only once, into a table. Return other values unchanged."""
    return value.read_all() if is_stream(value) else value


def execute(value: Any) -> Any:
    """Run a LazyFrame or a relation and return its result. Return other values unchanged."""
    library = library_of(value)
    if library == "polars" and isinstance(value, sys.modules["polars"].LazyFrame):
        return value.collect()
    if library != "duckdb":
        return value
    relation, wide = _for_arrow(value)
    return _checked(relation.to_arrow_table(), wide)


def batches_of(source: Any) -> Generator[Any, None, None]:
    """Yield the rows of a relation or an Arrow stream as small Arrow tables, the first of which is empty."""
    import pyarrow as pa

    if is_stream(source):
        yield pa.Table.from_batches([], source.schema)
        yield from (pa.Table.from_batches([batch], source.schema) for batch in source)
        return
    relation, wide = _for_arrow(source)
    read = (
        relation.to_arrow_reader
        if hasattr(type(relation), "to_arrow_reader")
        else relation.fetch_arrow_reader
    )
    with read(BATCH_ROWS) as stream:
        try:
            yield from (_checked(table, wide) for table in batches_of(stream))
        except OSError as error:  # what Arrow makes of an error that comes after the first rows
            raise sys.modules["duckdb"].Error(str(error)) from None


def _for_arrow(relation: Any) -> tuple[Any, list[int]]:
    """Return a relation that Arrow can take, and the positions of its columns with 128-bit integers."""
    columns, wide = [], []
    for position, (name, kind) in enumerate(zip(relation.columns, relation.types, strict=True)):
        leaves = _leaves(kind)
        if leaves & _NOT_IN_ARROW:
            raise ValueFault(f"column `{name}` is {kind}, which Arrow cannot hold. Cast it to VARCHAR.")
        if leaves & _WIDE:
            wide.append(position)
        # Unsigned values past 2**127 would wrap around unnoticed; the cast raises instead.
        cast = "::DECIMAL(38, 0)" if kind.id == "uhugeint" else ""
        columns.append(f"#{position + 1}{cast} AS {quoted(name)}")
    if any(kind.id == "uhugeint" for kind in relation.types):
        relation = relation.project(", ".join(columns))
    elif sys.modules["duckdb"].__version__.startswith("1."):
        # After `fetchone`, DuckDB 1 gives only the rows that are left, unless the relation is a new one.
        relation = relation.set_alias(relation.alias)
    return relation, wide


def _checked(table: Any, wide: list[int]) -> Any:
    """Return rows from DuckDB as valid Arrow, or refuse them if a 128-bit integer did not fit."""
    import pyarrow as pa

    if "map<" in str(table.schema.types):
        table = table.cast(pa.schema(map(_with_required_keys, table.schema)))
    for position in wide:
        try:
            table.column(position).validate(full=True)
        except pa.ArrowInvalid as error:
            name = table.column_names[position]
            raise ValueFault(f"column `{name}` has more than 38 digits. Cast it to VARCHAR.") from error
    return table


def _with_required_keys(field: Any) -> Any:
    """Rebuild a field's maps. DuckDB 1.2 makes their keys nullable, which Arrow cannot read back."""
    import pyarrow as pa

    kind = field.type
    if pa.types.is_map(kind):
        kind = pa.map_(_with_required_keys(kind.key_field).type, _with_required_keys(kind.item_field))
    elif pa.types.is_struct(kind):
        kind = pa.struct(map(_with_required_keys, kind))
    elif pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        kind = pa.list_(_with_required_keys(kind.value_field), getattr(kind, "list_size", -1))
    return field.with_type(kind)


def _leaves(kind: Any) -> set[str]:
    if kind.id not in _NESTED:
        return {kind.id}
    # An array lists its size among its children.
    return {leaf for _, child in kind.children if not isinstance(child, int) for leaf in _leaves(child)}
