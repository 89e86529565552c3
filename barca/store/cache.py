"""The planner's view of the ledger and the artifacts: see `barca.planner.cache_reader.CacheReader`."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from barca.errors import UsageError
from barca.planner.cache_reader import Listing, Need
from barca.planner.changes import ChangeDetector
from barca.planner.keys import Keys, checked_keys
from barca.planner.node_state import NodeState
from barca.planner.nodes import Expression, Node
from barca.planner.observed import Digests, Fingerprints
from barca.planner.partition_index import PartitionIndex
from barca.planner.records import Artifact, Record
from barca.store import artifacts, values
from barca.store.eviction.usage import Usage
from barca.store.ledger.ledger import Ledger
from barca.store.ledger.partition_indexes import drop_index, load_index, save_index
from barca.store.safe_pickle import NotPlain, loads_plain

if TYPE_CHECKING:
    from barca.store.remote.read_through import ReadThrough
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
        evaluate_keys: Callable[[Node, Expression], list[Any]],
        ignored_packages: frozenset[str] = frozenset(),
    ) -> None:
        self.ledger, self.ignored_packages = ledger, ignored_packages
        self.on_add: Callable[[Record], None] | None = None
        self.remote: ReadThrough | None = None
        self._replica: Replica | None = None
        self._overruled: set[str] = set()  # checks that, since the last commit, failed where they had passed
        self.fingerprints = Fingerprints(ledger.root, environ, lambda name: self.digests.get(name))
        self.changes = ChangeDetector(self.fingerprints, ledger.reads, ledger.written_files)
        self.history, self.candidates, self.record = ledger.history, ledger.candidates, ledger.record
        self.reads, self.definition, self.failures = ledger.reads, ledger.definition, ledger.failures
        self.promote, self.evaluate_keys = ledger.promote, evaluate_keys
        self.usage = Usage(ledger)
        self.evicted, self.partly_evicted = self.usage.evicted, self.usage.partly_evicted
        if ledger.exists:
            ledger.locks.enter()

    def join(self, replica: "Replica") -> None:
        """From now on only the team's results count, and the run is made for the team."""
        self._replica, self.candidates = replica, replica.candidates
        if self.remote:
            self.remote.reread_catalog()

    def has_result(self, node: str) -> bool:
        return self.history(node).results > 0 and (not self._replica or self._replica.has_result(node))

    def add(self, record: Record, parts: dict[str, str]) -> None:
        self.ledger.add(record, parts)
        self.usage.note_added(record)
        failed_check = record.outcome.failure and parts.get("kind") == "check"
        if failed_check and record.run_hash in dict(self.ledger.candidates(record.node, record.key)):
            self._overruled.add(record.node)
        if self.on_add:
            self.on_add(record)

    @cached_property
    def digests(self) -> Digests:
        return self.ledger.digests()

    def partition_index(self, node: str, basis: str, keys: Keys) -> PartitionIndex | None:
        return load_index(self.ledger, node, self._basis(basis), keys)

    def _basis(self, basis: str) -> str:
        """A sheet is a shortcut past the candidates, so it holds only for the same choice of them."""
        return f"{basis} team {self._replica.state.epoch}" if self._replica else basis

    def intact(self, artifact: Artifact) -> bool:
        return self.remote.is_here(artifact) if self.remote else artifacts.intact(self.ledger.root, artifact)

    def stored(self, artifact: Artifact) -> bool:
        return bool(self.remote and self.remote.holds(artifact))

    def recover(self, absent: list[tuple[Artifact, Need]]) -> set[str]:
        return self.remote.recover(absent) if self.remote else set()

    def suspect(self, path: str) -> bool:
        if self.remote:
            self.remote.suspects.add(path)
        return bool(self.remote)

    def listing(self, artifact: Artifact, owner: str) -> Listing | None:
        if artifact.format not in ("json", "pickle"):
            raise UsageError(f"{owner} is a table", _KEY_SOURCE_FIX)
        try:
            data = (
                self.remote.read(artifact)
                if self.remote
                else artifacts.read_bytes(self.ledger.root, artifact)
            )
            value = values.decode(data, "json", None) if artifact.format == "json" else loads_plain(data)
        except artifacts.Damaged:
            return None
        except NotPlain as error:
            raise UsageError(f"{owner} holds a {error}", _KEY_SOURCE_FIX) from None
        keys = checked_keys(value, owner)
        if not isinstance(value, dict):
            return Listing(keys)
        contents = list(value.values())
        return Listing(keys, contents, values.versions(contents))

    def commit(self, sheets: list[tuple[NodeState, str]] | None = None) -> None:
        self.ledger.new_digests |= self.fingerprints.learned
        self.ledger.written_files.commit()
        with self.ledger.writing() as transaction:
            self.ledger.commit(transaction)
            self.usage.commit(transaction)
            if self._replica:
                self._replica.enter_run(transaction)
            while self._overruled:  # the sheet may hold the pass, and this run may never save its own
                drop_index(self.ledger, transaction, self._overruled.pop())
            for state, basis in sheets or ():
                node, basis = state.node.id, self._basis(basis)
                save_index(self.ledger, transaction, node, basis, state.keys, state.index, state.results)
        self.ledger.locks.enter()  # if this commit created the ledger
