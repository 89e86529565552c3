"""The catalog of what the remote store has confirmed, which is the ledger's `uploads` database.

    \\0               -> UploadState
    an artifact path -> RemoteCopy

An artifact that a record names and that has no `RemoteCopy` is pending. So a run that was killed, or
had no store, needs to leave no note. The `UploadState` only says in which runs to look.
"""

import os

from msgspec import Struct, msgpack

from barca.planner.records import Artifact
from barca.store.ledger.ledger import UPLOAD_STATE_KEY, Ledger, name_key
from barca.store.remote.connections import StoreError


class RemoteCopy(Struct, frozen=True, array_like=True, gc=False):
    """Where the store has an artifact."""

    pack: str = ""  # the pack that it is in, unless it is an object of its own
    stamp: int = 0  # the change time of the file as it was fetched: see `Artifact.stamp`


class UploadState(Struct, frozen=True, array_like=True):
    """Which store the catalog is about, and which runs may still have results to upload."""

    store: str = ""
    next_run: int = 0  # the results of earlier runs are all sent,
    open_runs: tuple[int, ...] = ()  # except for these runs'
    error: str | None = None  # why the last upload failed


_decode_copy = msgpack.Decoder(RemoteCopy).decode


def holds(ledger: Ledger, artifact: Artifact) -> bool:
    """Return whether the store that this ledger last used has confirmed an artifact. It makes no request."""
    return copy_of(ledger, artifact) is not None


def copy_of(ledger: Ledger, artifact: Artifact) -> RemoteCopy | None:
    data = ledger.get("uploads", name_key(artifact.path))
    return _decode_copy(data) if data else None


def upload_state(ledger: Ledger) -> UploadState:
    data = ledger.get("uploads", UPLOAD_STATE_KEY)
    return msgpack.decode(data, type=UploadState) if data else UploadState()


def unmounted(ledger: Ledger, store: str) -> StoreError | None:
    """Return an error if a directory store that held results is missing.

    A bare mount point would lose uploads.
    """
    used = store.startswith("/") and ledger.count("uploads") > 1 and upload_state(ledger).store == store
    if used and not os.path.isdir(store):
        return StoreError(
            f"the store {store} is not there: mount it, or create it again if it is gone for good",
            "The results that a new directory lacks are computed again.",
        )
    return None


def save(
    ledger: Ledger, store: str, copies: dict[str, RemoteCopy | None], state: UploadState | None = None
) -> None:
    """Record copies by path, with None for one that the store has lost. Another store's are forgotten."""
    with ledger.writing() as transaction:
        database = ledger.database("uploads")
        data = transaction.get(UPLOAD_STATE_KEY, db=database)
        if not data or msgpack.decode(data, type=UploadState).store != store:
            transaction.drop(database, delete=False)
            state = state or UploadState(store)
        if state:
            ledger.put(transaction, "uploads", UPLOAD_STATE_KEY, state)
        for path, copy in copies.items():
            if copy:
                ledger.put(transaction, "uploads", name_key(path), copy)
            else:
                transaction.delete(name_key(path), db=database)
