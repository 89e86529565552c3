"""The records that the ledger stores. They are stored by position: add fields at the end, with a default."""

from typing import Any

from msgspec import Struct

RUN_SHIFT = 32
"""A record's id is its run's number followed by a counter, so runs need not agree on ids."""
SINK_ERROR = "SinkError: "
"""The prefix of the error of a step whose result could not be written to a sink."""
BREAKPOINT = "Breakpoint: it reached a breakpoint, and a run has no terminal"
"""The failure of a step that opened pdb. Trying again would not help."""


class Artifact(Struct, frozen=True, array_like=True, gc=False):
    path: str  # relative to the project root
    format: str
    size: int
    digest: str
    stamp: int  # the file's ctime: while that is unchanged, the digest need not be checked
    shape: dict[str, Any] | None  # None for JSON that is quicker to read than to describe
    pack: str = ""  # if set, the bytes are in this pack, and the file is written only when it is asked for

    @property
    def is_pickled(self) -> bool:
        """Whether it may hold objects of the project, so that loading it runs the project's code."""
        return self.format in ("pickle", "files")

    @property
    def is_table(self) -> bool:
        kind = str((self.shape or {}).get("type")) if self.format == "pickle" else ""
        return self.format in ("parquet", "csv") or kind.endswith((".DataFrame", ".Table"))


class Failure(Struct, frozen=True, array_like=True):
    error: str
    traceback: str | None = None
    worker_exit: str | None = None
    machine: bool = False  # the disk failed, not the step

    @property
    def type_and_message(self) -> tuple[str | None, str]:
        """The exception's type, or None if the step did not raise, and the message."""
        kind, _, message = self.error.partition(": ")
        return (kind, message) if kind.isidentifier() else (None, self.error)


class Reads(Struct, frozen=True, array_like=True):
    """Observed dependencies as (kind, name, fingerprint), in addition to those of the `parent` reads."""

    items: tuple[tuple[str, str, str], ...]
    parent: str = ""


class Outcome(Struct, array_like=True, gc=False):
    """How one step ended. A large result has neither artifact nor failure until it is written."""

    artifact: Artifact | None = None
    failure: Failure | None = None
    reads: tuple[str, ...] = ()  # ids of `Reads`: the step's own (or ""), then those it inherited
    value: str = ""  # the digest of the value rather than of its bytes, for a sensor or a cutoff asset
    unchanged: bool = False  # a sensor reported no change
    elapsed: float = 0
    cpu: float = 0
    memory: int = 0
    reader: str = ""  # for a table, the reader that loads it as the type that the step returned
    not_ready: str = ""  # why a sensor has no value yet, in place of both an artifact and a failure

    @property
    def status(self) -> str:
        return "failed" if self.failure else "not_ready" if self.not_ready else "success"

    @property
    def peak_memory(self) -> int | None:
        """The step's peak memory in bytes, or None if it could not be measured."""
        return self.memory if self.memory > 1 else None


class Record(Struct, array_like=True, gc=False):
    """One execution of a step, successful or not."""

    id: int
    node: str
    key: str
    definition: str
    run_hash: str
    inputs: tuple[str, ...]  # one token per input
    result: str
    outcome: Outcome
    created: float
    attempts: int = 1
    accepted: bool = False
    bytes_changed: bool = False
    is_foreign: bool = False  # another machine of the team made it
    inherited_token: str = ""  # for a cutoff asset: the token of the previous, equal result
    reused_from: str = ""  # the environment that it was taken from

    @property
    def artifact(self) -> Artifact:
        assert self.outcome.artifact, "a failure has no artifact"
        return self.outcome.artifact

    @property
    def started(self) -> float:
        return self.created - self.outcome.elapsed

    def token(self, by_value: bool) -> str:
        """Return what downstream steps depend on. With `by_value`, the bytes are the fallback."""
        return (
            self.inherited_token
            or self.outcome.value
            or (self.artifact.digest[:32] if by_value else self.run_hash + self.result)
        )


class NodeHistory(Struct, array_like=True):
    results: int = 0  # how many successes are recorded, over all keys
    last: int = 0  # the id of the latest record, success or failure
    bytes_changed: int = 0  # the id of the latest record that differed for the same code and inputs
    succeeded: float = 0  # when the latest success was recorded
