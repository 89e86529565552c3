"""The server's side of a team's ledger: listing records for a client, and receiving a client's run.

The server keeps no state about its clients. Each request says what the client has seen.
"""

import os
import time
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Annotated

import lmdb
from msgspec import Meta, msgpack, structs

from barca.errors import Conflict, UsageError, join_truncated
from barca.planner.records import RUN_SHIFT, Artifact, Record
from barca.planner.renames import Identity
from barca.settings.config import Settings
from barca.store.ledger.identities import Identities
from barca.store.ledger.ledger import (
    ENTRY,
    Ledger,
    decode_history,
    decode_record,
    decode_run,
    index_of,
    name_key,
)
from barca.store.ledger.retention import prune
from barca.store.ledger.runs import Run
from barca.store.remote import catalog, connections, packs
from barca.store.remote.downloads import object_name, object_url
from barca.store.remote.uploads import Backlog
from barca.store.team.bundles import Bundler, Importer, check, ledger_name, note_copies
from barca.store.team.wire import ANY, PAGE, PART, Bundle, Listing, Mark, Post, Receipt, Rest, Want
from barca.text.formats import count

_PER_NODE = 20_000
"""The keys of a node share this many records, and each gets at least two. Older ones are not listed."""
_RUNS_SEARCHED = 10_000
_COUNTER = (1 << RUN_SHIFT) - 1
Declared = Annotated[
    dict[Annotated[str, Meta(min_length=1, max_length=4096)], Identity], Meta(max_length=100_000)
]
"""Every node of a client's project, in dependency order."""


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


def receive(settings: Settings, ledger: Ledger, post: Post, pins: set[str]) -> Receipt:
    """Check a client's results, and record them with its run.

    A record keeps the counter of its id under the number that the run gets here, so whatever is sent twice
    is recorded once. Times are shifted to this machine's clock and order the results of a key, so that a
    late post does not overrule a newer refresh. `pins` are the nodes that are Manual in the server's code:
    a result for one is declined unless the client's code has it Manual too.
    """
    assert settings.remote
    bundle, shift = post.bundle, time.time() - post.sent
    if len(bundle.records) > PART:
        raise UsageError(f"a post may have {PART:,} records at most", "Send the run in several parts.")
    check(bundle, settings.state_folder)
    if ledger.exists and post.ledger == ledger_name(ledger):  # the client is in the server's own folder
        return Receipt(ledger=post.ledger, run_id=post.run.run_id)
    if missing := missing_from_store(settings, bundle):
        raise Conflict(
            f"the server's store lacks {count(len(missing), 'result')} of the run: "
            f"{join_truncated(missing, 3)}",
            "Upload them, and send the run again.",
        )
    note_copies(ledger, settings.remote.artifacts, bundle)
    backlog = Backlog(settings, ledger) if bundle.records else None
    differing = set()
    declined = pins.difference(post.pins).intersection(record.node for record in bundle.records)
    with ledger.writing() as transaction:
        ledger.begin(run := _local_run(post, shift, _find_client_run(ledger, post.run.run_id)))
        ledger.commit(transaction)
        importer = Importer(ledger, transaction, bundle)
        for record in (each for each in bundle.records if each.node not in declined):
            record.created = _local_time(record.created, shift)
            if importer.store(record, run.number << RUN_SHIFT | record.id & _COUNTER):
                if _differs(record, next(importer.with_same_hash(record), None)):
                    differing.add(record.node)
                importer.insert(record, partial(_is_later, record))
        grown = {
            node: (before, Mark(before + len(records), max(record.id for record in records)))
            for node, (before, records) in importer.finish().items()
        }
    if backlog and not (backlog.uploads or backlog.live) and run.number <= backlog.last_run + 1:
        # Or a server that runs nothing itself would go through ever more records in search of uploads.
        store, through = settings.remote.artifacts, max(run.number, backlog.last_run)
        catalog.save(ledger, store, {}, catalog.UploadState(store, through + 1))
    prune(ledger, settings.retention, len(bundle.records))
    ledger.current_run = (
        None  # the backup is left to the server's maintenance, so that no client waits for it
    )
    return Receipt(
        ledger=ledger_name(ledger),
        run_id=run.run_id,
        grown=grown,
        differing=sorted(differing),
        declined=sorted(declined),
    )


