"""What `barca sql` shows under each name: a node's current result, or one of Barca's own tables."""

from collections import Counter
from functools import partial
from typing import Any

import duckdb

from barca.errors import InfraError, UsageError
from barca.formats import count
from barca.planner.nodes import Node, Sink
from barca.planner.records import Artifact
from barca.planner.scope import Request
from barca.planner.tables import Table
from barca.runtime.events import Observer
from barca.runtime.project import Project
from barca.runtime.reports.commands import command_to_make
from barca.runtime.reports.status import status_report
from barca.runtime.reports.wording import Document
from barca.sizes import human
from barca.store import artifacts
from barca.store.sql.results import relation_of
from barca.store.sql.session import Session
from barca.store.values import ValueFault

TABLES = ("materializations", "nodes", "runs")
_TEXT = "VARCHAR"
_NODE_COLUMNS: dict[tuple[str, str], dict[str, str]] = {
    ("", ""): dict.fromkeys(("id", "name", "kind"), _TEXT)
    | {"partitioned": "BOOLEAN", "inputs": "VARCHAR[]", "env": "VARCHAR[]"},
    ("cache", ""): dict.fromkeys(("state", "reason", "detail", "run_hash", "artifact"), _TEXT)
    | {"local": "BOOLEAN"},
    ("partitions", "partitions_"): dict.fromkeys(("total", "cached", "missing"), "BIGINT"),
    ("last_materialization", "last_"): {"status": _TEXT, "created_at": _TEXT, "elapsed_seconds": "DOUBLE"}
    | dict.fromkeys(("run_hash", "artifact", "format"), _TEXT)
    | {"size_bytes": "BIGINT", "content_hash": _TEXT, "error": _TEXT},
}
"""By the part of a `status` entry and the prefix of its columns: each key's type."""


class Views:
    def __init__(self, project: Project, session: Session, observer: Observer) -> None:
        self._project, self._session, self._observer = project, session, observer
        nodes = [node for node in project.graph.nodes.values() if node.kind != "check"]
        names = Counter(node.name.lower() for node in nodes)
        self.nodes = {node.name if names[node.name.lower()] == 1 else node.id: node for node in nodes}
        self.read: list[str] = []

    def with_results(self) -> list[str]:
        return sorted(
            name for name, node in self.nodes.items() if self._project.cache.history(node.id).results
        )

    def table(self, name: str) -> duckdb.DuckDBPyRelation:
        project = self._project
        if name != "nodes":
            from barca.store.sql.history import history_table

            return history_table(self._session, project.cache.ledger, name)
        nodes = status_report(project, project.plan(Request(command="status")), 0)["nodes"]
        types, cells = {}, []
        for (part, prefix), keys in _NODE_COLUMNS.items():
            for key, kind in keys.items():
                types[prefix + key] = kind
                cells.append([((node.get(part) or {}) if part else node).get(key) for node in nodes])
        return self._session.rows(types, cells)

    def view(self, name: str) -> duckdb.DuckDBPyRelation:
        project, node = self._project, self.nodes[name]
        plan = project.plan(Request(command="status", targets=[node.id]))
        table = plan.tables[node.id]
        if not table.has_keys:
            source = next(iter(project.graph.wirings[node.id].key_sources.values()))
            raise UsageError(
                f"the keys of '{name}' are not known until '{project.graph.nodes[source].name}' has run",
                self._how_to_make(node),
            )
        parts = self._latest(table)
        if not parts:
            why = "has no result yet" if len(table.keys) else "has no keys, so its columns are not known"
            raise UsageError(f"'{name}' {why}", self._how_to_make(node))
        try:
            relation = self._relation(name, parts)
        except ValueFault as fault:
            raise UsageError(
                f"'{name}' cannot be queried: {fault}",
                f"Return a table or a list of dicts, or look at it with `barca get {node.name} -o value`.",
            ) from None
        entries = status_report(project, plan, 0)["nodes"]
        self._note_staleness(
            name, next(e for e in entries if e["id"] == node.id), len(table.keys) - len(parts)
        )
        self.read.append(node.id)
        return relation

    def _latest(self, table: Table) -> dict[str, Artifact]:
        """By key: the current result or, failing that, the last."""
        cache, found = self._project.cache, {}
        for row, record_id in enumerate(table.sheet.ids if table.opened else [0] * len(table.keys)):
            key = table.keys.label(row)
            record_id = record_id or next((i for _, i in cache.candidates(table.node.id, key)), 0)
            if record_id:
                found[key] = cache.record(record_id).artifact
        return found

    def _relation(self, name: str, parts: dict[str, Artifact]) -> duckdb.DuckDBPyRelation:
        labels = list(parts) if self.nodes[name].dimensions else None
        root, wanted = self._project.settings.root, list(parts.values())
        relation = partial(relation_of, self._session, root, wanted, labels, self._unpickle)
        try:
            return relation()
        except artifacts.Damaged:
            self._fetch(name, wanted)
            return relation()

    def _fetch(self, name: str, wanted: list[Artifact]) -> None:
        from barca.store import remote

        settings, node = self._project.settings, self.nodes[name]
        absent = [artifact for artifact in wanted if not artifacts.intact(settings.root, artifact)]
        if lost := remote.fetch(settings, absent, self._project.cache.ledger):
            if node.dimensions:  # or `get` would not look at each key of a large node
                self._project.cache.usage.note_evicted((), [node.id])
                self._project.cache.usage.save()
            where = "here and in the remote store" if settings.remote else "or was evicted"
            raise (InfraError if settings.remote else UsageError)(
                f"a result of '{name}' is missing or damaged, {where}: {lost[0].path}",
                self._how_to_make(node),
            )
        size = human(sum(artifact.size for artifact in absent))
        self._observer.note(f"fetched {count(len(absent), 'remote artifact')} ({size})")

    def _unpickle(self, pickles: list[Artifact]) -> list[str]:
        from barca.runtime.probe import Unanswered
        from barca.store.sinks.rendering import Order

        orders = [Order(Sink("", "", "parquet"), (), each, self._session.scratch()) for each in pickles]
        try:
            rendered: list[Any] = self._project.ask("rendered", self._project.settings.root, orders)
        except Unanswered as error:
            rendered = [str(error)]
        for failure in (each for each in rendered if isinstance(each, str)):
            raise ValueFault(failure.partition(". Annotate")[0])
        return [order.staging for order in orders]

    def _note_staleness(self, name: str, entry: Document, missing: int) -> None:
        cache, node = entry["cache"], self.nodes[name]
        if cache["state"] in ("stale", "partial", "unknown", "never_run") or missing:
            lacking = (
                f"; {missing:,} of its keys {'have' if missing > 1 else 'has'} no rows yet" if missing else ""
            )
            self._observer.note(
                f"'{name}' {'may be' if cache['state'] == 'unknown' else 'is'} stale ({cache['detail']}), so "
                f"this is its last result{lacking}. {self._how_to_make(node)}"
            )

    def _how_to_make(self, node: Node) -> str:
        return f"Run `{command_to_make(self._project, node)}`."
