"""`barca doctor`: check that this machine can run this project. It runs no step and changes nothing."""

import os
import platform
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import metadata
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from msgspec import Struct, structs

from barca import __version__
from barca.client.http import Server
from barca.client.team import Place, shared_store
from barca.commands.base import CommandContext, ProjectCommand
from barca.errors import BarcaError, InfraError, UsageError, join_truncated
from barca.planner.graph import Graph
from barca.planner.nodes import Expression, Node
from barca.planner.planning import make_plan
from barca.planner.progress import Progress
from barca.planner.scope import Request, Scope
from barca.runtime.events import Observer
from barca.runtime.graphs import read_graph
from barca.runtime.project import check_environment, open_ledger
from barca.settings.config import Settings, find_root, load_settings, settings_from
from barca.settings.server import API_VERSION
from barca.settings.sizes import format_size
from barca.settings.toml_file import TomlFile
from barca.store.backups.names import store_folder
from barca.store.cache import Cache
from barca.store.eviction.disk_scan import DiskScan
from barca.store.ledger.database import damaged, refuse_network_filesystem
from barca.store.ledger.export import refuse_newer
from barca.store.ledger.ledger import EXPORTED, Ledger, decode_record, decode_run
from barca.store.remote import connections
from barca.store.remote.catalog import unmounted
from barca.store.team import outbox
from barca.text.formats import count
from barca.text.redaction import redact

_SECONDS, _STORE_SECONDS = 30, 10
_MIN_FREE_BYTES = 50_000_000
_REINSTALL = f"Install Barca again into {sys.prefix}, with its dependencies."
_CHECK_DISK = "Check that the disk under .barca/ is mounted and readable."
_CHECK_NETWORK = "Check the network."
_Json = dict[str, Any]


class Check(Struct):
    name: str
    ok: bool
    detail: str  # if it failed, the last line is the fix
    data: _Json = {}  # its keys differ from check to check

    @classmethod
    def failed(cls, name: str, error: BarcaError, data: _Json | None = None) -> "Check":
        return cls(name, False, redact(str(error)), data or {})


class DoctorReport(Struct):
    ok: bool
    checks: list[Check]


class Probe(NamedTuple):
    """A function that makes checks in a process of its own, within a deadline."""

    name: str
    run: Callable[[], Check | list[Check]]
    fix: str  # for when it hangs, crashes or raises an error that has no fix of its own
    seconds: float = _SECONDS


class Doctor(ProjectCommand[DoctorReport], frozen=True, kw_only=True):
    """Run every check. If the configuration is invalid, execute it with `fallback_settings`."""

    engine: Probe  # from the caller, since commands do not import the engine
    config_error: UsageError | None = None

    def execute(self, context: CommandContext) -> DoctorReport:
        settings = context.settings
        checks = self._check_settings(settings) + run_probes(self._probes(settings))
        if self.config_error:
            checks.append(_unchecked("store:artifacts"))
        return DoctorReport(all(check.ok for check in checks), checks)

    def _check_settings(self, settings: Settings) -> list[Check]:
        found = os.path.isfile(f"{settings.root}/barca.toml")
        how = (
            "the nearest folder with a barca.toml" if found else "the current folder: there is no barca.toml"
        )
        data = {"path": settings.root, "source": "barca.toml" if found else "cwd"}
        root = Check("project_root", True, f"{settings.root} ({how})", data)
        if self.config_error:
            invalid = Check.failed("configuration", self.config_error, {"found": found})
            return [root, invalid, *map(_unchecked, ("environment", "state", "capacity"))]
        valid = Check("configuration", True, "valid", {"found": found})
        return [root, valid, _check_environment(settings), _check_state(settings), _check_capacity(settings)]

    def _probes(self, settings: Settings) -> list[Probe]:
        read_less = "Name fewer files, or add [discovery] exclude."
        probes = [
            Probe("plan", partial(_check_sources, settings, self.files), read_less),
            Probe("python", check_python, _REINSTALL),
            self.engine,
            Probe("local_cache", partial(_check_local_cache, settings), _CHECK_DISK),
            Probe("ledger", partial(_check_ledger, settings), _ledger_fix(settings)),
            Probe("metadata", partial(_check_metadata, settings), _CHECK_DISK),
            Probe("cache_size", partial(check_cache_size, settings), _CHECK_DISK),
        ]
        if self.config_error:
            return probes
        stores = {"store:artifacts": settings.remote.artifacts if settings.remote else None}
        if url := store_folder(settings):
            stores["store:backups"] = url
        for name, url in stores.items():
            probes.append(Probe(name, partial(_check_store, name, url, settings), _CHECK_NETWORK))
        if settings.server:
            probes.append(Probe("server", partial(_check_server, settings), _CHECK_NETWORK))
            probes.append(Probe("server_posts", partial(_check_posts, settings), _ledger_fix(settings)))
        return probes


