"""Convert values to JSON for display. Types may be lost, but numbers are never rounded."""

import dataclasses
import datetime
import decimal
import enum
import math
import os
import sys
import uuid
from collections import deque
from collections.abc import Mapping
from itertools import islice
from typing import Any

from barca.store.values import arrow, documents, packing, parquet
from barca.store.values.fault import ValueFault
from barca.store.values.libraries import execute, library_of, type_name

_PRINTED, _ALWAYS_PRINTED = 10_000, 20
_PRINTABLE_BITS = 14_000  # Python refuses to print an integer of over 4,300 digits


def sample(path: str | bytes, format: str, n: int) -> object:
    """Return the first `n` rows or entries of an artifact, or all of a scalar."""
    if format == "pickle":
        raise ValueFault("a pickle has no sample, since reading it runs code. Use `barca get` to load it.")
    if format == "parquet" and isinstance(path, str):
        with parquet.open_file(path) as file:
            names = arrow.shown(file.schema_arrow.names)
            batches = file.iter_batches(batch_size=max(n, 1), use_threads=False)
            rows = (row for batch in batches for row in _arrow_rows(batch.select(names)))
            return jsonable(list(islice(rows, min(n, file.metadata.num_rows))))
    value = packing.load(path, format, "polars")
    if format == "csv":
        return jsonable(value.head(n))
    if isinstance(value, dict):
        return dict(islice(value.items(), n))
    return value[:n] if isinstance(value, list) else value


def jsonable(value: object) -> object:
    """Convert any value to something that `json.dumps` can print."""
    return _plain(value, _Walk(math.inf))


def printable(value: object) -> object:
    """Like `jsonable`, but give only the type and the shape of large arrays and of large objects."""
    return _plain(value, _Walk(_PRINTED))


class _Walk:
    """The state of one conversion."""

    def __init__(self, limit: float) -> None:
        self.limit = self.numbers_left = limit
        self.parents: set[int] = set()


def _outline(value: Any, walk: _Walk) -> dict[str, object] | None:
    """Describe an array, unless it is tiny or the numbers printed so far leave room for it."""
    shape = getattr(value, "shape", None) if hasattr(type(value), "__array__") else None
    if not isinstance(shape, tuple) or library_of(value) or (size := math.prod(shape)) <= _ALWAYS_PRINTED:
        return None
    if size <= walk.numbers_left:
        walk.numbers_left -= size
        return None
    return {"type": type_name(value), "shape": list(shape), "dtype": str(getattr(value, "dtype", ""))}


def _plain(value: Any, walk: _Walk) -> object:
    if type(value) is float and not math.isfinite(value):  # JSON has no way to write these
        return None if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if type(value) is int and value.bit_length() > _PRINTABLE_BITS:
        return str(decimal.Decimal(value))
    if type(value) in documents.SCALARS:
        return value
    if id(value) in walk.parents:
        return "..."
    walk.parents.add(id(value))
    try:
        simpler = _outline(value, walk) or _simplify(value)
        if isinstance(simpler, dict):
            return _object(simpler, walk)
        if isinstance(simpler, list):
            return [_plain(item, walk) for item in simpler]
        if isinstance(simpler, str) and len(simpler) > walk.limit and not isinstance(value, str):
            return {"type": type_name(value)} | ({"bytes": len(value)} if isinstance(value, bytes) else {})
        return _plain(simpler, walk)
    finally:
        walk.parents.remove(id(value))


def _object(entries: dict[Any, Any], walk: _Walk) -> dict[str, object]:
    shown = {}
    for key, item in entries.items():
        name = key
        if type(key) is not str:
            name = str(_plain(key, walk))
            # 101 and "101" are two entries.
            while name in entries or name in shown:
                name += f" ({type(key).__name__})"
        shown[name] = _plain(item, walk)
    return shown


def _simplify(value: Any) -> Any:
    """Convert a value one step towards JSON: to a dict, a list or a simpler value."""
    if type(value) in (dict, list):
        return value
    if isinstance(value, enum.Enum):
        return value.value
    if (pandas := sys.modules.get("pandas")) and (value is pandas.NA or value is pandas.NaT):
        return None
    if pandas and isinstance(value, pandas.Period):
        return str(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal):
        return int(value) if value.as_tuple().exponent == 0 else format(value, "f")
    if isinstance(value, datetime.timedelta | uuid.UUID | os.PathLike):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=lambda item: (0, item) if type(item) in (int, float) else (1, repr(item)))
    if isinstance(value, list | tuple | deque | range):
        return list(value)
    if library_of(value):
        return _rows(execute(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return _simplify_other(value)


def _simplify_other(value: Any) -> Any:
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
        # `tolist` gives nanoseconds as bare integers, and a long double as itself.
        is_text = value.dtype.kind in "mM" or value.dtype.char in "gG"
        return (value.astype(str) if is_text else value).tolist()
    for base in (str, int, float):
        if isinstance(value, base):
            return base(value)
    if (pydantic := sys.modules.get("pydantic")) and isinstance(value, pydantic.BaseModel):
        return dict(value)
    if (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.Series):
        labels = value.index
        if labels.is_unique and (labels.name is not None or labels.dtype.kind != "i"):
            return dict(zip(labels.tolist(), value.tolist(), strict=True))
    if type(value).__module__.partition(".")[0] in ("pandas", "polars", "pyarrow"):
        for method in ("to_pylist", "to_list", "as_py"):
            if hasattr(value, method):
                return getattr(value, method)()
    return repr(value)


def _rows(table: Any) -> list[dict[Any, Any]]:
    library = library_of(table)
    if library == "pyarrow":
        return _arrow_rows(table)
    if library == "polars":
        names, columns = table.columns, list(map(_polars_cells, table))
    else:
        levels = [i for i, name in enumerate(table.index.names) if name is not None and name not in table]
        names = [*(table.index.names[i] for i in levels), *table.columns]
        columns = [table.index.get_level_values(i).tolist() for i in levels]
        columns += [cells.tolist() for _, cells in table.items()]
    return _records(names, columns)


def _polars_cells(column: Any) -> list[Any]:
    import polars as pl

    # Python's datetime stops at microseconds.
    if column.dtype == pl.Datetime and column.dtype.time_unit == "ns":
        column = column.dt.to_string("iso:strict")
    return list(column.to_list())


def _arrow_rows(table: Any) -> list[dict[Any, Any]]:
    columns = arrow.periods_as_text(table).columns
    return _records(table.column_names, [column.to_pylist() for column in columns])


def _records(names: list[Any], columns: list[list[Any]]) -> list[dict[Any, Any]]:
    unique: dict[Any, None] = {}
    for name in names:
        while name in unique:
            name = f"{name}_"
        unique[name] = None
    return [dict(zip(unique, row, strict=True)) for row in zip(*columns, strict=True)]
