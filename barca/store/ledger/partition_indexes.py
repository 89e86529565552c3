"""Sheets in the ledger: a header per node, then pages of rows and pages of keys."""

import os
from collections.abc import Iterator
from itertools import compress, count
from typing import Any

import lmdb
from msgspec import Struct, msgpack

from barca.planner.hashing import digest
from barca.planner.keys import Keys
from barca.planner.partition_index import BLANK, PAGE, PartitionIndex, identities, page_count, rows_of
from barca.store.ledger.ledger import Ledger

_ROWS, _KEYS = b"r", b"k"


class _Header(Struct, array_like=True):
    basis: str
    keys: str
    pages: int
    results: int  # the node's count of results: if it has moved on, another run knows better
    version: str
    reopened: list[str] = []  # the keys that a teammate has had a result for since


def load_index(ledger: Ledger, node: str, basis: str, keys: Keys) -> PartitionIndex | None:
    prefix, database = digest(node).encode(), ledger.database("sheets")
    results = ledger.history(node).results
    with ledger.reading() as transaction:
        header = _header(transaction, database, prefix)
        if header is None or (header.basis, header.results) != (basis, results):
            return None

        def pages(kind: bytes, size: int = header.pages) -> Iterator[Any]:
            for number in range(size):
                yield msgpack.decode(transaction.get(prefix + kind + number.to_bytes(4), b"", db=database))

        sheet = PartitionIndex.from_pages(pages(_ROWS))
        sheet.version = header.version
        if header.keys != keys.digest:
            sheet = sheet.rearranged([key for page in pages(_KEYS) for key in page], keys)
    if reopened := set(header.reopened):
        for row in compress(count(), map(reopened.__contains__, map(keys.label, range(len(keys))))):
            sheet.put(row, BLANK, None, 0, "")
    return sheet


def reopen_rows(
    ledger: Ledger, transaction: lmdb.Transaction, node: str, labels: list[str], before: int, after: int
) -> None:
    """Keep the sheet of a node whose count of results has grown by these keys alone."""
    prefix = digest(node).encode()
    header = _header(transaction, ledger.database("sheets"), prefix)
    if header and header.results == before:
        header.results, header.reopened = after, list({*header.reopened, *labels})
        if len(header.reopened) <= header.pages * PAGE // 2:
            ledger.put(transaction, "sheets", prefix, header)


def drop_index(ledger: Ledger, transaction: lmdb.Transaction, node: str) -> None:
    """Its count of results then matches none, and the next save still knows which pages there are."""
    prefix = digest(node).encode()
    if header := _header(transaction, ledger.database("sheets"), prefix):
        header.results = -1
        ledger.put(transaction, "sheets", prefix, header)


def move_index(ledger: Ledger, transaction: lmdb.Transaction, old: str, new: str) -> None:
    start, database = digest(old).encode(), ledger.database("sheets")
    for key, data in list(ledger.between("sheets", start, start + b"\xff")):
        transaction.put(digest(new).encode() + key[len(start) :], data, db=database)
        transaction.delete(key, db=database)


def save_index(
    ledger: Ledger,
    transaction: lmdb.Transaction,
    node: str,
    basis: str,
    keys: Keys,
    sheet: PartitionIndex,
    results: int,
) -> None:
    prefix, database = digest(node).encode(), ledger.database("sheets")
    before, pages = _header(transaction, database, prefix), page_count(len(keys))
    new_keys = not before or before.keys != keys.digest
    for number in sheet.dirty if before and before.version == sheet.version else range(pages):
        if number < pages:
            place = number.to_bytes(4)
            ledger.put(transaction, "sheets", prefix + _ROWS + place, sheet.page(number))
            if new_keys:
                ledger.put(
                    transaction, "sheets", prefix + _KEYS + place, identities(keys.values[rows_of(number)])
                )
    for number in range(pages, before.pages if before else 0):
        for kind in (_ROWS, _KEYS):
            transaction.delete(prefix + kind + number.to_bytes(4), db=database)
    sheet.version = os.urandom(8).hex()
    sheet.dirty.clear()
    ledger.put(transaction, "sheets", prefix, _Header(basis, keys.digest, pages, results, sheet.version))


def _header(transaction: lmdb.Transaction, database: Any, prefix: bytes) -> _Header | None:
    data = transaction.get(prefix, db=database)
    return msgpack.decode(data, type=_Header) if data else None
