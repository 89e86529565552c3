"""What the store has confirmed, in the ledger's `uploads` database.

    \\0               -> Account: which store this is about, and how far its records are sent
    an artifact path -> Copy

Whatever a record names and has no `RemoteCopy` is pending, so a run that was killed, or had no store,
needs to leave no note. The `Account` only says in which runs to look.
"""

import os

from msgspec import Struct, msgpack

from barca.planner.records import Artifact
from barca.store.ledger.ledger import Ledger, name_key
from barca.store.remote.connections import StoreError

ACCOUNT = b"\0"


class RemoteCopy(Struct, frozen=True, array_like=True, gc=False):
    pack: str = ""  # the pack that it is in, unless it is an object of its own
    stamp: int = 0  # the change time of the file as it was fetched: see `Artifact.stamp`


class Account(Struct, frozen=True, array_like=True):
    store: str = ""
    next_run: int = 0  # the results of earlier runs are all sent,
    open_runs: tuple[int, ...] = ()  # except for these runs'
    error: str | None = None  # why the last upload failed


_decode_copy = msgpack.Decoder(RemoteCopy).decode


def holds(ledger: Ledger, artifact: Artifact) -> bool:
    """Whether the store that this ledger last used has confirmed the artifact. It asks no network."""
    return copy_of(ledger, artifact) is not None


def copy_of(ledger: Ledger, artifact: Artifact) -> RemoteCopy | None:
    data = ledger.get("uploads", name_key(artifact.path))
    return _decode_copy(data) if data else None


def account_of(ledger: Ledger) -> Account:
    data = ledger.get("uploads", ACCOUNT)
    return msgpack.decode(data, type=Account) if data else Account()


def unmounted(ledger: Ledger, store: str) -> StoreError | None:
    """A directory that held results is never made again: what went into a bare mount point would be lost."""
    used = store.startswith("/") and ledger.count("uploads") > 1 and account_of(ledger).store == store
    if used and not os.path.isdir(store):
        return StoreError(
            f"the store {store} is not there: mount it, or create it again if it is gone for good",
            "The results that a new directory lacks are computed again.",
        )
    return None


def save(
    ledger: Ledger, store: str, copies: dict[str, RemoteCopy | None], account: Account | None = None
) -> None:
    """`copies` are by path, None for one that the store has lost. Another store's are forgotten."""
    with ledger.writing() as transaction:
        database = ledger.database("uploads")
        data = transaction.get(ACCOUNT, db=database)
        if not data or msgpack.decode(data, type=Account).store != store:
            transaction.drop(database, delete=False)
            account = account or Account(store)
        if account:
            ledger.put(transaction, "uploads", ACCOUNT, account)
        for path, copy in copies.items():
            if copy:
                ledger.put(transaction, "uploads", name_key(path), copy)
            else:
                transaction.delete(name_key(path), db=database)
