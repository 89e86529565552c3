"""A plan's view of each node: a row per key, and a `Step` for each row that is not settled yet."""

import time
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

from barca.planner import hashing
from barca.planner.cache_reader import Listing
from barca.planner.changes import Cover
from barca.planner.graph import Graph
from barca.planner.keys import UNPARTITIONED, Keys
from barca.planner.nodes import Edge, Mode
from barca.planner.partition_index import PartitionIndex
from barca.planner.records import Outcome, Record
from barca.planner.wiring import Wiring


class State(Enum):
    """PENDING -> DUE -> RUNNING -> COMPUTED -> settled, or PENDING -> settled on a cache hit."""

    PENDING = "may be cached, depending on inputs that do not exist yet"
    DUE = "sure to run"
    RUNNING = "handed to a worker"
    COMPUTED = "its value can be read, but its artifact or an input's is still being written"
    SINKING = "has a record, which its sinks have yet to hold"
    SETTLED = "has a record"
    FAILED = "failed"
    BLOCKED = "cannot run in this plan, because of an input"


class Step:
    __slots__ = (
        "attempts",
        "by_value",
        "dependents",
        "row",
        "outcome",
        "run_hash",
        "state",
        "node_state",
        "unavailable",
        "unsettled",
    )

    def __init__(self, state: "NodeState", index: int) -> None:
        self.node_state, self.row = state, index
        self.state = State.PENDING
        self.run_hash = ""
        self.by_value = state.node.by_value  # its token cannot be told from its run hash
        self.unsettled = 0  # inputs without a record
        self.unavailable = 0  # inputs without a value
        self.dependents: list[Step] = []
        self.outcome: Outcome | None = None
        self.attempts = 0

    @property
    def key(self) -> str:
        return self.node_state.keys.label(self.row)

    @property
    def id(self) -> str:
        return step_id(self.node_state.node.id, self.key)

    def tokens(self) -> list[str]:
        """An unsettled input stands by its run hash, or by "" when its value is what counts."""
        tokens = []
        for link in self.node_state.links:
            token = link.token(self.row)
            if token is None:
                above = link.step(self.row)
                token = above.run_hash if above and not above.by_value else ""
            tokens.append(token)
        return tokens

    def set_run_hash(self, tokens: list[str]) -> None:
        state = self.node_state
        self.run_hash = hashing.run_hash(state.definition, repr(state.keys.values[self.row]), tokens)

    def stop(self, state: State) -> None:
        """It has failed or is blocked, which blocks all that waits for it."""
        self.state, waiting = state, list(self.dependents)
        while waiting:
            below = waiting.pop()
            if below.state not in (State.BLOCKED, State.FAILED):
                below.state = State.BLOCKED
                waiting += below.dependents

    def new_record(self, tokens: tuple[str, ...], result: str, outcome: Outcome) -> Record:
        node, definition = self.node_state.node.id, self.node_state.definition
        return Record(
            0, node, self.key, definition, self.run_hash, tokens, result, outcome, time.time(), self.attempts
        )


def step_id(node: str, key: str) -> str:
    return f"{node}[{key}]" if key else node


def split_step_id(step: str) -> tuple[str, str]:
    """Into node and key. A file's path may have brackets too."""
    start = step.find("[", step.find(".py:") + 1)
    return (step[:start], step[start:]) if start > 0 and step.endswith("]") else (step, "")


class Link:
    """An edge between two opened tables: which row of `source` each key reads, and its token."""

    __slots__ = ("edge", "listing", "barrier", "per_key", "positions", "source")

    def __init__(
        self,
        edge: Edge,
        source: "NodeState",
        positions: list[int] | None = None,
        listing: Listing | None = None,
    ) -> None:
        self.edge, self.source, self.positions = edge, source, positions
        self.barrier = source  # the table whose steps its reader waits for
        self.listing = listing  # of a `{key: version}` source
        self.per_key = listing is not None or edge.mode is Mode.SAME_KEY

    def row(self, index: int) -> int:
        return 0 if not self.per_key else index if self.positions is None else self.positions[index]

    def step(self, index: int) -> Step | None:
        """The unsettled step that key `index` waits for."""
        return self.barrier.steps.get(self.row(index)) if self.barrier.steps else None

    def token(self, index: int) -> str | None:
        if self.edge.mode is Mode.COLLECT:
            return self.source.collected_token
        if self.listing and self.listing.versions:
            return hashing.version_token(self.listing.versions[self.row(index)])
        token: str | None = self.source.index.tokens[self.row(index)]
        return token

    def input_hashes(self) -> list[Any]:
        """For a per-key link, what each key depends on."""
        return (self.listing.versions or []) if self.listing else self.source.index.tokens

    def rows_read(self, index: int) -> range:
        """The rows of `source` whose artifacts key `index` loads."""
        if not self.edge.loaded or self.listing:
            return range(0)
        return (
            range(len(self.source.keys))
            if self.edge.mode is Mode.COLLECT
            else range(row := self.row(index), row + 1)
        )


