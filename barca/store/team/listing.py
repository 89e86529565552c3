"""The server's answer to a lookup: the candidates that a client has not seen. It only reads.

The server keeps no state of its clients. A client's `Mark` has a node's count of results, so a
node that has not changed costs one read. If as many records have a higher id than the mark's as the
count has grown by, those are the start. If not, as when runs overlapped, the node is listed whole.
"""

from collections.abc import Iterator

import lmdb

from barca.planner.records import RUN_SHIFT, Record
from barca.store.ledger.ledger import ENTRY, Ledger, decode_history, decode_record, index_of, name_key
from barca.store.remote import catalog
from barca.store.team.bundling import Bundler, ledger_name
from barca.store.team.wire import ANY, PAGE, Bundle, Listing, Mark, Rest, Want

_PER_NODE = 20_000
"""The keys of a node share this many records, and each gets at least two. Older ones are not listed."""


def listing(ledger: Ledger, store: str, known_as: str, wants: list[Want]) -> Listing:
    """Answer a client's lookup with the candidates that it has not seen. Nothing is written.

    `known_as` names the ledger that the client's marks refer to. A `Mark` has a node's count of results, so
    an unchanged node costs one read. If the records with a higher id than the mark's are as many as the
    count has grown by, those are listed. Otherwise, as when runs overlapped, the whole node is.
    """
    name = ledger_name(ledger)
    if not ledger.exists:
        return Listing(name, Bundle())
    if known_as != name:
        wants = [Want(want.node, want.definition) for want in wants]
    with ledger.reading() as transaction:
        lister = _Lister(ledger, transaction, store)
        found = Listing(name, lister.bundler.bundle)
        for want in wants:
            rest = want.rest or lister.start(want)
            if isinstance(reached := rest and lister.gather(want, rest), Rest):
                found.more.append(Want(want.node, want.definition, want.mark, reached))
            elif reached and reached != want.mark:
                found.marks[want.node] = reached
    return found


class _Lister:
    def __init__(self, ledger: Ledger, transaction: lmdb.Transaction, store: str) -> None:
        self._ledger, self._transaction = ledger, transaction
        self._records, self.bundler = ledger.database("records"), Bundler(ledger)
        self._upload_state = catalog.upload_state(ledger)
        self._has_store = self._upload_state.store == store

    def start(self, want: Want) -> Rest | None:
        """Return where the listing of a node starts, or None if the client has seen all its results."""
        data = self._transaction.get(name_key(want.node), db=self._ledger.database("nodes"))
        results, mark = decode_history(data).results if data else 0, want.mark
        if results == mark.results:
            return None
        rows = [entries for _, entries in index_of(self._ledger, self._transaction, want.node)]
        later = [each for _, each in ENTRY.iter_unpack(b"".join(rows)) if each > mark.newest]
        after = mark.newest if len(later) == results - mark.results else 0
        depth = max(2, _PER_NODE // max(1, len(rows)))
        return Rest("", after, depth, Mark(results, max(later, default=mark.newest)))

    def gather(self, want: Want, rest: Rest) -> Rest | Mark:
        """Add a node's records to the page.

        Return where to continue if it is full, or else the client's new mark.
        """
        bundler, mark = self.bundler, rest.mark
        for key, entries in index_of(self._ledger, self._transaction, want.node, bytes.fromhex(rest.key)):
            if len(bundler.bundle.records) >= PAGE:
                return Rest(key.hex(), rest.after, rest.depth, mark)
            ids = [each for _, each in ENTRY.iter_unpack(entries)]
            while ids and ids[-1] <= rest.after:  # those ahead of a new one come too, to keep their order
                ids.pop()
            chosen: list[tuple[Record, str]] = []
            for record in self._matching(want, ids) if ids else ():
                if self._has_store and (copy := catalog.copy_of(self._ledger, record.artifact)):
                    chosen.append((record, copy.pack))
                elif self._may_yet_arrive(record):
                    mark = want.mark
                if len(chosen) >= rest.depth:
                    break
            for record, pack in reversed(chosen):
                bundler.add(record, pack)
        return mark

    def _matching(self, want: Want, ids: list[int]) -> Iterator[Record]:
        mention = want.definition.encode()
        for each in ids:
            if mention in (data := self._transaction.get(each.to_bytes(8), b"", db=self._records)):
                record = decode_record(data)
                if record.node == want.node and want.definition in (ANY, record.definition):
                    yield record

    def _may_yet_arrive(self, record: Record) -> bool:
        run, state = record.id >> RUN_SHIFT, self._upload_state
        return not self._has_store or run >= state.next_run or run in state.open_runs
