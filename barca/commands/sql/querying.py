"""`barca sql`: running a query, and opening each view at the moment DuckDB asks for it.

So a column or a string that is spelled like a node costs nothing, and a node with no result is an
error only for the queries that read it.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import duckdb

from barca.commands.sql.results import LedgerResults, Results
from barca.commands.sql.views import TABLES, Views
from barca.errors import UsageError, join_truncated, suggest
from barca.runtime.events import Observer
from barca.runtime.project import Project
from barca.settings.config import Settings
from barca.store.eviction.usage import Usage
from barca.store.ledger.ledger import Ledger
from barca.store.sql.session import Session, open_session
from barca.store.values.libraries import quoted
from barca.system import timing

T = TypeVar("T")
_MISSING = re.compile(r"Catalog Error: Table with name (.*?) does not exist!", re.DOTALL)
_OWN_TABLE = re.compile(rf'\bbarca"?\s*\.\s*"?({"|".join(TABLES)})\b', re.IGNORECASE)
_SHOW_TABLES = re.compile(r"\s*show\s+tables[\s;]*", re.IGNORECASE)
_READS_THE_CATALOG = re.compile(
    r"\b(show\s+all\s+tables|information_schema|duckdb_(views|columns))\b", re.IGNORECASE
)


def run_query(
    settings: Settings,
    files: Sequence[str],
    ledger: Ledger,
    query: str,
    take: Callable[[duckdb.DuckDBPyRelation], T],
    observer: Observer,
) -> T | None:
    """What `take` makes of the last statement's rows, if any. With a server, the results are its own."""
    results: Results
    if settings.server:
        from barca.commands.sql.team_results import TeamResults

        results = TeamResults(settings, files, ledger, observer)
    else:
        results = LedgerResults(Project(settings, files, ledger))
    with open_session() as session:
        timing.mark("start DuckDB")
        views = Views(results, session, observer)
        try:
            relation = _Query(session, views).run(query)
            answer = None if relation is None else take(relation)
        except duckdb.Error as error:
            raise UsageError(str(error).strip(), _what_there_is(views)) from None
    timing.mark("query")
    if views.read and ledger.exists:
        usage = Usage(ledger)
        usage.note_read((node, "") for node in views.read)
        usage.save()
    return answer


class _Query:
    def __init__(self, session: Session, views: Views) -> None:
        self._session, self._connection, self._views = session, session.connection, views
        self._unopened = dict.fromkeys(views.names)

    def run(self, query: str) -> duckdb.DuckDBPyRelation | None:
        if re.search("[\ud800-\udfff]", query):
            raise UsageError("the query is not valid UTF-8", "Convert it, or set your terminal to UTF-8.")
        statements = self._connection.extract_statements(query)
        if not statements:
            raise UsageError("the query is empty", 'Start with `barca sql "show tables"`.')
        everything = _READS_THE_CATALOG.search(query)
        for table in TABLES if everything else {name.lower() for name in _OWN_TABLE.findall(query)}:
            self._connection.execute(f"CREATE VIEW barca.{table} AS {self._views.table(table).sql_query()}")
        for name in self._views.with_results() if everything else ():
            with suppress(UsageError):
                self._open(name)
        for name in [name for name in self._unopened if "." in name and quoted(name) in query]:
            self._open(name)  # DuckDB would take `sales.csv` for a file
        for statement in statements:
            relation = self._bound(statement.query)
        return relation

    def _bound(self, statement: str) -> duckdb.DuckDBPyRelation | None:
        """A statement that is no `SELECT` has been run as well."""
        if _SHOW_TABLES.fullmatch(statement):
            names = [*self._views.with_results(), *(f"barca.{table}" for table in TABLES)]
            return self._session.rows({"name": "VARCHAR"}, [list(names)])
        while True:
            try:
                return self._connection.sql(statement)
            except duckdb.CatalogException as error:
                if not (missing := _MISSING.match(str(error))):
                    raise
                self._open(self._meant_by(missing[1]))

    def _meant_by(self, name: str) -> str:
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
        raise UsageError(f"no view named '{name}'", f"{hint} {_what_there_is(self._views)}".strip())

    def _open(self, name: str) -> None:
        relation = self._views.view(name)
        del self._unopened[name]
        relation.create_view(name)
        timing.mark(f"open {name}")


def _what_there_is(views: Views) -> str:
    tables = join_truncated([f"barca.{table}" for table in TABLES])
    return f"Views: {join_truncated(views.with_results())}. Barca's tables: {tables}."