class NodeState:
    def __init__(self, wiring: Wiring, rank: int, env: dict[str, str | None]) -> None:
        self.node, self.edges, self.rank, self.env = wiring.node, wiring.edges, rank, env
        self.keys: Keys = UNPARTITIONED
        self.index = PartitionIndex(0)
        self.links: list[Link] = []
        self.steps: dict[int, Step] = {}
        self.selected: list[int] | None = None
        self.opened = False
        self.reusable = self.node.is_cached  # an earlier result may stand; a tick adds some tasks
        self.record: Record | None = None  # of an unpartitioned node, once it is settled
        self.in_sinks: list[int] | None = None  # in a run, the record that all its sinks hold for each row
        self.barrier = self  # or its gate, if it has blocking checks
        self.failures: dict[int, Record] = {}  # for a check: the rows on whose current result it failed
        self.blockers = 0  # upstream tables that must open or finish before it can open
        self.awaiting_open: list[NodeState] = []
        self.awaiting_end: list[NodeState] = []
        self.results = 0  # how many the ledger should hold, if no other run adds any
        self.sensors: frozenset[NodeState] = frozenset()  # above it
        self.sensed: set[str] = set()  # for a sensor: what it covers by default
        self.cover: Cover | None = None  # what the sensors above it cover, once that is known
        self.may_hold_code = wiring.may_hold_code
        self.parts, self.definition = wiring.parts, wiring.definition
        if env:
            self.parts = self.parts | {
                f"env {name}": hashing.digest(name, repr(value)) for name, value in env.items()
            }
            self.definition = hashing.definition_hash(self.parts)

    @property
    def has_keys(self) -> bool:
        return len(self.keys.dimensions) == len(self.node.dimensions)

    @property
    def rows(self) -> list[int] | range:
        return range(len(self.keys.values)) if self.selected is None else self.selected

    @property
    def ended(self) -> bool:
        return self.opened and not self.steps

    def waits_at(self, source: "NodeState") -> "NodeState":
        """A check reads a result as soon as it is made, and any other step once it has passed."""
        return source if self.node.kind == "check" else source.barrier

    @property
    def failed_check(self) -> str:
        """See `Gate`."""
        return ""

    @cached_property
    def collected_token(self) -> str:
        return hashing.collected_token(self.keys.digest, self.index.tokens)

    def shared_hash(self) -> str | None:
        """What all its keys have in common, once that is settled."""
        shared = [link.token(0) for link in self.links if not link.per_key]
        if None in shared:
            return None
        return hashing.digest("basis/2", self.definition, *filter(None, shared))

    def input_hashes(self) -> list[Any]:
        """Each key's own inputs in one text, or None while one of them is unsettled."""
        columns = [
            link.input_hashes()
            if link.positions is None
            else list(map(link.input_hashes().__getitem__, link.positions))
            for link in self.links
            if link.per_key
        ]
        if len(columns) == 1:
            return columns[0]
        return list(map(_joined, zip(*columns, strict=True))) if columns else [""] * len(self.keys)

    def input_hash(self, index: int) -> str | None:
        return _joined([link.input_hashes()[link.row(index)] for link in self.links if link.per_key])


def _joined(input_hashes: Any) -> str | None:
    return None if None in input_hashes else "\0".join(input_hashes)


class CheckBarrier(NodeState):
    def __init__(self, wiring: Wiring, checked: NodeState, previewing: bool) -> None:
        super().__init__(wiring, checked.rank, {})
        self.checked, self._previewing = checked, previewing
        self.checks: list[NodeState] = []
        checked.barrier = self
        self._open_after(checked)

    def add_check(self, check: NodeState) -> None:
        self.checks.append(check)
        self._open_after(check)

    @property
    def failed_check(self) -> str:
        """The id of a check that has failed, if any."""
        return next((check.node.id for check in self.checks if check.failures), "")

    def take_keys(self) -> None:
        self.keys, self.selected = self.checked.keys, self.checked.selected
        self.index = PartitionIndex(len(self.keys))

    def unsettled_rows(self) -> list[int]:
        return sorted({row for state in (self.checked, *self.checks) for row in state.steps})

    def hold(self, step: Step) -> None:
        """Make the step wait for its row of the node and of each check, or block it."""
        row = step.row
        waits = [self.checked] if self._previewing else [self.checked, *self.checks]
        for above in filter(None, (state.steps.get(row) for state in waits)):
            if above.state in (State.FAILED, State.BLOCKED):
                step.state = State.BLOCKED
            above.dependents.append(step)
            step.unsettled += 1
        if self._previewing and any(row in check.failures for check in self.checks):
            step.state = State.BLOCKED
        if made := self.checked.steps.get(row):
            step.run_hash, step.by_value = made.run_hash, made.by_value

    def _open_after(self, state: NodeState) -> None:
        state.awaiting_open.append(self)
        self.blockers += 1


def barrier_of(state: NodeState, graph: Graph, previewing: bool) -> CheckBarrier:
    outlet = state.barrier
    return (
        outlet
        if isinstance(outlet, CheckBarrier)
        else CheckBarrier(graph.wirings[state.node.id], state, previewing)
    )


class StaleReason(NamedTuple):
    reason: str
    changed: tuple[str, ...] = ()
