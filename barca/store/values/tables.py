"""Hand a table in memory to the reader that an annotation asks for.

The result is private to its step: polars frames are cloned, pandas frames are copied, and Arrow
tables cannot change. A conversion that would lose anything is an error.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from barca.store.values import arrow, frames
from barca.store.values.fault import ValueFault
from barca.store.values.libraries import library_of

# polars panics on these types. Of the fixed time zone offsets, it knows only whole hours.
_NOT_IN_POLARS = re.compile(r"decimal256\(|month_day_nano_interval|tz=[+-]\d\d:(?!00)")
_INSIDE_A_VIEW = 12
"""A longer string of a view column is in a buffer of its own."""


def convert(table: Any, reader: str | None) -> Any:
    """Convert an eager table of any library to the kind that `reader` names."""
    library = library_of(table)
    if reader in ("polars", "lazy"):
        frame = table.clone() if library == "polars" else _to_polars(to_arrow(table))
        return frame.lazy() if reader == "lazy" else frame
    if reader in ("pandas", None):
        if library == "pandas":
            return table
        stored = table if library == "pyarrow" else to_arrow(table)
        return _checked("pandas", frames.to_pandas, stored)
    table = to_arrow(table)
    if reader == "arrow":
        return table
    return _checked("DuckDB", lambda t: relation(t.schema, t.to_batches), table)


def to_arrow(table: Any) -> Any:
    """Convert an eager table of any library to Arrow, without hidden columns."""
    library = library_of(table)
    if library == "pandas":
        return frames.lossless_table(table)
    if library == "polars":
        return _checked("Arrow", _from_polars, table)
    return arrow.visible(table)


def relation(schema: Any, batches: Callable[[], Iterator[Any]]) -> Any:
    """Return a relation over `batches` on DuckDB's default connection."""
    import duckdb
    import pyarrow as pa

    connection, stream = duckdb.default_connection(), _Stream(schema, batches)
    scan = connection.from_arrow(stream)
    if not stream.opened:
        return scan
    # DuckDB 1 opens a stream at once and can scan it only once, so it gets the rows. A limit keeps
    # filters from being handed to Arrow.
    table = pa.Table.from_batches(batches(), schema)
    return connection.from_arrow(table).limit(table.num_rows)


class _Stream:
    """This hides pyarrow from DuckDB, which would let Arrow run its filters. Arrow orders NaN differently."""

    def __init__(self, schema: Any, batches: Callable[[], Iterator[Any]]) -> None:
        self._schema = schema
        self._batches = batches
        self.opened = False

    def __arrow_c_schema__(self) -> Any:
        return self._schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        import pyarrow as pa

        self.opened = True
        reader = pa.RecordBatchReader.from_batches(self._schema, self._batches())
        return reader.__arrow_c_stream__(requested_schema)


def lazy_frame(scan: Callable[..., Iterator[Any]], schema: Any) -> Any:
    """Return a LazyFrame whose rows come from `scan`, a polars IO source."""
    import polars as pl
    from polars.io.plugins import register_io_source

    # Before polars 1.32, each frame has categories of its own, so the frames are joined as text.
    needs_concat = not hasattr(pl, "Categories") and "Categorical" in str(schema)

    def frames_of(columns: list[str] | None, *options: Any) -> Iterator[Any]:
        found = scan(columns, *options)
        if (first := next(found, None)) is None:  # polars 1 panics on a source with no frame
            empty = pl.DataFrame(schema=schema)
            first = empty if columns is None else empty[columns]
        if needs_concat:
            first = pl.concat(each.cast({pl.Categorical: pl.String}) for each in (first, *found)).cast(
                first.schema
            )
        yield first
        yield from found

    return register_io_source(frames_of, schema=schema)


def to_wire(frame: Any) -> Any:
    """Return a polars frame as an Arrow table that shares its memory. `from_wire` is the inverse."""
    import polars as pl

    table = frame.to_arrow(compat_level=pl.CompatLevel.newest())
    for position, dtype in enumerate(frame.dtypes):
        # Text inside lists and structs can point into a parent frame, out of `compact`'s sight.
        if dtype.is_nested():
            column = frame.to_series(position).to_frame().to_arrow()
            table = table.set_column(position, column.field(0), column.column(0))
    return table


