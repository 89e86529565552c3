"""Keeping `.barca/` under its limit: what a run has used, and the check that follows it."""

from collections.abc import Iterator

from barca.commands.reports.wording import Document
from barca.errors import BarcaError
from barca.planner.node_state import NodeState
from barca.planner.nodes import Mode
from barca.planner.plan import Plan
from barca.runtime.events import Observer
from barca.runtime.project import Project
from barca.store.eviction import meter
from barca.store.ledger.database import translate_errors
from barca.store.ledger.runs import Run
from barca.system import timing

_KEYS_NOTED_SINGLY = 256


def note_begun(project: Project, plan: Plan, run: Run) -> None:
    if not project.cache.ledger.exists:
        meter.start(project.settings.root, project.settings.state_folder)
    manual = (node for node, state in plan.states.items() if state.node.freshness == "manual")
    project.cache.usage.note_begun(run, list(plan.states), manual)


def note_ended(project: Project, plan: Plan, run: Run) -> None:
    usage = project.cache.usage
    outputs = [plan.states[node] for node in plan.scope.outputs]
    read = {*outputs, *sources_of_keys(plan)}
    for node in plan.progress.tallies:
        read.update(link.source for link in plan.states[node].links if link.edge.loaded)
    usage.note_read(name for state in read for name in _names(state))
    usage.note_evicted((), plan.progress.partly_evicted)
    whole = (t.node.id for t in outputs if t.node.dimensions and t.selected is None and t.ended)
    usage.note_whole(whole if run.status == "success" and plan.scope.request.executes else ())


def keep_under_limit(project: Project, plan: Plan, run: Run, observer: Observer) -> Document:
    """The `cache` key of a run's result, if `.barca/` was over its limit. It never fails the run."""
    settings, ledger = project.settings, project.cache.ledger
    try:
        with translate_errors(f"{settings.root}/.barca"):
            limit = settings.max_size.bytes_at(ledger.folder)
            if limit is None or run.status == "cancelled":
                return {}
            reading = meter.read(settings.root, settings.state_folder, ledger)
            if reading.size <= limit and not reading.is_old():
                return {}
            from barca.commands.gc import evict_after_run

            return evict_after_run(project, plan, run, reading, limit, observer)
    except BarcaError as error:
        observer.note(f"warning: the cache size limit was not applied: {error.message}")
        return {}
    finally:
        timing.mark("check size")


def sources_of_keys(plan: Plan) -> Iterator[NodeState]:
    """They are read by every plan, also when no step runs."""
    for state in plan.states.values():
        for edge in state.edges if state.node.dimensions else ():
            if edge.mode is Mode.SOURCE and edge.upstream in plan.states:
                yield plan.states[edge.upstream]


def _names(state: NodeState) -> list[tuple[str, str]]:
    """A node is noted as a whole, so that a tick writes nothing per key, unless a few keys were asked for."""
    if state.selected is None or len(state.selected) > _KEYS_NOTED_SINGLY:
        return [(state.node.id, "")]
    return [(state.node.id, state.keys.label(row)) for row in state.selected]
