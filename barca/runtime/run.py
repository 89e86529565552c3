"""The start and end of a run in the ledger, and the workers that a run is given."""

import json
import os
import sys
import time
from typing import TYPE_CHECKING, Protocol

from msgspec import structs

from barca.planner.node_state import step_id
from barca.planner.params import overrides_text, repeatable_overrides
from barca.planner.plan import Plan
from barca.planner.scope import Request
from barca.runtime.attempts import RunAttempt
from barca.runtime.project import Project
from barca.store import disk_usage
from barca.store.ledger.retention import prune
from barca.store.ledger.runs import Attempt, Run
from barca.system import timing

if TYPE_CHECKING:
    from barca.runtime.dispatch.pool import Pool
    from barca.runtime.messages import Warm


class NeedsEngine(BaseException):
    """A step has to run and no engine is up. Nothing but sinks has been written.

    Like `SystemExit` it is no error, so handlers of errors let it pass. The process's entry point catches
    it, starts an engine and sends the command there.
    """

    def __init__(self, on_cluster: bool) -> None:
        self.on_cluster = on_cluster


class Workers(Protocol):
    """The source of a run's Ray workers, which the engine provides."""

    def pool(self, wanted: "Warm", pristine: bool) -> "Pool":
        """With `pristine`, no worker may have imported a package ahead of the project."""

    def release(self) -> None:
        """The run joins a cluster itself, and wants no job on this machine."""

    def expect(self, project: Project, wanted: "Warm", at_once: int) -> None:
        """What this run turned out to need, for warming the next one's workers."""


def begin_run(project: Project, plan: Plan, started: float, attempt: RunAttempt | None = None) -> Run:
    """Enter the run in the ledger, or continue the one that an earlier attempt began."""
    from barca.store.ledger.export import export_path, refuse_newer

    refuse_newer(export_path(project.cache.ledger))
    scope = plan.scope
    run = project.cache.ledger.current_run or Run(
        run_id=os.urandom(6).hex(),
        command=scope.request.command,
        target=",".join(scope.request.targets) or None,
        job=",".join(sorted({node.id for node in scope.targets.values()})) or "all",
        files=sorted({project.graph.nodes[node].file for node in project.graph.own}),
        started=started,
    )
    run.run_attempts.append(Attempt(started, until=time.time()))
    run.request = request_text(scope.request, run.files if project.files else [])
    if scope.graph.overrides:
        run.params = overrides_text(scope.graph.overrides)
    if attempt:
        attempt.stamp(run)
    project.cache.ledger.begin(run)
    if not project.cache.ledger.exists:
        disk_usage.start(project.settings.root, project.settings.state_folder)
    manual = (node for node, state in plan.states.items() if state.node.is_irreplaceable)
    project.cache.usage.note_begun(run, list(plan.states), manual)
    return run


def request_text(request: Request, files: list[str]) -> str:
    """Return a request as history stores it: a JSON object of its `files` and the flags that were given."""
    given = structs.replace(request, params=repeatable_overrides(request.params), loads=False)
    defaults: dict[str, object] = structs.asdict(Request(command="")) | {"files": []}
    fields = structs.asdict(given) | {"files": files}
    return json.dumps({name: value for name, value in fields.items() if value != defaults[name]})


def end_run(project: Project, plan: Plan, run: Run, whole: bool) -> None:
    """Commit the run's final status and counts.

    `whole` says that the plan was carried through, so that its partition indexes can be saved.
    """
    progress = plan.progress
    if run.status == "running":
        run.status = "failed" if progress.failed else "success"
    for record in list(progress.failed.values())[:1]:
        run.failed_node = step_id(record.node, record.key)
        run.error = record.outcome.failure.error if record.outcome.failure else None
    run.steps_executed, run.attempts = progress.executed, progress.attempts
    run.steps_total = total_steps(plan)
    settled = sum(len(state.rows) - len(state.steps) for state in plan.states.values() if state.opened)
    without_result = len(progress.failed) + len(progress.tolerated) + len(progress.not_ready)
    run.steps_cached = max(0, settled - progress.executed + without_result)
    attempt = run.run_attempts[-1]
    run.finished = attempt.until = time.time()
    if run.status not in ("cancelled", "error"):
        attempt.steps = {}
    project.cache.usage.note_ended(run, plan)
    project.cache.commit(list(plan.indexes_to_save()) if whole else None)
    prune(project.cache.ledger, project.settings.retention, progress.executed)
    timing.mark("commit")


def total_steps(plan: Plan) -> int:
    return sum(len(state.rows) for state in plan.states.values())


def disconnect_remote() -> None:
    """Close the connections to the remote store, without importing its code if it was never used."""
    if remote := sys.modules.get("barca.store.remote.connections"):
        remote.disconnect()
