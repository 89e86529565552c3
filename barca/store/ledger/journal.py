"""The journal: which keys the ledger's latest transactions touched, so that the export copies only those.

Every write goes through a `Journalled` transaction, so a database added to the ledger is exported
and backed up with no further code. An entry starts with a random token. The export remembers the
last entry that it applied, and one that cannot find it again is built anew: it has fallen too far
behind, or a power cut undid that transaction.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import lmdb
from msgspec import msgpack

DERIVED = ("journal", "sheets")
"""Databases that are not exported: the ledger means the same without them."""
_KEPT_ENTRIES = 128
_TOKEN = 8
Changes = dict[str, list[bytes]]
Values = dict[bytes, bytes | None]
"""What was written under each key of a database, or None if it was deleted."""
Written = dict[str, Values]


class Journalled:
    """A write transaction that records in the journal each key that it puts or deletes."""

    def __init__(
        self,
        transaction: lmdb.Transaction,
        databases: dict[str, Any],
        committed: Callable[[bytes, Written], None],
    ) -> None:
        """`committed` is given the token of the journal's new entry, and what the transaction wrote."""
        self._transaction, self._databases, self._committed = transaction, databases, committed
        self._touched: defaultdict[Any, Values] = defaultdict(dict)
        self.get, self.stat = transaction.get, transaction.stat

    def __enter__(self) -> "Journalled":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            self._transaction.abort()
            return
        token = os.urandom(_TOKEN)
        with self._transaction:
            touched = self._touched
            changes = {
                n: touched[db] for n, db in self._databases.items() if n not in DERIVED and touched[db]
            }
            if changes:
                _append(self._transaction, self._databases["journal"], token, changes)
        if changes:
            self._committed(token, changes)

    def put(self, key: bytes, value: bytes, *, db: Any, overwrite: bool = True) -> bool:
        if written := self._transaction.put(key, value, overwrite=overwrite, db=db):
            self._touched[db][key] = value
        return written

    def delete(self, key: bytes, *, db: Any) -> bool:
        if deleted := self._transaction.delete(key, db=db):
            self._touched[db][key] = None
        return deleted

    def drop(self, db: Any, *, delete: bool) -> None:
        self._touched[db] |= dict.fromkeys(map(bytes, self._transaction.cursor(db).iternext(values=False)))
        self._transaction.drop(db, delete=delete)

    def cursor(self, db: Any) -> "_Cursor":
        return _Cursor(self._transaction.cursor(db), self._touched[db])


class _Cursor:
    def __init__(self, cursor: lmdb.Cursor, touched: Values) -> None:
        self._cursor, self._touched = cursor, touched

    def __getattr__(self, name: str) -> Any:
        if name in ("put", "replace", "pop"):
            raise AttributeError(f"a cursor's {name} would escape the journal: use the transaction's put")
        return getattr(self._cursor, name)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._cursor)

    def putmulti(self, items: Iterable[tuple[bytes, bytes]]) -> None:
        rows = list(items)
        self._cursor.putmulti(rows)
        self._touched.update(rows)

    def delete(self) -> bool:
        if key := bytes(self._cursor.key()):
            self._touched[key] = None
        return self._cursor.delete()


def position(transaction: lmdb.Transaction, journal: Any) -> bytes:
    """Return the number and token of the journal's latest entry."""
    cursor = transaction.cursor(journal)
    return bytes(cursor.key()) + cursor.value()[:_TOKEN] if cursor.last() else b""


def changes_since(transaction: lmdb.Transaction, journal: Any, since: bytes) -> Changes | None:
    """Return the keys touched since a position, by database, or None if the journal lacks that position."""
    if (entries := _entries_since(transaction, journal, since)) is None:
        return None
    changes: Changes = {}
    for entry in entries:
        for database, keys in msgpack.decode(entry[_TOKEN:]).items():
            changes.setdefault(database, []).extend(keys)
    return changes


def written_since(
    transaction: lmdb.Transaction, database: Callable[[str], Any], since: bytes, known: dict[bytes, Written]
) -> Written | None:
    """Return the present values of the keys in `changes_since`.

    `known` has what some transactions wrote, by token. Reading it all back would map the whole ledger into
    the memory of a large run.
    """

    def read(name: str, keys: list[bytes]) -> Values:
        found = cast(list[tuple[bytes, bytes]], transaction.cursor(database(name)).getmulti(keys))
        return dict.fromkeys(keys) | dict(found)

    if (entries := _entries_since(transaction, database("journal"), since)) is None:
        return None
    written: Written = {}
    for entry in entries:
        changes = known.get(entry[:_TOKEN]) or {
            name: read(name, keys) for name, keys in msgpack.decode(entry[_TOKEN:]).items()
        }
        for name, values in changes.items():
            written.setdefault(name, {}).update(values)
    return written


def _entries_since(transaction: lmdb.Transaction, journal: Any, since: bytes) -> list[bytes] | None:
    cursor = transaction.cursor(journal)
    if not (since and cursor.set_key(since[:-_TOKEN]) and cursor.value()[:_TOKEN] == since[-_TOKEN:]):
        return None
    return list(map(bytes, cursor.iternext(keys=False))) if cursor.next() else []


def _append(transaction: lmdb.Transaction, journal: Any, token: bytes, written: Written) -> None:
    cursor = transaction.cursor(journal)
    number = int.from_bytes(cursor.key()) + 1 if cursor.last() else 1
    changes = {name: list(values) for name, values in written.items()}
    cursor.put(number.to_bytes(8), token + msgpack.encode(changes), append=True)
    if number % _KEPT_ENTRIES == 0:  # in bulk, so that most commits write no page for it
        while cursor.first() and int.from_bytes(cursor.key()) <= number - _KEPT_ENTRIES:
            cursor.delete()
