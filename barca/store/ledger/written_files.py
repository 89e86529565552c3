"""The history of the files that steps write, which all of a project's environments share.

It is an LMDB database of its own in `.barca/written`, made when a step first leaves a file. It is in no
backup, since it describes this disk: without it, a step whose file has changed simply runs again.
`barca.planner.written_files` has the rules.
"""

import os
import time
from collections.abc import Iterable
from typing import TypeVar

import lmdb
from msgspec import msgpack

from barca.planner import observed, paths
from barca.planner.hashing import digest
from barca.planner.records import Reads
from barca.planner.written_files import History, Span, Write
from barca.store.ledger.database import open_environment

T = TypeVar("T")


class WrittenFiles:
    """The database of written files. Changes are buffered until `commit`, or until a query needs them."""

    def __init__(self, root: str) -> None:
        self._root, self._folder = root, os.path.join(root, ".barca", "written")
        self._started = time.time()
        self._environment: lmdb.Environment | None = None
        self._writes: list[Write] = []
        self._reads: list[Reads] = []

    def note(self, writes: Iterable[Write], reads: Iterable[Reads]) -> None:
        """Buffer what a step wrote and read."""
        self._writes += writes
        self._reads += reads

    def history(self, name: str) -> History | None:
        return self._get(name, History)

    def last_write(self, name: str, writer: str) -> Span | None:
        return self._get(f"{name}\0{writer}", Span)

    def commit(self) -> None:
        writes, reads, self._writes, self._reads = self._writes, self._reads, [], []
        if not (writes or reads) or not (environment := self._open(create=bool(writes))):
            return
        with environment.begin(write=True) as transaction:
            for write in writes:
                own = f"{write.name}\0{write.writer}"
                history = _decoded(transaction, write.name, History) or History()
                history.add(write, _decoded(transaction, own, Span), self._started)
                transaction.put(_key(write.name), msgpack.encode(history))
                transaction.put(_key(own), msgpack.encode(write.span))
            for name in self._files_in(reads):
                if (known := _decoded(transaction, name, History)) and not known.is_read:
                    known.is_read = True
                    transaction.put(_key(name), msgpack.encode(known))

    def close(self) -> None:
        if self._environment:
            self._environment.close()
            self._environment = None

    def _files_in(self, reads: list[Reads]) -> Iterable[str]:
        for kind, name in {(kind, name) for each in reads for kind, name, _ in each.items}:
            if kind in (observed.GLOB, observed.NAMES):
                yield from paths.matches(self._root, name)
            elif kind in (observed.FILE, observed.DOTENV, observed.CODE):
                yield name

    def _get(self, key: str, kind: type[T]) -> T | None:
        self.commit()
        if not (environment := self._open(create=False)):
            return None
        with environment.begin() as transaction:
            return _decoded(transaction, key, kind)

    def _open(self, create: bool) -> lmdb.Environment | None:
        if not self._environment and (create or os.path.exists(f"{self._folder}/data.mdb")):
            os.makedirs(self._folder, exist_ok=True)
            self._environment = open_environment(self._folder, 0)
        return self._environment


def _key(name: str) -> bytes:
    return digest(name).encode()


def _decoded(transaction: lmdb.Transaction, key: str, kind: type[T]) -> T | None:
    data = transaction.get(_key(key))
    return msgpack.decode(data, type=kind) if data else None
