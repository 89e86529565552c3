"""The messages between a run and its workers.

Work goes out as the argument of a Ray task, or over the socket to a task that is `Waiting`. All reports go
over a socket per worker. A result is sent before the next step starts, so the run always knows which step a
worker is in, even when that step crashes or never releases the GIL.
"""

import os
from typing import Any

from msgspec import Struct, field

from barca.planner.analysis.reach import Code
from barca.planner.changes import SensorCoverage
from barca.planner.nodes import Edge, Param
from barca.planner.observed import Digests
from barca.planner.records import Artifact, Outcome, Reads
from barca.planner.snapshot import Snapshot
from barca.planner.written_files import Write
from barca.settings.config import Settings
from barca.system import log

MARK = b"\0barca:" + os.urandom(4).hex().encode()
"""Starts a job's output in a worker's stdout and stderr, followed by `mark`'s numbers."""
MARK_DIGITS = 14
FINISH = "finish"
"""Tells a worker that the run is over, so that it runs its exit handlers."""


def mark(task: int, position: int, start: bytes = MARK) -> bytes:
    return b"%s%08x%06x" % (start, task, position)


def frame(payload: bytes) -> bytes:
    return len(payload).to_bytes(8) + payload


# From the run to a worker.


class Setup(Struct):
    """What a worker needs before its first job: the project's source and the run's environment."""

    snapshot: Snapshot
    environ: dict[str, str]
    umask: int
    digests: Digests
    store: Settings | None  # only with a remote store
    mark: bytes = MARK  # the run's, since a worker that was not forked from its engine has another
    capacity: int = 0  # of a run on one machine
    debug: bool = field(default_factory=log.is_on)  # whether workers send the run a debug log


class NodeSpec(Struct):
    """What a worker needs to know of a node in order to call its function."""

    module: str
    function: str
    kind: str
    folder: str
    dimensions: tuple[str, ...]
    edges: list[Edge]
    serializer: str | None
    batched: bool
    compares_value: bool
    code: Code
    cover: SensorCoverage
    untaken: tuple[str, ...] = ()  # the dimensions for which the function has no parameter
    isolated: bool = False
    params: tuple[Param, ...] = ()
    outputs: tuple[str, ...] = ()
    uses_packs: bool = False


class Earlier(Struct):
    """An input that the job at this position of the same task computes."""

    position: int


class Shared(Struct):
    """An input in the object store, by its position among the task's references."""

    position: int


class Literal(Struct):
    """An input that is sent in the job: one key's value in a `{key: version}` source."""

    value: Any


class Gathered(Struct):
    """An input with a part per key."""

    dimensions: tuple[str, ...]
    keys: list[Any]
    parts: list[Artifact | Literal]


Input = Artifact | Earlier | Shared | Literal | Gathered | None


class Job(Struct, gc=False):
    """One call of a node's function: for one key, or for a batch of them."""

    node: int
    keys: list[Any]
    run_hashes: list[str]
    inputs: list[Input]  # one per edge of the node
    share: bool  # whether a large result should go to the object store


class BranchJob(Struct):
    """One pickled branch of a `parallel` call by a step of this node."""

    node: int
    call: bytes


class WriteJob(Struct):
    """Persist the large result that is the task's first reference."""

    folder: str
    run_hash: str


class Chunk(Struct):
    """Jobs to run in turn. None but the first starts once `time_slice` seconds have passed."""

    nodes: dict[int, NodeSpec]
    jobs: list[Job | BranchJob | WriteJob]
    time_slice: float
    inputs: dict[
        str, bytes | range
    ] = {}  # on a cluster, by path: the bytes, or positions of references if any
    gpus: str = ""  # on a machine with several, those that the jobs may use


class Warm(Struct):
    """How to prepare workers ahead of a run: how many, in what environment, and with which imports."""

    root: str
    workers: int
    environ: dict[str, str]
    packages: list[str]
    store: str = ""  # the URL of the remote store, whose library the run itself will import


# From a worker to the run.


class Began(Struct, tag=1, array_like=True):
    """The worker has started this task."""

    task: int


class Result(Struct, tag=2, array_like=True, gc=False):
    """The end of one job. It has no outcomes if it was skipped because an earlier job's result is missing."""

    outcomes: list[Outcome]
    reads: dict[str, Reads] = {}  # those that this worker has not sent before
    digests: Digests = {}
    wrote_files: bool = False
    damaged: str = ""  # the path of an input that is not as recorded
    returned: bytes = b""  # by a branch
    libraries: list[str] = []  # table libraries that it used
    raised: bytes = b""  # the exception, for a Python caller
    writes: list[Write] = []


class FanOut(Struct, tag=3, array_like=True):
    """The running step has called `parallel`, and waits for a `Result` per call."""

    calls: list[bytes]


class NestedReads(Struct, tag=4, array_like=True):
    """What a step's own Ray task has read and written. The task waits for a reply before it returns."""

    node: int
    ids: list[str]  # of what it has read and written
    accesses: Result


class Waiting(Struct, tag=8, array_like=True):
    """The task that warmed this worker is waiting for a task number and a `Chunk`, or None to end it."""

    task: int


class Secrets(Struct, tag=11, array_like=True):
    """The project's code is putting these into a variable, and waits until the run redacts them."""

    values: list[bytes]


class Serving(Struct, tag=10, array_like=True):
    """The worker would retire, but a @task left a server running in it. The reply is whether to stay."""


class Retiring(Struct, tag=9, array_like=True):
    """The worker starts no further job, and ends once its exit handlers have run."""


class Logged(Struct, tag=12, array_like=True):
    """A line of the debug log, which the pool prints."""

    pid: int
    created: float
    message: str


# From a worker on another node, for the pool alone.


class Piece(Struct, tag=5, array_like=True):
    """A part of an artifact. The last has the digest of the whole."""

    path: str
    data: bytes
    digest: str
    offset: int
    packed: Artifact | None = None  # the artifact, if it belongs in a pack


class PieceRequest(Struct, tag=13, array_like=True):
    """Asks for the bytes of an input from `offset` on. The reply is empty at its end."""

    path: str
    offset: int


class Ready(Struct, tag=6, array_like=True):
    """A @task is about to start, and waits until the run has received all earlier reports."""


class Ended(Struct, tag=7, array_like=True):
    """The worker has sent all the reports of this task."""

    task: int


Report = (
    Began
    | Result
    | FanOut
    | NestedReads
    | Waiting
    | Secrets
    | Serving
    | Retiring
    | Logged
    | Piece
    | PieceRequest
    | Ready
    | Ended
)
OBJECT_LOST = "(in the object store)"
"""As `Result.damaged`: a large result was lost with its node before it was written."""
