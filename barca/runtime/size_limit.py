"""Keeping `.barca/` under its limit: recording what a run has used, which guides eviction."""

from collections.abc import Iterator

from msgspec import Struct

from barca.planner.node_state import NodeState
from barca.planner.nodes import Mode
from barca.planner.plan import Plan
from barca.runtime.project import Project
from barca.store.eviction import meter
from barca.store.ledger.runs import Run

_KEYS_NOTED_SINGLY = 256


class CacheUsage(Struct):
    """The size of `.barca/` after a run that found it over its limit, and what was evicted."""

    size_bytes: int
    limit_bytes: int
    evicted_files: int = 0
    evicted_bytes: int = 0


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