def fallback_settings(cwd: str, environ: dict[str, str], env: str | None) -> Settings:
    """Return the settings with which to check this machine when the configuration is invalid."""
    plain = {name: value for name, value in environ.items() if not name.startswith("BARCA_")}
    env = env or environ.get("BARCA_ENV") or None
    for name in (env, None):
        with suppress(UsageError):  # the file may be valid, and only a variable wrong
            return load_settings(cwd, plain, name)
        with suppress(UsageError):
            return settings_from(TomlFile(), find_root(cwd), cwd, plain, name)
    raise AssertionError("the defaults are valid")


def _unchecked(name: str) -> Check:
    return Check(name, False, "not checked, because the configuration is invalid")


# Running probes


def run_probes(probes: list[Probe]) -> list[Check]:
    """Run probes at once, each in its own process, and return their checks in order.

    So none can stop the others: a damaged ledger can crash its reader, and a suspended command or an
    unresponsive store can block forever.
    """
    context, started, running = get_context("fork"), time.monotonic(), []
    try:
        for probe in probes:
            receiving, sending = context.Pipe(duplex=False)
            process = context.Process(target=_run_probe, args=(probe, sending), daemon=True)
            process.start()
            sending.close()
            running.append((probe, receiving, process))
        return [check for probe, receiving, _ in running for check in _await(probe, receiving, started)]
    finally:
        for _, receiving, process in running:
            receiving.close()
            process.kill()
            process.join(1)


