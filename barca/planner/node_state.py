"""A plan's state for each node: one row per partition key, and a `Step` for each unsettled row."""

import time
from collections.abc import Iterable, Sequence, Set
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from barca.planner import hashing
from barca.planner.cache_reader import ProvidedKeys
from barca.planner.changes import SensorCoverage
from barca.planner.graph import Graph
from barca.planner.keys import UNPARTITIONED, Keys
from barca.planner.nodes import Edge, Mode
from barca.planner.partition_index import PartitionIndex
from barca.planner.records import Outcome, Record
from barca.planner.wiring import Wiring

if TYPE_CHECKING:
    from barca.planner.key_mapping import Chains, Windows

KEPT = "kept"
"""The version and the input hash of a key that its source no longer lists."""
_NO_ROWS = frozenset[int]()


class State:
    """A step goes PENDING -> DUE -> RUNNING -> COMPUTED -> SETTLED, or straight to SETTLED on a hit.

    It is no `Enum`, whose members take so long to look up in Python 3.11 that many keys would be 7% slower.
    """

    PENDING = "may be cached, depending on inputs that do not exist yet"
    DUE = "sure to run"
    RUNNING = "handed to a worker"
    COMPUTED = "its value can be read, but its artifact or an input's is still being written"
    SINKING = "has a record, which is still being written to its sinks"
    SETTLED = "has a record"
    FAILED = "failed"
    BLOCKED = "cannot run in this plan, because of an input"


class Step:
    """One node for one partition key, from when the plan considers it until it is settled."""

    __slots__ = (
        "attempts",
        "by_value",
        "dependents",
        "has_new_inputs",
        "row",
        "outcome",
        "run_hash",
        "state",
        "node_state",
        "unavailable",
        "unsettled",
    )

    def __init__(self, state: "NodeState", row: int) -> None:
        self.node_state, self.row = state, row
        self.state = State.PENDING
        self.run_hash = ""
        self.by_value = state.node.by_value  # its token cannot be derived from its run hash
        self.has_new_inputs = False  # in a chain: its result is sure to differ from all earlier ones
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
        """Return one token per input (see `hashing`).

        An unsettled input is represented by its run hash, or by "" if the step depends on its value.
        """
        tokens = []
        for link in self.node_state.links:
            token = link.token(self.row)
            if token is None:
                upstream = link.step(self.row)
                token = upstream.run_hash if upstream and not upstream.by_value else ""
            tokens.append(token)
        return tokens

    def neighbour(self, direction: int) -> "Step | None":
        """Return the unsettled step before (-1) or after (1) this one in a chain of `previous` inputs."""
        state = self.node_state
        return state.steps.get(state.chains.neighbour(self.row, direction)) if state.chains else None

    def set_run_hash(self, tokens: list[str]) -> None:
        state = self.node_state
        self.run_hash = hashing.run_hash(state.definition, repr(state.keys.values[self.row]), tokens)

    def stop(self, state: str) -> None:
        """Mark the step as failed or blocked, and block everything that waits for it."""
        self.state, waiting = state, list(self.dependents)
        while waiting:
            downstream = waiting.pop()
            if downstream.state not in (State.BLOCKED, State.FAILED):
                downstream.state = State.BLOCKED
                waiting += downstream.dependents

    def new_record(self, tokens: tuple[str, ...], result: str, outcome: Outcome) -> Record:
        node, definition = self.node_state.node.id, self.node_state.definition
        return Record(
            0, node, self.key, definition, self.run_hash, tokens, result, outcome, time.time(), self.attempts
        )


def step_id(node: str, key: str) -> str:
    return f"{node}[{key}]" if key else node


def split_step_id(step: str) -> tuple[str, str]:
    """Split a step id into its node id and its `[key]`. A file's path may contain brackets too."""
    start = step.find("[", step.find(".py:") + 1)
    return (step[:start], step[start:]) if start > 0 and step.endswith("]") else (step, "")


