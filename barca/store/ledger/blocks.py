"""The parts of blocks of code, which the ledger keeps among its definitions, under their own hashes."""

from collections.abc import Iterable

import lmdb
from msgspec import msgpack

from barca.planner.block_parts import Parts, in_use
from barca.store.ledger.ledger import Ledger


def load_block(ledger: Ledger, name: str) -> Parts:
    """Return a block's parts, or none if they are unknown."""
    if parts := in_use(name):
        return dict(parts)
    stored = ledger.get("definitions", name.encode())
    return msgpack.decode(stored, type=Parts) if stored else {}


def save_blocks(ledger: Ledger, transaction: lmdb.Transaction, names: Iterable[str]) -> None:
    """Store those of the present analysis's blocks that the ledger lacks."""
    database = ledger.database("definitions")
    for name in names:
        if transaction.get(name.encode(), db=database) is None and (parts := in_use(name)):
            ledger.put(transaction, "definitions", name.encode(), dict(parts))
