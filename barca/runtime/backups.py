"""Keeping the export and the backups up with a run. Its work is in the ledger, so a failure only warns."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from barca.errors import BarcaError, InfraError, UsageError
from barca.runtime.events import Observer
from barca.settings.config import Settings
from barca.store.ledger.ledger import Ledger
from barca.system import timing

SERVED_BACKUP_SECONDS = 50
"""A little under the pause between a server's rounds of upkeep, so that each round may take one."""


def export_meanwhile(ledger: Ledger, observer: Observer) -> None:
    """A batch at a time, so that a large run does not end slowly. `export_at_end` reports any failure."""
    from barca.store.ledger.export import export

    with suppress(InfraError):
        export(ledger, observer.note, wait=0)


def export_at_end(ledger: Ledger, observer: Observer) -> None:
    from barca.store.ledger.export import export

    try:
        export(ledger, observer.note)
    except InfraError as error:
        observer.note(f"warning: {error.message}. {error.remediation}")
    timing.mark("export")


def back_up_at_end(settings: Settings, ledger: Ledger, observer: Observer) -> None:
    """A client's would push the server's out of the store, and could be restored in their place."""
    if ledger.current_run and ledger.exists and not settings.is_client:
        back_up_now_if_due(settings, ledger, observer)


def back_up_now_if_due(settings: Settings, ledger: Ledger, observer: Observer, last: bool = False) -> None:
    """A server takes one a minute at most, and a `last` one as it stops."""
    if not (settings.remote and settings.remote.state):
        return
    from barca.store.backups.taking import back_up_if_due

    try:
        with _backing_up(settings):
            back_up_if_due(
                settings, ledger, observer.note, SERVED_BACKUP_SECONDS * (settings.served and not last)
            )
    except BarcaError as error:
        observer.note(
            f"warning: the backup did not reach the store: {error.message}. "
            "The run is recorded on this machine, and the next one tries again"
        )
    timing.mark("backup")


def take_backup(settings: Settings, ledger: Ledger, observer: Observer) -> str:
    from barca.store.backups.taking import back_up

    if not ledger.exists:
        raise UsageError(f"env {settings.env} has no history to back up", "Run `barca get` first.")
    with _backing_up(settings):
        return back_up(settings, ledger, observer.note)


@contextmanager
def _backing_up(settings: Settings) -> Iterator[None]:
    import sqlite3

    from barca.store.remote import disconnect

    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise InfraError(
            f"cannot write to {settings.state_folder}/backups: {getattr(error, 'strerror', None) or error}",
            "Free some disk space, or make the folder writable.",
        ) from None
    finally:
        disconnect()
