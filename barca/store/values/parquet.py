"""Store a table as parquet, but only where reading gives it back exactly.

A polars frame is written by polars and everything else by pyarrow. Plain column types are known
to survive; any other type is tried in memory first. A path names one file: it is never a
pattern, and a folder called `k=v` adds no column.
"""

import glob
import io
import os
import re
from base64 import b64decode
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from barca.store.values import arrow, frames, remote_parquet, tables
from barca.store.values.fault import ValueFault
from barca.store.values.libraries import library_of, quoted

# Fixed, so that the file's bytes do not depend on how the table was chunked.
_ROW_GROUP = 262_144
_ROW_GROUP_BYTES = 32 << 20
COMPRESSION = "lz4"
_WORTH_A_TRIAL, _LEAST_SAVING = 64 << 20, 0.25


def prepare(value: Any) -> tuple[Any, bool] | None:
    """Return the table to write and whether it is portable, or None if parquet would alter it."""
    library = library_of(value)
    if library == "pandas":
        value = frames.exact_table(value)
        if value is None:
            return None
    names = value.columns if library == "polars" else value.column_names
    shown = arrow.shown(names)
    if not shown or len(set(names)) < len(names) or (library != "pandas" and shown != names):
        return None
    if library == "polars":
        unusual = [column for column in value if not _is_plain(column.dtype)]
        is_exact = type(value).__module__.startswith("polars.") and all(map(_series_round_trips, unusual))
        value = value.clone()
    else:
        unusual = [field.name for field in value.schema if not _is_plain_column(field.type)]
        probe = value.select(unusual)
        is_exact = not unusual or _table_round_trips(
            arrow.with_int32_codes(probe) if library == "pandas" else probe
        )
    return (value, not unusual and arrow.are_plain_names(names)) if is_exact else None


def write(table: Any, file: Any) -> None:
    if library_of(table) == "polars":
        table.write_parquet(file, compression=_compression_of(table), row_group_size=_ROW_GROUP)
        return
    with writer(file, table.schema) as opened:
        opened.write_table(table, _ROW_GROUP)