class Link:
    """An edge between two opened nodes, which maps each row of the downstream node to a row of `source`."""

    __slots__ = (
        "edge",
        "listing",
        "barrier",
        "per_key",
        "positions",
        "source",
        "_collects",
        "_shared_row",
        "_token_of_no_row",
    )

    def __init__(
        self,
        edge: Edge,
        source: "NodeState",
        positions: list[int] | int | None = 0,
        listing: ProvidedKeys | None = None,
    ) -> None:
        """`positions` is the upstream row of each row (or -1), one row for all, or None for the same."""
        self.edge, self.source = edge, source
        self.barrier = source  # whose steps the downstream node waits for
        self.listing = listing  # of a `{key: version}` source
        self.per_key = not isinstance(positions, int)
        self._shared_row, self.positions = (positions, None) if isinstance(positions, int) else (0, positions)
        self._token_of_no_row: str | None = None
        self._collects = edge.mode is Mode.COLLECT

    def row(self, row: int) -> int:
        return (
            self._shared_row if not self.per_key else row if self.positions is None else self.positions[row]
        )

    def rows(self, row: int) -> Sequence[int]:
        """Return the rows of `source` that the downstream `row` depends on."""
        if self._collects:
            return range(len(self.source.keys))
        return (position,) if (position := self.row(row)) >= 0 else ()

    def rows_read(self, row: int) -> Sequence[int]:
        """Return the rows of `source` whose artifacts the downstream `row` loads."""
        return self.rows(row) if self.edge.loaded and not self.listing else ()

    def step(self, row: int) -> Step | None:
        """Return the unsettled upstream step whose value the downstream `row` can take before it settles."""
        return self.barrier.steps.get(self.row(row)) if self.barrier.steps else None

    def awaited(self, row: int) -> Sequence[Step]:
        """Return all the unsettled upstream steps that the downstream `row` waits for."""
        steps = self.barrier.steps
        return (step,) if steps and (step := steps.get(self.row(row))) else ()

    def token(self, row: int) -> str | None:
        if self._collects:
            return self.source.collected_token
        if self.listing and self.listing.versions:
            return hashing.version_token(self.listing.versions[self.row(row)])
        position = self.row(row)
        return self.source.index.tokens[position] if position >= 0 else self._token_of_no_row

    def input_hash(self, row: int) -> Any:
        """Return the version or token that one row reads, or None if it is unsettled."""
        return self._column()[position] if (position := self.row(row)) >= 0 else self._token_of_no_row

    def input_hashes(self) -> list[Any]:
        """Return the `input_hash` of every row. Only for a per-key link."""
        if self.positions is None:
            return self._column()
        return list(map([*self._column(), self._token_of_no_row].__getitem__, self.positions))

    def _column(self) -> list[Any]:
        return (self.listing.versions or []) if self.listing else self.source.index.tokens


class PreviousLink(Link):
    """A link from a node to itself. The first row of each chain reads the default."""

    def __init__(self, edge: Edge, state: "NodeState", chains: "Chains", default: object) -> None:
        super().__init__(edge, state, chains.rows_before(len(state.keys)))
        self._token_of_no_row = hashing.digest("default/1", repr(default))


class SubsetLink(Link):
    """The link of `collect(pick(...))`, through which every row reads the same upstream rows."""

    def __init__(self, edge: Edge, source: "NodeState", rows: list[int]) -> None:
        super().__init__(edge, source)
        self._rows = rows
        self._token: str | None = None

    def rows(self, row: int) -> Sequence[int]:
        return self._rows

    def token(self, row: int) -> str | None:
        self._token = self._token or _token_of_rows(self.source, self._rows)
        return self._token


def _token_of_rows(source: "NodeState", rows: Sequence[int]) -> str | None:
    tokens = list(map(source.index.tokens.__getitem__, rows))
    if None in tokens:
        return None
    return hashing.collected_token(repr(list(map(source.keys.values.__getitem__, rows))), tokens)


class WindowLink(Link):
    """A link that maps each row to several. The downstream step is decided once they have all settled."""

    def __init__(self, edge: Edge, source: "NodeState", windows: "Windows") -> None:
        super().__init__(edge, source, None)
        self._windows = windows

    def rows(self, row: int) -> Sequence[int]:
        return self._windows.rows(row)

    def step(self, row: int) -> None:
        return None

    def awaited(self, row: int) -> Sequence[Step]:
        steps = self.barrier.steps
        return list(filter(None, map(steps.get, self.rows(row)))) if steps else ()

    def token(self, row: int) -> str | None:
        return _token_of_rows(self.source, self.rows(row))

    def input_hash(self, row: int) -> str:
        return self._windows.input_hash(row, self.source.index.tokens)

    def input_hashes(self) -> list[Any]:
        tokens = self.source.index.tokens[:]
        for row in self.barrier.steps:  # a row that has its result may still be waiting for checks
            tokens[row] = None
        return self._windows.input_hashes(tokens)


