"""The runner's side of the Python API: from a function's arguments to a command, and back to a report."""

import marshal
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, TypeVar

from msgspec import Struct, ValidationError, convert, to_builtins

from barca.api.targets import Targets
from barca.commands.base import Command, CommandContext, Count, Report
from barca.commands.events import EventEmitter
from barca.commands.graph import Lineage
from barca.commands.history import History, RunDetail
from barca.commands.plan import ColdPlan
from barca.commands.report import Document, paginate
from barca.commands.results import SENT_WHOLE
from barca.commands.run import RunCommand, RunRequest
from barca.commands.run_report import NOT_READY, RunReport, artifacts_in
from barca.commands.stats import Stats
from barca.commands.status import Status
from barca.commands.tags import AddTag
from barca.daemon import rpc
from barca.daemon.rpc_handler import Reply, respond
from barca.errors import StepFailed, UsageError, suggest
from barca.planner.records import Artifact
from barca.planner.snapshot import module_places
from barca.runtime.graphs import read_graph
from barca.runtime.run import NeedsEngine, Workers
from barca.settings.config import load_settings
from barca.store import artifacts
from barca.tracking.finder import Places

C = TypeVar("C", bound=Command[Any])


class _Where(Struct):
    """The keywords that every function takes."""

    env: str | None = None
    server: bool | str | None = None
    local: bool = False
    quiet: object = False


class _Returning(Struct):
    """The keywords of `get` and `run` that say what to return. The others are those of `RunRequest`."""

    output: Literal["value", "path", "url", "json"] = "value"
    expires: str | float | None = None
    reader: Literal["pandas", "polars", "lazy", "arrow", "duckdb"] | None = None
    at: str | None = None


class _Page(Struct):
    limit: Count | None


class _Link(Struct):
    uri: str
    expires: str | float


_REQUEST_KEYWORDS = [
    n for n in RunRequest.__struct_fields__ if n not in ("command", "targets", "files", "values")
]
RUN_KEYWORDS = [*_Where.__struct_fields__, *_Returning.__struct_fields__, *_REQUEST_KEYWORDS]


def handle(argv: list[str], cwd: str, environ: dict[str, str], workers: Workers | None) -> int:
    """Handle `rpc.PYTHON_API`, which `caller.call` sends."""
    function, arguments, keywords = rpc.decode_arguments(argv)

    def work(reply: Reply) -> Document:
        known = RUN_KEYWORDS if function in ("get", "run", "load") else list(_Where.__struct_fields__)
        if name := next((name for name in keywords if name not in known), None):
            cause = f"barca.{function}() got an unexpected keyword argument '{name}'.{suggest(name, known)}"
            return {"type_error": cause}
        try:
            report = _FUNCTIONS[function](
                _ApiCall(function, arguments | keywords, cwd, environ, workers, reply)
            )
        except ValidationError as error:
            cause, _, keyword = str(error).partition(" - at `$.")
            if keyword.rstrip("`") not in arguments | keywords:  # it is not about an argument
                raise
            raise UsageError(
                f"invalid {keyword.rstrip('`')}= for barca.{function}(): {cause}",
                f"See help(barca.{function}).",
            ) from None
        return report if isinstance(report, dict) else to_builtins(report)

    return respond(work)


def handle_without_engine() -> None:
    """Handle one call in a child process of the caller, whose stdin and stdout are the call's socket."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    argv, cwd, environ = marshal.load(sys.stdin.buffer)
    try:
        handle(argv, cwd, environ, None)
    except NeedsEngine as need:
        os.write(1, rpc.encode_events([{"type": "needs_engine", "on_cluster": need.on_cluster}]))
    os._exit(0)


class _ApiCall:
    """One call of an API function: its arguments, the project that they point to, and its settings."""

    def __init__(
        self,
        function: str,
        arguments: Document,
        cwd: str,
        environ: dict[str, str],
        workers: Workers | None,
        reply: Reply,
    ) -> None:
        self.function, self.arguments = function, arguments
        get = arguments.get
        self.targets = Targets(cwd, get("targets"), get("files", []), get("refresh"), get("notebook"))
        where = convert(arguments, _Where)
        self.on_server = bool(where.server)
        server_flag = (where.server if isinstance(where.server, str) else "") if where.server else None
        self.settings = load_settings(self.targets.cwd, environ, where.env, server_flag, where.local)
        self._local_files = [*self.targets.defining_files, *self.targets.files]
        self.files = self.targets.files if self.on_server else self._local_files
        self.events = EventEmitter(reply.add, reply.flush, bool(arguments.get("agent")))
        self.context = CommandContext(self.settings, self.events, workers)

    def parse(self, kind: type[C], **replaced: object) -> C:
        """Build a command from the arguments that are named like its fields."""
        return kind.parse(
            self.arguments | {"files": self.files, "targets": list(self.targets.labels)} | replaced
        )

    def execute(self, command: Command[Report], prefer_local: bool = False) -> Report:
        """Execute the command on the server if there is one. With `prefer_local`, only if `server=` asks."""
        prefer_local |= "notebook" in self.arguments
        if self.on_server or (self.settings.server and not prefer_local):
            from barca.commands.remote import execute_on_server

            return execute_on_server(self.settings, command, self.events, self.on_server)
        return command.execute(self.context)

    def modules(self) -> Places:
        """Return where the project's modules are. The caller of a server may not have the project."""
        try:
            return module_places(read_graph(self.settings, self._local_files).modules)
        except UsageError:
            return {}


