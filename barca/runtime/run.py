"""A run from start to end: entering it in the ledger, executing its plan, and closing it."""

import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from msgspec import structs

from barca.errors import BarcaError
from barca.planner.node_state import step_id
from barca.planner.plan import Plan
from barca.runtime import size_limit
from barca.runtime.attempts import RunAttempt
from barca.runtime.events import Observer
from barca.runtime.project import Project
from barca.store.ledger.retention import prune
from barca.store.ledger.runs import Run
from barca.system import timing

if TYPE_CHECKING:
    from barca.runtime.dispatch.pool import Pool
    from barca.runtime.messages import Warm
    from barca.runtime.sinks import Sinks


class NeedsEngine(Exception):
    """A step has to run and no engine is up. Nothing but sinks has been written."""

    def __init__(self, on_cluster: bool) -> None:
        self.on_cluster = on_cluster


class Workers(Protocol):
    """Where a run gets its Ray job from."""

    def pool(self, wanted: "Warm", pristine: bool, project_modules: set[str]) -> "Pool":
        """With `pristine`, no worker may have imported a package ahead of the project."""

    def release(self) -> None:
        """The run joins a cluster itself, and wants no job on this machine."""

    def exit_status(self, pid: int) -> int | None:
        """A dead worker's exit code, or minus its signal."""

    def expect(self, project: Project, wanted: "Warm", at_once: int) -> None:
        """What this run turned out to need, for warming the next one's workers."""


def execute(
    project: Project,
    plan: Plan,
    observer: Observer,
    workers: Workers | None,
    started: float,
    ticket: RunAttempt | None = None,
    meanwhile: Callable[[], None] | None = None,
    sinks: "Sinks | None" = None,
) -> tuple[Plan, Run]:
    """Returns the last plan, whose tables hold the results. `meanwhile` is called as uploads advance."""
    # The command starts again once an engine is up, and its report must have all that it did to sinks.
    if sinks and (workers or not _has_steps_to_run(project, plan)):
        plan = sinks.catch_up(plan)
    if (plan.ready or plan.awaited_sinks) and workers is None:
        raise NeedsEngine(on_cluster=bool(project.settings.cluster))
    sync = None
    if project.settings.remote:
        from barca.runtime.uploads import Sync

        sync = Sync(project, observer, meanwhile)
    run = begin_run(project, plan, started, ticket)
    try:
        if plan.ready and workers:
            from barca.runtime.dispatch.driver import Driver

            plan = Driver(project, observer, workers, run, sinks, sync).drive(plan)
        if sinks:
            sinks.finish(plan, cancelled=run.status == "cancelled")
    except (BarcaError, KeyboardInterrupt) as error:
        run.status = "error" if isinstance(error, BarcaError) else "cancelled"
        run.error = getattr(error, "message", None)
        end_run(project, plan, run, whole=False)
        if sync:
            sync.abandon()
        _send_trace(project, plan, run, observer)
        raise
    end_run(project, plan, run, whole=True)
    if sync:
        sync.finish(run)
    _send_trace(project, plan, run, observer)
    return plan, run


def _has_steps_to_run(project: Project, plan: Plan) -> bool:
    """Looks also below the nodes whose sinks have yet to be surveyed."""
    return bool(plan.ready or project.plan(structs.replace(plan.scope.request, dry_run=True)).ready)


def _send_trace(project: Project, plan: Plan, run: Run, observer: Observer) -> None:
    if project.settings.telemetry:
        from barca.telemetry.datadog import send_run

        send_run(project, plan, run, observer)


def begin_run(project: Project, plan: Plan, started: float, ticket: RunAttempt | None = None) -> Run:
    from barca.store.ledger.export import export_path, refuse_newer

    refuse_newer(export_path(project.cache.ledger))
    scope = plan.scope
    run = project.cache.ledger.current_run or Run(
        run_id=os.urandom(6).hex(),
        command=scope.request.command,
        target=",".join(scope.targets) or None,
        job=",".join(sorted({node.id for node in scope.targets.values()})) or "all",
        files=sorted({project.graph.nodes[node].file for node in project.graph.own}),
        started=started,
    )
    if ticket:
        ticket.stamp(run)
    project.cache.ledger.begin(run)
    size_limit.note_begun(project, plan, run)
    return run


def end_run(project: Project, plan: Plan, run: Run, whole: bool) -> None:
    """`whole` says that the plan was carried through, so that its sheets can be trusted."""
    progress = plan.progress
    if run.status == "running":
        run.status = "failed" if progress.failed else "success"
    for record in list(progress.failed.values())[:1]:
        run.failed_node = step_id(record.node, record.key)
        run.error = record.outcome.failure.error if record.outcome.failure else None
    run.steps_executed, run.attempts = progress.executed, progress.attempts
    run.steps_total = total_steps(plan)
    settled = sum(len(state.rows) - len(state.steps) for state in plan.states.values() if state.opened)
    run.steps_cached = max(0, settled - progress.executed + len(progress.failed) + len(progress.tolerated))
    run.finished = time.time()
    size_limit.note_ended(project, plan, run)
    project.cache.commit(list(plan.indexes_to_save()) if whole else None)
    prune(project.cache.ledger, project.settings.retention, progress.executed)
    timing.mark("commit")


def total_steps(plan: Plan) -> int:
    return sum(len(state.rows) for state in plan.states.values())


def disconnect_remote() -> None:
    """As a command ends. One that has not used a remote store does not import its code for this."""
    if remote := sys.modules.get("barca.store.remote"):
        remote.disconnect()
