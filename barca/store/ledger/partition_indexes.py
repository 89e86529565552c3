"""Partition indexes as the ledger stores them: a header per node, then pages of rows and pages of keys."""

import os
from collections.abc import Iterator
from itertools import compress, count
from typing import Any

import lmdb
from msgspec import Struct, msgpack

from barca.planner.hashing import digest
from barca.planner.keys import Keys
from barca.planner.partition_index import BLANK, PAGE, PartitionIndex, identities, page_count, rows_of
from barca.planner.records import RUN_SHIFT
from barca.store.ledger import timeline
from barca.store.ledger.ledger import Ledger

_ROWS, _KEYS = b"r", b"k"


class _Header(Struct, array_like=True):
    shared_hash: str
    keys: str
    pages: int
    results: int  # the node's count of results: if it differs now, another run has added some
    version: str
    reopened: list[str] = []  # the keys for which a teammate's result has arrived since


def read_index(ledger: Ledger, node: str) -> PartitionIndex | None:
    """Return a node's index as it is stored, for `load_index` to check once the node's keys are known."""
    prefix, database = digest(node).encode(), ledger.database("sheets")
    with ledger.reading() as transaction:
        header = _header(transaction, database, prefix)
        return _rows(transaction, database, prefix, header) if header else None


def load_index(
    ledger: Ledger, node: str, shared_hash: str, keys: Keys, read: PartitionIndex | None = None
) -> PartitionIndex | None:
    """Return a node's stored index in the order of `keys`, unless its hash or its results have changed.

    `read` is what `read_index` returned earlier. It is used if it is still the stored version.
    """
    prefix, database = digest(node).encode(), ledger.database("sheets")
    results = ledger.history(node).results
    with ledger.reading() as transaction:
        header = _header(transaction, database, prefix)
        if header is None or (header.shared_hash, header.results) != (shared_hash, results):
            return None
        is_current = read and read.version == header.version
        index = read if read and is_current else _rows(transaction, database, prefix, header)
        if header.keys != keys.digest:
            pages = _pages(transaction, database, prefix + _KEYS, header.pages)
            index = index.rearranged([key for page in pages for key in page], keys)
    if reopened := set(header.reopened):
        for row in compress(count(), map(reopened.__contains__, map(keys.label, range(len(keys))))):
            index.put(row, BLANK, None, 0, "")
    return index


def reopen_rows(
    ledger: Ledger, transaction: lmdb.Transaction, node: str, labels: list[str], before: int, after: int
) -> None:
    """Keep the index of a node whose new results are all for these keys, and clear only their rows."""
    prefix = digest(node).encode()
    header = _header(transaction, ledger.database("sheets"), prefix)
    if header and header.results == before:
        header.results, header.reopened = after, list({*header.reopened, *labels})
        if len(header.reopened) <= header.pages * PAGE // 2:
            ledger.put(transaction, "sheets", prefix, header)


def drop_index(ledger: Ledger, transaction: lmdb.Transaction, node: str) -> None:
    """Invalidate a node's index. The header stays, so that the next save knows which pages exist."""
    prefix = digest(node).encode()
    if header := _header(transaction, ledger.database("sheets"), prefix):
        header.results = -1
        ledger.put(transaction, "sheets", prefix, header)


def move_index(ledger: Ledger, transaction: lmdb.Transaction, old: str, new: str) -> None:
    """Store a node's index under its new id."""
    start, database = digest(old).encode(), ledger.database("sheets")
    for key, data in list(ledger.between("sheets", start, start + b"\xff")):
        transaction.put(digest(new).encode() + key[len(start) :], data, db=database)
        transaction.delete(key, db=database)


def save_index(
    ledger: Ledger,
    transaction: lmdb.Transaction,
    node: str,
    shared_hash: str,
    keys: Keys,
    index: PartitionIndex,
    results: int,
) -> None:
    """Write the pages of an index that have changed since it was loaded."""
    prefix, database = digest(node).encode(), ledger.database("sheets")
    before, pages = _header(transaction, database, prefix), page_count(len(keys))
    new_keys = not before or before.keys != keys.digest
    if before and new_keys:
        _note_changed_keys(ledger, transaction, prefix, before.pages, keys, index)
    for number in index.dirty if before and before.version == index.version else range(pages):
        if number < pages:
            suffix = number.to_bytes(4)
            ledger.put(transaction, "sheets", prefix + _ROWS + suffix, index.page(number))
            if new_keys:
                ledger.put(
                    transaction, "sheets", prefix + _KEYS + suffix, identities(keys.values[rows_of(number)])
                )
    for number in range(pages, before.pages if before else 0):
        for kind in (_ROWS, _KEYS):
            transaction.delete(prefix + kind + number.to_bytes(4), db=database)
    index.version = os.urandom(8).hex()
    index.dirty.clear()
    ledger.put(
        transaction, "sheets", prefix, _Header(shared_hash, keys.digest, pages, results, index.version)
    )


def _note_changed_keys(
    ledger: Ledger,
    transaction: lmdb.Transaction,
    prefix: bytes,
    pages: int,
    keys: Keys,
    index: PartitionIndex,
) -> None:
    """Enter in the timeline the keys that the stored index has and `keys` lacks, and those that are back."""

    database = ledger.database("sheets")
    old = [key for page in _pages(transaction, database, prefix + _KEYS, pages) for key in page]
    new = identities(keys.values)
    if gone := set(old).difference(new) if old != new[: len(old)] else None:
        ids = [each for page in _pages(transaction, database, prefix + _ROWS, pages) for each in page[2]]
        timeline.note(ledger, transaction, filter(None, compress(ids, map(gone.__contains__, old))), True)
    first_new = (ledger.current_run.number if ledger.current_run else 0) << RUN_SHIFT
    added = (
        index.ids[len(old) :]
        if gone is None
        else compress(index.ids, map(set(new).difference(old).__contains__, new))
    )
    timeline.note(ledger, transaction, (each for each in added if 0 < each < first_new))


def _rows(transaction: lmdb.Transaction, database: Any, prefix: bytes, header: _Header) -> PartitionIndex:
    index = PartitionIndex.from_pages(_pages(transaction, database, prefix + _ROWS, header.pages))
    index.version = header.version
    return index


def _pages(transaction: lmdb.Transaction, database: Any, prefix: bytes, pages: int) -> Iterator[Any]:
    for number in range(pages):
        yield msgpack.decode(transaction.get(prefix + number.to_bytes(4), b"", db=database))


def _header(transaction: lmdb.Transaction, database: Any, prefix: bytes) -> _Header | None:
    data = transaction.get(prefix, db=database)
    return msgpack.decode(data, type=_Header) if data else None