def _run_probe(probe: Probe, sending: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        found = probe.run()
    except BarcaError as error:
        found = Check.failed(probe.name, error)
    except Exception as error:
        found = Check.failed(probe.name, InfraError(f"{type(error).__name__}: {error}", probe.fix))
    sending.send(found if isinstance(found, list) else [found])


def _await(probe: Probe, receiving: Connection, started: float) -> list[Check]:
    try:
        if receiving.poll(max(0, started + probe.seconds - time.monotonic())):
            return list(receiving.recv())
        problem = f"no answer within {probe.seconds:g} s"
    except EOFError:
        problem = "the process that was checking it crashed"
    return [Check.failed(probe.name, InfraError(problem, probe.fix))]


# The project and Python


class _NeedsImport(Exception):
    """A node's partition keys can only be found by importing the project's code."""


def _check_environment(settings: Settings) -> Check:
    data = {"name": settings.env}
    try:
        check_environment(settings, Observer())
    except UsageError as error:
        return Check.failed("environment", error, data)
    return Check("environment", True, f"{settings.env} ({settings.env_source})", data)


def _check_capacity(settings: Settings) -> Check:
    detail = (
        f"steps of total weight {settings.capacity} run at once ({settings.capacity_source}), "
        f"in a pool of {settings.pool_size} ({settings.pool_source})"
    )
    if cluster := settings.cluster:
        limit = "as many at once as fit" if settings.follows_cluster else detail
        detail = f"steps run on the Ray cluster at {redact(cluster.address)} ({cluster.source}): {limit}"
    data = {"capacity": settings.capacity, "source": settings.capacity_source}
    return Check(
        "capacity",
        True,
        detail,
        data | {"pool_size": settings.pool_size, "pool_source": settings.pool_source},
    )


def _check_sources(settings: Settings, files: Sequence[str]) -> list[Check]:
    """Check discovery, each source file and the plan, without importing the project."""
    read: dict[str, int | UsageError] = {}
    try:
        plan = Check("plan", True, _plan(settings, read_graph(settings, files, read)))
    except UsageError as error:
        plan = Check.failed("plan", error)
        if not read:
            return [Check.failed("discovery", error, {"files": []}), Check("plan", False, "nothing to plan")]
    names = [os.path.relpath(path, settings.root) for path in read]
    checks = [Check("discovery", True, count(len(names), "pipeline file"), {"files": names})]
    for name, found in zip(names, read.values(), strict=True):
        if isinstance(found, UsageError):
            checks.append(Check.failed(f"source:{name}", found, {"file": name}))
            plan = Check("plan", False, "not checked, because a file cannot be read")
        else:
            checks.append(Check(f"source:{name}", True, count(found, "node"), {"file": name, "nodes": found}))
    return [*checks, plan]


def _plan(settings: Settings, graph: Graph) -> str:
    def refuse(node: Node, _: Expression) -> Any:
        raise _NeedsImport(node.name)

    detail = f"{count(len(graph.nodes), 'node')}, and every input is found"
    scope = Scope(graph, Request(command="status"), lambda _: False)
    try:
        make_plan(scope, Cache(Ledger(settings.root, None), settings.environ, refuse), Progress())
    except _NeedsImport as node:
        return f"{detail}; `barca plan` also checks keys, which for '{node}' means importing its file"
    return detail


def check_python() -> Check:
    """Check the installed versions of Barca's dependencies, without importing Ray."""
    from packaging.requirements import Requirement

    version, problems = platform.python_version(), []
    data = {"executable": sys.executable, "version": version, "barca_version": __version__}
    for needed in map(Requirement, metadata.requires("barca") or ()):
        if not needed.marker or needed.marker.evaluate({"extra": ""}):
            installed = next((each.version for each in metadata.distributions(name=needed.name)), None)
            if not (installed and needed.specifier.contains(installed, prereleases=True)):
                problems.append(f"Barca needs {needed}, and {installed or 'none'} is installed")
    if problems:
        return Check.failed("python", InfraError("; ".join(problems), _REINSTALL), data)
    detail = f"{sys.executable}: Python {version}, Barca {__version__}, Ray {metadata.version('ray')}"
    return Check("python", True, detail, data)


# Local and remote storage


def _check_local_cache(settings: Settings) -> Check:
    home = settings.state_folder
    data = {"artifacts": f"{home}/artifacts", "metadata": f"{home}/metadata.db"}
    try:
        for name in ("", "/artifacts", "/ledger"):
            folder = _nearest_existing(f"{settings.root}/{home}{name}")
            if not os.path.isdir(folder):
                what = "a link to nothing" if not os.path.exists(folder) else "not a folder"
                raise InfraError(f"{folder} is {what}", "Move it away, or point it at a folder.")
            if not os.access(folder, os.W_OK | os.X_OK):
                raise InfraError(
                    f"{folder} is not writable", "Change its owner or mode, or mount it read-write."
                )
        refuse_network_filesystem(folder)
    except InfraError as error:
        return Check.failed("local_cache", error, data)
    return Check("local_cache", True, f"{home} is writable and on a local disk", data)


def _ledger_fix(settings: Settings) -> str:
    advice = damaged(f"{settings.state_path}/ledger", "").remediation
    return f"If a barca command is suspended, resume or end it. If not, the ledger is damaged. {advice}"


def _check_ledger(settings: Settings) -> Check:
    """Read every entry of the ledger, and decode every run and record."""
    path = f"{settings.state_folder}/ledger"
    decoders = {"runs": decode_run, "records": decode_record}
    with open_ledger(settings) as opened:
        if not opened.exists:
            return Check("ledger", True, "none yet; the first run creates it", {"path": path})
        for name in EXPORTED:
            deque(map(decoders.get(name, len), (data for _, data in opened.scan(name))), 0)
        counts = {name: opened.count(name) for name in decoders}
    detail = f"{path} is readable (runs: {counts['runs']:,}, records: {counts['records']:,})"
    return Check("ledger", True, detail, {"path": path, **counts})


def _check_metadata(settings: Settings) -> Check:
    path = f"{settings.state_folder}/metadata.db"
    if found := refuse_newer(f"{settings.root}/{path}"):
        detail = f"{path} has format {found}"
    elif os.path.lexists(f"{settings.root}/{path}"):
        detail = f"{path} is not this version's export; the next run moves it aside and writes a new one"
    else:
        detail = "no export yet; the next run writes it"
    return Check("metadata", True, detail, {"path": path})


def check_cache_size(settings: Settings) -> Check:
    folder = f"{settings.root}/.barca"
    folder = folder if os.path.isdir(folder) else settings.root
    size, filesystem, setting = DiskScan(settings.root).size, os.statvfs(folder), settings.max_size
    free, whole = filesystem.f_bavail * filesystem.f_frsize, filesystem.f_blocks * filesystem.f_frsize
    limit = setting.bytes_at(folder)
    data = {"size_bytes": size, "limit_bytes": limit, "max_size": setting.text, "source": setting.source}
    data |= {"available_bytes": free, "filesystem_bytes": whole}
    against = f" of its {format_size(limit)} limit" if limit else ", with no limit"
    disk = f"{format_size(free)} free of {format_size(whole)}"
    detail = f"{format_size(size)}{against} ({setting.text}, {setting.source}); {disk}"
    fix = "Free some disk space: `barca gc --max-size SIZE` shrinks the cache."
    if whole and free < _MIN_FREE_BYTES:
        return Check.failed("cache_size", InfraError(f"the disk is nearly full: {detail}", fix), data)
    if filesystem.f_files and not filesystem.f_favail:
        return Check.failed("cache_size", InfraError(f"the disk has no inodes left: {detail}", fix), data)
    if limit and size > limit:
        detail += "; `barca gc --dry-run` shows what keeps it over"
    elif limit and limit - size > free:
        detail += "; the disk will fill before the limit is reached"
    return Check("cache_size", True, detail, data)


def _check_state(settings: Settings) -> Check:
    url = store_folder(settings)
    data = {"mode": "backup" if url else "local", "uri": url}
    detail = f"backed up to {url}" if url else "local: with no [remote] uri, the history is not backed up"
    if settings.is_client:
        data["mode"], detail = (
            "server",
            "the server backs up the team's history, and this machine takes no backups",
        )
    return Check("state", True, detail, data | {"local_backups": f"{settings.state_folder}/backups"})


def _check_store(name: str, url: str | None, settings: Settings) -> Check:
    data = {"enabled": True, "uri": url}
    if not url:
        return Check(name, True, "none: results stay on this machine", {"enabled": False})
    access = structs.replace(settings.access, timeout=min(settings.access.timeout, _STORE_SECONDS))
    try:
        connections.check(url, access)
        if gone := _unmounted(url, settings):
            raise gone
    except BarcaError as error:
        return Check.failed(name, error, data)
    return Check(name, True, f"{url} is reachable", data)


def _unmounted(url: str, settings: Settings) -> BarcaError | None:
    if url.startswith("/") and not os.path.isdir(url):
        with (
            suppress(InfraError),  # the ledger has a check of its own
            open_ledger(settings) as opened,
        ):
            return unmounted(opened, url)
    return None


def _nearest_existing(path: str) -> str:
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return path


# The configured server


def _check_server(settings: Settings) -> list[Check]:
    """Check the server, stopping if it is unreachable or refuses this machine."""
    assert settings.server
    data = {"url": settings.server.url, "source": settings.server.source, "reachable": False}
    try:
        client = Server(settings)
        health = client.request("GET", "/health")
        if not (isinstance(health, dict) and "api_version" in health):
            raise InfraError(f"{client.url} is not a Barca server", "Check the URL, and its path prefix.")
        data["reachable"] = True
        checks = [
            Check("server", True, f"{client.url} ({settings.server.source})", data),
            _check_server_version(health),
        ]
        if not checks[-1].ok:
            return checks
        schedules = client.request("GET", "/schedule")  # unlike /health, it needs the token
    except BarcaError as error:
        return [Check.failed("server", error, data)]
    return [
        *checks,
        _check_server_store(settings, health),
        _check_server_health(health),
        _check_server_sources(health),
        _check_server_scheduler(health, schedules),
    ]


def _check_posts(settings: Settings) -> Check:
    """Check that the server has all of this machine's runs. It sends none of them."""
    with open_ledger(settings) as ledger:
        unsent = [(ledger.run(number), pending) for number, pending in outbox.pending_runs(ledger).items()]
    errors = {run.run_id: pending.error for run, pending in unsent if run and run.status != "running"}
    last = next(filter(None, reversed(errors.values())), None)
    data = {"unsynced": len(errors), "runs": list(errors), "last_error": last}
    if not errors:
        return Check("server_posts", True, "the server has every run that this machine made for it", data)
    problem = (
        f"the server lacks {count(len(errors), 'run')} of this machine: {join_truncated(list(errors), 5)}"
    )
    fix = "The next `barca get` or `barca run` sends them."
    return _failed("server_posts", problem + (f" ({last})" if last else ""), fix, data)


def _check_server_version(health: _Json) -> Check:
    data = {key: health.get(key) for key in ("version", "api_version")}
    data |= {"client_version": __version__, "client_api_version": API_VERSION}
    detail = (
        f"Barca {data['version']} with API {data['api_version']}; here {__version__} with API {API_VERSION}"
    )
    if data["api_version"] != API_VERSION:
        return _failed("server_version", detail, "Use one version of Barca on both sides.", data)
    return Check("server_version", True, detail, data)


def _check_server_store(settings: Settings, health: _Json) -> Check:
    theirs, ours = Place(health["env"], health["store_uri"]), Place.of(settings)
    data = {"server": theirs.store, "project": ours.store, "server_env": theirs.env, "project_env": ours.env}
    try:
        return Check("server_store", True, f"both use {shared_store(theirs, ours)}", data)
    except BarcaError as error:
        return Check.failed("server_store", error, data)


def _check_server_health(health: _Json) -> Check:
    data = {key: health[key] for key in ("status", "read_only")}
    if health["status"] != "ok":
        return _failed("server_health", f"it is {health['status']}", "Wait for it to start again.", data)
    return Check(
        "server_health", True, "read-only, so it records no run" if data["read_only"] else "ok", data
    )


def _check_server_sources(health: _Json) -> Check:
    data = {"load_errors": health["load_errors"]}
    if errors := [each["error"] for each in data["load_errors"]]:
        return _failed(
            "server_sources",
            f"it has not loaded everything: {join_truncated(errors, 3)}",
            "Fix that, and deploy again.",
            data,
        )
    return Check("server_sources", True, "it has loaded every file", data)


def _check_server_scheduler(health: _Json, schedules: list[_Json]) -> Check:
    paused, failing = ([each["id"] for each in schedules if each[key]] for key in ("paused", "failing"))
    running = health["scheduler"]
    data = {"running": running, "schedules": len(schedules), "paused": paused, "failing": failing}
    detail = f"{'running' if running else 'off'}; {count(len(schedules), 'schedule')}"
    detail += f"; paused: {join_truncated(paused, 5)}" if paused else ""
    if failing:
        fix = "`barca status --problems` has the errors. A run that succeeds on the server resumes the ticks."
        return _failed("server_scheduler", f"{detail}; failing: {join_truncated(failing, 5)}", fix, data)
    return Check("server_scheduler", True, detail, data)


def _failed(name: str, problem: str, fix: str, data: _Json) -> Check:
    return Check.failed(name, InfraError(problem, fix), data)
