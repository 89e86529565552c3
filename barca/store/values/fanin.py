"""Read all partitions of an asset as one table, with the keys as columns.

Parquet parts that agree on their schema are scanned by DuckDB or polars themselves, which skip
the columns a query does not need. Any other mix is streamed, one batch at a time, through casts
that refuse to lose a digit. Either way the rows come in the order of the parts.
"""

import datetime
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from barca.store.values import arrow, frames, parquet, tables
from barca.store.values.fault import ValueFault
from barca.store.values.libraries import literal, quoted
from barca.store.values.parts import FIX, Part, cast, column_types, open_part

_PATH = "__barca_path__"
_SQL_TYPES = {str: "VARCHAR", int: "BIGINT", float: "DOUBLE", bool: "BOOLEAN", datetime.date: "DATE"}


def combine(parts: Sequence[tuple[str | bytes, str]], keys: dict[str, list[Any]], reader: str | None) -> Any:
    """Return one table over `parts`. `keys` gives each partition dimension's value for each part."""
    opened = [open_part(path, format) for path, format in parts]
    keys = {name: one_type(values) for name, values in keys.items()}
    if reader in ("duckdb", "lazy", "polars") and _is_uniform(opened):
        paths, names = [part.path for part in opened], opened[0].schema.names
        added = {name: values for name, values in keys.items() if name not in names}
        if reader != "duckdb":
            query = _scan_polars(paths, added)
            return query if reader == "lazy" else query.collect()
        if (relation := scan_duckdb(paths, added)) is not None:
            return relation
    union = _Union(opened, keys)
    if reader == "duckdb":
        return tables.relation(union.schema, union.batches)
    if reader == "lazy":
        return _stream_polars(union)
    table = tables.convert(union.table(), reader)
    if reader in ("pandas", None):
        indexes = [part.hidden_index() for part in opened]
        table.index = frames.joined_index(indexes, [part.rows for part in opened])
    return table


def one_type(values: list[Any]) -> list[Any]:
    """Return the partition keys, converted to text if no single column type holds them exactly."""
    kinds = {(type(value), getattr(value, "tzinfo", None) is None) for value in values}
    if len(kinds) > 1 or any(type(value) is int and not -(2**63) <= value < 2**63 for value in values):
        return list(map(str, values))
    if values and getattr(values[0], "tzinfo", None):
        return [value.astimezone(datetime.UTC) for value in values]
    return values


def _is_uniform(parts: list[Part]) -> bool:
    return (
        bool(parts)
        and len({os.path.abspath(part.path) for part in parts}) == len(parts)
        and all(p.table is None and p.schema.equals(parts[0].schema, check_metadata=True) for p in parts)
    )


def _scan_polars(paths: list[str], keys: dict[str, list[Any]]) -> Any:
    import polars as pl

    files = pl.LazyFrame({_PATH: [os.path.abspath(path) for path in paths], **keys})
    return parquet.scan_polars(paths, _PATH).join(files, _PATH, "left", maintain_order="left").drop(_PATH)


def scan_duckdb(paths: list[str], keys: dict[str, list[Any]]) -> Any | None:
    """Return a relation over parquet files of one schema, or None if DuckDB cannot tell their rows apart."""
    import duckdb

    relation = parquet.scan_duckdb(paths)
    columns, taken = list(map(quoted, arrow.shown(relation.columns))), set(map(str.lower, relation.columns))

    def with_keys(scan: Any, file_index: str) -> Any:
        added = (f"{_key_sql(values, file_index)} AS {quoted(name)}" for name, values in keys.items())
        return scan.project(", ".join([*columns, *added]))

    if "file_index" not in taken:  # A column of that name would mask DuckDB's own.
        with suppress(duckdb.BinderException):  # A relation of DuckDB 1 has none.
            return with_keys(relation, "file_index")
    names = list(map(parquet.duckdb_name, paths))
    if "filename" in taken or len(set(names)) < len(names):
        return None
    file_index = f"enum_code(filename::ENUM({', '.join(map(literal, names))}))"
    return with_keys(parquet.scan_duckdb(paths, filename=True), file_index)


def _key_sql(values: list[Any], file_index: str) -> str:
    """Return SQL for the value at position `file_index`."""
    kind = _SQL_TYPES.get(type(values[0])) or ("TIMESTAMPTZ" if values[0].tzinfo else "TIMESTAMP")
    # Keys are cut from one blob of equal slots, each ended by a dot and padded with spaces. A list
    # would be copied once per file, and a join would not keep the order of the rows.
    texts = [f"{value}.".encode() for value in values]
    width = max(map(len, texts))
    blob = b"".join(text.ljust(width) for text in texts).hex()
    start = f"{file_index}::BIGINT * {width}"
    return f"left(rtrim(decode(unhex('{blob}')[{start} + 1 : {start} + {width}]), ' '), -1)::{kind}"


class _Union:
    """Parts of any formats and schemas, as batches of one schema."""

    def __init__(self, parts: list[Part], keys: dict[str, list[Any]]) -> None:
        import pyarrow as pa

        self._parts = parts
        self._keys = {
            name: pa.array(values, None if values else pa.string()) for name, values in keys.items()
        }
        types = column_types(parts)
        for name, values in self._keys.items():
            if name not in types or pa.types.is_null(types[name]):
                types[name] = values.type
        if not types:
            raise ValueFault(f"these partitions have no columns and no keys to make a table of. {FIX}")
        self.schema = pa.schema(types)

    def batches(self) -> Iterator[Any]:
        import pyarrow as pa

        fields = list(self.schema)
        for position, part in enumerate(self._parts):
            for batch in part.batches() if part.rows else ():
                own = dict(zip(batch.schema.names, batch.columns, strict=True))
                columns = []
                for field in fields:
                    column = own.get(field.name)
                    if column is None or pa.types.is_null(column.type):
                        if field.name in self._keys:
                            column = pa.repeat(self._keys[field.name][position], len(batch))
                        else:
                            column = pa.nulls(len(batch), field.type)
                    columns.append(cast(column, field))
                yield pa.RecordBatch.from_arrays(columns, schema=self.schema)

    def table(self) -> Any:
        import pyarrow as pa

        return pa.Table.from_batches(self.batches(), self.schema).combine_chunks()


def _stream_polars(union: _Union) -> Any:
    import pyarrow as pa

    def scan(columns: list[str] | None, predicate: Any, limit: int | None, _: int | None) -> Iterator[Any]:
        for batch in union.batches():
            frame = tables.convert(pa.Table.from_batches([batch]), "polars")
            if limit is not None:
                frame = frame.head(limit)
                limit -= frame.height
            if predicate is not None:
                frame = frame.filter(predicate)
            yield frame if columns is None else frame[columns]
            if limit == 0:
                return

    return tables.lazy_frame(scan, tables.convert(union.schema.empty_table(), "polars").schema)
