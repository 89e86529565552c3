"""Choosing whose results a command reads. The HTTP client is slow to import, so that waits for a server."""

from collections.abc import Sequence

from barca.commands.sql_results import LedgerResults, Results
from barca.runtime.events import Observer
from barca.runtime.project import Project
from barca.settings.config import Settings
from barca.store.ledger.ledger import Ledger


def open_results(settings: Settings, files: Sequence[str], ledger: Ledger, observer: Observer) -> Results:
    """Return the server's results if there is a server, and otherwise this machine's."""
    if settings.server:
        from barca.commands.sql_team_results import TeamResults

        return TeamResults(settings, files, ledger, observer)
    return LedgerResults(Project(settings, files, ledger))
