"""The Python API. `barca.get` and the rest load this package when they are first used.

    __init__    the functions and their types
    caller      sends a function's arguments to a runner, and waits for the report
    handler     in the runner: builds and executes the command
    targets     in the runner: finds the project, nodes and files that the arguments name
    display     shows progress and the steps' output
    loading     reads the results' files as values
    unpickling  rebuilds the project's classes, and a step's exception, in the caller
    queries     reads the rows of `barca.sql`
    notebook    writes the steps of a notebook's cells to a file
    edits       refuses a class that the caller imported before it was edited
    code        relates the caller's functions and classes to their source, for those two
    drawing     shows `barca.graph` and `barca.status` in a notebook

Most of a cached call in a script is imports, so until there is a table or a pickle to load the
caller imports only what is built into the interpreter.
"""

from __future__ import annotations

from barca.api.caller import call, drawn, get_or_run

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Coroutine, Mapping, Sequence
    from datetime import date, timedelta
    from os import PathLike
    from typing import Any, Literal, TypedDict, TypeVar, Unpack, overload

    import pandas
    import polars
    import pyarrow

    T = TypeVar("T")
    Document = dict[str, Any]
    File = str | PathLike[str]
    Target = str | Callable[..., object]
    Targets = Target | Sequence[Target]
    Names = str | Sequence[str]
    Partition = str | Sequence[str] | Mapping[str, object] | Sequence[Mapping[str, object]]
    When = str | date
    Reader = Literal["pandas", "polars", "lazy", "arrow", "duckdb"]

    class Where(TypedDict, total=False):
        env: str | None
        server: bool | str | None
        local: bool
        quiet: bool

    class Running(Where, total=False):
        refresh: Targets | None
        refresh_all: bool
        cascade: bool
        batch: str | int | Mapping[str, str | int] | None
        prune: bool
        take_over: bool
        reuse: str | None
        params: Mapping[str, object]
        agent: bool
        at: When | None

    class AnyRun(Running, total=False):
        partition: Partition | None
        reader: Reader | None
        dry_run: bool
        output: Literal["value", "path", "url", "json"]
        expires: str | float | timedelta | None

else:

    def overload(function):
        return function


@overload
def get(
    target_or_file: Callable[..., Coroutine[Any, Any, T]], *files: File, **options: Unpack[Running]
) -> T: ...
@overload
def get(target_or_file: Callable[..., T], *files: File, **options: Unpack[Running]) -> T: ...
@overload
def get(
    target_or_file: Callable[..., T], *files: File, partition: Partition, **options: Unpack[Running]
) -> dict[str, T]: ...
@overload
def get(target_or_file: Targets | File | None = None, *files: File, **options: Unpack[AnyRun]) -> Any: ...
def get(target_or_file: Targets | File | None = None, *files: File, **options: Any) -> Any:
    """Bring an asset up to date, running only what is stale, and return its value.

    Given the function, a table comes back as the step returned it. Given a name, it is a pandas
    frame unless `reader` says otherwise. A partitioned asset gives a dict by key, and a pattern or a
    list of targets a dict by name. A step that fails raises `BarcaError`, whose `__cause__` is its
    exception.

    The keywords are the flags of `barca get`: refresh, refresh_all, cascade, partition, batch,
    dry_run, prune, take_over, reuse, output, expires, agent, env, server and local. `params` is a dict of
    what `--set` takes, `at` gives a past result as `load` does, and `quiet=True` prints nothing.
    """
    return get_or_run("get", target_or_file, files, options)


@overload
def run(target: Callable[..., Coroutine[Any, Any, T]], *files: File, **options: Unpack[Running]) -> T: ...
@overload
def run(target: Callable[..., T], *files: File, **options: Unpack[Running]) -> T: ...
@overload
def run(
    target: Callable[..., T], *files: File, partition: Partition, **options: Unpack[Running]
) -> dict[str, T]: ...
@overload
def run(target: Targets, *files: File, **options: Unpack[AnyRun]) -> Any: ...
def run(target: Targets, *files: File, **options: Any) -> Any:
    """Run a task, on cached assets where it can, and return its value. See `get` for the keywords."""
    return get_or_run("run", target, files, options)


def load(
    target: Target,
    *files: File,
    at: When | None = None,
    partition: Partition | None = None,
    reader: Reader | None = None,
    **where: Unpack[Where],
) -> Any:
    """Return a node's latest result, stale or not, or that of a run, a date or a tag. Nothing runs."""
    return get_or_run("load", target, files, {"at": at, "partition": partition, "reader": reader, **where})