class NodeState:
    """Everything that a plan knows about one node: its keys, its results and its unsettled steps."""

    def __init__(self, wiring: Wiring, rank: int, env: dict[str, str | None]) -> None:
        self.node, self.edges, self.rank, self.env = wiring.node, wiring.edges, rank, env
        self.keys: Keys = UNPARTITIONED
        self.index = PartitionIndex(0)
        self.links: list[Link] = []
        self.steps: dict[int, Step] = {}
        self.selected: list[int] | None = None
        self.implied: Set[int] = _NO_ROWS  # selected only because the rows that were named read them
        self.kept: Set[int] = _NO_ROWS  # no longer listed by their source, so served as they are
        self.chains: Chains | None = None  # with a `previous` input, once its keys are known
        self.opened = False
        self.reusable = self.node.is_cached  # also set for a schedule's conditional tasks
        self.record: Record | None = None  # of an unpartitioned node, once it is settled
        self.in_sinks: list[int] | None = None  # in a run, the record that all its sinks hold for each row
        self.barrier = self  # or its `CheckBarrier`, if it has blocking checks
        self.failures: dict[int, Record] = {}  # for a check: the rows on whose current result it failed
        self.blockers = 0  # upstream nodes that must open or finish before it can open
        self.awaiting_open: list[NodeState] = []
        self.awaiting_end: list[NodeState] = []
        self.results = 0  # its number of results in the ledger, unless another run adds some
        self.sensors: frozenset[NodeState] = frozenset()  # upstream of it
        self.sensed: set[str] = set()  # for a sensor: what it covers by default
        self.cover: SensorCoverage | None = None  # what its upstream sensors cover, once that is known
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
    def requested_rows(self) -> list[int] | range:
        """The rows that the command asked for, and so delivers."""
        return [row for row in self.rows if row not in self.implied] if self.implied else self.rows

    def with_later_rows(self, rows: Iterable[int]) -> list[int]:
        """Add the selected rows that follow from these through `previous`, and put them in that order."""
        assert self.chains
        later = self.chains.extended(rows, 1)
        return self.chains.sorted(later if self.selected is None else later.intersection(self.selected))

    @property
    def ended(self) -> bool:
        return self.opened and not self.steps

    def waits_at(self, source: "NodeState") -> "NodeState":
        """Return the state that this node waits for in order to read `source`.

        A check reads a result as soon as it is computed. Any other step waits until the checks have passed.
        """
        return source if self.node.kind == "check" else source.barrier

    @property
    def failed_check(self) -> str:
        """The id of a blocking check that has failed. Only a `CheckBarrier` has one."""
        return ""

    @cached_property
    def collected_token(self) -> str:
        return hashing.collected_token(self.keys.digest, self.index.tokens)

    def shared_hash(self) -> str | None:
        """Hash the definition and the inputs that all keys share. Return None while one is unsettled."""
        shared = [link.token(0) for link in self.links if not link.per_key]
        if None in shared:
            return None
        return hashing.digest("basis/2", self.definition, *filter(None, shared))

    def input_hashes(self) -> list[Any]:
        """Return each key's own inputs as one string, or None for a key with an unsettled input."""
        columns = [link.input_hashes() for link in self.links if link.per_key] or [[""] * len(self.keys)]
        hashes = columns[0] if len(columns) == 1 else list(map(_joined, zip(*columns, strict=True)))
        return (
            [KEPT if row in self.kept else each for row, each in enumerate(hashes)] if self.kept else hashes
        )

    def input_hash(self, row: int) -> Any:
        if row in self.kept:
            return KEPT
        if len(self.links) == 1 and self.links[0].per_key:
            return self.links[0].input_hash(row)
        return _joined([link.input_hash(row) for link in self.links if link.per_key])


def _joined(input_hashes: Any) -> str | None:
    return None if None in input_hashes else "\0".join(input_hashes)


class CheckBarrier(NodeState):
    """Holds back a node's results from downstream steps and sinks until its blocking checks have passed.

    Nothing runs in a barrier: a row settles once that row of the node and of each check has settled.
    Downstream steps take their values from the node, but wait for the barrier. A check is in no other
    step's hash, so adding or editing one recomputes nothing else.

    A dry run runs no check, so it assumes that each passes unless it has failed on that very result.
    """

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
        self.keys, self.selected, self.chains = self.checked.keys, self.checked.selected, self.checked.chains
        self.index = PartitionIndex(len(self.keys))

    def unsettled_rows(self) -> list[int]:
        return sorted({row for state in (self.checked, *self.checks) for row in state.steps})

    def hold(self, step: Step) -> None:
        """Make the step wait for its row of the node and of each check, or block it."""
        row = step.row
        waits = [self.checked] if self._previewing else [self.checked, *self.checks]
        # What `previous` computed from a result that fails its check is held back too.
        for upstream in filter(None, [*(state.steps.get(row) for state in waits), step.neighbour(-1)]):
            if upstream.state in (State.FAILED, State.BLOCKED):
                step.state = State.BLOCKED
            upstream.dependents.append(step)
            step.unsettled += 1
        if self._previewing and any(row in check.failures for check in self.checks):
            step.state = State.BLOCKED
        if checked_step := self.checked.steps.get(row):
            step.run_hash, step.by_value = checked_step.run_hash, checked_step.by_value

    def _open_after(self, state: NodeState) -> None:
        state.awaiting_open.append(self)
        self.blockers += 1


def barrier_of(state: NodeState, graph: Graph, previewing: bool) -> CheckBarrier:
    """Return the node's barrier, creating it for the first blocking check."""
    outlet = state.barrier
    return (
        outlet
        if isinstance(outlet, CheckBarrier)
        else CheckBarrier(graph.wirings[state.node.id], state, previewing)
    )


class StaleReason(NamedTuple):
    """Why a step has to run: a reason code, and a description of each thing that changed."""

    reason: str
    changed: tuple[str, ...] = ()
