"""Read a node's artifacts as one relation, with columns for the partition key and each dimension."""

from collections.abc import Callable
from datetime import date
from decimal import Decimal
from itertools import chain, repeat
from typing import Any

import duckdb

from barca.planner.records import Artifact
from barca.store import artifacts, values
from barca.store.safe_pickle import NotPlain
from barca.store.sql.documents import tabulate, type_of
from barca.store.sql.session import Session
from barca.store.values import fanin
from barca.store.values.parts import FIX

KeyColumns = dict[str, list[Any]]
"""By column name, a value for each artifact."""
Unpickle = Callable[[list[Artifact]], list[str]]
"""Writes each pickled table as parquet, in a process that may import the project, and gives the paths."""


def relation_of(
    session: Session,
    root: str,
    parts: list[Artifact],
    labels: list[str] | None,
    keys: KeyColumns,
    unpickle: Unpickle,
) -> duckdb.DuckDBPyRelation:
    """Return a relation over a node's artifacts.

    Raises `Damaged` for a corrupt artifact, and `ValueFault` for results that make no table.
    """
    if not any(part.is_table for part in parts):
        return of_documents(session, [_document(root, part) for part in parts], labels, keys)
    sources = [artifacts.source(root, part) for part in parts]
    for part in parts:
        if part.is_pickled and not part.is_table:
            raise _unqueryable(part)
    pickles = [part for part in parts if part.format == "pickle"]
    converted = dict(zip([part.path for part in pickles], unpickle(pickles), strict=True)) if pickles else {}
    files = [
        (converted[part.path], "parquet") if part.path in converted else (source, part.format)
        for part, source in zip(parts, sources, strict=True)
    ]
    relation: duckdb.DuckDBPyRelation = (
        values.load(*files[0], "duckdb") if labels is None else _of_tables(parts, files, labels, keys)
    )
    return relation


def _of_tables(
    parts: list[Artifact], files: list[tuple[Any, str]], labels: list[str], keys: KeyColumns
) -> Any:
    """Return a relation over table partitions. Those with equal columns in the ledger are not opened."""
    shapes = [part.shape or {} for part in parts]
    filled = [row for row, shape in enumerate(shapes) if shape.get("rows") != 0] or [0]
    first = shapes[filled[0]].get("columns", [])
    alike = all(parts[row].format == "parquet" and shapes[row]["columns"] == first for row in filled)
    names = {
        c["name"].lower()
        for columns in ([first] if alike else [s.get("columns", []) for s in shapes])
        for c in columns
    }
    added = _added_columns(names, labels, keys)
    if alike:
        of_filled = {name: [cells[row] for row in filled] for name, cells in added.items()}
        if (relation := fanin.scan_duckdb([files[row][0] for row in filled], of_filled)) is not None:
            return relation
    try:
        return values.combine(files, added, "duckdb")
    except values.ValueFault as fault:
        raise values.ValueFault(str(fault).replace(FIX, "").strip(" .")) from None


def of_documents(
    session: Session, documents: list[Any], labels: list[str] | None, keys: KeyColumns
) -> duckdb.DuckDBPyRelation:
    """Return a relation over plain values, one for each of the `labels` if the node is partitioned."""
    columns, counts = tabulate(documents)
    if labels is not None:
        for name, cells in _added_columns({name.lower() for name in columns}, labels, keys).items():
            columns[name] = list(chain.from_iterable(map(repeat, cells, counts)))
    try:
        return session.rows({name: type_of(cells) for name, cells in columns.items()}, list(columns.values()))
    except (TypeError, ValueError, RecursionError) as error:
        raise values.ValueFault(f"its result does not fit in a table: {error}") from None


def _added_columns(names: set[str], labels: list[str], keys: KeyColumns) -> KeyColumns:
    """Return the key's label if any, and each dimension that is not among the columns `names`."""
    label = "partition"
    while label in names:
        label = "_" + label
    added: KeyColumns = {label: labels} if any(labels) else {}
    for name, cells in keys.items():
        if name.lower() not in {*names, *map(str.lower, added)}:
            added[name] = fanin.one_type(cells)
    return added


def _document(root: str, part: Artifact) -> Any:
    try:
        value = artifacts.read_outline(root, part)
    except NotPlain:
        raise _unqueryable(part) from None
    if part.is_pickled and not isinstance(value, dict | list | tuple | float | date | Decimal):
        raise _unqueryable(part)
    return value


def _class_of(part: Artifact) -> str:
    return str((part.shape or {}).get("type", "")).removeprefix("builtins.")


def _unqueryable(part: Artifact) -> values.ValueFault:
    what = "a set of files" if part.format == "files" else f"a pickled {_class_of(part)}"
    return values.ValueFault(f"its result is {what}, not a table or plain data")
