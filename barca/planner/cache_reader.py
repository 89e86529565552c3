"""What the planner needs to know of the world. `barca.store.cache` answers from the ledger and the disk."""

from enum import Enum
from typing import Any, NamedTuple, Protocol

from barca.planner.changes import ChangeDetector
from barca.planner.keys import Keys
from barca.planner.nodes import Expression, Node
from barca.planner.partition_index import PartitionIndex
from barca.planner.records import Artifact, NodeHistory, Reads, Record


class Listing(NamedTuple):
    """The result of a node that gives another its keys. A dict also has a value and a version per key."""

    keys: list[Any]
    values: list[Any] | None = None
    versions: list[str] | None = None


class Need(Enum):
    """How much of an artifact has to be on this disk."""

    NOTHING = 0
    RANGES = 1  # only lazy inputs read it
    INPUT = 2  # a step reads all of it
    WHOLE = 3


class CacheReader(Protocol):
    changes: ChangeDetector
    ignored_packages: frozenset[str]

    def history(self, node: str) -> NodeHistory: ...

    def candidates(self, node: str, key: str) -> list[tuple[str, int]]:
        """The run hash and id of each recent success of this key, newest first."""

    def failures(self, node: str, key: str) -> list[tuple[str, int]]:
        """The same for a check's recent failures."""

    def record(self, record_id: int) -> Record: ...

    def reads(self, reads_id: str) -> Reads: ...

    def definition(self, definition_hash: str) -> dict[str, str]: ...

    def partition_index(self, node: str, shared_hash: str, keys: Keys) -> PartitionIndex | None:
        """The stored sheet in the order of `keys`, if it has this shared_hash and no record is newer."""

    def intact(self, artifact: Artifact) -> bool: ...

    def stored(self, artifact: Artifact) -> bool:
        """Whether the remote store has confirmed it."""

    def recover(self, absent: list[tuple[Artifact, Need]]) -> set[str]:
        """The paths of those that can be had from the remote store. A run fetches them now."""

    def suspect(self, path: str) -> bool:
        """A worker could not read it. True if the next plan can still look for it in the remote store."""

    def evicted(self, record_id: int) -> bool:
        """Whether the size limit deleted its artifact."""

    def partly_evicted(self, node: str) -> bool:
        """Whether the size limit may have deleted the current result of some of its keys."""

    def listing(self, artifact: Artifact, owner: str) -> Listing | None:
        """None when the artifact is missing or damaged."""

    def evaluate_keys(self, node: Node, expression: Expression) -> list[Any]: ...

    def promote(self, record: Record) -> None:
        """Make this its key's first candidate: after a revert, the current result is not the newest."""

    def add(self, record: Record, parts: dict[str, str]) -> None:
        """Give the record its id and hold it, with its definition, for the next commit."""
