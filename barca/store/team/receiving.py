"""The server's side of a post: checking a client's results, and recording them with its run.

A record keeps the counter of its id under the number that the run gets here, so whatever is sent
twice is recorded once. Times are moved to this machine's clock. They order the results of a key,
so that a post which comes days late does not overrule a refresh made meanwhile.
"""

import os
import time
from functools import partial
from itertools import islice

from msgspec import structs

from barca.errors import Conflict, UsageError, join_truncated
from barca.planner.records import RUN_SHIFT, Artifact, Record
from barca.settings.config import Settings
from barca.store.ledger.ledger import Ledger, decode_run
from barca.store.ledger.retention import prune
from barca.store.ledger.runs import Run
from barca.store.remote import catalog, connections, packs
from barca.store.remote.downloads import object_name, object_url
from barca.store.remote.uploads import Backlog
from barca.store.team.bundling import ledger_name
from barca.store.team.checking import check
from barca.store.team.intake import Importer, note_copies
from barca.store.team.wire import PART, Bundle, Mark, Post, Receipt
from barca.text.formats import count

_RUNS_SEARCHED = 10_000
_COUNTER = (1 << RUN_SHIFT) - 1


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

    return [each.path for absent in connections.each(lacking, jobs, settings.access) for each in absent]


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
