"""The commands that a server executes for the machines that use its ledger."""

from msgspec import Struct, json

from barca.client.team import LookupRequest, Place, RecordRequest, shared_store
from barca.commands.base import Command, CommandContext, ProjectCommand
from barca.commands.sql_results import LedgerResults, ViewSource
from barca.errors import UsageError
from barca.planner.selection import Selection
from barca.runtime.graphs import read_graph
from barca.runtime.project import open_ledger
from barca.store.sql.history import HistoryTable, Rows, history_rows
from barca.store.team.server import Translation, listing, receive
from barca.store.team.wire import Receipt

HISTORY_ROWS = 100_000


class LookUp(LookupRequest, Command[str], frozen=True, kw_only=True):
    """Find the records of these nodes that a client has not seen."""

    def execute(self, context: CommandContext) -> str:
        """Return a `Listing` as JSON text, so that the server passes it on without parsing it."""
        store = shared_store(Place.of(context.settings), self.place)
        with context.ledger() as ledger:
            names = Translation(ledger, self.nodes)
            found = listing(ledger, store, self.ledger, names.wants(self.wants))
            return json.encode(names.listing(found)).decode()


class RecordRun(RecordRequest, Command[Receipt], frozen=True, kw_only=True):
    """Record a client's run, with some or all of its results."""

    files: list[str] = []  # the server replaces these with the files that it serves

    def execute(self, context: CommandContext) -> Receipt:
        shared_store(Place.of(context.settings), self.place)
        pins = self._pins(context) if self.post.bundle.records else set()
        with open_ledger(context.settings) as ledger:
            names = Translation(ledger, self.nodes)
            receipt = receive(context.settings, ledger, names.post(self.post), names.pins(pins))
            context.export_and_back_up(ledger)
            return names.receipt(receipt)

    def _pins(self, context: CommandContext) -> set[str]:
        try:
            nodes = read_graph(context.settings, self.files, tolerant=True).nodes
        except UsageError:  # a server may have no code of its own
            return set()
        return {node.id for node in nodes.values() if node.is_irreplaceable}


class Views(Struct):
    place: Place
    names: dict[str, tuple[str, str]]
    with_results: list[str]


class ListViews(ProjectCommand[Views], frozen=True, kw_only=True):
    """The names of `barca sql`'s views. The server never runs a query."""

    def execute(self, context: CommandContext) -> Views:
        with context.project(self.files) as project:
            results = LedgerResults(project)
            return Views(Place.of(project.settings), results.names, results.with_results())


class ViewResult(ProjectCommand[ViewSource], frozen=True, kw_only=True):
    """The result that one view of `barca sql` reads."""

    name: str

    def execute(self, context: CommandContext) -> ViewSource:
        with context.project(self.files) as project:
            return LedgerResults(project).source_of(self.name)


class PastResult(ProjectCommand[ViewSource], frozen=True, kw_only=True):
    """A node's latest result, or that of a run, a time or a tag."""

    name: str
    at: str | None = None
    partition: Selection = {}
    explain: bool = False

    def execute(self, context: CommandContext) -> ViewSource:
        with context.project(self.files) as project:
            return LedgerResults(project).past(self.name, self.at, self.partition, self.explain)


class HistoryRows(Command[Rows], frozen=True, kw_only=True):
    """The newest rows of one history table of `barca sql`."""

    table: HistoryTable

    def execute(self, context: CommandContext) -> Rows:
        with context.ledger() as ledger:
            return history_rows(ledger, self.table, HISTORY_ROWS)
