"""The cache that a plan works against: the ledger, the artifacts and the remote store behind one object.

`barca.planner.cache_reader.CacheReader` describes the methods that the planner calls.
"""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING

from barca.errors import UsageError
from barca.planner.block_parts import BlockReader, blocks_in
from barca.planner.cache_reader import Evaluated, FetchMode, ProvidedKeys
from barca.planner.changes import ChangeDetector
from barca.planner.keys import Keys, checked_keys
from barca.planner.node_state import NodeState
from barca.planner.nodes import Expression, Node
from barca.planner.observed import Digests, Fingerprints
from barca.planner.partition_index import PartitionIndex
from barca.planner.records import Artifact, NodeHistory, Reads, Record
from barca.store import artifacts, values
from barca.store.known_hits import known_hits
from barca.store.ledger import timeline
from barca.store.ledger.blocks import load_block, save_blocks
from barca.store.ledger.ledger import Ledger, recorded_keys
from barca.store.ledger.partition_indexes import drop_index, load_index, read_index, save_index
from barca.store.ledger.usage import Usage
from barca.store.safe_pickle import NotPlain, loads_plain

if TYPE_CHECKING:
    from barca.store.remote.read_through import ReadThrough
    from barca.store.reuse.results import Reuse
    from barca.store.team.replica import Replica

_KEY_SOURCE_FIX = (
    "partitions_from needs a list of keys or a {key: version} dict, of strings, numbers and dates. "
    "Convert an array or a column with .tolist(), a numpy number with .item(), the rest with str()."
)