def tag(
    target: Target, name: str, *, at: When | None = None, force: bool = False, **where: Unpack[Where]
) -> Document:
    """Name a node's latest result, or the one at `at`, so that it is kept."""
    report = call("tag", {"targets": target, "tag": name, "at": at, "force": force}, where)
    return dict(report["tags"][0])


def diff(
    target: Target,
    *,
    at: When | None = None,
    to: When | None = None,
    against: str | None = None,
    key: Names | None = None,
    partition: Partition | None = None,
    **where: Unpack[Where],
) -> Document:
    """How a node's latest result differs from an earlier one, as `barca diff --json` prints it."""
    options = {"at": at, "to": to, "against": against, "key": key, "partition": partition}
    return call("diff", {"targets": target, **options}, where)


def plan(
    file: File | None = None, *files: File, partition: Partition | None = None, **where: Unpack[Where]
) -> Document:
    """The steps that would run with an empty cache, as `barca plan` prints them."""
    return call("plan", {"files": files if file is None else (file, *files), "partition": partition}, where)


def status(
    target_or_file: Targets | File | None = None,
    *files: File,
    sample: int = 0,
    state: Names | None = None,
    problems: bool = False,
    limit: int | None = None,
    **where: Unpack[Where],
) -> Document:
    """Whether each node is cached and why not, as `barca status --json` prints it."""
    options = {"sample": sample, "state": state, "problems": problems, "limit": limit}
    return drawn("status", {"targets": target_or_file, "files": files, **options}, where)


def graph(target_or_file: Targets | File | None = None, *files: File, **where: Unpack[Where]) -> Document:
    """The targets and all that is upstream of them, as `barca graph --json` prints it."""
    return drawn("graph", {"targets": target_or_file, "files": files}, where)


@overload
def history(
    limit: int | None = 10,
    *,
    status: Names | None = None,
    target: str | None = None,
    triggered_by: Names | None = None,
    since: str | date | timedelta | None = None,
    until: str | date | timedelta | None = None,
    search: str | None = None,
    **where: Unpack[Where],
) -> list[Document]: ...
@overload
def history(*, run_id: str, **where: Unpack[Where]) -> Document: ...
def history(
    limit: int | None = 10,
    *,
    run_id: str | None = None,
    status: Names | None = None,
    target: str | None = None,
    triggered_by: Names | None = None,
    since: str | date | timedelta | None = None,
    until: str | date | timedelta | None = None,
    search: str | None = None,
    **where: Unpack[Where],
) -> Any:
    """The latest runs, newest first, or with `limit=None` all. With `run_id`, that run and its steps."""
    filters = {"status": status, "target": target, "triggered_by": triggered_by, "since": since}
    filters |= {"until": until, "search": search}
    report = call("history", {"limit": limit, "run_id": run_id, **filters}, where)
    return report["runs"] if run_id is None else report


def stats(target: Target, file: File | None = None, *files: File, **where: Unpack[Where]) -> Document:
    """A node's times and memory over its past runs, as `barca stats --json` prints them."""
    return call("stats", {"targets": target, "files": files if file is None else (file, *files)}, where)


@overload
def sql(
    query: str,
    *files: File,
    limit: int | None = None,
    reader: Literal["pandas"] = ...,
    **where: Unpack[Where],
) -> pandas.DataFrame: ...
@overload
def sql(
    query: str, *files: File, limit: int | None = None, reader: Literal["polars"], **where: Unpack[Where]
) -> polars.DataFrame: ...
@overload
def sql(
    query: str, *files: File, limit: int | None = None, reader: Literal["arrow"], **where: Unpack[Where]
) -> pyarrow.Table: ...
def sql(
    query: str, *files: File, limit: int | None = None, reader: str = "pandas", **where: Unpack[Where]
) -> Any:
    """Query cached results and history with DuckDB. No step runs, and every row is returned."""
    from barca.api.queries import rows_of

    return rows_of({"query": query, "files": files, "limit": limit}, reader, where)


def signed_url(uri: str, expires: str | float | timedelta = 3600) -> str:
    """A link with which anyone can download this object of S3, GCS or Azure, for `expires` seconds."""
    return str(call("signed_url", {"uri": uri, "expires": expires}, {})["url"])