def _get_or_run(call: _ApiCall) -> Document:
    returning, targets = convert(call.arguments, _Returning), call.targets
    output = returning.output
    is_past = call.function == "load" or returning.at is not None
    downloads = call.on_server and not is_past
    if call.function == "run" and output in ("path", "url"):
        raise UsageError(f"barca.run() has no output={output!r}", 'Use "value" or "json".')
    given = {name: call.arguments[name] for name in _REQUEST_KEYWORDS if name in call.arguments}
    given |= {"targets": list(targets.labels), "files": call.files, "refresh": targets.refresh}
    request = convert(given | {"command": "get" if is_past else call.function}, RunRequest)
    loads = output == "value" and not request.dry_run
    command = request.to_command(output == "url", _duration(returning.expires), loads and not downloads)
    try:
        report = _load(call, command, returning.at) if is_past else call.execute(command, prefer_local=True)
    except StepFailed as failed:
        if failed.raised:
            call.events.emit({"type": "raised", "packed": failed.raised, "modules": call.modules()})
        raise
    if not isinstance(report, RunReport) or output == "json":
        return {"returned": to_builtins(report)}
    if waiting := next((step for step in report.steps if step.reason == NOT_READY), None):
        return {"not_ready": waiting.detail}
    if not loads:
        return {"returned": _locations(call, report, output)}
    if downloads:
        from barca.commands.remote import download_results

        root = call.arguments["downloads"]
        results = download_results(call.settings, command, report.run_id, root)
    else:
        root, results = call.settings.root, report.results
    has_pickles = any(
        fields[1] in ("pickle", "files") for each in results.values() for fields, _ in each["files"].values()
    )
    for name, result in results.items():
        result["as_returned"] = name in targets.given_as_functions
        result["pickles"] = {} if returning.reader else _take_small_pickles(root, result["files"])
    return {
        "results": {targets.labels.get(name, name): result for name, result in results.items()},
        "single": targets.single and results.keys() <= {"", *targets.labels},  # not so for a pattern
        "root": root,
        "downloaded": downloads,
        "modules": call.modules() if has_pickles else {},
    }


def _load(call: _ApiCall, command: RunCommand, at: str | None) -> RunReport:
    from barca.commands.load import Load

    return Load.instead_of(command, at).execute(call.context)


def _locations(call: _ApiCall, report: RunReport, output: str) -> Any:
    """Return each target's path or URL. For a partitioned target, that is a dict by key."""
    root, labels, found = "" if call.on_server else call.settings.root, call.targets.labels, {}
    for name, result in report.outputs().items():
        if result and "_barca_partitions" in result:
            raise UsageError(
                f"output={output!r} cannot list all {result['_barca_partitions']['keys']:,} keys",
                "Name those that you want with partition=.",
            )
        by_key = {
            key: pointer["url"] if output == "url" else os.path.join(root, pointer["path"])
            for key, pointer in artifacts_in(result)
        }
        found[labels.get(name or next(iter(labels), ""), name)] = by_key.get("", by_key)
    return next(iter(found.values())) if call.targets.single and not report.targets else found


def _take_small_pickles(root: str, files: Document) -> dict[str, bytes]:
    """Move small pickles out of `files`, as verified bytes. That spares the caller some imports."""
    taken = {}
    for key, (fields, reader) in list(files.items()):
        artifact = Artifact(*fields)
        if artifact.format == "pickle" and artifact.size <= SENT_WHOLE and not reader:
            with suppress(artifacts.Damaged):
                taken[key] = artifacts.read_bytes(root, artifact)
                del files[key]
    return taken


def _plan(call: _ApiCall) -> Struct:
    return call.execute(call.parse(ColdPlan), prefer_local=True)


def _status(call: _ApiCall) -> Struct:
    limit = convert(call.arguments, _Page).limit
    return paginate(call.execute(call.parse(Status)), "nodes", limit)


def _graph(call: _ApiCall) -> Struct:
    return call.execute(call.parse(Lineage))


def _history(call: _ApiCall) -> Struct:
    command = call.parse(History, **{name: _duration(call.arguments[name]) for name in ("since", "until")})
    if call.arguments["run_id"] is None:
        return call.execute(command)
    if command != History(limit=command.limit):
        raise UsageError("run_id= cannot go with filters", "Leave them out.")
    return call.execute(call.parse(RunDetail, limit=None))


def _stats(call: _ApiCall) -> Struct:
    return call.execute(call.parse(Stats, target=_only_target(call)))


def _tag(call: _ApiCall) -> Struct:
    return call.execute(call.parse(AddTag, target=_only_target(call)))


def _diff(call: _ApiCall) -> Struct:
    from barca.commands.diff import Diff

    return call.parse(Diff, target=_only_target(call)).execute(call.context)


def _only_target(call: _ApiCall) -> str:
    if len(call.targets.labels) != 1:
        raise UsageError(f"barca.{call.function}() needs one node", "Give its function or its name.")
    return next(iter(call.targets.labels))


def _sql(call: _ApiCall) -> Document:
    """Run the query here even with a server, which only says which results to read."""
    from barca.commands.sql import Query

    return call.parse(Query).execute(call.context)


def _signed_url(call: _ApiCall) -> Document:
    from barca.store.remote.links import link_to_object

    link = convert(call.arguments, _Link)
    return {"url": link_to_object(call.settings, link.uri, _duration(link.expires))}


def _duration(given: Any) -> Any:
    """Write a number of seconds as the CLI takes a duration."""
    return f"{given:.0f}s" if type(given) in (int, float) else given


_FUNCTIONS: dict[str, Callable[[_ApiCall], Struct | Document]] = {
    "get": _get_or_run,
    "run": _get_or_run,
    "load": _get_or_run,
    "tag": _tag,
    "diff": _diff,
    "plan": _plan,
    "status": _status,
    "graph": _graph,
    "history": _history,
    "stats": _stats,
    "sql": _sql,
    "signed_url": _signed_url,
}