def _compression_of(frame: Any) -> str:
    """Leave a large frame uncompressed if lz4 saves little of its first rows. It then reads much faster."""
    if frame.estimated_size() < _WORTH_A_TRIAL:
        return COMPRESSION
    sizes = []
    for compression in (COMPRESSION, "uncompressed"):
        frame.head(min(frame.height // 64, _ROW_GROUP)).write_parquet(
            trial := io.BytesIO(), compression=compression
        )
        sizes.append(trial.tell())
    return COMPRESSION if sizes[0] < sizes[1] * (1 - _LEAST_SAVING) else "uncompressed"


def writer(file: Any, schema: Any) -> Any:
    """Return a `ParquetWriter` for Arrow tables of this schema."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    # Building dictionaries for numbers takes most of the time and saves little after lz4.
    texts = [field.name for field in schema if tables.may_hold_text(field.type)]
    nested = any(pa.types.is_nested(kind) for kind in schema.types)
    return pq.ParquetWriter(
        file, schema, compression=COMPRESSION, use_dictionary=nested or texts, store_decimal_as_integer=True
    )


def row_groups(batches: Iterable[Any]) -> Iterator[Any]:
    """Join small Arrow tables into those of about a row group. Only a sole one is ever empty."""
    import pyarrow as pa

    waiting, rows, size, is_first = [], 0, 0, True
    for batch in batches:
        waiting.append(batch)
        rows, size = rows + len(batch), size + batch.get_total_buffer_size()
        if rows >= _ROW_GROUP or (rows and size >= _ROW_GROUP_BYTES):
            yield pa.concat_tables(waiting)
            waiting, rows, size, is_first = [], 0, 0, False
    if rows or is_first:
        yield pa.concat_tables(waiting)


def read_parts(file: Any, columns: list[str] | None = None) -> Iterator[Any]:
    """Yield an open `ParquetFile` as a table per row group, or as one empty table if it has none."""
    if not file.num_row_groups:
        yield read_all(file)
    for number in range(file.num_row_groups):
        yield file.read_row_group(number, columns)


def read(path: str, reader: str | None) -> Any:
    if reader == "duckdb":
        relation = scan_duckdb([path])
        shown = arrow.shown(relation.columns)
        return relation if shown == relation.columns else relation.project(", ".join(map(quoted, shown)))
    if reader in ("polars", "lazy"):
        query = scan_polars([path])
        return query if reader == "lazy" else query.collect()
    with open_file(path) as file:
        return tables.convert(read_all(file), reader)


def read_all(file: Any) -> Any:
    """Return an open `ParquetFile` as a table. pyarrow 19 cannot itself read one with no row group."""
    return file.read() if file.num_row_groups else file.schema_arrow.empty_table()


def open_file(path: str) -> Any:
    """Open a parquet file so that its types do not depend on what this process has imported."""
    import pyarrow.parquet as pq

    path = os.path.abspath(path)
    source = remote_parquet.File(remote_parquet.files[path]) if path in remote_parquet.files else path
    # Reading ahead would hold all of a local file in memory, beside its table.
    options = {"pre_buffer": False} if source is path else {}
    file = pq.ParquetFile(source, **options)
    stored_schema = b64decode((file.metadata.metadata or {}).get(b"ARROW:schema", b""))
    if b"pandas.period" not in stored_schema and b"pandas.interval" not in stored_schema:
        return file
    # Arrow reads periods as integers, and intervals as structs, until this import registers their types.
    import pandas.core.arrays.arrow.extension_types  # noqa: F401

    file.close()
    return pq.ParquetFile(source, **options)


def scan_duckdb(paths: list[str], filename: bool = False) -> Any:
    """Return a relation over parquet files, with DuckDB's `filename` column if asked."""
    import duckdb

    patterns = list(map(glob.escape, map(duckdb_name, paths)))
    return duckdb.default_connection().read_parquet(patterns, hive_partitioning=False, filename=filename)


def duckdb_name(path: str) -> str:
    """Return the path or URL under which DuckDB reads an artifact."""
    path = os.path.abspath(path)
    return remote_parquet.duckdb_url(path) if path in remote_parquet.files else path


def scan_polars(paths: list[str], path_column: str | None = None) -> Any:
    import polars as pl

    files = [os.path.abspath(path) for path in paths]

    def scan(some: list[str]) -> Any:
        if some[0] not in remote_parquet.files:
            return pl.scan_parquet(some, glob=False, hive_partitioning=False, include_file_paths=path_column)
        query = remote_parquet.scan_polars(remote_parquet.files[some[0]])
        return query.with_columns(pl.lit(some[0]).alias(path_column)) if path_column else query

    try:
        query = (
            scan(files)
            if remote_parquet.files.keys().isdisjoint(files)
            else pl.concat(scan([f]) for f in files)
        )
        hidden = [name for name in query.collect_schema() if name.startswith(arrow.HIDDEN)]
    except pl.exceptions.PanicException as error:
        raise ValueFault(
            f"polars cannot read this table: {error}. "
            "Annotate the parameter with the library that made it, or cast the column there."
        ) from error
    return query.drop(hidden) if hidden else query


def _is_plain_column(kind: Any) -> bool:
    """Return `arrow.is_plain` for a whole column, which may also be a view if pyarrow can write views."""
    return _can_write_views() if str(kind) in ("string_view", "binary_view") else arrow.is_plain(kind)


@cache
def _can_write_views() -> bool:
    import pyarrow as pa

    return _table_round_trips(pa.table({"text": pa.nulls(1, pa.string_view())}))


def _is_plain(dtype: Any) -> bool:
    """Return `arrow.is_plain` for a polars type, without the cost of importing pyarrow."""
    import polars as pl

    # polars 1 stores nested text as another Arrow type than the one that it converts it to.
    if dtype.is_nested() and pl.__version__.startswith("1.") and re.search("String|Binary", str(dtype)):
        return False
    if dtype == pl.Decimal:
        return dtype.precision is not None  # An older polars leaves it open until the column is stored.
    if dtype == pl.List:
        return _is_plain(dtype.inner)
    if dtype == pl.Struct:
        names = [field.name for field in dtype.fields]
        return bool(names) and arrow.are_plain_names(names) and all(_is_plain(f.dtype) for f in dtype.fields)
    if dtype == pl.Datetime:
        return bool(dtype.time_unit == "us" or (dtype.time_unit == "ns" and dtype.time_zone is None))
    if dtype.is_integer():
        return not tables.is_128_bit(dtype)
    return dtype in (pl.Float64, pl.String, pl.Boolean, pl.Date, pl.Float32, pl.Binary, pl.Null)


def _series_round_trips(column: Any) -> bool:
    import polars as pl

    if _only_polars_reads(column.dtype):
        return False
    # In polars the type alone decides, so a few rows are enough.
    probe, sink = column.head(16).to_frame(), io.BytesIO()
    try:
        write(probe, sink)
        back = pl.read_parquet(sink.getvalue())
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException):
        return False
    is_open_decimal = "precision=None" in str(column.dtype)
    return bool((is_open_decimal or back.schema == probe.schema) and back.equals(probe))


def _only_polars_reads(dtype: Any) -> bool:
    import polars as pl

    if dtype == pl.Struct:
        return any(_only_polars_reads(field.dtype) for field in dtype.fields)
    if dtype in (pl.List, pl.Array):
        return _only_polars_reads(dtype.inner)
    return tables.is_128_bit(dtype) or dtype == pl.Object


def _table_round_trips(table: Any) -> bool:
    import pyarrow as pa
    import pyarrow.parquet as pq

    # DuckDB would read these as doubles.
    if any("decimal256(" in str(kind) for kind in table.schema.types):
        return False
    sink = io.BytesIO()
    try:
        write(table, sink)
        back = read_all(pq.ParquetFile(pa.BufferReader(sink.getvalue())))
    except (pa.ArrowException, OSError):
        return False
    return bool(back.equals(table))