def from_wire(table: Any) -> Any:
    import polars as pl

    frame: Any = pl.from_arrow(table, rechunk=False)
    # polars renames a column called "" on the way in.
    frame.columns = table.column_names
    return frame


def is_128_bit(dtype: Any) -> bool:
    """Return whether a polars type is a 128-bit integer, which Arrow and parquet lack."""
    return str(dtype) in ("Int128", "UInt128")


def _from_polars(frame: Any) -> Any:
    import polars as pl

    if pl.Object in frame.dtypes:
        raise TypeError("it has a column of Python objects")
    wide = [column for column in frame if is_128_bit(column.dtype)]
    return frame.with_columns(column.cast(pl.Decimal(38, 0)) for column in wide).to_arrow()


def _to_polars(table: Any) -> Any:
    for field in table.schema:
        if _NOT_IN_POLARS.search(str(field.type)):
            raise ValueFault(
                f"polars has no type for column `{field.name}` ({field.type}). "
                "Annotate the parameter as a pyarrow Table, or cast the column where it is made."
            )
    return _checked("polars", from_wire, table)


def _checked(target: str, conversion: Callable[[Any], Any], table: Any) -> Any:
    try:
        return conversion(table)
    except MemoryError:
        raise
    except Exception as error:  # Each library has its own family of errors.
        raise ValueFault(
            f"this table does not convert to {target}: {error}. "
            "Annotate the parameter with the library that made it, or cast the column there."
        ) from error


def has_text(table: Any, text: str) -> bool:
    """Return whether a string of an Arrow or polars table contains the text, at any depth of a column."""
    if library_of(table) == "polars":
        return _polars_has_text(table, text)
    import pyarrow as pa

    wanted = text.encode("utf-8", "surrogatepass")
    chunks = (chunk for column in table.columns if may_hold_text(column.type) for chunk in column.chunks)
    for chunk in chunks:
        buffers = (chunk.dictionary if pa.types.is_dictionary(chunk.type) else chunk).buffers()[1:]
        if chunk.type in (pa.string_view(), pa.binary_view()) and len(wanted) > _INSIDE_A_VIEW:
            del buffers[0]
        if any(each and is_in_memory(wanted, each.address, each.size) for each in buffers):
            return True
    return False


def may_hold_text(kind: Any) -> bool:
    import pyarrow as pa

    return not (pa.types.is_primitive(kind) or pa.types.is_decimal(kind))


def _polars_has_text(table: Any, text: str) -> bool:
    import polars as pl

    schema, strings = table.collect_schema(), list[Any]()
    for position, dtype in enumerate(schema.values()):
        is_measurable = dtype == pl.String and isinstance(
            table, pl.DataFrame
        )  # which is quicker than a query
        if not (is_measurable and (table.to_series(position).str.len_bytes().max() or 0) < len(text)):
            strings += _strings(pl.col(str(position)), dtype)
    if not strings:
        return False
    # A name of the user's could be taken for a pattern.
    query = table.lazy().rename({name: str(position) for position, name in enumerate(schema)})
    found = [each.str.contains(text, literal=True).any().alias(str(n)) for n, each in enumerate(strings)]
    return any(query.select(found).collect().row(0))


def _strings(column: Any, dtype: Any) -> Iterator[Any]:
    """Yield a polars expression for each part of a column that holds text."""
    import polars as pl

    if dtype == pl.Struct:
        numbered = column.struct.rename_fields([str(n) for n in range(len(dtype.fields))])
        for position, field in enumerate(dtype.fields):
            yield from _strings(numbered.struct.field(str(position)), field.dtype)
    elif dtype in (pl.List, pl.Array):
        yield from _strings(column.explode(), dtype.inner)
    elif dtype in (pl.Categorical, pl.Enum):
        yield column.unique().cast(pl.String)
    elif dtype == pl.String:
        yield column


def is_in_memory(wanted: bytes, address: int, size: int) -> bool:
    return bool(_find_in_memory()(address, size, wanted, len(wanted)))


@cache
def _find_in_memory() -> Any:
    """Return the C library's `memmem`, which searches a buffer many times faster than Arrow does."""
    import ctypes

    kinds = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_size_t)
    return ctypes.CFUNCTYPE(ctypes.c_void_p, *kinds)(("memmem", ctypes.CDLL(None)))
