"""Convert between pandas frames and Arrow tables.

pyarrow's conversion changes some frames silently, so a frame counts as held by Arrow only after
it has been converted back and compared, cell types included. A named index becomes leading
columns. Integers never pass through floats, and nested cells are Python lists and dicts.
"""

import json
import warnings
from typing import Any

from barca.store.values import arrow, documents
from barca.store.values.fault import ValueFault

_MAX_UNSORTED = 100_000
"""The order of a longer level is too large for a parquet footer, so its frame is pickled."""


def exact_table(frame: Any) -> Any | None:
    """Return an Arrow table from which `to_pandas` rebuilds the frame exactly, or None."""
    import pandas as pd

    if type(frame) is not pd.DataFrame or isinstance(documents.encode(frame.attrs), str):
        return None
    if any(str(label).startswith(arrow.HIDDEN) for label in (*frame.columns, *frame.index.names)):
        return None
    try:
        # Arrow would share the frame's memory, which its maker can still write to.
        table = _to_arrow(frame.copy())
        return table if _same_frame(frame, to_pandas(table)) else None
    except Exception:  # Cells are arbitrary objects, and any refusal means the same thing.
        return None


def lossless_table(frame: Any) -> Any:
    """Return the frame's cells as an Arrow table for another library. pandas' own types may be lost."""
    import pandas as pd

    fix = "Annotate the parameter as a pandas DataFrame, or give each column one type and its own name."
    plain = pd.DataFrame(frame).copy()
    plain.attrs = {}
    plain.columns = [str(label) for label in frame.columns]
    if _is_unnamed(plain.index):
        plain = plain.reset_index(drop=True)
    try:
        table = arrow.visible(_to_arrow(plain))
    except Exception as error:  # As above.
        raise ValueFault(f"this pandas frame does not convert to Arrow: {error}. {fix}") from error
    for name, cells in plain.items():
        if cells.dtype == object:
            for cell, stored in zip(cells, table[name].to_pylist(), strict=True):
                if _normalized(cell) != _normalized(stored):
                    raise ValueFault(f"column `{name}` holds {cell!r}, which would become {stored!r}. {fix}")
    return table


def to_pandas(table: Any) -> Any:
    """Return a writable frame that shares nothing mutable with the table."""
    import pandas as pd
    import pyarrow as pa

    if arrow.NOTES in (table.schema.metadata or {}):
        return _restore(table)
    columns = {}
    for position, column in enumerate(arrow.with_int32_codes(table).columns):
        if pa.types.is_nested(column.type):
            columns[position] = _objects(column)
        elif pa.types.is_integer(column.type) and column.null_count:
            nullable = pd.api.types.pandas_dtype(str(column.type).replace("ui", "UI").replace("int", "Int"))
            columns[position] = column.to_pandas(types_mapper={column.type: nullable}.get)
        else:
            columns[position] = column.to_pandas()
    frame = pd.DataFrame(columns, index=pd.RangeIndex(table.num_rows), copy=True)
    frame.columns = table.column_names
    return frame


def stored_index(hidden: Any) -> Any:
    """Return the index that a stored frame's hidden columns hold."""
    seconds = json.loads(hidden.schema.metadata[arrow.NOTES])["seconds"]
    return _in_seconds(hidden, seconds).to_pandas(use_threads=False).index


def stored_range(metadata: dict[bytes, bytes] | None) -> Any | None:
    """Return a stored frame's unnamed range index, or None if it has none or it is the default one."""
    import pandas as pd

    if not metadata or arrow.NOTES not in metadata:
        return None
    level = json.loads(metadata[b"pandas"])["index_columns"][0]
    if isinstance(level, dict) and (level["start"], level["step"]) != (0, 1):
        return pd.RangeIndex(level["start"], level["stop"], level["step"])
    return None


def hidden_index(frame: Any) -> Any | None:
    """Return the levels of a frame's index that `lossless_table` leaves out, or None."""
    index = frame.index
    shown = [i for i, name in enumerate(index.names) if name is not None and name not in frame.columns]
    return index.droplevel(shown) if len(shown) < index.nlevels else None


