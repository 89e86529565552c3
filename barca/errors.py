"""The errors that end a command. Each says what went wrong and what to do about it."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class BarcaError(Exception):
    """A command failed. `kind` and `code` tell whose fault it was, and set the exit status."""

    kind = "infra"
    code = 3
    report: dict[str, Any] | None = None
    """The report of a run that failed or was cancelled."""
    node: str | None = None
    traceback: str | None = None
    artifact_dir: str | None = None

    def __init__(self, message: str, remediation: str) -> None:
        super().__init__(message, remediation)
        self.message = message
        self.remediation = remediation

    def __str__(self) -> str:
        return f"{self.message}\n{self.remediation}"

    def __reduce__(self) -> tuple[object, ...]:
        """Make the error picklable, as a process pool needs: a subclass's arguments are not its `args`."""
        return _blank, (type(self), self.args), vars(self)

    def envelope(self) -> dict[str, object]:
        return {"error": self.message, "code": self.code, "kind": self.kind, "remediation": self.remediation}


class InfraError(BarcaError):
    """Barca or the machine failed: the disk, the ledger or the engine."""


class EngineLost(InfraError):
    """The process that was executing the command ended without sending a report."""

    def __init__(self) -> None:
        super().__init__(
            "the engine ended before the command did: it or Ray was killed, crashed or ran out of memory",
            "Run the command again: finished assets are cached. If it keeps happening, run `barca doctor`.",
        )


class UsageError(BarcaError):
    """The command, the configuration or a pipeline file is wrong."""

    kind = "usage"
    code = 2


class NotFound(UsageError):
    """There is no node or run of that name."""


class Conflict(UsageError):
    """The request is valid, but conflicts with the current state."""


class Cancelled(BarcaError):
    """Ctrl-C or SIGTERM stopped the command."""

    kind = "cancelled"
    code = 130

    def __init__(self) -> None:
        super().__init__("cancelled", "Run the same command again: finished assets are cached.")


class StepFailed(BarcaError):
    """A step raised, timed out or lost its worker."""

    kind = "step_failed"
    code = 1
    node: str
    raised = b""
    """The step's exception as its worker packed it, if it raised one."""

    def __init__(self, node: str, error: str, traceback: str | None, artifact_dir: str) -> None:
        super().__init__(
            f"step '{node}' failed: {error}",
            f"Fix '{node}' and run the same command again: finished assets are cached.",
        )
        self.node = node
        self.traceback = traceback
        self.artifact_dir = artifact_dir

    def envelope(self) -> dict[str, object]:
        extra = {"node": self.node, "traceback": self.traceback, "artifact_dir": self.artifact_dir}
        return super().envelope() | extra


class BranchResultError(Exception):
    """A `parallel` branch returned a value that cannot be sent back to its caller."""


class NotReady(Exception):
    """Raised by a sensor that has no value yet. The run skips what reads the sensor, and does not fail.

    `barca.get` and `barca.run` raise it in turn, if that leaves them without a result to return.
    """


def _blank(kind: type[BarcaError], args: tuple[object, ...]) -> BarcaError:
    return kind.__new__(kind, *args)


def unexpected() -> InfraError:
    """Wrap the exception that is being handled, which is a bug in Barca, with its traceback."""
    import traceback

    return InfraError(
        f"Barca failed unexpectedly:\n{traceback.format_exc()}", "This is a bug in Barca: please report it."
    )


def rebuilt(envelope: dict[str, Any], name: str = "") -> BarcaError:
    """Rebuild an error from the envelope that another process sent. `name` is its class's name, if known."""
    kinds = {each.kind: each for each in (InfraError, UsageError, Cancelled, StepFailed)}
    named = {each.__name__: each for each in (NotFound, Conflict, EngineLost)}
    error = Exception.__new__(named.get(name) or kinds.get(envelope["kind"], InfraError))
    BarcaError.__init__(error, envelope["error"], envelope["remediation"] or "")
    if isinstance(error, StepFailed):
        error.node, error.traceback = envelope["node"], envelope["traceback"]
        error.artifact_dir = envelope["artifact_dir"]
    return error


def suggest(name: str, options: list[str]) -> str:
    """Return ' Did you mean `x`?' if one of `options` is close to `name`, and otherwise an empty string."""
    from difflib import get_close_matches

    close = get_close_matches(name, options, n=1, cutoff=0.7)
    return f" Did you mean `{close[0]}`?" if close else ""


def join_truncated(names: list[str], limit: int = 20) -> str:
    """Join names for a message, and replace those past `limit` with their number."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return (", ".join(names[:limit]) or "none") + more
