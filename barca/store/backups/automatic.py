"""The export and the backup that commands bring up to date by themselves.

A command's work is already in the ledger, so a failure here is only a warning. The code for either is
imported only when it is needed.
"""

from collections.abc import Callable
from contextlib import suppress

from barca.errors import BarcaError, InfraError
from barca.settings.config import Settings
from barca.store.ledger.ledger import Ledger
from barca.system import timing

Note = Callable[[str], None]
SERVED_BACKUP_SECONDS = 50
"""A little under the pause between a server's rounds of maintenance, so that each round may take one."""


def export_meanwhile(ledger: Ledger, note: Note) -> None:
    """Export what a running run has committed, so that it ends sooner. `export_at_end` reports failures."""
    from barca.store.ledger.export import export

    with suppress(InfraError):
        export(ledger, note, wait=0)


def export_at_end(ledger: Ledger, note: Note) -> None:
    """Bring the export up to date, and warn if that fails."""
    from barca.store.ledger.export import export

    try:
        export(ledger, note)
    except InfraError as error:
        note(f"warning: {error.message}. {error.remediation}")
    timing.mark("export")


def back_up_at_end(settings: Settings, ledger: Ledger, note: Note) -> None:
    """Back up after a run, except on a team's client, whose backups would displace the server's."""
    if ledger.current_run and ledger.exists and not settings.is_client:
        back_up_now_if_due(settings, ledger, note)


def back_up_now_if_due(settings: Settings, ledger: Ledger, note: Note, last: bool = False) -> None:
    """Take a backup if one is due. A server takes one a minute at most, and a `last` one as it stops."""
    if not (settings.remote and settings.remote.state):
        return
    from barca.store.backups.create import back_up_if_due

    try:
        back_up_if_due(settings, ledger, note, SERVED_BACKUP_SECONDS * (settings.served and not last))
    except BarcaError as error:
        note(
            f"warning: the backup did not reach the store: {error.message}. "
            "The run is recorded on this machine, and the next one tries again"
        )
    timing.mark("backup")