def joined_index(indexes: list[Any | None], lengths: list[int]) -> Any:
    """Return the index of concatenated frames. If each has default row numbers, so does the result."""
    import pandas as pd

    pairs = [(index, length) for index, length in zip(indexes, lengths, strict=True) if length]
    given = ((index, pd.RangeIndex(length)) for index, length in pairs if index is not None)
    if all(index.name is None and index.dtype.kind == "i" and index.equals(rows) for index, rows in given):
        return pd.RangeIndex(sum(lengths))
    first, *others = (pd.RangeIndex(length) if index is None else index for index, length in pairs)
    return first.append(others)


def _to_arrow(frame: Any) -> Any:
    import pandas as pd
    import pyarrow as pa

    index, notes = frame.index, dict[str, Any]()
    if frame.attrs:
        notes["attrs"] = frame.attrs
    is_range = isinstance(index, pd.RangeIndex)
    if is_range and index.name is not None:
        notes["range"] = [index.start, index.stop, index.step]
    if isinstance(labels := frame.columns, pd.RangeIndex):
        notes["column_range"] = [labels.start, labels.stop, labels.step]
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) and index.freq is not None:
        notes["freq"] = index.freqstr
    for axis in ("index", "columns"):
        orders = unsorted_levels(getattr(frame, axis))
        if orders and all(len(rows) <= _MAX_UNSORTED for _, rows in orders):
            notes.setdefault("level_orders", {})[axis] = orders
    with warnings.catch_warnings():
        # What pyarrow warns of is found by comparing, and then the frame is not stored this way.
        warnings.simplefilter("ignore")
        keep = None if is_range and index.name is None else True
        table = pa.Table.from_pandas(frame, preserve_index=keep, nthreads=1)

    layout, names, width = table.schema.pandas_metadata, table.column_names, frame.shape[1]
    for level, position in enumerate(range(width, len(names))):
        if names[position] != index.names[level] and names[position].startswith("__index_level_"):
            names[position] = f"{arrow.HIDDEN}{level}__"
            layout["index_columns"][level] = layout["columns"][position]["field_name"] = names[position]
    dtypes = list(frame.dtypes)
    notes["objects"] = {names[i]: i for i, dtype in enumerate(dtypes) if dtype == "object"}
    if nans := [name for name, i in notes["objects"].items() if _has_nan(frame.iloc[:, i], table.column(i))]:
        notes["nans"] = nans
    notes["seconds"] = []
    columns = table.columns
    for position, column in enumerate(columns):
        # Parquet has no unit coarser than milliseconds.
        if pa.types.is_timestamp(column.type) and column.type.unit == "s":
            notes["seconds"].append(names[position])
            columns[position] = column.cast(pa.timestamp("ms", column.type.tz))
        # Parquet gives categories back with 32-bit offsets.
        if pa.types.is_dictionary(kind := column.type) and kind.value_type == pa.large_string():
            columns[position] = column.cast(pa.dictionary(kind.index_type, pa.string(), kind.ordered))
    order = [*range(width, len(names)), *range(width)]
    metadata = {b"pandas": json.dumps(layout), arrow.NOTES: json.dumps(notes)}
    return pa.Table.from_arrays([columns[i] for i in order], [names[i] for i in order], metadata=metadata)


def _restore(table: Any) -> Any:
    import numpy as np
    import pandas as pd
    import pyarrow as pa

    notes = json.loads(table.schema.metadata[arrow.NOTES])
    table = _in_seconds(table, notes["seconds"])
    nans = notes.get("nans", ())
    objects = {position: _objects(table[name], name in nans) for name, position in notes["objects"].items()}
    for name in notes["objects"]:
        table = table.set_column(table.column_names.index(name), name, pa.nulls(table.num_rows))
    frame = table.to_pandas(use_threads=False)
    # Arrow has copied numpy's types, and text cannot change. Others may be read-only views of its memory.
    if not all(isinstance(dtype, np.dtype | pd.StringDtype) for dtype in frame.dtypes):
        frame = frame.copy()
    for position, cells in objects.items():
        frame.isetitem(position, cells.set_axis(frame.index))
    if "attrs" in notes:
        frame.attrs = notes["attrs"]
    if "range" in notes:
        frame.index = pd.RangeIndex(*notes["range"], name=frame.index.name)
    if "column_range" in notes:
        frame.columns = pd.RangeIndex(*notes["column_range"], name=frame.columns.name)
    if "freq" in notes:
        frame.index = type(frame.index)(frame.index, freq=notes["freq"])
    for axis, orders in notes.get("level_orders", {}).items():
        setattr(frame, axis, _reorder_levels(getattr(frame, axis), orders))
    return frame


