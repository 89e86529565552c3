"""Checks of the configured server. They only read: no pending run is sent."""

from barca import __version__
from barca.client.http import Server
from barca.client.team import Place, shared_store
from barca.commands.doctor.examining import Check
from barca.commands.report import Document
from barca.errors import BarcaError, InfraError, join_truncated
from barca.runtime.project import bare_ledger
from barca.settings.config import Settings
from barca.settings.server import API_VERSION
from barca.store.team import outbox
from barca.text.formats import count


def server(settings: Settings) -> list[Check]:
    """If it cannot be reached, or turns this machine away, there is nothing more to ask."""
    assert settings.server
    data = {"url": settings.server.url, "source": settings.server.source, "reachable": False}
    try:
        client = Server(settings)
        health = client.request("GET", "/health")
        if not (isinstance(health, dict) and "api_version" in health):
            raise InfraError(f"{client.url} is not a Barca server", "Check the URL, and its path prefix.")
        data["reachable"] = True
        checks = [Check("server", True, f"{client.url} ({settings.server.source})", data), _version(health)]
        if not checks[-1].ok:
            return checks
        schedules = client.request("GET", "/schedule")  # unlike /health, it needs the token
    except BarcaError as error:
        return [Check.failed("server", error, data)]
    return [
        *checks,
        _store(settings, health),
        _health(health),
        _sources(health),
        _scheduler(health, schedules),
    ]


def posts(settings: Settings) -> Check:
    with bare_ledger(settings) as ledger:
        owed = [(ledger.run(number), debt) for number, debt in outbox.owed(ledger).items()]
    errors = {run.run_id: debt.error for run, debt in owed if run and run.status != "running"}
    last = next(filter(None, reversed(errors.values())), None)
    data = {"unsynced": len(errors), "runs": list(errors), "last_error": last}
    if not errors:
        return Check("server_posts", True, "the server has every run that this machine made for it", data)
    problem = (
        f"the server lacks {count(len(errors), 'run')} of this machine: {join_truncated(list(errors), 5)}"
    )
    fix = "The next `barca get` or `barca run` sends them."
    return _failed("server_posts", problem + (f" ({last})" if last else ""), fix, data)


def _version(health: Document) -> Check:
    data = {key: health.get(key) for key in ("version", "api_version")}
    data |= {"client_version": __version__, "client_api_version": API_VERSION}
    detail = (
        f"Barca {data['version']} with API {data['api_version']}; here {__version__} with API {API_VERSION}"
    )
    if data["api_version"] != API_VERSION:
        return _failed("server_version", detail, "Use one version of Barca on both sides.", data)
    return Check("server_version", True, detail, data)


def _store(settings: Settings, health: Document) -> Check:
    theirs, ours = Place(health["env"], health["store_uri"]), Place.of(settings)
    data = {"server": theirs.store, "project": ours.store, "server_env": theirs.env, "project_env": ours.env}
    try:
        return Check("server_store", True, f"both use {shared_store(theirs, ours)}", data)
    except BarcaError as error:
        return Check.failed("server_store", error, data)


def _health(health: Document) -> Check:
    data = {key: health[key] for key in ("status", "read_only")}
    if health["status"] != "ok":
        return _failed("server_health", f"it is {health['status']}", "Wait for it to start again.", data)
    return Check(
        "server_health", True, "read-only, so it records no run" if data["read_only"] else "ok", data
    )


def _sources(health: Document) -> Check:
    data = {"load_errors": health["load_errors"]}
    if errors := [each["error"] for each in data["load_errors"]]:
        return _failed(
            "server_sources",
            f"it has not loaded everything: {join_truncated(errors, 3)}",
            "Fix that, and deploy again.",
            data,
        )
    return Check("server_sources", True, "it has loaded every file", data)


def _scheduler(health: Document, schedules: list[Document]) -> Check:
    paused, failing = ([each["id"] for each in schedules if each[key]] for key in ("paused", "failing"))
    running = health["scheduler"]
    data = {"running": running, "schedules": len(schedules), "paused": paused, "failing": failing}
    detail = f"{'running' if running else 'off'}; {count(len(schedules), 'schedule')}"
    detail += f"; paused: {join_truncated(paused, 5)}" if paused else ""
    if failing:
        fix = "`barca status --problems` has the errors. A run that succeeds on the server resumes the ticks."
        return _failed("server_scheduler", f"{detail}; failing: {join_truncated(failing, 5)}", fix, data)
    return Check("server_scheduler", True, detail, data)


def _failed(name: str, problem: str, fix: str, data: Document) -> Check:
    return Check.failed(name, InfraError(problem, fix), data)
