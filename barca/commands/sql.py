"""`barca sql`: run a query over cached results, opening each view only when DuckDB asks for it.

So a column or a string that is spelled like a node costs nothing, and a node with no result is an error
only for the queries that read it.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import chdir, suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

import duckdb

from barca.commands.base import CommandContext, Count, ProjectCommand
from barca.commands.open_results import open_results
from barca.commands.past import EVERY
from barca.commands.report import Document, Page, paginate
from barca.commands.sql_results import KeyColumn, Results, ViewSource, fetch_absent
from barca.errors import BarcaError, UsageError, join_truncated, suggest
from barca.planner.nodes import Sink
from barca.planner.records import Artifact
from barca.runtime.events import Observer
from barca.settings.config import Settings
from barca.store import artifacts
from barca.store.ledger.ledger import Ledger
from barca.store.ledger.usage import Usage
from barca.store.sql.results import relation_of
from barca.store.sql.rows import QueryRows, fetch_rows
from barca.store.sql.session import Session, open_session
from barca.store.values import ValueFault
from barca.store.values.libraries import quoted
from barca.store.values.parts import FIX
from barca.system import timing

TABLES = ("materializations", "nodes", "runs")
_RUNS = """* REPLACE (from_json(files, '["VARCHAR"]') AS files),
    CASE WHEN failed_node IS NOT NULL THEN {node: failed_node, error: error} END AS failure"""
_TEXT = "VARCHAR"
_POSITION = "__barca_result__"
_ORIGIN_COLUMNS = {
    **dict.fromkeys(("_run_id", "_git_commit", "_git_branch"), _TEXT),
    "_git_dirty": "BOOLEAN",
    "_params": _TEXT,
    "_tags": "VARCHAR[]",
}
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

T = TypeVar("T")
_MISSING = re.compile(r"Catalog Error: Table with name (.*?) does not exist!", re.DOTALL)
_OWN_TABLE = re.compile(rf'\bbarca"?\s*\.\s*"?({"|".join(TABLES)})\b', re.IGNORECASE)
_HISTORY = re.compile(r'\bhistory"?\s*\.\s*(?:"((?:[^"]|"")+)"|(\w+))', re.IGNORECASE)
_SHOW_TABLES = re.compile(r"\s*show\s+tables[\s;]*", re.IGNORECASE)
_READS_THE_CATALOG = re.compile(
    r"\b(show\s+all\s+tables|information_schema|duckdb_(views|columns))\b", re.IGNORECASE
)


class SqlReport(Page):
    columns: list[str]
    rows: list[Any]  # lists of cells, which the CLI's JSON gives as objects


class Sql(ProjectCommand[SqlReport], frozen=True, kw_only=True):
    """Run a query in this process. With a server configured, the views are of the server's results."""

    query: str
    limit: int | None = None

    def execute(self, context: CommandContext) -> SqlReport:
        take = partial(fetch_rows, limit=self.limit)
        with context.ledger() as ledger:
            found = run_query(context.settings, self.files, ledger, self.query, take, context.observer)
        columns, rows, total = found or QueryRows([], [], 0)
        return paginate(SqlReport(columns, rows), "rows", self.limit, total)


class Query(ProjectCommand[Document], frozen=True, kw_only=True):
    """A SQL query of the Python API, whose rows, if there are any, are written to the file `into`."""

    query: str
    limit: Count | None = None
    into: str

    def execute(self, context: CommandContext) -> Document:
        from barca.store.sql.transfer import write_rows

        write = partial(write_rows, path=self.into, limit=self.limit)
        settings = context.settings
        with context.ledger() as ledger, chdir(settings.cwd):
            return run_query(settings, self.files, ledger, self.query, write, context.observer) or {}


def run_query(
    settings: Settings,
    files: Sequence[str],
    ledger: Ledger,
    query: str,
    take: Callable[[duckdb.DuckDBPyRelation], T],
    observer: Observer,
) -> T | None:
    """Run a query, and return what `take` makes of the last statement's rows, or None if it has none."""
    results = open_results(settings, files, ledger, observer)
    with open_session() as session:
        timing.mark("start DuckDB")
        views = Views(results, session, observer)
        try:
            relation = _Query(session, views).run(query)
            answer = None if relation is None else take(relation)
        except duckdb.Error as error:
            # A fault in reading a result comes through DuckDB with its traceback.
            message = str(error).rpartition(".ValueFault: ")[2].replace(FIX, "").strip()
            raise UsageError(message, _list_views(views)) from None
    timing.mark("query")
    if views.read and ledger.exists:
        usage = Usage(ledger)
        usage.note_read((node, "") for node in views.read)
        usage.save()
    return answer