def missing_from_store(settings: Settings, bundle: Bundle) -> list[str]:
    """Return the paths of a bundle's artifacts that the store lacks.

    Digests are checked by whoever reads one.
    """
    by_pack: dict[str, dict[str, Artifact]] = {}
    for record, pack in zip(bundle.records, bundle.packs, strict=True):
        by_pack.setdefault(pack, {})[record.artifact.path] = record.artifact
    jobs = [("", [each]) for each in by_pack.pop("", {}).values()]
    jobs += [(pack, list(members.values())) for pack, members in by_pack.items()]

    def lacking(job: tuple[str, list[Artifact]]) -> list[Artifact]:
        assert settings.remote
        pack, wanted = job
        url = (
            f"{settings.remote.artifacts}/{packs.FOLDER}/{pack}" if pack else object_url(settings, wanted[0])
        )
        try:
            found = connections.call(url, settings, "info")
            if found["type"] != "file" or not pack:
                return [] if (found["type"], found["size"]) == ("file", wanted[0].size) else wanted
            start = max(0, found["size"] - packs.TAIL)
            members = set(packs.names(connections.call(url, settings, "cat_file", start=start)))
        except FileNotFoundError:
            return wanted
        return [each for each in wanted if object_name(settings, each) not in members]

    return [
        each.path
        for absent in connections.map_concurrently(lacking, jobs, settings.access)
        for each in absent
    ]


def _find_client_run(ledger: Ledger, client_run_id: str) -> Run | None:
    mention = client_run_id.encode()
    recent = islice(ledger.scan("runs", backwards=True), _RUNS_SEARCHED)
    runs = (decode_run(data) for _, data in recent if mention in data)
    return next((run for run in runs if run.client_run_id == client_run_id), None)


def _local_run(post: Post, shift: float, earlier: Run | None) -> Run:
    """Build the server's entry for a posted run.

    One that has not ended counts as interrupted until it does.
    """
    if earlier and earlier.status != "interrupted":
        return earlier
    theirs = post.run
    run = Run(**structs.asdict(theirs), triggered_by="client", client_run_id=theirs.run_id)
    run.number, run.run_id = (earlier.number, earlier.run_id) if earlier else (0, os.urandom(6).hex())
    run.started = _local_time(theirs.started, shift)
    run.finished = theirs.finished and _local_time(theirs.finished, shift)
    return run


def _local_time(moment: float, shift: float) -> float:
    """Convert a client's time to this clock.

    It is never in the future, where it would outrank later results.
    """
    return max(0.0, min(moment + shift, time.time()))


def _is_later(record: Record, other: Record) -> bool:
    return other.created > record.created


def _differs(record: Record, other: Record | None) -> bool:
    return (
        other is not None
        and (other.inputs, other.outcome.reads) == (record.inputs, record.outcome.reads)
        and other.artifact.digest != record.artifact.digest
    )


class Translation:
    """Translates between a client's node ids and the server's, when only one of them has a rename.

    The server keeps a node's history under the name in its own ledger, until its own code is renamed.
    """

    def __init__(self, ledger: Ledger, declared: Declared) -> None:
        self._identities, self._declared = Identities(ledger), declared
        self._to_server = self._identities.renames(declared)
        self._to_client = {ours: theirs for theirs, ours in self._to_server.items()}

    def wants(self, wants: list[Want]) -> list[Want]:
        return [structs.replace(want, node=self._ours(want.node)) for want in wants]

    def listing(self, listing: Listing) -> Listing:
        for record in listing.bundle.records:
            record.node = self._theirs(record.node)
        listing.marks = {self._theirs(node): mark for node, mark in listing.marks.items()}
        listing.more = [structs.replace(want, node=self._theirs(want.node)) for want in listing.more]
        return listing

    def post(self, post: Post) -> Post:
        """Translate a post. The commit that records it also stores how the client declares its nodes."""
        for node, identity in self._declared.items():
            self._identities.keep(
                self._ours(node), msgpack.encode(identity.with_inputs_renamed(self._to_server))
            )
        for record in post.bundle.records:
            record.node = self._ours(record.node)
        post.pins = list(map(self._ours, post.pins))
        return post

    def pins(self, pins: set[str]) -> set[str]:
        """Translate the Manual nodes of the server's code, which may be renamed ahead of its ledger."""
        return set(map(self._ours, pins))

    def receipt(self, receipt: Receipt) -> Receipt:
        receipt.grown = {self._theirs(node): grown for node, grown in receipt.grown.items()}
        receipt.differing = list(map(self._theirs, receipt.differing))
        receipt.declined = list(map(self._theirs, receipt.declined))
        return receipt

    def _ours(self, node: str) -> str:
        return self._to_server.get(node, node)

    def _theirs(self, node: str) -> str:
        return self._to_client.get(node, node)
