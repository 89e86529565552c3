"""`@asset`, `@task`, `@sensor`, `@check` and `@on_failure`.

Each hands back the function untouched: it keeps its signature, and a unit test calls it like any other.
Barca reads their arguments from the source, or else through `listener` while it imports the file.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from os import PathLike
    from typing import Any, Literal, TypedDict, TypeVar, Unpack, overload

    from duckdb import DuckDBPyConnection

    from barca import markers

    F = TypeVar("F", bound=Callable[..., object])
    Hook = TypeVar("Hook", bound=Callable[[dict[str, Any]], object])
    Serializer = Literal["json", "pickle", "parquet", "csv"]

    class CommonOptions(TypedDict, total=False):
        timeout_seconds: float | None
        retries: int
        retry_backoff: float
        description: str | None
        tags: Mapping[str, str] | None
        env: Sequence[str] | None
        weight: int
        gpus: float
        memory: str | int
        resources: Mapping[str, float] | None
        isolated: bool

    class StepOptions(CommonOptions, total=False):
        name: str | None

    Input = (
        Callable[..., object]
        | markers.asset_ref
        | markers.collect
        | markers.window
        | markers.previous
        | markers.pick
        | markers.param
    )

    class CheckOptions(StepOptions, total=False):
        blocking: bool
        inputs: Mapping[str, Input] | None

    Freshness = type[markers.Always | markers.Manual] | markers.Always | markers.Manual | markers.Schedule

    class SqlOptions(CommonOptions, total=False):
        serializer: Serializer | None
        freshness: Freshness
        cutoff: bool

    class NodeOptions(StepOptions, total=False):
        partitions: Mapping[str, markers.partitions | markers.partitions_from | markers.Periods] | None
        serializer: Serializer | None
        freshness: Freshness

    class SensorOptions(NodeOptions, total=False):
        covers: Sequence[str] | None

    class TaskOptions(NodeOptions, total=False):
        inputs: Mapping[str, Input] | None
        batch: int | Literal["all"] | markers.batches | markers.batches_by | None

    class AssetOptions(TaskOptions, total=False):
        deterministic: bool
        cutoff: bool
        outputs: Sequence[str] | None

else:

    def overload(function):
        return function


_NODE = (
    *("name", "partitions", "serializer", "freshness", "timeout_seconds", "retries", "retry_backoff"),
    *("description", "tags", "env", "weight", "gpus", "memory", "resources", "isolated"),
)
_TASK = (*_NODE, "inputs", "batch")
_CHECK = (
    "blocking",
    "inputs",
    *(name for name in _NODE if name not in ("partitions", "serializer", "freshness")),
)
OPTIONS = {
    "sensor": (*_NODE, "covers"),
    "task": _TASK,
    "asset": (*_TASK, "deterministic", "cutoff", "outputs"),
    "check": _CHECK,
    "sql_assets": (*(name for name in _NODE if name not in ("name", "partitions")), "cutoff"),
}
"""The keyword arguments of each decorator."""
listener: Callable[[str, object, tuple[object, ...], Mapping[str, object]], None] | None = None
"""Is told each decorator's kind, function and arguments, in a process that needs generated nodes."""
failure_hooks: list[tuple[str, Callable[..., object], float]] | None = None
"""Gets each `@on_failure` function, with its module and its time limit, in a process that is to call one."""


@overload
def asset(function: F, /) -> F: ...
@overload
def asset(**options: Unpack[AssetOptions]) -> Callable[[F], F]: ...
def asset(function: object = None, /, **options: Unpack[AssetOptions]) -> object:
    """Declare a result that is cached until its code, its inputs or something that it read changes."""
    return _mark("asset", function, options)


@overload
def task(function: F, /) -> F: ...
@overload
def task(**options: Unpack[TaskOptions]) -> Callable[[F], F]: ...
def task(function: object = None, /, **options: Unpack[TaskOptions]) -> object:
    """Declare an action that runs every time `barca run` needs it."""
    return _mark("task", function, options)


@overload
def sensor(function: F, /) -> F: ...
@overload
def sensor(**options: Unpack[SensorOptions]) -> Callable[[F], F]: ...
def sensor(function: object = None, /, **options: Unpack[SensorOptions]) -> object:
    """Declare a function that observes external state on every run. A new value reruns downstream steps."""
    return _mark("sensor", function, options)


def check(
    node: Callable[..., object] | markers.asset_ref, /, **options: Unpack[CheckOptions]
) -> Callable[[F], F]:
    """Declare a test of each result of `node`. If it raises or returns False, downstream does not run.

    `inputs` gives it other nodes to compare the result with.
    """
    _mark("check", None, options)
    return _decorator("check", (node,), options)


def sql_assets(pattern: str | PathLike[str], /, **options: Unpack[SqlOptions]) -> None:
    """Declare an asset for each DuckDB query in the files that match, named after its file.

    The nodes that a query names are its inputs. The options apply to all of these assets.
    """
    _mark("sql_assets", pattern, options)


@overload
def on_failure(function: Hook, /) -> Hook: ...
@overload
def on_failure(*, timeout_seconds: float = ...) -> Callable[[Hook], Hook]: ...
def on_failure(function: object = None, /, *, timeout_seconds: float = 30) -> object:
    """Call the function after each failed run of the project, with the run as `barca.history()` has it."""

    def decorate(hook: Any) -> object:
        if failure_hooks is not None:
            failure_hooks.append((module, hook, timeout_seconds))
        return hook

    if not (isinstance(timeout_seconds, int | float) and 0 < timeout_seconds <= 86400):
        raise ValueError(
            f"on_failure() got timeout_seconds={timeout_seconds!r}. Make it seconds, up to a day."
        )
    module = sys._getframe(1).f_globals.get("__name__", "")
    return decorate if function is None else decorate(function)


def unsafe(function: F, /) -> F:
    """Document that the function is not pure. Barca treats it like any other."""
    return function


def sink(
    path: str | PathLike[str],
    /,
    *,
    serializer: Serializer | Literal["raw"] | None = None,
    partition_by: Sequence[str] | None = None,
    rows_per_file: int | None = None,
    envs: Sequence[str] | None = None,
    prune: bool = False,
) -> Callable[[F], F]:
    """Keep the node's current result at `path`: a file, or a Hive dataset if the path ends in `/`.

    A sink belongs to the environment that wrote it. `{env}` in the path gives each its own, and `envs`
    names those that write it. With `prune`, a run may remove most or all of its keys.
    """
    options = {"serializer": serializer, "partition_by": partition_by, "rows_per_file": rows_per_file}
    return _decorator("sink", (path,), {**options, "envs": envs, "prune": prune})


def duckdb_connection() -> DuckDBPyConnection:
    """Return the connection that DuckDB inputs use, which is also the one behind `duckdb.sql`."""
    import duckdb

    return duckdb.default_connection()


def _mark(kind: str, function: object, options: Mapping[str, object]) -> object:
    for name in options:
        if name not in OPTIONS[kind]:
            raise TypeError(f"{kind}() got an unexpected keyword argument '{name}'")
    decorate: Callable[..., object] = _decorator(kind, (), options)
    return decorate if function is None else decorate(function)


def _decorator(kind: str, arguments: tuple[object, ...], options: Mapping[str, object]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        if listener:
            listener(kind, function, arguments, options)
        return function

    return decorate
