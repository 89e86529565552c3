"""The journal: which keys the ledger's latest transactions touched, so that the export copies only those.

Every write goes through a `Journalled` transaction, so a database added to the ledger is exported
and backed up with no further code. An entry starts with a random token. The export remembers the
last entry that it applied, and one that cannot find it again is built anew: it has fallen too far
behind, or a power cut undid that transaction.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import lmdb
from msgspec import msgpack

DERIVED = ("journal", "sheets")
"""Databases that are not exported: the ledger means the same without them."""
_KEPT_ENTRIES = 128
_TOKEN = 8
Changes = dict[str, list[bytes]]


class Journalled:
    """A write transaction that records in the journal each key that it puts or deletes."""

    def __init__(
        self, transaction: lmdb.Transaction, databases: dict[str, Any], committed: Callable[[], None]
    ) -> None:
        self._transaction, self._databases, self._committed = transaction, databases, committed
        self._touched: defaultdict[Any, list[bytes]] = defaultdict(list)
        self.get, self.stat = transaction.get, transaction.stat

    def __enter__(self) -> "Journalled":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            self._transaction.abort()
            return
        with self._transaction:
            touched = self._touched
            changes = {
                n: touched[db] for n, db in self._databases.items() if n not in DERIVED and touched[db]
            }
            if changes:
                _append(self._transaction, self._databases["journal"], changes)
        if changes:
            self._committed()

    def put(self, key: bytes, value: bytes, *, db: Any, overwrite: bool = True) -> bool:
        if written := self._transaction.put(key, value, overwrite=overwrite, db=db):
            self._touched[db].append(key)
        return written

    def delete(self, key: bytes, *, db: Any) -> bool:
        if deleted := self._transaction.delete(key, db=db):
            self._touched[db].append(key)
        return deleted

    def drop(self, db: Any, *, delete: bool) -> None:
        self._touched[db] += map(bytes, self._transaction.cursor(db).iternext(values=False))
        self._transaction.drop(db, delete=delete)

    def cursor(self, db: Any) -> "_Cursor":
        return _Cursor(self._transaction.cursor(db), self._touched[db])


class _Cursor:
    def __init__(self, cursor: lmdb.Cursor, touched: list[bytes]) -> None:
        self._cursor, self._touched = cursor, touched

    def __getattr__(self, name: str) -> Any:
        if name in ("put", "replace", "pop"):
            raise AttributeError(f"a cursor's {name} would escape the journal: use the transaction's put")
        return getattr(self._cursor, name)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._cursor)

    def putmulti(self, items: Iterable[tuple[bytes, bytes]], **options: bool) -> None:
        rows = list(items)
        self._cursor.putmulti(rows, **options)
        self._touched += [key for key, _ in rows]

    def delete(self) -> bool:
        self._touched += filter(None, [bytes(self._cursor.key())])
        return self._cursor.delete()


def position(transaction: lmdb.Transaction, journal: Any) -> bytes:
    """Return the number and token of the journal's latest entry."""
    cursor = transaction.cursor(journal)
    return bytes(cursor.key()) + cursor.value()[:_TOKEN] if cursor.last() else b""


def changes_since(transaction: lmdb.Transaction, journal: Any, since: bytes) -> Changes | None:
    """Return the keys touched since a position, by database, or None if the journal lacks that position."""
    cursor = transaction.cursor(journal)
    if not (since and cursor.set_key(since[:-_TOKEN]) and cursor.value()[:_TOKEN] == since[-_TOKEN:]):
        return None
    changes: Changes = {}
    while cursor.next():
        for database, keys in msgpack.decode(cursor.value()[_TOKEN:]).items():
            changes.setdefault(database, []).extend(keys)
    return changes


def _append(transaction: lmdb.Transaction, journal: Any, changes: Changes) -> None:
    cursor = transaction.cursor(journal)
    number = int.from_bytes(cursor.key()) + 1 if cursor.last() else 1
    cursor.put(number.to_bytes(8), os.urandom(_TOKEN) + msgpack.encode(changes), append=True)
    if number % _KEPT_ENTRIES == 0:  # in bulk, so that most commits write no page for it
        while cursor.first() and int.from_bytes(cursor.key()) <= number - _KEPT_ENTRIES:
            cursor.delete()
