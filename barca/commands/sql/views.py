"""What `barca sql` shows under each name: a node's current result, or one of Barca's own tables."""

from functools import partial
from typing import Any

import duckdb

from barca.commands.sql.results import Results, Shown
from barca.errors import InfraError, UsageError
from barca.planner.nodes import Sink
from barca.planner.records import Artifact
from barca.runtime.events import Observer
from barca.settings.sizes import human
from barca.store import artifacts
from barca.store.sql.results import relation_of
from barca.store.sql.session import Session
from barca.store.values import ValueFault
from barca.text.formats import count

TABLES = ("materializations", "nodes", "runs")
_RUNS = """* REPLACE (from_json(files, '["VARCHAR"]') AS files),
    CASE WHEN failed_node IS NOT NULL THEN {node: failed_node, error: error} END AS failure"""
_TEXT = "VARCHAR"
_NODE_COLUMNS = [
    ("", "", dict.fromkeys(("id", "name", "kind"), _TEXT)),
    ("", "", {"partitioned": "BOOLEAN", "inputs": "VARCHAR[]", "env": "VARCHAR[]"}),
    ("cache", "", dict.fromkeys(("state", "reason", "detail", "run_hash", "artifact"), _TEXT)),
    ("", "", {"local": "BOOLEAN"}),
    ("partitions", "partitions_", dict.fromkeys(("total", "cached", "missing"), "BIGINT")),
    ("last_materialization", "last_", {"status": _TEXT, "created_at": _TEXT, "elapsed_seconds": "DOUBLE"}),
    ("last_materialization", "last_", dict.fromkeys(("run_hash", "artifact", "format"), _TEXT)),
    ("last_materialization", "last_", {"size_bytes": "BIGINT", "content_hash": _TEXT, "error": _TEXT}),
]
"""The columns of `barca.nodes`: a part of `StatusEntry`, its columns' prefix, and its fields' SQL types."""


class Views:
    def __init__(self, results: Results, session: Session, observer: Observer) -> None:
        self._results, self._session, self._observer = results, session, observer
        self.names, self.with_results = results.names, results.with_results
        self.read: list[str] = []

    def table(self, name: str) -> duckdb.DuckDBPyRelation:
        if name != "nodes":
            rows = self._results.history("runs" if name == "runs" else "materializations")
            relation = self._session.read_json(
                rows.columns, list(rows.columns), rows.lines.encode(), "newline_delimited"
            )
            return relation.project(_RUNS) if name == "runs" else relation
        nodes, types, cells = self._results.status(), {}, []
        for part, prefix, fields in _NODE_COLUMNS:
            parts = [getattr(node, part) if part else node for node in nodes]
            for field, sql_type in fields.items():
                types[prefix + field] = sql_type
                cells.append([each and getattr(each, field) for each in parts])
        return self._session.rows(types, cells)

    def view(self, name: str) -> duckdb.DuckDBPyRelation:
        shown = self._results.shown(name)
        try:
            relation = self._relation(name, shown)
        except ValueFault as fault:
            raise UsageError(
                f"'{name}' cannot be queried: {fault}",
                "Return a table or a list of dicts, or look at it with "
                f"`barca get {self.names[name][1]} -o value`.",
            ) from None
        if shown.staleness:
            self._observer.note(f"{shown.staleness}. {shown.how_to_make}")
        self.read.append(shown.node)
        return relation

    def _relation(self, name: str, shown: Shown) -> duckdb.DuckDBPyRelation:
        root = self._results.settings.root
        relation = partial(relation_of, self._session, root, shown.artifacts, shown.labels, self._unpickle)
        try:
            return relation()
        except artifacts.Damaged:
            self._fetch(name, shown)
            return relation()

    def _fetch(self, name: str, shown: Shown) -> None:
        settings = self._results.settings
        absent = [artifact for artifact in shown.artifacts if not artifacts.intact(settings.root, artifact)]
        if lost := self._results.fetch(shown, absent):
            where = "here and in the remote store" if settings.remote else "or was evicted"
            raise (InfraError if settings.remote else UsageError)(
                f"a result of '{name}' is missing or damaged, {where}: {lost[0].path}", shown.how_to_make
            )
        size = human(sum(artifact.size for artifact in absent))
        self._observer.note(f"fetched {count(len(absent), 'remote artifact')} ({size})")

    def _unpickle(self, pickles: list[Artifact]) -> list[str]:
        from barca.runtime.probe import Unanswered
        from barca.store.sinks.rendering import Order

        orders = [Order(Sink("", "", "parquet"), (), each, self._session.scratch()) for each in pickles]
        try:
            rendered: list[Any] = self._results.project.ask("rendered", self._results.settings.root, orders)
        except Unanswered as error:
            rendered = [str(error)]
        for failure in (each for each in rendered if isinstance(each, str)):
            raise ValueFault(failure.partition(". Annotate")[0])
        return [order.staging for order in orders]
