"""Comparing two tables in DuckDB. One query counts and samples the differences, at any size."""

import re
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from barca.errors import UsageError, join_truncated, suggest
from barca.store.values.libraries import quoted

if TYPE_CHECKING:  # a server needs only the reports' types
    from duckdb import DuckDBPyConnection, DuckDBPyRelation

Row = dict[str, Any]
_NUMBER = re.compile(r"\w*INT(EGER)?|DOUBLE|FLOAT|DECIMAL\([\d, ]+\)")


class SchemaDiff(Struct):
    """The columns that differ, with their types."""

    added: dict[str, str]
    removed: dict[str, str]
    changed: dict[str, tuple[str, str]]


class RowCounts(Struct):
    added: int = 0
    removed: int = 0
    changed: int = 0


class RowSamples(Struct):
    """The first rows of each kind. A changed row has its key, and `before` and `after` of what differs."""

    added: list[Row] = []
    removed: list[Row] = []
    changed: list[Row] = []


def compare_schemas(before: "DuckDBPyRelation", after: "DuckDBPyRelation") -> SchemaDiff:
    old, new = _types(before), _types(after)
    return SchemaDiff(
        {name: kind for name, kind in new.items() if name not in old},
        {name: kind for name, kind in old.items() if name not in new},
        {name: (old[name], kind) for name, kind in new.items() if old.get(name, kind) != kind},
    )


def compare_rows(
    connection: "DuckDBPyConnection",
    before: "DuckDBPyRelation",
    after: "DuckDBPyRelation",
    key: list[str],
    samples: int,
) -> tuple[RowCounts, RowSamples]:
    """Compare the columns that both tables have. With no `key`, no row counts as changed."""
    from barca.store.sql.rows import fetch_rows

    old, new = _types(before), _types(after)
    shared = [name for name in new if name in old]
    for name in (name for name in key if name not in shared):
        raise UsageError(
            f"--key names `{name}`, which is not a column of both results",
            f"They share: {join_truncated(shared)}.{suggest(name, shared)}",
        )
    # Columns go by position, so that no name of the user's can clash with one that is added here.
    cells = [
        f"{_comparable(quoted(name), [(before, old[name]), (after, new[name])])} AS c{at}"
        for at, name in enumerate(shared)
    ]
    before.project(", ".join([*cells, "-1 AS side"])).create_view("before")
    after.project(", ".join([*cells, "1 AS side"])).create_view("after")
    columns = [f"c{at}" for at in range(len(shared))]
    query = (
        _by_key(columns, [columns[shared.index(name)] for name in key], max(samples, 1))
        if key
        else _by_content(columns or ["1 AS c0"], max(samples, 1))
    )
    connection.execute("SET preserve_insertion_order = false")
    ((repeats, *found),) = fetch_rows(connection.sql(query), None).rows
    if repeats:
        raise UsageError(
            f"the rows are not unique by {', '.join(key)}", "Add columns to --key, or leave --key out."
        )

    def named(row: Row) -> Row:
        return dict(zip(shared, row.values(), strict=False))

    added, removed, changed = ((rows or [])[:samples] for rows in found[3:])
    pairs = [(named(each["before"]), named(each["after"])) for each in changed]
    return RowCounts(*(each or 0 for each in found[:3])), RowSamples(
        list(map(named, added)), list(map(named, removed)), [_changed_row(key, *pair) for pair in pairs]
    )


def _by_key(columns: list[str], key: list[str], samples: int) -> str:
    """Return the query for whether keys repeat, the three counts and the three lists of samples."""

    def row(side: str, names: list[str]) -> str:
        return f"struct_pack({', '.join(f'{name} := {side}.{name}' for name in names)})"

    differs = " OR ".join(f"b.{c} IS DISTINCT FROM a.{c}" for c in columns if c not in key) or "false"
    conditions = ["b.side IS NULL", "a.side IS NULL", f"a.side + b.side = 0 AND ({differs})"]
    sampled = [
        row("a", columns),
        row("b", columns),
        f"{{before: {row('b', columns)}, after: {row('a', columns)}}}",
    ]
    aggregates = [f"count(*) FILTER ({each})" for each in conditions] + [
        f"arg_min({value}, {row(side, key)}, {samples}) FILTER ({condition})"
        for value, side, condition in zip(sampled, "aba", conditions, strict=True)
    ]
    # A repeated key that the other table has too makes the join repeat that table's row.
    repeats = (
        "count(a.side) <> (SELECT count(*) FROM after) OR count(b.side) <> (SELECT count(*) FROM before)"
    )
    joined = " AND ".join(f"b.{name} IS NOT DISTINCT FROM a.{name}" for name in key)
    return f"SELECT {repeats}, {', '.join(aggregates)} FROM before b FULL JOIN after a ON {joined}"


def _by_content(columns: list[str], samples: int) -> str:
    """Return a query of the same form as `_by_key`, which counts how often each whole row occurs."""
    row = f"struct_pack({', '.join(each.rpartition(' ')[2] for each in columns)})"
    return (
        f"SELECT false, sum(n) FILTER (n > 0), sum(-n) FILTER (n < 0), 0, "
        f"min({row}, {samples}) FILTER (n > 0), min({row}, {samples}) FILTER (n < 0), NULL::INTEGER[] "
        f"FROM (SELECT {', '.join(columns)}, sum(side)::BIGINT AS n FROM (FROM before UNION ALL FROM after) "
        "GROUP BY ALL HAVING n <> 0)"
    )


def _changed_row(key: list[str], before: Row, after: Row) -> Row:
    names = [name for name in after if repr(before[name]) != repr(after[name])]
    return {
        "key": {name: after[name] for name in key},
        "before": {name: before[name] for name in names},
        "after": {name: after[name] for name in names},
    }


def _types(relation: "DuckDBPyRelation") -> dict[str, str]:
    return dict(zip(relation.columns, map(str, relation.types), strict=True))


def _comparable(column: str, sides: list[tuple["DuckDBPyRelation", str]]) -> str:
    """Return the expression by which a column is compared, given each table and the column's type in it.

    If the type has changed, numbers stay numbers, unless a DOUBLE would round an integer. All else is text.
    """
    kinds = {kind for _, kind in sides}
    if len(kinds) == 1:
        return column
    if not all(map(_NUMBER.fullmatch, kinds)):
        return f"{column}::VARCHAR"
    if kinds.isdisjoint(("FLOAT", "DOUBLE")):
        return column
    exact = [table for table, kind in sides if kind not in ("FLOAT", "DOUBLE")]
    if not any(table.filter(f"abs({column}::DOUBLE) >= {2**53}").limit(1).fetchall() for table in exact):
        return f"{column}::DOUBLE"
    whole = f"CASE WHEN {column} = trunc({column}) THEN TRY_CAST({column} AS HUGEINT) END"
    return f"coalesce(({whole})::VARCHAR, {column}::VARCHAR)"
