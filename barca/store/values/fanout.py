"""Split the one table that a batch step returns into a table per partition key.

Rows are matched to keys by their text, since a key often comes back from a database in another
type. No row is ever dropped, and a key's table does not depend on which keys shared its batch.
"""

from collections.abc import Iterable
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

from barca.store.values.fault import ValueFault
from barca.store.values.libraries import execute, library_of, type_name


def split(table: Any, dimensions: list[str], keys: list[tuple[Any, ...]]) -> list[Any]:
    """Return one eager table per partition key, in the order of `keys`."""
    table = execute(table)
    library = library_of(table)
    if library is None:
        raise ValueFault(f"a {type_name(table)} cannot be split by key. Return a table.")
    names = table.column_names if library == "pyarrow" else list(table.columns)
    if library == "pandas":
        names += table.index.names
    for dimension in dimensions:
        if dimension not in names:
            raise ValueFault(f"the table has no column `{dimension}`. Add it, holding each row's key.")
    positions = {_text(key): position for position, key in enumerate(keys)}
    if len(positions) < len(keys):
        raise ValueFault("two partition keys of this batch are equal as text. Give all keys one type.")

    rows: list[list[int]] = [[] for _ in keys]
    columns = [_cells(table, library, dimension) for dimension in dimensions]
    texts = [_as_keys(cells, {key[n] for key in positions}) for n, cells in enumerate(columns)]
    for row, text in enumerate(zip(*texts, strict=True)):
        if (position := positions.get(text)) is None:
            key = ", ".join(f"{name}={cells[row]!r}" for name, cells in zip(dimensions, columns, strict=True))
            raise ValueFault(f"a row has {key}, which is not a key of this batch. Filter by the keys given.")
        rows[position].append(row)
    return _gather(table, library, rows)


def _text(cells: Iterable[Any]) -> tuple[str | None, ...]:
    return tuple([None if cell is None else str(cell) for cell in cells])


def _as_keys(cells: list[Any], keys: set[str | None]) -> tuple[str | None, ...]:
    """Return each cell's text, in the form of the partition key that it stands for."""
    texts = _text(cells)
    if keys.issuperset(texts):
        return texts
    replaced = {
        text: next((other for other in _other_forms(cell) if other in keys), text)
        for text, cell in dict(zip(texts, cells, strict=True)).items()
        if text not in keys
    }
    return tuple([replaced.get(text, text) for text in texts])


def _other_forms(cell: Any) -> Iterable[str]:
    """Yield other ways to write this value: pandas makes a date a midnight, and an integer a float."""
    if not isinstance(cell, date | float | Decimal) or cell != cell:
        return
    if isinstance(cell, datetime):
        if cell.second or cell.microsecond or getattr(cell, "nanosecond", 0):
            return
        minute = cell.isoformat(timespec="minutes")
        yield from (minute, minute.removesuffix("+00:00"))
        cell = cell.date() if cell.time() == time() else None
    if isinstance(cell, date):
        yield str(cell)
        if cell.day == 1:
            yield str(cell)[:7]
    elif isinstance(cell, float | Decimal) and abs(float(cell)) < 2**53 and cell == int(cell):
        yield str(int(cell))


def _cells(table: Any, library: str, name: str) -> list[Any]:
    if library == "pyarrow":
        return list(table[name].to_pylist())
    return list((table[name] if name in table.columns else table.index.get_level_values(name)).to_list())


def _gather(table: Any, library: str, rows: list[list[int]]) -> list[Any]:
    """Return a table for each list of rows. Reordering once and slicing avoids a scan per key."""
    import numpy as np

    order = np.array([row for group in rows for row in group], np.int64)
    ends = np.cumsum([len(group) for group in rows]).tolist()
    spans = [(end - len(group), end) for group, end in zip(rows, ends, strict=True)]
    if library == "pandas":
        ordered = table.take(order)
        parts = [ordered.iloc[start:end] for start, end in spans]
        is_row_number = table.index.names == [None] and table.index.dtype.kind == "i"
        return [part.reset_index(drop=True) for part in parts] if is_row_number else parts
    ordered = table[order] if library == "polars" else table.take(order)
    return [ordered.slice(start, end - start) for start, end in spans]
