"""Every command through every interface, on two sizes of project: warm, cold and in a burst."""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from harness.interfaces import INTERFACES
from harness.projects import Project
from harness.scratch import Failure, expect, folder
from harness.tables import Comparison
from harness.workloads import layers
from suites.pipelines import BURST

STATES = {
    "warm": "Medians of {repeats}. The engine is up, and has had a pause since its last run.",
    "cold": "Medians of {repeats}. The engine is stopped before each command. A server keeps its own up.",
    "burst": f"Means of {BURST} calls back to back. A command that runs no step stops after a second.",
}
_EXTRA = """from barca import asset, task
import report

@asset()
def sales() -> list:
    return [{{"n": n}} for n in range({size})]

@task(inputs={{"total": report.total, "sales": sales}})
def publish(total: int, sales: list) -> int:
    for sale in sales:
        print("published", sale["n"])
    return total
"""
_QUERY = "select count(*) as lines from sales"


@dataclass(frozen=True)
class Command:
    cli: list[str]
    api: tuple[str, list, dict] | None
    http: str | dict | None
    """A path to GET, or the body of POST /runs."""
    is_right: Callable[[object], bool] | None = None
    """None for a command that answers with the target's value."""
    runs_steps: bool = False
    is_new: bool = False
    """The original has no such command."""

    @property
    def gives_value(self):
        return self.is_right is None


def _entries(answer, key):
    """A list, which some interfaces wrap in a document."""
    return answer[key] if isinstance(answer, dict) else answer


def _commands(size):
    """In the order in which they are sent, on which the checks rely."""
    nodes = max(2, size // 6) * 6 + 3
    body = {"command": "get", "targets": ["total"]}
    get = Command(["get", "total"], ("get", ["total"], {}), body)
    run = Command(["run", "publish"], ("run", ["publish"], {}), {"command": "run", "targets": ["publish"]})
    return {
        "first": replace(get, runs_steps=True),
        "edit": replace(get, runs_steps=True),
        "noop": get,
        "dry-run": Command(
            [*get.cli, "--dry-run"],
            ("get", ["total"], {"dry_run": True}),
            body | {"dry_run": True},
            lambda answer: [step["action"] for step in answer["steps"]] == ["cached"] * (nodes - 2),
        ),
        "run": replace(run, runs_steps=True),
        "status": Command(
            ["status"], ("status", [], {}), "/nodes", lambda answer: answer["summary"]["cached"] == nodes - 1
        ),
        "list": Command(
            ["list", "--all"], None, "/assets", lambda answer: len(_entries(answer, "nodes")) == nodes
        ),
        "plan": Command(
            ["plan"], ("plan", ["extra.py"], {}), "/plan", lambda answer: answer["total_steps"] == nodes
        ),
        "history": Command(
            ["history"],
            ("history", [], {}),
            "/history",
            lambda answer: "publish" in {run["target"] for run in _entries(answer, "runs")},
        ),
        "logs": Command(
            ["logs"], None, "/runs/{run}/logs", lambda answer: len(_entries(answer, "logs")) == size
        ),
        "stats": Command(
            ["stats", "sales"],
            ("stats", ["sales", "extra.py"], {}),
            "/stats/sales",
            lambda answer: answer["total_runs"] == 1,
        ),
        "sql": Command(
            ["sql", _QUERY],
            ("sql", [_QUERY], {}),
            None,
            lambda answer: _entries(answer, "rows") == [{"lines": size}],
        ),
        "graph": Command(["graph"], None, None, lambda answer: "a0_1" in str(answer), is_new=True),
    }


def _workload(size):
    workload = layers(size)
    return replace(
        workload, files={"barca": workload.files["barca"] | {"extra.py": _EXTRA.format(size=size)}}
    )


def _send(way, name, command):
    """The seconds of one checked call, or None if the interface lacks it."""
    if name == "edit":
        way.project.edit()
    if not (reply := way.send(command)):
        return None
    seconds, answer = reply
    if command.gives_value:
        expect(answer, way.project.expected)
    elif not command.is_right(answer):
        raise Failure(f"got {answer!r:.300}", "wrong")
    return seconds


def _calls(way, name, command, count):
    samples, deadline = [], time.monotonic() + 1
    while len(samples) < count and (seconds := _send(way, name, command)):
        samples.append(seconds)
        if not command.runs_steps and time.monotonic() > deadline:
            break
    return samples


def _round(bench, table, state, interface, size):
    """Each Barca gets a new project, and they take turns at each command."""
    with folder() as base, ExitStack() as stack:
        projects = {each: Project(base / each.name, _workload(size), each.dialect) for each in bench.barcas}
        ways = {
            each: stack.enter_context(closing(INTERFACES[interface](each, project)))
            for each, project in projects.items()
        }
        if state != "cold":
            bench.warm_up()
        for name, command in _commands(size).items():
            row = f"`{name}`", interface, str(size)
            is_burst = state == "burst" and name != "first"
            for each, way in ways.items():
                if state == "cold" and each is bench.barca:
                    bench.engine.stop()
                with table.attempt(row, each):
                    arguments = way, name, command, BURST if is_burst else 1
                    leaves_work = command.runs_steps and state != "cold"
                    for seconds in bench.after_pause(each, _calls, *arguments, runs_steps=leaves_work):
                        table.add(row, each, seconds)
                if state == "cold" and each is bench.barca and command.runs_steps:
                    bench.engine.stop()


def commands(bench):
    repeats, sizes = bench.options.repeats, bench.sizes(60, 600)
    for state in bench.options.states:
        chosen = [
            name for name in bench.options.interfaces if state != "cold" or not INTERFACES[name].has_server
        ]
        caption, labels = STATES[state].format(repeats=repeats), ("Command", "Interface", "Assets")
        with Comparison(bench, f"Commands, {state}", caption, labels, bench.barcas) as table:
            for interface in chosen:
                for size in sizes:
                    for _ in range(1 if state == "burst" else repeats):
                        _round(bench, table, state, interface, size)
                for name in _commands(0):
                    for size in sizes:
                        row = f"`{name}`", interface, str(size)
                        if state != "burst":
                            table.print(row, repeats)
                        elif name != "first":
                            table.print(row, BURST, statistics.mean)
