"""Nodes and edges as they are declared, before anything is known about the cache."""

from enum import Enum
from typing import Any, NamedTuple

from msgspec import Struct

from barca import markers
from barca.planner.analysis.reach import Code


class NodeRef(NamedTuple):
    """A reference to a decorated function: the value of its name in a decorator's arguments."""

    path: str
    module: str
    function: str


LAZY_READERS = ("duckdb", "lazy")


class InputType(NamedTuple):
    """The form in which a parameter's annotation asks for its input."""

    form: str = ""  # "table", "list", "dict", "scalar", "view" in a SQL model, or "" for anything else
    reader: str | None = None  # of the table, or of the tables in the list or dict


Upstream = NodeRef | markers.asset_ref
Needs = tuple[tuple[str, float], ...]
"""What a step asks for besides CPUs, by Ray's names: `GPU`, `memory` and the cluster's own resources."""


class Expression(Struct, frozen=True):
    """Source text that has to be evaluated inside the node's module, in a process of its own."""

    text: str


class Window(Struct, frozen=True, tag=True):
    start: int
    end: int
    over: str | None


class Pick(Struct, frozen=True, tag=True):
    key: dict[str, str]  # by dimension, as text


class Previous(Struct, frozen=True, tag=True):
    parameter: str
    default: Any
    over: str | None


class Input(Struct, frozen=True):
    parameter: str
    upstream: Upstream
    collected: bool
    keys: Window | Pick | None = None


class Param(Struct, frozen=True):
    """A `param(...)` input. `value` is its default as declared, and its actual value in a `Graph`."""

    parameter: str
    name: str
    file: str | None
    value: Any


class Sink(Struct, frozen=True):
    path: str  # as it is written, or from `sinks_in` with `{env}` filled in
    place: str
    format: str | None  # None when it follows the result, and "raw" for bytes or text as they are
    partition_by: tuple[str, ...] = ()
    rows_per_file: int | None = None
    envs: tuple[str, ...] = ()  # the environments that write it, if not all
    prune: bool = False  # whether one run may remove any number of its keys

    def is_written_in(self, env: str) -> bool:
        return not self.envs or env in self.envs

    @property
    def is_dataset(self) -> bool:
        return self.path.endswith("/")


class Node(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    kind: str
    path: str
    file: str
    line: int
    module: str
    function: str
    parameters: dict[str, InputType]
    required: list[str]  # the parameters with no default
    takes_any_keyword: bool
    unused: list[str]
    inputs: list[Input]
    dimensions: dict[str, Any]  # a list of keys, `Periods`, an `Expression` or an `Upstream`
    batch: int | str | markers.batches | Expression | None
    code: Code
    serializer: str | None = None
    freshness: str = "always"
    schedule: markers.Schedule | None = None
    timeout_seconds: float | None = None  # None for the project's default, and 0 for no limit
    retries: int = 1
    retry_backoff: float = 0
    description: str | None = None
    tags: dict[str, str] = {}
    env: list[str] = []
    weight: int = 1
    needs: Needs = ()
    deterministic: bool = True
    cutoff: bool = False
    isolated: bool = False  # whether each of its steps gets a process of its own
    covers: list[str] | None = None  # the files whose changes a sensor reports, if it names them
    sinks: tuple[Sink, ...] = ()
    params: tuple[Param, ...] = ()
    outputs: tuple[str, ...] = ()  # see `barca.planner.outputs`
    previous: Previous | None = None
    keeps: dict[str, tuple[str, ...]] = {}  # the dimensions with `keep=True`, and what `drop=` names in each
    blocking: bool = True  # whether its failure fails the run, which only a check can turn off
    is_imported: bool = False  # whether its arguments came from importing its file, and so maybe from data
    defined_at: str = ""  # its file and line, if it is not written in Python

    @property
    def place(self) -> str:
        return self.defined_at or f"{self.file}:{self.line}"

    def has_sinks_in(self, env: str) -> bool:
        return any(sink.is_written_in(env) for sink in self.sinks)

    @property
    def is_cached(self) -> bool:
        return self.kind in ("asset", "check")

    @property
    def is_irreplaceable(self) -> bool:
        """Whether its results are served even when they could not be computed again."""
        return self.freshness == "manual" or bool(self.keeps)

    @property
    def by_value(self) -> bool:
        """Whether downstream steps depend on its value rather than on how it was computed."""
        return self.cutoff or self.kind == "sensor"


class Mode(Enum):
    WHOLE = "the one result of an unpartitioned node"
    SAME_KEY = "a partitioned node's result for this step's own key"
    COLLECT = "every result of a partitioned node"
    WINDOW = "a partitioned node's results for the keys in this step's window"
    PICK = "a partitioned node's result for a key that the input names"
    PREVIOUS = "this node's own result for the key before"
    KEYS = "only the keys of some of a partitioned node's dimensions, and none of its results"
    SOURCE = "the list or dict that gives one of this node's dimensions its keys"


class Edge(Struct, frozen=True):
    upstream: str
    mode: Mode
    parameter: str | None  # None when the function takes no value from it
    wanted: InputType = InputType()
    dimension: str | None = None  # the one that a SOURCE gives its keys
    keys: Window | Pick | None = None

    @property
    def skips_keys(self) -> bool:
        """Whether some keys of the upstream need not run, even when every key of the reader does."""
        return self.mode in (Mode.PICK, Mode.KEYS)

    @property
    def loaded(self) -> bool:
        return self.parameter is not None and not self.parameter.startswith("_")
