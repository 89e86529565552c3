"""What `barca sql` reads with a server: the server says which results, and the store has them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeVar

import msgspec

from barca.client.http import Server, from_the_root
from barca.client.team.place import Place, check_environment, shared_store
from barca.client.team.status import add_local
from barca.commands.base import ProjectCommand
from barca.commands.reports.wording import Document
from barca.commands.sql.results import Shown
from barca.commands.status import Status, StatusEntry, StatusReport
from barca.commands.team import Contents, HistoryRows, ResultOf, Viewable
from barca.errors import InfraError, UsageError
from barca.planner.records import Artifact
from barca.runtime.events import Observer
from barca.runtime.project import Project
from barca.settings.config import Settings
from barca.store import remote
from barca.store.ledger.ledger import Ledger
from barca.store.sql.history import HistoryTable, Rows
from barca.store.team import outbox
from barca.store.team.checking import check_artifacts

T = TypeVar("T")


class TeamResults:
    """See `barca.commands.sql.results.Results`."""

    def __init__(self, settings: Settings, files: Sequence[str], ledger: Ledger, observer: Observer) -> None:
        self.settings, self._files, self._ledger, self._observer = settings, files, ledger, observer
        self._server, self._theirs = Server(settings), from_the_root(settings, files)
        if announcement := self._server.announcement():
            observer.note(announcement)
        self._contents = self._ask(Viewable(files=self._theirs), Contents)
        check_environment(self._contents.place, Place.of(settings))
        self.names = self._contents.names
        if ledger.exists:
            ledger.locks.enter()

    @cached_property
    def project(self) -> Project:
        """Only a pickle needs it."""
        return Project(self.settings, self._files, self._ledger)

    def with_results(self) -> list[str]:
        return self._contents.with_results

    def status(self) -> list[StatusEntry]:
        nodes = self._ask(Status(files=self._theirs), StatusReport).nodes
        add_local(self._ledger, nodes)
        return nodes

    def history(self, table: HistoryTable) -> Rows:
        rows = self._ask(HistoryRows(table=table), Rows)
        if rows.total > (sent := rows.lines.count("\n")):
            self._observer.note(f"barca.{table} has the newest {sent:,} of the server's {rows.total:,} rows")
        return rows

    def shown(self, name: str) -> Shown:
        node = self.names[name][0]
        is_unsent = node in outbox.unsent_by_node(self._ledger)
        mine = f"This machine has a result of '{name}' that the server lacks, which --local reads"
        try:
            shown = self._ask(ResultOf(files=self._theirs, name=name), Shown)
        except UsageError as error:
            raise UsageError(error.message, f"{mine}. " * is_unsent + error.remediation) from None
        check_artifacts(shown.artifacts, shown.packs, self.settings.state_folder)
        if is_unsent:
            self._observer.note(mine)
        return shown

    def fetch(self, shown: Shown, absent: list[Artifact]) -> list[Artifact]:
        shared_store(self._contents.place, Place.of(self.settings))
        packs = {each.path: pack for each, pack in zip(shown.artifacts, shown.packs, strict=True)}
        return remote.fetch(self.settings, absent, packs=packs)

    def _ask(self, question: ProjectCommand[Any] | HistoryRows, kind: type[T]) -> T:
        def hear(event: Document) -> None:
            self._observer.note(event["line"].removeprefix("[barca] "))

        try:
            return msgspec.convert(self._server.ask(question, hear), kind)
        except msgspec.ValidationError as error:
            raise InfraError(
                f"cannot read the answer of {self._server.url}: {error}",
                "Use one version of Barca on both sides.",
            ) from None
