"""Cache hits that an idle runner finds ahead of the next command, so that its plan need not look them up.

Only the simplest case is kept: an unpartitioned asset whose newest record has its present run hash and
inputs, and whose upstream nodes are all such hits too. That depends on the node's wiring, its upstream hits
and three entries of the ledger. The ledger's journal tells which entries have changed since, and
`barca.planner.staleness.still_hits` checks the rest. Any other node is planned as usual.
"""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import lmdb

from barca.planner.graph import Graph
from barca.planner.node_state import Link, NodeState, Step
from barca.planner.partition_index import BLANK, PartitionIndex
from barca.store.ledger import journal
from barca.store.ledger.database import open_environment
from barca.store.ledger.ledger import ENTRY, Ledger, decode_history, decode_record, name_key
from barca.store.ledger.locks import Locks

MIN_NODES = 50
"""Planning fewer takes about as long as opening the ledger."""
NODES_PER_TURN = 200
_DATABASES = ("journal", "index", "records", "nodes")


class _KnownHits:
    def __init__(self, position: bytes) -> None:
        self.position = position  # of the journal, when the ledger was read
        self.states: dict[str, NodeState] = {}
        self.readers: dict[tuple[str, bytes], str] = {}  # the node that read each database's key


_known = _KnownHits(b"")


def known_hits(ledger: Ledger) -> dict[str, NodeState]:
    """Return the settled state of each hit that was found ahead and whose committed entries are unchanged."""
    if not (_known.states and ledger.exists):
        return {}
    with ledger.reading() as transaction:
        changes = journal.changes_since(transaction, ledger.database("journal"), _known.position)
    if changes is None:
        return {}
    states = _known.states.copy()
    for database in _DATABASES:
        for key in changes.get(database, ()):
            states.pop(_known.readers.get((database, key), ""), None)
    return states


def find_hits(graph: Graph, state_path: str) -> Iterator[None]:
    """Replace the known hits with those of this graph, yielding now and then so that the caller can stop."""
    global _known
    folder = os.path.join(state_path, "ledger")
    if len(graph.nodes) < MIN_NODES or not os.path.exists(f"{folder}/claims"):
        return
    with _reading(folder) as (transaction, databases):
        known = _known = _KnownHits(journal.position(transaction, databases["journal"]))

        def read(node_id: str, database: str, key: bytes) -> bytes:
            known.readers[database, key] = node_id
            return bytes(transaction.get(key, b"", db=databases[database]))

        for done, (node_id, node) in enumerate(graph.nodes.items(), 1):
            if done % NODES_PER_TURN == 0:
                yield
            wiring = graph.wirings[node_id]
            is_simple = node.kind == "asset" and not (node.dimensions or node.env or node.sinks)
            if not (is_simple and all(edge.upstream in known.states for edge in wiring.edges)):
                continue
            if not (entries := read(node_id, "index", name_key(f"{node_id}\0"))):
                continue
            record = decode_record(read(node_id, "records", ENTRY.unpack_from(entries)[1].to_bytes(8)))
            state = NodeState(wiring, 0, {})
            state.links = [Link(edge, known.states[edge.upstream]) for edge in wiring.edges]
            step = Step(state, 0)
            step.set_run_hash(tokens := step.tokens())
            if record.run_hash == step.run_hash and list(record.inputs) == tokens:
                state.results = decode_history(read(node_id, "nodes", name_key(node_id))).results
                state.opened, state.record, state.index = True, record, PartitionIndex(1)
                state.index.put(0, BLANK, record.token(False), record.id, " ".join(record.outcome.reads))
                known.states[node_id] = state


@contextmanager
def _reading(folder: str) -> Iterator[tuple[lmdb.Transaction, dict[str, Any]]]:
    """Read a ledger without creating or writing anything, since its user may be deleting it."""
    with closing(Locks(f"{folder}/claims")) as locks:
        locks.share_ledger()
        with open_environment(folder, len(_DATABASES), read_only=True) as opened:
            databases = {name: opened.open_db(name.encode(), create=False) for name in _DATABASES}
            with opened.begin() as transaction:
                yield transaction, databases