def unsorted_levels(index: Any) -> list[tuple[int, list[int]]]:
    """Return, for each unsorted level of a MultiIndex, the first row with each of its values, in order.

    Arrow gives levels back sorted, and `unstack` puts its columns in their order.
    """
    import numpy as np

    found = []
    for position, level in enumerate(getattr(index, "levels", ())):
        if not level.is_monotonic_increasing:
            codes, rows = np.unique(index.codes[position], return_index=True)
            if not level.take(codes[codes >= 0]).is_monotonic_increasing:
                found.append((position, rows[codes >= 0].tolist()))
    return found


def _reorder_levels(index: Any, orders: list[tuple[int, list[int]]]) -> Any:
    import numpy as np
    import pandas as pd

    levels, codes = list(index.levels), list(index.codes)
    for position, rows in orders:
        old = codes[position][rows]
        new = np.full(len(levels[position]) + 1, -1)  # the last is for code -1, a missing value
        new[old] = np.arange(len(old))
        levels[position], codes[position] = levels[position].take(old), new[codes[position]]
    return pd.MultiIndex(levels, codes, names=index.names)


def _in_seconds(table: Any, names: list[str]) -> Any:
    import pyarrow as pa

    for position, field in enumerate(table.schema):
        if field.name in names:
            column = table.column(position).cast(pa.timestamp("s", field.type.tz))
            table = table.set_column(position, field.name, column)
    return table


def _has_nan(cells: Any, column: Any) -> bool:
    """Return whether an object column marks its first missing cell as NaN, as text does in pandas 2."""
    return bool(column.null_count) and type(cells.iloc[cells.isna().argmax()]) is float


def _objects(column: Any, null_is_nan: bool = False) -> Any:
    """Return an Arrow column as a Series of Python objects."""
    import numpy as np
    import pandas as pd

    if arrow.type_name(column.type) == "string":
        cells = column.cast("large_string").to_numpy()  # many times faster than `to_pylist`
    else:
        cells = np.fromiter(column.to_pylist(), object, len(column))
    if null_is_nan:
        cells = np.where(column.is_null().to_numpy(), np.nan, cells)
    return pd.Series(cells, dtype=object)


def _is_unnamed(index: Any) -> bool:
    return all(name is None for name in index.names)


def _same_frame(one: Any, other: Any) -> bool:
    return (
        one.flags == other.flags
        and repr(one.attrs) == repr(other.attrs)
        and _same_index(one.index, other.index)
        and _same_index(one.columns, other.columns)
        and all(_same_cells(a, b) for (_, a), (_, b) in zip(one.items(), other.items(), strict=True))
    )


def _same_index(one: Any, other: Any) -> bool:
    if type(one) is not type(other) or repr(one.names) != repr(other.names):
        return False
    if unsorted_levels(one) != unsorted_levels(other):
        return False
    return getattr(one, "freq", None) == getattr(other, "freq", None) and all(
        _same_cells(one.get_level_values(level), other.get_level_values(level))
        for level in range(one.nlevels)
    )


def _same_cells(one: Any, other: Any) -> bool:
    """Compare two Series or two flat indexes, by position."""
    import pandas as pd

    # Time zones and string dtypes can compare equal and still differ.
    if one.dtype != other.dtype or repr(one.dtype) != repr(other.dtype):
        return False
    if one.dtype == object:
        cells, others = one.to_numpy(), other.to_numpy()
        if list(map(type, cells)) != list(map(type, others)):
            return False
        # Equal strings are the same, but equal numbers and dates can differ in sign, scale or zone.
        is_text = set(map(type, cells)) <= {str, type(None)}
        return list(cells) == list(others) if is_text else list(map(repr, cells)) == list(map(repr, others))
    if isinstance(one.dtype, pd.CategoricalDtype) and not _same_index(
        one.dtype.categories, other.dtype.categories
    ):
        return False
    return bool(one.equals(other) if isinstance(one, pd.Index) else one.array.equals(other.array))


def _normalized(cell: Any) -> Any:
    """Return a cell without the differences that only reflect a library's choice of container."""
    import numpy as np
    import pandas as pd

    if isinstance(cell, np.ndarray | list | tuple):
        return [_normalized(item) for item in cell]
    if isinstance(cell, dict):
        return {key: _normalized(item) for key, item in cell.items()}
    return None if pd.isna(cell) is True else cell
