"""The ledger's `usage` database: what eviction needs to remember. Losing it loses no result.

    w                  -> the disk space of all results ever recorded
    r, node (and key)  -> when it was last read
    m, node            -> it was Manual when it last took part in a run
    l, run number      -> the nodes of a run that has not ended
    e, record id       -> its file was evicted
    t, node            -> some keys were evicted, and not every key has been checked since

Everything is written in transactions that a run commits anyway.
"""

import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import lmdb
from msgspec import msgpack

from barca.planner.nodes import Mode
from barca.planner.records import Artifact, Record
from barca.store.ledger.ledger import Ledger, name_key
from barca.store.ledger.runs import Run
from barca.store.packs import MARKER_BYTES

if TYPE_CHECKING:
    from barca.planner.node_state import NodeState
    from barca.planner.plan import Plan

_WRITTEN, _READ, _MANUAL, _LIVE, _EVICTED, _PARTLY_EVICTED = b"w", b"r", b"m", b"l", b"e", b"t"
_KEYS_NOTED_SINGLY = 256
OVERHEAD = 8192
"""What a file may take beyond its length: the rest of its last block, and a folder of its own."""


def space_for(artifact: Artifact, packs: set[str]) -> int:
    """Return the most disk space that an artifact adds. `packs` gains its pack, which is counted once."""
    if artifact.pack in packs:
        return artifact.size + MARKER_BYTES
    if artifact.pack:
        packs.add(artifact.pack)
    return artifact.size + OVERHEAD


class Usage:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._growth = 0
        self._packs: set[str] = set()
        self._buffered: dict[bytes, bytes | None] = {}  # None deletes
        self._run: Run | None = None
        self._nodes: list[str] = []

    def note_added(self, record: Record) -> None:
        if artifact := record.outcome.artifact:
            self._growth += space_for(artifact, self._packs)

    def note_read(self, names: Iterable[tuple[str, str]]) -> None:
        """Note that these (node, key) pairs were read now. The key "" stands for all of a node's keys."""
        now = msgpack.encode(time.time())
        self._buffered.update({_READ + name_key(f"{node}\0{key}"): now for node, key in names})

    def note_begun(self, run: Run, nodes: list[str], manual: Iterable[str]) -> None:
        """Note which nodes a run uses, so that eviction leaves them alone, and which of them are Manual."""
        self._run, self._nodes = run, nodes
        self._buffered.update({_MANUAL + name_key(node): b"1" for node in manual})

    def note_ended(self, run: Run, plan: "Plan") -> None:
        """Note what a run has read, and which partitioned nodes it found to have a file for every key."""
        outputs = [plan.states[node] for node in plan.scope.outputs]
        read = {*outputs, *sources_of_keys(plan)}
        for node in plan.progress.tallies:
            read.update(link.source for link in plan.states[node].links if link.edge.loaded)
        self.note_read(name for state in read for name in _names(state))
        self.note_evicted((), plan.progress.partly_evicted)
        if run.status == "success" and plan.scope.request.executes:
            whole = (s.node.id for s in outputs if s.node.dimensions and s.selected is None and s.ended)
            self._buffered.update({_PARTLY_EVICTED + name_key(node): None for node in whole})

    def note_evicted(self, records: Iterable[int], partly_evicted: Iterable[str]) -> None:
        self._buffered.update({_EVICTED + record.to_bytes(8): b"1" for record in records})
        self._buffered.update({_PARTLY_EVICTED + name_key(node): b"1" for node in partly_evicted})

    def note_renamed(self, old: str, new: str, keys: Iterable[str]) -> None:
        endings = [(_MANUAL, ""), (_PARTLY_EVICTED, ""), *((_READ, f"\0{key}") for key in {"", *keys})]
        for kind, ending in endings:
            if value := self._ledger.get("usage", name := kind + name_key(old + ending)):
                self._buffered |= {name: None, kind + name_key(new + ending): value}

    def prune(self) -> None:
        """Forget the runs that were killed, and the records that the ledger has dropped."""
        for key, _ in self._entries(_EVICTED):
            if self._ledger.get("records", key) is None:
                self._buffered[_EVICTED + key] = None
        for key, _ in self._entries(_LIVE):
            if not self._ledger.locks.is_held(int.from_bytes(key)):
                self._buffered[_LIVE + key] = None

    def commit(self, transaction: lmdb.Transaction) -> None:
        database = self._ledger.database("usage")
        if self._growth:
            before = int(transaction.get(_WRITTEN, b"0", db=database))
            self._buffered[_WRITTEN] = b"%d" % (before + self._growth)
        if self._run and self._run.status != "running":
            self._buffered[_LIVE + self._run.number.to_bytes(8)] = None
        elif self._run and self._nodes:
            self._buffered[_LIVE + self._run.number.to_bytes(8)] = msgpack.encode(self._nodes)
            self._nodes = []
        for key, value in self._buffered.items():
            if value is None:
                transaction.delete(key, db=database)
            else:
                transaction.put(key, value, db=database)
        self._growth = 0
        self._buffered.clear()

    def save(self) -> None:
        """Commit the buffered changes in a transaction of their own, outside a run."""
        if self._buffered:
            with self._ledger.writing() as transaction:
                self.commit(transaction)

    def written(self) -> int:
        return int(self._ledger.get("usage", _WRITTEN) or 0)

    def last_read(self, node: str, key: str) -> float:
        data = self._ledger.get("usage", _READ + name_key(f"{node}\0{key}"))
        return msgpack.decode(data, type=float) if data else 0

    def was_manual(self, node: str) -> bool:
        return self._ledger.get("usage", _MANUAL + name_key(node)) is not None

    def evicted(self, record: int) -> bool:
        return self._ledger.get("usage", _EVICTED + record.to_bytes(8)) is not None

    def partly_evicted(self, node: str) -> bool:
        return self._ledger.get("usage", _PARTLY_EVICTED + name_key(node)) is not None

    def nodes_in_use(self) -> set[str]:
        """Return the nodes of the runs that other processes are executing."""
        return {
            node
            for key, data in self._entries(_LIVE)
            if self._ledger.locks.is_held(int.from_bytes(key))
            for node in msgpack.decode(data, type=list[str])
        }

    def _entries(self, kind: bytes) -> list[tuple[bytes, bytes]]:
        found = []
        if self._ledger.count("usage"):
            with self._ledger.reading() as transaction:
                cursor = transaction.cursor(self._ledger.database("usage"))
                for key, data in cursor if cursor.set_range(kind) else ():
                    if key[:1] != kind:
                        break
                    found.append((bytes(key[1:]), bytes(data)))
        return found


def sources_of_keys(plan: "Plan") -> Iterator["NodeState"]:
    """Yield the nodes that give others their partition keys. Every plan reads them, even if nothing runs."""
    for state in plan.states.values():
        for edge in state.edges if state.node.dimensions else ():
            if edge.mode is Mode.SOURCE and edge.upstream in plan.states:
                yield plan.states[edge.upstream]


def _names(state: "NodeState") -> list[tuple[str, str]]:
    """Return what to note as read: the node as a whole, unless only a few of its keys were asked for."""
    if state.selected is None or len(state.selected) > _KEYS_NOTED_SINGLY:
        return [(state.node.id, "")]
    return [(state.node.id, state.keys.label(row)) for row in state.selected]
