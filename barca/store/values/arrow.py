"""Inspect and adjust Arrow tables, the form in which a table moves between libraries and processes.

A pandas index without a name of its own is stored in hidden columns. Only the pandas reader
sees them, as the index they were.
"""

import re
from collections.abc import Iterable
from typing import Any

HIDDEN = "__barca_index_"
# The schema metadata key that marks a table as a stored pandas frame.
NOTES = b"barca"

_PLAIN = re.compile(
    r"null|bool|u?int\d+|float|double|(large_)?(string|binary)|date32\[day\]|decimal128\(\d+, \d+\)"
    r"|timestamp\[(us|ns)\]|timestamp\[us, tz=[A-Za-z].*\]"
)
_LAYOUT = re.compile(r"\blarge_(?=string|binary|list)|(?<=string|binary)_view\b|(?<=list<)\w*: ")


def shown(names: Iterable[str]) -> list[str]:
    """Return the column names without those that hold a hidden pandas index."""
    return [name for name in names if not name.startswith(HIDDEN)]


def visible(table: Any) -> Any:
    """Return the table without its hidden index columns, as readers other than pandas see it."""
    if NOTES not in (table.schema.metadata or {}):
        return table
    return table.select(shown(table.column_names)).replace_schema_metadata(None)


def periods_as_text(table: Any) -> Any:
    """Replace each column of pandas periods, which Arrow holds as ordinals, by text such as `2026-01`."""
    import pyarrow as pa

    for position, field in enumerate(table.schema):
        if getattr(field.type, "extension_name", "") == "pandas.period":
            periods = field.type.to_pandas_dtype().__from_arrow__(table.column(position))
            text = pa.array(periods.strftime(None), pa.string(), from_pandas=True)
            table = table.set_column(position, field.name, text)
    return table


def with_int32_codes(table: Any) -> Any:
    """Give dictionary columns 32-bit signed codes, the only kind that every pyarrow handles throughout."""
    import pyarrow as pa

    for position, field in enumerate(table.schema):
        if pa.types.is_dictionary(kind := field.type):
            column = table.column(position).cast(pa.dictionary(pa.int32(), kind.value_type, kind.ordered))
            table = table.set_column(position, field.name, column)
    return table


def type_name(kind: Any) -> str:
    """Return Arrow's name for a type, without the parts that only describe its layout in memory."""
    return _LAYOUT.sub("", str(kind))


def are_plain_names(names: list[str]) -> bool:
    """Return whether DuckDB keeps these column names: none is empty and no two differ only in case."""
    return all(names) and len({name.lower() for name in names}) == len(names)


def is_plain(kind: Any) -> bool:
    """Return whether every library reads this type from parquet just as it converts it in memory."""
    import pyarrow as pa

    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return is_plain(kind.value_type)
    if pa.types.is_struct(kind):
        names = [field.name for field in kind]
        return bool(names) and are_plain_names(names) and all(is_plain(field.type) for field in kind)
    return _PLAIN.fullmatch(str(kind)) is not None


def compact(table: Any) -> Any:
    """Return an equal table, copying only the chunks that keep a much larger parent's buffers alive."""
    import pyarrow as pa

    if not table.num_columns:
        return table
    columns = [pa.chunked_array(map(_compact, column.chunks), column.type) for column in table.columns]
    return pa.Table.from_arrays(columns, schema=table.schema)


def _compact(chunk: Any) -> Any:
    import numpy as np
    import pyarrow as pa

    limit = (chunk.get_total_buffer_size() - 1024) * 0.8
    if limit <= 0:
        return chunk
    if chunk.type not in (pa.string_view(), pa.binary_view()):
        return chunk if chunk.nbytes >= limit else pa.concat_arrays([chunk])
    # `nbytes` counts all the text that views could point to. A view is 16 bytes and starts with
    # its length; up to 12 bytes of text live in the view itself.
    used = 16 * len(chunk)
    if used < limit:
        lengths = np.frombuffer(chunk.buffers()[1], np.int32, 4 * len(chunk), 16 * chunk.offset)[::4]
        used += int(lengths[lengths > 12].sum())
    return chunk if used >= limit else chunk.cast(pa.large_binary()).cast(pa.binary_view()).view(chunk.type)
