"""Keeping the export up with a command. Its work is safe in the ledger, so a failure here only warns."""

from contextlib import suppress

from barca import timing
from barca.errors import InfraError
from barca.runtime.events import Observer
from barca.store.ledger import Ledger


def export_meanwhile(ledger: Ledger, observer: Observer) -> None:
    """A batch at a time, so that a large run does not end slowly. `export_at_end` reports any failure."""
    from barca.store.export import export

    with suppress(InfraError):
        export(ledger, observer.note, wait=0)


def export_at_end(ledger: Ledger, observer: Observer) -> None:
    from barca.store.export import export

    try:
        export(ledger, observer.note)
    except InfraError as error:
        observer.note(f"warning: {error.message}. {error.remediation}")
    timing.mark("export")
