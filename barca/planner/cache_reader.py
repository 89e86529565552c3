"""The planner's interface to the ledger and the artifacts. `barca.store.cache` implements it."""

from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any, NamedTuple, Protocol

from barca.planner.block_parts import BlockReader
from barca.planner.changes import ChangeDetector
from barca.planner.keys import Keys, Period
from barca.planner.nodes import Expression, Node
from barca.planner.partition_index import PartitionIndex
from barca.planner.records import Artifact, NodeHistory, Reads, Record

Evaluated = tuple[Any, Period | None]
"""The keys that an expression gave, and their period if it was a call of `daily` or the like."""


class ProvidedKeys(NamedTuple):
    """The result of a node that provides partition keys. A dict also has a value and a version per key."""

    keys: list[Any]
    values: list[Any] | None = None
    versions: list[str] | None = None

    def rearranged(self, keys: list[Any], missing: str) -> "ProvidedKeys":
        """Return a dict's listing for these keys. One that it lacks gets None, and the version `missing`."""
        where = {repr(key): position for position, key in enumerate(self.keys)}
        positions = [where.get(repr(key), -1) for key in keys]
        values, versions = [*(self.values or ()), None], [*(self.versions or ()), missing]
        return ProvidedKeys(
            keys, [values[each] for each in positions], [versions[each] for each in positions]
        )


class FetchMode(Enum):
    """How much of an artifact has to be on this disk."""

    NOTHING = 0
    RANGES = 1  # only lazy inputs read it
    INPUT = 2  # a step reads all of it
    WHOLE = 3


class OtherEnvironment(Protocol):
    """The environment that `--reuse` names."""

    def candidates(self, node: str, key: str, run_hash: str) -> Iterator[Record]:
        """Yield its records with this run hash, newest first. They have no id here."""

    def obtain(self, theirs: Record) -> bool:
        """Return whether its artifact is intact, on this disk or in the store."""

    def take(self, theirs: Record, parts: dict[str, str]) -> Record | None:
        """Return this environment's record of an obtained result, or None if this run has lost that."""


class CacheReader(Protocol):
    changes: ChangeDetector
    blocks: BlockReader
    ignored_packages: frozenset[str]

    @property
    def reuse(self) -> OtherEnvironment | None: ...

    def history(self, node: str) -> NodeHistory: ...

    def candidates(self, node: str, key: str) -> list[tuple[str, int]]:
        """Return the run hash and id of each recent success of this key, newest first."""

    def known_hits(self) -> Mapping[str, Any]:
        """Return the settled `NodeState` of each cache hit that was found ahead of this command, by node."""

    def recorded_keys(self, node: str) -> list[str]:
        """Return the label of every key of the node that has a candidate."""

    def failures(self, node: str, key: str) -> list[tuple[str, int]]:
        """Return the run hash and id of each recent failure of a check for this key, newest first."""

    def record(self, record_id: int) -> Record: ...

    def reads(self, reads_id: str) -> Reads: ...

    def definition(self, definition_hash: str) -> dict[str, str]: ...

    def partition_index(self, node: str, shared_hash: str, keys: Keys) -> PartitionIndex | None:
        """Return the stored index in the order of `keys`, if it has this hash and no record is newer."""

    def intact(self, artifact: Artifact) -> bool:
        """Return whether the artifact is on this disk and undamaged."""

    def stored(self, artifact: Artifact) -> bool:
        """Return whether the remote store has confirmed that it holds the artifact."""

    def recover(self, absent: list[tuple[Artifact, FetchMode]], fetch: bool) -> set[str]:
        """Return the paths of the absent artifacts that the remote store has. `fetch` downloads them."""

    def suspect(self, path: str) -> bool:
        """Note that a worker could not read this artifact. Return whether the remote store may still have
        it.
        """

    def evicted(self, record_id: int) -> bool:
        """Return whether the size limit deleted the record's artifact."""

    def partly_evicted(self, node: str) -> bool:
        """Return whether the size limit may have deleted the current result of some of the node's keys."""

    def listing(self, artifact: Artifact, owner: str, fetch: bool) -> ProvidedKeys | None:
        """Load the keys that an artifact provides. Return None if it is missing or damaged."""

    def evaluate_keys(self, node: Node, expression: Expression) -> Evaluated: ...

    def promote(self, record: Record) -> None:
        """Make the record its key's first candidate. After a revert, the current result is not the newest."""

    def add(self, record: Record, parts: dict[str, str]) -> None:
        """Assign the record its id, and queue it with its definition for the next commit."""