class Cache:
    def __init__(
        self,
        ledger: Ledger,
        environ: Mapping[str, str],
        evaluate_keys: Callable[[Node, Expression], Evaluated],
        ignored_packages: frozenset[str] = frozenset(),
        remote: "ReadThrough | None" = None,
    ) -> None:
        self.ledger, self.remote, self.ignored_packages = ledger, remote, ignored_packages
        self.usage = Usage(ledger)
        self.fingerprints = Fingerprints(ledger.root, environ, lambda name: self.digests.get(name))
        self.changes = ChangeDetector(self.fingerprints, ledger.reads, ledger.written_files)
        self._evaluate_keys = evaluate_keys
        self.reuse: Reuse | None = None
        self._replica: Replica | None = None
        self._read_ahead: dict[str, PartitionIndex | None] = {}
        self.blocks = BlockReader(partial(load_block, ledger))
        self._new_blocks: set[str] = set()  # those of the records since the last commit
        self._promoted: list[int] = []  # since the last commit
        self._newly_failed: set[str] = set()  # checks that failed since the last commit, and had passed
        if ledger.exists:
            ledger.locks.enter()

    def join(self, replica: "Replica") -> None:
        """Make this a run for the team: only the team's results count from now on."""
        self._replica = replica
        if self.remote:
            self.remote.reread_catalog()

    def history(self, node: str) -> NodeHistory:
        return self.ledger.history(node)

    def has_result(self, node: str) -> bool:
        return self.history(node).results > 0 and (not self._replica or self._replica.has_result(node))

    def candidates(self, node: str, key: str) -> list[tuple[str, int]]:
        return (self._replica or self.ledger).candidates(node, key)

    def known_hits(self) -> Mapping[str, NodeState]:
        is_plain = not (self._replica or self._promoted or self.ledger.has_uncommitted)
        return known_hits(self.ledger) if is_plain else {}

    def recorded_keys(self, node: str) -> list[str]:
        labels = recorded_keys(self.ledger, node)
        return [label for label in labels if self.candidates(node, label)] if self._replica else labels

    def failures(self, node: str, key: str) -> list[tuple[str, int]]:
        return self.ledger.failures(node, key)

    def record(self, record_id: int) -> Record:
        return self.ledger.record(record_id)

    def reads(self, reads_id: str) -> Reads:
        return self.ledger.reads(reads_id)

    def definition(self, definition_hash: str) -> dict[str, str]:
        return self.ledger.definition(definition_hash)

    def evicted(self, record_id: int) -> bool:
        return self.usage.evicted(record_id)

    def partly_evicted(self, node: str) -> bool:
        return self.usage.partly_evicted(node)

    def evaluate_keys(self, node: Node, expression: Expression) -> Evaluated:
        return self._evaluate_keys(node, expression)

    @cached_property
    def digests(self) -> Digests:
        return self.ledger.digests()

    def read_index_ahead(self, node: str) -> None:
        """Do the slow part of `partition_index` while the run waits for the node's keys or inputs."""
        self._read_ahead[node] = read_index(self.ledger, node)

    def partition_index(self, node: str, shared_hash: str, keys: Keys) -> PartitionIndex | None:
        if not self.ledger.exists:
            return None
        read = self._read_ahead.pop(node, None)
        return load_index(self.ledger, node, self._index_hash(shared_hash), keys, read)

    def intact(self, artifact: Artifact) -> bool:
        if self.reuse and artifact.path in self.reuse.provisional:
            return True
        return self.remote.is_here(artifact) if self.remote else artifacts.intact(self.ledger.root, artifact)

    def stored(self, artifact: Artifact) -> bool:
        if self.reuse and artifact.path in self.reuse.provisional:
            return True
        return bool(self.remote and self.remote.holds(artifact))

    def recover(self, absent: list[tuple[Artifact, FetchMode]], fetch: bool) -> set[str]:
        return self.remote.recover(absent, fetch) if self.remote else set()

    def suspect(self, path: str) -> bool:
        if self.remote:
            self.remote.suspects.add(path)
        return bool(self.remote)

    def listing(self, artifact: Artifact, owner: str, fetch: bool) -> ProvidedKeys | None:
        if artifact.format not in ("json", "pickle"):
            raise UsageError(f"{owner} is a table", _KEY_SOURCE_FIX)
        try:
            if self.reuse and artifact.path in self.reuse.provisional:
                data = self.reuse.read(artifact)
            elif self.remote:
                data = self.remote.read(artifact, fetch)
            else:
                data = artifacts.read_bytes(self.ledger.root, artifact)
            value = values.decode(data, "json", None) if artifact.format == "json" else loads_plain(data)
        except artifacts.Damaged:
            return None
        except NotPlain as error:
            raise UsageError(f"{owner} holds a {error}", _KEY_SOURCE_FIX) from None
        keys = checked_keys(value, owner)
        if not isinstance(value, dict):
            return ProvidedKeys(keys)
        contents = list(value.values())
        return ProvidedKeys(keys, contents, values.versions(contents))

    def promote(self, record: Record) -> None:
        self.ledger.promote(record)
        self._promoted.append(record.id)

    def add(self, record: Record, parts: dict[str, str]) -> None:
        """Buffer a new record for the next commit, and queue its artifact for upload."""
        self.ledger.add(record, parts)
        self._new_blocks.update(blocks_in(parts))
        self.usage.note_added(record)
        failed_check = record.outcome.failure and parts.get("kind") == "check"
        if failed_check and record.run_hash in dict(self.ledger.candidates(record.node, record.key)):
            self._newly_failed.add(record.node)
        if self.remote and record.outcome.artifact:
            self.remote.queue_upload(record, is_sensor=parts.get("kind") == "sensor")

    def commit(self, indexes: list[tuple[NodeState, str]] | None = None) -> None:
        """Write all that is buffered to the ledger in one transaction, with these partition indexes."""
        self.ledger.new_digests |= self.fingerprints.learned
        self.ledger.written_files.commit()
        with self.ledger.writing() as transaction:
            self.ledger.commit(transaction)
            save_blocks(self.ledger, transaction, self._new_blocks)
            self._new_blocks.clear()
            self.usage.commit(transaction)
            timeline.note(self.ledger, transaction, self._promoted)
            self._promoted.clear()
            if self._replica:
                self._replica.enter_run(transaction)
            while self._newly_failed:  # its index may hold the pass, and this run may never save a new one
                drop_index(self.ledger, transaction, self._newly_failed.pop())
            for state, shared_hash in indexes or ():
                node, version = state.node.id, self._index_hash(shared_hash)
                save_index(self.ledger, transaction, node, version, state.keys, state.index, state.results)
        self.ledger.locks.enter()  # if this commit created the ledger

    def _index_hash(self, shared_hash: str) -> str:
        """Tie a partition index to the choice of candidates, own or the team's, that it is a shortcut for."""
        return f"{shared_hash} team {self._replica.state.epoch}" if self._replica else shared_hash
