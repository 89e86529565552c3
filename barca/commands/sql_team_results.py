"""What `barca sql` reads with a server: the server names the results, and the remote store holds them."""

from collections.abc import Sequence
from functools import cached_property

from barca.client.http import Server
from barca.client.team import Place, check_environment, shared_store
from barca.commands.base import Command, Report
from barca.commands.remote import add_local_results, fetch_report, relative_to_root
from barca.commands.sql_results import ViewSource
from barca.commands.status import Status, StatusEntry
from barca.commands.team import HistoryRows, ListViews, PastResult, ViewResult
from barca.errors import UsageError
from barca.planner.records import Artifact
from barca.planner.selection import Selection
from barca.runtime.events import Observer
from barca.runtime.project import Project
from barca.settings.config import Settings
from barca.store.ledger.ledger import Ledger
from barca.store.remote import downloads
from barca.store.sql.history import HistoryTable, Rows
from barca.store.team import outbox
from barca.store.team.bundles import check_artifacts


class TeamResults:
    """The results in the server's ledger. It implements `barca.commands.sql_results.Results`."""

    def __init__(self, settings: Settings, files: Sequence[str], ledger: Ledger, observer: Observer) -> None:
        self.settings, self._files, self._ledger, self._observer = settings, files, ledger, observer
        self._server, self._server_files = Server(settings), relative_to_root(settings, files)
        self._server.announce(observer.note)
        self._views = self._fetch(ListViews(files=self._server_files))
        check_environment(self._views.place, Place.of(settings))
        self.names = self._views.names
        if ledger.exists:
            ledger.locks.enter()

    @cached_property
    def project(self) -> Project:
        """The local project, which only reading a pickle needs."""
        return Project(self.settings, self._files, self._ledger)

    def with_results(self) -> list[str]:
        return self._views.with_results

    def status(self) -> list[StatusEntry]:
        nodes = self._fetch(Status(files=self._server_files)).nodes
        add_local_results(self._ledger, nodes)
        return nodes

    def history(self, table: HistoryTable) -> Rows:
        rows = self._fetch(HistoryRows(table=table))
        if rows.total > (sent := rows.lines.count("\n")):
            self._observer.note(f"barca.{table} has the newest {sent:,} of the server's {rows.total:,} rows")
        return rows

    def source_of(self, name: str) -> ViewSource:
        node = self.names[name][0]
        is_unsent = node in outbox.unsent_by_node(self._ledger)
        mine = f"This machine has a result of '{name}' that the server lacks, which --local reads"
        try:
            source = self._fetch(ViewResult(files=self._server_files, name=name))
        except UsageError as error:
            raise UsageError(error.message, f"{mine}. " * is_unsent + error.remediation) from None
        check_artifacts(source.artifacts, source.packs, self.settings.state_folder)
        if is_unsent:
            self._observer.note(mine)
        return source

    def past(self, name: str, at: str | None, selection: Selection, explain: bool = False) -> ViewSource:
        command = PastResult(files=self._server_files, name=name, at=at, partition=selection, explain=explain)
        source = self._fetch(command)
        check_artifacts(source.artifacts, source.packs, self.settings.state_folder)
        return source

    def fetch(self, source: ViewSource, absent: list[Artifact]) -> list[Artifact]:
        shared_store(self._views.place, Place.of(self.settings))
        packs = {each.path: pack for each, pack in zip(source.artifacts, source.packs, strict=True)}
        return downloads.fetch(self.settings, absent, packs=packs)

    def _fetch(self, command: Command[Report]) -> Report:
        return fetch_report(self._server, command, self._observer.note)
