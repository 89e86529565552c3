"""Telling from an environment's ledger what each of its artifact files is.

Several records may name one file, after a revert, a refresh, an `accept` or a sensor's poll. The
file is current if any of them is.
"""

import os
import time
from functools import cache

from msgspec import msgpack

from barca.planner.records import Record
from barca.store.eviction.policy import Item, Kind
from barca.store.eviction.usage import Usage
from barca.store.ledger.ledger import Ledger
from barca.store.remote.catalog import holds, upload_state

_AWAITING_RECORD = 60
"""Seconds for which a file that no record names is kept, since its record may be about to be committed."""


def identify(ledger: Ledger, files: dict[str, Item], scanned_at: float, store: str | None) -> None:
    """Find out from a ledger whether each of its artifact files is current, superseded or unrecorded.

    Several records may name one file, which is current if any of them is. `store` is where this
    environment's results are uploaded, and one that has not arrived there is kept.
    """
    usage = Usage(ledger)
    confirmed_there = upload_state(ledger).store == store
    in_use = usage.nodes_in_use()  # first: a run that ends now is then seen in the records
    decode, node_read = msgpack.Decoder(Record).decode, cache(lambda node: usage.last_read(node, ""))
    shared = set()  # by two nodes: one was renamed, and the other took its name and gave the same bytes
    for _, data in ledger.scan("records"):
        record = decode(data)
        artifact = record.outcome.artifact
        if artifact and (item := files.get(artifact.path)):
            if item.records and item.node != record.node:
                shared.add(item.path)
            item.node, item.key, item.artifact = record.node, record.key, artifact
            item.used = max(item.used, record.created) if item.records else record.created
            item.records.append(record.id)
    recent = max(scanned_at - _AWAITING_RECORD, _created(ledger))
    for item in files.values():
        if not item.artifact:
            item.kept = item.used >= recent
            continue
        held = confirmed_there and holds(ledger, item.artifact)
        item.kept = item.node in in_use or item.path in shared or bool(store and not held)
        if is_current(ledger, item):
            item.kind = Kind.STORE_HELD if held else Kind.CURRENT
            item.used = max(item.used, node_read(item.node), usage.last_read(item.node, item.key))
        else:
            item.kind = Kind.SUPERSEDED


def is_current(ledger: Ledger, item: Item) -> bool:
    return any(record in item.records for _, record in ledger.candidates(item.node, item.key)[:1])


def _created(ledger: Ledger) -> float:
    """Return when a ledger was created, by its lock file. No older file can be waiting for its record."""
    try:
        return os.path.getmtime(f"{ledger.folder}/claims")
    except OSError:
        return time.time()
