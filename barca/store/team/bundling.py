"""Gathering records with their evidence, to send them to another machine.

Some results hold only where they were made: a step that left files in the project has not left
them in anyone else's, and a file outside the project is another file elsewhere. These do not travel,
except as a pin. A pin is served with no look at its evidence, which is replaced by some that never holds.
"""

import os
from contextlib import suppress

from msgspec import structs

from barca.planner import evidence
from barca.planner.records import Reads, Record
from barca.store.ledger import Ledger
from barca.store.team.checking import leaves_the_project
from barca.store.team.wire import Bundle

_ELSEWHERE = Reads((("files", "on the machine that computed it", evidence.UNKNOWN),))


def ledger_name(ledger: Ledger) -> str:
    """Empty until it exists. A restored ledger may lack results. Its new file gives it a new name."""
    with suppress(FileNotFoundError):
        if ledger.exists:
            return f"{ledger.identity.hex()}-{os.stat(f'{ledger.folder}/data.mdb').st_ino:x}"
    return ""


class Bundler:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.bundle = Bundle()
        self._travels = {"": True}  # by reads id

    def travels(self, record: Record) -> bool:
        return all(map(self._chain_travels, record.outcome.reads))

    def add(self, record: Record, pack: str) -> None:
        bundle = self.bundle
        if not self.travels(record):
            name = evidence.reads_id(_ELSEWHERE)
            bundle.reads[name] = _ELSEWHERE
            record = structs.replace(record, outcome=structs.replace(record.outcome, reads=(name,)))
        for name in record.outcome.reads:
            while name and name not in bundle.reads:
                reads = bundle.reads[name] = self._ledger.reads(name)
                name = reads.earlier
        if record.definition not in bundle.definitions:
            bundle.definitions[record.definition] = self._ledger.definition(record.definition)
        bundle.records.append(record)
        bundle.packs.append(pack)

    def _chain_travels(self, newest: str) -> bool:
        chain, each = [], newest
        while each not in self._travels:
            chain.append((each, reads := self._ledger.reads(each)))
            each = reads.earlier
        for each, reads in reversed(chain):
            tied = left_files(reads) or leaves_the_project(reads)
            self._travels[each] = self._travels[reads.earlier] and not tied
        return self._travels[newest]


def left_files(reads: Reads) -> bool:
    return (*evidence.WROTE, "") in reads.items
