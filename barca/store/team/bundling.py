"""Gathering records with their evidence, to send them to another machine."""

import os
from contextlib import suppress

from barca.planner.records import Record
from barca.store.ledger.ledger import Ledger
from barca.store.team.wire import Bundle


def ledger_name(ledger: Ledger) -> str:
    """Return a name for this ledger, or "" if it does not exist.

    A restore changes it, since results may be lost.
    """
    with suppress(FileNotFoundError):
        if ledger.exists:
            return f"{ledger.identity.hex()}-{os.stat(f'{ledger.folder}/data.mdb').st_ino:x}"
    return ""


class Bundler:
    """Builds a bundle from records, with the reads and definitions that they refer to."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.bundle = Bundle()

    def add(self, record: Record, pack: str) -> None:
        bundle = self.bundle
        for name in record.outcome.reads:
            while name and name not in bundle.reads:
                reads = bundle.reads[name] = self._ledger.reads(name)
                name = reads.parent
        if record.definition not in bundle.definitions:
            bundle.definitions[record.definition] = self._ledger.definition(record.definition)
        bundle.records.append(record)
        bundle.packs.append(pack)
