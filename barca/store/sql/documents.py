"""Turn plain values into a table: a dict is a row, a list is many rows, and anything else is one cell.

Types are chosen from every value, not from a sample. Text stays text, and where no type holds all
of a column's values exactly, the column is JSON.
"""

from datetime import date, datetime
from decimal import Decimal
from itertools import chain
from typing import Any

from barca.store.sql.session import distinct
from barca.store.values.arrow import are_plain_names
from barca.store.values.libraries import quoted

_MAX_COLUMNS = 1000
"""Dicts with more keys between them are lookups rather than records."""
_MAX_FIELDS = 100
_TYPES = {str: "VARCHAR", bool: "BOOLEAN", float: "DOUBLE", date: "DATE"}
_LISTS = {list, tuple, set, frozenset}


def tabulate(values: list[Any]) -> tuple[dict[str, list[Any]], list[int]]:
    """Return the values as columns, and how many rows each value gave."""
    lists = [value if type(value) in (list, tuple) else (value,) for value in values]
    rows, counts = list(chain.from_iterable(lists)), list(map(len, lists))
    if all(isinstance(row, dict) for row in rows):
        keys = list(dict.fromkeys(chain.from_iterable(rows)))
        if 0 < len(keys) <= _MAX_COLUMNS and all(type(key) is str for key in keys):
            columns = ([row.get(key) for row in rows] for key in keys)
            return dict(zip(distinct(keys), columns, strict=True)), counts
    return {"json": rows}, counts


def type_of(cells: list[Any]) -> str:
    """Return the DuckDB type that holds all of these cells exactly."""
    cells = [cell for cell in cells if cell is not None]
    kinds = set(map(type, cells)) or {str}
    if kinds == {int}:
        bits = max(max(cells), ~min(cells)).bit_length()
        return "BIGINT" if bits < 64 else "HUGEINT" if bits < 128 else "JSON"
    if kinds == {int, float}:
        return "DOUBLE" if all(type(cell) is float or abs(cell) <= 2**53 for cell in cells) else "JSON"
    if kinds <= {int, Decimal}:
        return _decimal_type(list(map(Decimal, cells)))
    if kinds == {datetime} and len(zoned := {cell.tzinfo is not None for cell in cells}) == 1:
        return "TIMESTAMPTZ" if zoned == {True} else "TIMESTAMP"
    if kinds <= _LISTS:
        return type_of(list(chain.from_iterable(cells))) + "[]"
    if kinds == {dict}:
        keys = list(dict.fromkeys(chain.from_iterable(cells)))
        if 0 < len(keys) <= _MAX_FIELDS and all(type(key) is str for key in keys) and are_plain_names(keys):
            fields = (f"{quoted(key)} {type_of([cell.get(key) for cell in cells])}" for key in keys)
            return f"STRUCT({', '.join(fields)})"
    return _TYPES.get(kinds.pop(), "JSON") if len(kinds) == 1 else "JSON"


def _decimal_type(cells: list[Decimal]) -> str:
    if not all(cell.is_finite() for cell in cells):
        return "JSON"
    scale = max(0, *(-int(cell.as_tuple().exponent) for cell in cells))
    return f"DECIMAL(38, {scale})" if max(0, *(c.adjusted() + 1 for c in cells)) + scale <= 38 else "JSON"
