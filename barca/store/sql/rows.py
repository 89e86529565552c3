"""Fetch a query's rows as plain values. What Python would round, such as nanoseconds, comes as text."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

import duckdb

from barca.store.sql.session import distinct
from barca.store.values.libraries import quoted

_COUNTED_BY_FETCHING = 10_000
"""Up to this many rows past the limit are fetched to be counted, which saves running the query twice."""
_EXACT = re.compile(r"u?(tiny|small|big|huge)int|u?integer|boolean|double|decimal|varchar")
_NUMBERS = {"float": float, "bignum": Decimal, "varint": Decimal}
_WHOLE_HOURS = re.compile(r"(?<=:\d\d)(\.\d+)?[+-]\d\d$")


class QueryRows(NamedTuple):
    columns: list[str]
    rows: list[list[Any]]
    total: int


def fetch_rows(relation: duckdb.DuckDBPyRelation, limit: int | None) -> QueryRows:
    """Run a query and return its first `limit` rows, with the number of all its rows."""
    casts, finishes = zip(*map(_conversion, relation.types), strict=True)
    plain = relation.project(", ".join(f"#{position}::{cast}" for position, cast in enumerate(casts, 1)))
    most = None if limit is None else min(limit + _COUNTED_BY_FETCHING, 2**62)
    rows = (plain if most is None else plain.limit(most)).fetchall()
    total = len(rows) if len(rows) != most else relation.aggregate("count(*)").fetchall()[0][0]
    shown = [[_apply(f, cell) for f, cell in zip(finishes, row, strict=True)] for row in rows[:limit]]
    return QueryRows(distinct(relation.columns), shown, total)


def _conversion(kind: Any) -> tuple[str, Callable[[Any], Any] | None]:
    """Return the SQL type to fetch a value as, and the function to apply to it afterwards."""
    if kind.id in ("list", "array"):
        cast, finish = _conversion(kind.children[0][1])
        return f"{cast}[]", lambda items: [_apply(finish, item) for item in items]
    if kind.id == "map":
        cast, finish = _conversion(kind.children[1][1])
        return f"MAP(VARCHAR, {cast})", lambda pairs: {k: _apply(finish, v) for k, v in pairs.items()}
    if kind.id == "tuple" or (kind.id == "struct" and not kind.children[0][0]):  # in DuckDB 1, no names
        casts, finishes = zip(*[_conversion(child) for _, child in kind.children], strict=True)
        fields = ", ".join(f"f{position} {cast}" for position, cast in enumerate(casts))
        return f"STRUCT({fields})", lambda cells: list(map(_apply, finishes, cells.values()))
    if kind.id == "struct":
        conversions = {name: _conversion(child) for name, child in kind.children}
        fields = ", ".join(f"{quoted(name)} {cast}" for name, (cast, _) in conversions.items())
        return f"STRUCT({fields})", lambda cells: {k: _apply(conversions[k][1], v) for k, v in cells.items()}
    if str(kind) == "JSON" or kind.id == "variant":
        return "JSON", lambda text: json.loads(text, parse_float=Decimal)
    if kind.id == "blob":
        return "BLOB", bytes.hex
    if _EXACT.fullmatch(kind.id):
        return str(kind), None
    return "VARCHAR", _iso if kind.id.startswith("time") else _NUMBERS.get(kind.id)


def _apply(finish: Callable[[Any], Any] | None, cell: Any) -> Any:
    return cell if cell is None or finish is None else finish(cell)


def _iso(text: str) -> str:
    return text if "(BC)" in text else _WHOLE_HOURS.sub(r"\g<0>:00", text.replace(" ", "T"))
