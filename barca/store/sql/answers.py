"""A query's rows as plain values. What Python's types would round, such as nanoseconds, comes as text."""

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


class Answer(NamedTuple):
    columns: list[str]
    rows: list[list[Any]]
    total: int


def answer_of(relation: duckdb.DuckDBPyRelation, limit: int | None) -> Answer:
    casts, finishes = zip(*map(_route, relation.types), strict=True)
    plain = relation.project(", ".join(f"#{position}::{cast}" for position, cast in enumerate(casts, 1)))
    most = None if limit is None else min(limit + _COUNTED_BY_FETCHING, 2**62)
    rows = (plain if most is None else plain.limit(most)).fetchall()
    total = len(rows) if len(rows) != most else relation.aggregate("count(*)").fetchall()[0][0]
    shown = [[_finished(f, cell) for f, cell in zip(finishes, row, strict=True)] for row in rows[:limit]]
    return Answer(distinct(relation.columns), shown, total)


def _route(kind: Any) -> tuple[str, Callable[[Any], Any] | None]:
    """The type to fetch a value as, and what is then left to do to it."""
    if kind.id in ("list", "array"):
        cast, finish = _route(kind.children[0][1])
        return f"{cast}[]", lambda items: [_finished(finish, item) for item in items]
    if kind.id == "map":
        cast, finish = _route(kind.children[1][1])
        return f"MAP(VARCHAR, {cast})", lambda pairs: {k: _finished(finish, v) for k, v in pairs.items()}
    if kind.id == "tuple" or (kind.id == "struct" and not kind.children[0][0]):  # in DuckDB 1, no names
        casts, finishes = zip(*[_route(child) for _, child in kind.children], strict=True)
        fields = ", ".join(f"f{position} {cast}" for position, cast in enumerate(casts))
        return f"STRUCT({fields})", lambda cells: list(map(_finished, finishes, cells.values()))
    if kind.id == "struct":
        routes = {name: _route(child) for name, child in kind.children}
        fields = ", ".join(f"{quoted(name)} {cast}" for name, (cast, _) in routes.items())
        return f"STRUCT({fields})", lambda cells: {k: _finished(routes[k][1], v) for k, v in cells.items()}
    if str(kind) == "JSON" or kind.id == "variant":
        return "JSON", lambda text: json.loads(text, parse_float=Decimal)
    if kind.id == "blob":
        return "BLOB", bytes.hex
    if _EXACT.fullmatch(kind.id):
        return str(kind), None
    return "VARCHAR", _iso if kind.id.startswith("time") else _NUMBERS.get(kind.id)


def _finished(finish: Callable[[Any], Any] | None, cell: Any) -> Any:
    return cell if cell is None or finish is None else finish(cell)


def _iso(text: str) -> str:
    return text if "(BC)" in text else _WHOLE_HOURS.sub(r"\g<0>:00", text.replace(" ", "T"))
