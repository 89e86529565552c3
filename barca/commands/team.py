"""What a server answers for the machines that use its ledger."""

from typing import Annotated

from msgspec import Meta, Struct, json, to_builtins

from barca.client.team.place import Place, shared_store
from barca.commands.base import Command, CommandContext, ProjectCommand
from barca.commands.reports.wording import Document
from barca.commands.sql.results import LedgerResults
from barca.errors import UsageError
from barca.planner.graph import Graph
from barca.store.sql.history import HistoryTable, history_rows
from barca.store.team.listing import listing
from barca.store.team.receiving import receive
from barca.store.team.translation import Declared, Translation
from barca.store.team.wire import Name, Post, Want

HISTORY_ROWS = 100_000


class LookUp(Command[Document], frozen=True, kw_only=True):
    """The answer's `json` is a `Listing`, as text so that whoever passes it on need not parse it."""

    place: Place
    ledger: Name = ""  # the server's, as the client last knew it
    wants: Annotated[list[Want], Meta(max_length=100_000)]
    nodes: Declared = {}

    def execute(self, context: CommandContext) -> Document:
        store = shared_store(Place.of(context.settings), self.place)
        with context.ledger() as ledger:
            names = Translation(ledger, self.nodes)
            found = listing(ledger, store, self.ledger, names.wants(self.wants))
            return {"json": json.encode(names.listing(found)).decode()}


class RecordRun(ProjectCommand[Document], frozen=True, kw_only=True):
    place: Place
    post: Post
    nodes: Declared = {}

    def execute(self, context: CommandContext) -> Document:
        shared_store(Place.of(context.settings), self.place)
        pins = self._pins(context) if self.post.bundle.records else set()
        with context.ledger() as ledger:
            names = Translation(ledger, self.nodes)
            receipt = receive(context.settings, ledger, names.post(self.post), names.pins(pins))
            return _document(names.receipt(receipt))

    def _pins(self, context: CommandContext) -> set[str]:
        try:
            nodes = Graph(context.settings, self.files, tolerant=True).nodes
        except UsageError:  # a server may have no code of its own
            return set()
        return {node.id for node in nodes.values() if node.freshness == "manual"}


class Contents(Struct):
    place: Place
    names: dict[str, tuple[str, str]]
    with_results: list[str]


class Viewable(ProjectCommand[Document], frozen=True, kw_only=True):
    """The names of `barca sql`'s views. The server never runs a query."""

    def execute(self, context: CommandContext) -> Document:
        with context.project(self.files) as project:
            results = LedgerResults(project)
            return _document(Contents(Place.of(project.settings), results.names, results.with_results()))


class ResultOf(ProjectCommand[Document], frozen=True, kw_only=True):
    name: str

    def execute(self, context: CommandContext) -> Document:
        with context.project(self.files) as project:
            return _document(LedgerResults(project).shown(self.name))


class HistoryRows(Command[Document], frozen=True, kw_only=True):
    table: HistoryTable

    def execute(self, context: CommandContext) -> Document:
        with context.ledger() as ledger:
            return _document(history_rows(ledger, self.table, HISTORY_ROWS))


def _document(answer: Struct) -> Document:
    document: Document = to_builtins(answer)
    return document