class Views:
    """Builds the relation behind each name: a node's current result, or one of Barca's own tables."""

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
        return self.relation(name, self._results.source_of(name))

    def history(self, name: str) -> duckdb.DuckDBPyRelation:
        """Return every kept result of a node, with columns that say when and by which run it was made."""
        source = self._results.past(name, EVERY, {})
        positions = KeyColumn.of(list(range(len(source.artifacts))))
        source.dimensions[_POSITION], source.labels = positions, source.labels or [""] * len(source.artifacts)
        results, origins = self.relation(name, source), source.origins
        cells = [[getattr(each, column[1:]) for each in origins] for column in _ORIGIN_COLUMNS]
        times = [datetime.fromtimestamp(each.created, UTC).replace(tzinfo=None) for each in origins]
        types = {_POSITION: "BIGINT", "_created_at": "TIMESTAMP", **_ORIGIN_COLUMNS}
        joined = results.join(self._session.rows(types, [positions.keys(), list(times), *cells]), _POSITION)
        return joined.project(f"* EXCLUDE ({_POSITION}) REPLACE (coalesce(_params, '{{}}')::JSON AS _params)")

    def relation(self, name: str, source: ViewSource) -> duckdb.DuckDBPyRelation:
        try:
            relation = self._relation(name, source)
        except ValueFault as fault:
            raise UsageError(
                f"'{name}' cannot be queried: {fault}",
                "Return a table or a list of dicts, or look at it with "
                f"`barca get {self.names.get(name, ('', name))[1]} -o value`.",
            ) from None
        if source.staleness:
            self._observer.note(f"{source.staleness}. {source.fix}")
        self.read.append(source.node)
        return relation

    def _relation(self, name: str, source: ViewSource) -> duckdb.DuckDBPyRelation:
        root = self._results.settings.root
        keys = {dimension: column.keys() for dimension, column in source.dimensions.items()}
        relation = partial(
            relation_of, self._session, root, source.artifacts, source.labels, keys, self._unpickle
        )
        try:
            return relation()
        except artifacts.Damaged:
            fetch_absent(self._results, name, source, self._observer)
            return relation()

    def _unpickle(self, pickles: list[Artifact]) -> list[str]:
        from barca.runtime.probe import Unanswered
        from barca.store.sinks.rendering import RenderJob

        jobs = [RenderJob(Sink("", "", "parquet"), (), each, self._session.scratch()) for each in pickles]
        try:
            rendered: list[Any] = self._results.project.ask("rendered", self._results.settings.root, jobs)
        except Unanswered as error:
            rendered = [str(error)]
        for failure in (each for each in rendered if isinstance(each, str)):
            raise ValueFault(failure.partition(". Annotate")[0])
        return [job.staging for job in jobs]


class _Query:
    def __init__(self, session: Session, views: Views) -> None:
        self._session, self._connection, self._views = session, session.connection, views
        self._unopened = dict.fromkeys(views.names)
        self._faults: dict[str, BarcaError] = {}  # by name, why a node's history cannot be opened

    def run(self, query: str) -> duckdb.DuckDBPyRelation | None:
        if re.search("[\ud800-\udfff]", query):
            raise UsageError("the query is not valid UTF-8", "Convert it, or set your terminal to UTF-8.")
        statements = self._connection.extract_statements(query)
        if not statements:
            raise UsageError("the query is empty", 'Start with `barca sql "show tables"`.')
        everything = _READS_THE_CATALOG.search(query)
        for table in TABLES if everything else {name.lower() for name in _OWN_TABLE.findall(query)}:
            self._connection.execute(f"CREATE VIEW barca.{table} AS {self._views.table(table).sql_query()}")
        mentioned = {(bare or other.replace('""', '"')).lower() for other, bare in _HISTORY.findall(query)}
        for name in (name for name in self._unopened if name.lower() in mentioned):
            try:
                self._views.history(name).create_view(view := f"history of {name}")
            except BarcaError as error:  # the words may be a column of a table that is called `history`
                self._faults[name.lower()] = error
                continue
            self._connection.execute(f"CREATE VIEW history.{quoted(name)} AS FROM {quoted(view)}")
        for name in self._views.with_results() if everything else ():
            with suppress(UsageError):
                self._open(name)
        for name in [name for name in self._unopened if "." in name and quoted(name) in query]:
            self._open(name)  # DuckDB would take `sales.csv` for a file
        for statement in statements:
            relation = self._run_statement(statement.query)
        return relation

    def _run_statement(self, statement: str) -> duckdb.DuckDBPyRelation | None:
        """Bind a statement, opening views until none is missing. One that is not a `SELECT` also runs."""
        if _SHOW_TABLES.fullmatch(statement):
            names = [*self._views.with_results(), *(f"barca.{table}" for table in TABLES)]
            return self._session.rows({"name": "VARCHAR"}, [list(names)])
        while True:
            try:
                return self._connection.sql(statement)
            except duckdb.CatalogException as error:
                if not (missing := _MISSING.match(str(error))):
                    raise
                if fault := self._faults.get(missing[1].lower()):
                    raise fault from None
                self._open(self._resolve(missing[1]))

    def _resolve(self, name: str) -> str:
        """Return the view that a query means by `name`, ignoring case as DuckDB does."""
        if name in self._unopened:
            return name
        for each in self._unopened:
            if each.lower() == name.lower():
                return each
        nodes = self._views.names
        if shared := [
            quoted(each)
            for each, (_, short) in nodes.items()
            if each != short and short.lower() == name.lower()
        ]:
            raise UsageError(
                f"'{name}' could be {join_truncated(shared)}", "Give the full id, with its quotes."
            )
        hint = suggest(name, [*nodes, *(f"barca.{table}" for table in TABLES)])
        raise UsageError(f"no view named '{name}'", f"{hint} {_list_views(self._views)}".strip())

    def _open(self, name: str) -> None:
        relation = self._views.view(name)
        del self._unopened[name]
        relation.create_view(name)
        timing.mark(f"open {name}")


def _list_views(views: Views) -> str:
    tables = join_truncated([f"barca.{table}" for table in TABLES])
    return f"Views: {join_truncated(views.with_results())}. Barca's tables: {tables}."
