"""Reduce tables and arrays to the plain data that `digests` compares.

Names, types, order, nulls and values count. Chunks, slices, string layouts, dictionary codes and
whatever bytes lie under a null do not. All NaNs are one value.
"""

import sys
from hashlib import sha256
from typing import Any

from barca.store.values import arrow, frames
from barca.store.values.libraries import execute


def content_of(value: Any) -> tuple[Any, ...] | None:
    """Return plain data that identifies a table, column or array, or None for any other value."""
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    if package == "numpy":
        numpy = sys.modules["numpy"]
        if kind is numpy.ndarray or isinstance(value, numpy.generic):
            return "numpy", kind.__name__, _array(numpy.asarray(value))
    elif package == "pandas":
        return _pandas(value)
    elif package == "polars":
        return _polars(execute(value))
    elif package in ("pyarrow", "duckdb", "_duckdb"):
        return _pyarrow(execute(value))
    return None


def _array(array: Any) -> tuple[Any, ...]:
    import numpy as np

    if array.dtype.names:
        return array.shape, [(name, _array(array[name])) for name in array.dtype.names]
    if array.dtype.kind in "OT":
        cells = array.tolist()
    elif array.dtype.char in "gG":  # Long doubles are padded with arbitrary bytes.
        cells = array.astype(str).tolist()
    else:
        if array.dtype.kind == "f" and (missing := np.isnan(array)).any():
            array = np.where(missing, np.nan, array).astype(array.dtype)
        cells = sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).hexdigest()
    return str(array.dtype), array.shape, cells


def _pandas(value: Any) -> tuple[Any, ...] | None:
    import pandas as pd

    if isinstance(value, pd.DataFrame):
        columns = [_pandas_cells(cells) for _, cells in value.items()]
        return "pandas frame", value.columns, value.index, columns, value.attrs
    if isinstance(value, pd.Series):
        return "pandas series", value.name, value.index, _pandas_cells(value), value.attrs
    if isinstance(value, pd.Index):
        levels = [_pandas_cells(value.get_level_values(level)) for level in range(value.nlevels)]
        freq = getattr(value, "freqstr", None)
        return "pandas index", list(value.names), levels, freq, *frames.unsorted_levels(value)
    return None


def _pandas_cells(cells: Any) -> tuple[Any, ...]:
    import numpy as np
    import pandas as pd

    dtype = cells.dtype
    if isinstance(dtype, np.dtype):
        return _array(cells.to_numpy())
    if isinstance(dtype, pd.CategoricalDtype):
        return "category", dtype.categories, dtype.ordered, _array(cells.array.codes)
    if isinstance(dtype, pd.DatetimeTZDtype):
        return str(dtype), _array(cells.array.tz_convert(None).to_numpy())
    if hasattr(cells.array, "__arrow_array__"):
        return str(dtype), _column(cells.array.__arrow_array__())
    return str(dtype), cells.tolist()


def _polars(value: Any) -> tuple[Any, ...] | None:
    import polars as pl

    if isinstance(value, pl.DataFrame):
        return "polars frame", value.height, value.get_columns()
    if not isinstance(value, pl.Series):
        return None
    dtype = str(value.dtype)
    # Arrow has neither type.
    is_polars_only = "Int128" in dtype or "Object" in dtype
    return (
        "polars series",
        value.name,
        dtype,
        value.to_list() if is_polars_only else _column(value.to_arrow()),
    )


def _pyarrow(value: Any) -> tuple[Any, ...] | None:
    import pyarrow as pa

    if isinstance(value, pa.Table | pa.RecordBatch):
        return type(value).__name__, len(value), value.column_names, value.columns, value.schema.metadata
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return "arrow column", arrow.type_name(value.type), _column(value)
    return None


def _column(column: Any) -> tuple[Any, ...]:
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc

    kind, is_a = column.type, pa.types
    if not len(column) or is_a.is_null(kind):
        return (len(column),)
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    if isinstance(kind, pa.BaseExtensionType):
        return _column(pa.chunked_array([chunk.storage for chunk in chunks]))
    if is_a.is_dictionary(kind):
        order = (
            _column(pa.chunked_array(chunks).unify_dictionaries().chunk(0).dictionary) if kind.ordered else ()
        )
        return order, _column(pa.chunked_array([chunk.dictionary_decode() for chunk in chunks]))
    is_text = arrow.type_name(kind) in ("string", "binary")
    if is_text:
        chunks = [chunk.cast(pa.large_binary()) for chunk in chunks]
    elif is_a.is_boolean(kind):
        chunks = [chunk.cast(pa.uint8()) for chunk in chunks]
    # Concatenating also moves the data to offset zero.
    array = pa.concat_arrays(chunks)
    nulls = _column(array.is_null()) if array.null_count else None
    cells: Any
    if is_a.is_struct(kind):
        cells = [_column(child) for child in array.flatten()]
    elif is_a.is_list(kind) or is_a.is_large_list(kind) or is_a.is_fixed_size_list(kind):
        cells = _column(pc.list_value_length(array).cast(pa.int64())), _column(array.flatten())
    elif is_a.is_nested(kind):
        cells = array.to_pylist()
    elif not len(array := array.drop_null() if array.null_count else array):
        cells = None
    elif is_text:
        offsets = np.frombuffer(array.buffers()[1], np.int64, len(array) + 1)
        cells = _array(offsets), sha256(memoryview(array.buffers()[2] or b"")[: offsets[-1]]).hexdigest()
    else:
        width = array.type.byte_width
        dtype = f"f{width}" if is_a.is_floating(kind) else f"V{width}"
        cells = _array(np.frombuffer(array.buffers()[1], dtype, len(array)))
    return nulls, cells
