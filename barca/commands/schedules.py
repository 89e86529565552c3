"""What the source and the ledger say about the scheduled nodes, for the scheduler and for `barca status`.

`barca.server.scheduler` decides when each one fires, and `barca.store.schedules` stores that state.
"""

from collections.abc import Iterable
from itertools import takewhile

from msgspec import Struct

from barca.commands.base import CommandContext, ProjectCommand
from barca.errors import UsageError
from barca.planner import hashing
from barca.planner.declarations.decorators import BadCron
from barca.planner.graph import Graph
from barca.planner.nodes import Node
from barca.planner.scope import updated_by
from barca.runtime.project import Project, open_ledger
from barca.store.ledger.ledger import Ledger
from barca.store.ledger.runs import Run
from barca.store.schedules import JobState

SKIP_REASONS = {
    "paused": "it is paused",
    "not_loaded": "its node is broken, or no longer scheduled",
    "in_flight": "run {run} of the same node was still queued or running",
    "failing": "its ticks failed too often, so it runs nothing until its code changes or it is run by hand",
}
_RELOAD = "a restart of the server, or --watch"


class Job(Struct, frozen=True):
    """A scheduled node, as the source declares it."""

    id: str
    name: str
    kind: str
    cron: str
    max_failures: int = 5
    timeout_seconds: float | None = None
    identity: str = ""  # a digest of its code, by which it is recognised under another id


class ScheduleStatus(Struct, frozen=True):
    """The state of a scheduled node in the source and the ledger."""

    code: str = ""  # a digest of all the code that a tick runs
    in_flight: str | None = None  # the id of a run of the node
    recovered: bool = False  # something has happened that may have fixed its failed ticks


class LoadError(Struct, frozen=True):
    file: str
    error: str
    remediation: str
    affected_nodes: list[str] = []


class SchedulesReport(Struct):
    jobs: list[Job] = []
    statuses: dict[str, ScheduleStatus] = {}  # of the nodes in `states` that are still scheduled
    load_errors: list[LoadError] = []


class ReadSchedules(ProjectCommand[SchedulesReport], frozen=True, kw_only=True):
    """Read the project's schedules, and the status of each node in `states`."""

    states: dict[str, JobState] = {}
    refuse_bad_cron: bool = False

    def execute(self, context: CommandContext) -> SchedulesReport:
        # Not `context.ledger()`, which may end with an export that no tick should wait for.
        with open_ledger(context.settings) as ledger:
            try:
                project = Project(context.settings, self.files, ledger)
            except UsageError as error:  # a named file is missing, or there is no node at all
                return SchedulesReport(load_errors=[LoadError(".", error.message, error.remediation)])
            return self._read_schedules(project)

    def _read_schedules(self, project: Project) -> SchedulesReport:
        graph, report = project.graph, SchedulesReport()
        for fault in graph.faults:
            error = fault.error
            if self.refuse_bad_cron and isinstance(error, BadCron):
                raise error
            report.load_errors.append(LoadError(fault.file, error.message, error.remediation, fault.nodes))
        active = _running_runs(project.cache.ledger)
        for node in map(graph.nodes.__getitem__, graph.own):
            if given := node.schedule:
                job = Job(
                    node.id,
                    node.name,
                    node.kind,
                    given.cron,
                    given.max_failures,
                    given.timeout_seconds,
                    node.code.identity,
                )
                report.jobs.append(job)
                if node.id in self.states:
                    report.statuses[node.id] = schedule_status(project, node, self.states[node.id], active)
        return report


def schedule_status(
    project: Project, node: Node, state: JobState, active: Iterable[tuple[str, str]]
) -> ScheduleStatus:
    """Return whether the node is being run, and whether it may have recovered from its failed ticks.

    `active` has the id and the `job` of each run that is queued or running.
    """
    graph, ledger = project.graph, project.cache.ledger
    cone = graph.with_upstream(updated_by(graph, node))
    code = hashing.digest(*(f"{n} {graph.wirings[n].definition}" for n in cone))
    recovered = bool(state.failures) and (
        code != state.code
        or _has_new_result(graph, ledger, state)
        or _succeeded_by_hand(ledger, node, state.failed_at)
    )
    return ScheduleStatus(
        code, next((run_id for run_id, job in active if _covers(job, node)), None), recovered
    )


def describe_schedule(
    state: JobState, declared: str | None, failing: bool, live: bool, now: float
) -> tuple[str, str | None]:
    """Return the state of a schedule, as `barca status` and a server both report it, and its reason.

    `declared` is the cron expression in the source, if it still has one. `live` says that a scheduler runs.
    """
    if declared is None:
        return "removed", SKIP_REASONS["not_loaded"]
    if state.is_paused(now):
        return "paused", None
    if failing:
        return "failing", SKIP_REASONS["failing"]
    if not live:
        return "off", "no server is running it"
    if not state.loaded:
        return "off", f"it is new, which takes {_RELOAD}"
    if state.cron != declared:
        return "changed", f"it still fires at {state.cron}, since a change to {declared} takes {_RELOAD}"
    if state.skip_reason == "in_flight":
        return "skipping", SKIP_REASONS["in_flight"].format(run=state.skipped_for)
    if state.skip_detail:
        return "skipping", state.skip_detail
    return "active", None


def _running_runs(ledger: Ledger) -> list[tuple[str, str]]:
    """Return the id and `job` of each running run, whoever started it. A killed run is not among them."""
    runs = filter(None, map(ledger.run, sorted(ledger.running())))
    return [(run.run_id, run.job) for run in runs if run.status == "running"]


def _covers(job: str, node: Node) -> bool:
    return f",{node.id}," in f",{job}," or (job == "all" and node.kind != "task")


def _succeeded_by_hand(ledger: Ledger, node: Node, since: float) -> bool:
    def succeeded(run: Run) -> bool:
        return run.status == "success" and run.triggered_by != "schedule" and _covers(run.job, node)

    return any(map(succeeded, takewhile(lambda run: run.started > since, ledger.runs())))


def _has_new_result(graph: Graph, ledger: Ledger, state: JobState) -> bool:
    """Return whether a node that failed has succeeded since, or one of its inputs has a new result."""
    failed = [node for node in state.failed_on if node in graph.nodes]
    for node_id in {*failed, *(upstream for node in failed for upstream in graph.inputs(node))}:
        last_id = ledger.history(node_id).last
        last = ledger.record(last_id) if last_id else None
        if not last or not last.outcome.artifact or last.created <= state.failed_at:
            continue
        if node_id in failed or not graph.nodes[node_id].by_value:
            return True
        for _, record_id in ledger.candidates(node_id, last.key):  # a poll with the same value is not new
            earlier = ledger.record(record_id)
            if earlier.token(by_value=True) != last.token(by_value=True):
                return True
            if earlier.created <= state.failed_at:
                break
    return False
