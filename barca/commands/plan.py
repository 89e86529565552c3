"""`barca plan`: the steps that would run with an empty cache."""

from barca.commands.base import CommandContext, ProjectCommand
from barca.commands.explain import PartitionSelection, PlanWarning, partition_selection, phases, plan_warnings
from barca.commands.report import JsonObject
from barca.planner.plan import Plan
from barca.planner.scope import Request
from barca.planner.selection import Selection
from barca.runtime.project import Project
from barca.store.ledger.ledger import Ledger


class PhaseReason(JsonObject):
    type: str
    node_id: str | None = None


class Stream(JsonObject):
    stream_id: str
    steps: list[str]  # a node's id once per partition key, or only once if its keys come from a result


class Phase(JsonObject):
    reason: PhaseReason
    streams: list[Stream]


class PlanReport(JsonObject):
    plan_version: int
    total_steps: int
    pool_size: int | None  # None if the size of the cluster decides
    pool_source: str
    capacity: int | None
    capacity_source: str
    weights: dict[str, int]
    phases: list[Phase]
    warnings: list[PlanWarning]
    partition_selection: PartitionSelection | None = None


class ColdPlan(ProjectCommand[PlanReport], frozen=True, kw_only=True):
    partition: Selection = {}

    def execute(self, context: CommandContext) -> PlanReport:
        settings = context.settings
        project = Project(settings, self.files, Ledger(settings.root, None))
        plan = project.plan(Request(command="status", selection=self.partition))
        warnings = plan_warnings(plan)
        for warning in warnings:
            context.observer.note(f"warning: {warning.message}")
        return PlanReport(
            plan_version=1,
            total_steps=sum(len(state.rows) for state in plan.states.values()),
            pool_size=None if settings.follows_cluster else settings.pool_size,
            pool_source=settings.pool_source,
            capacity=None if settings.follows_cluster else settings.capacity,
            capacity_source=settings.capacity_source,
            weights={node: state.node.weight for node, state in plan.states.items() if state.node.weight > 1},
            phases=_phases(plan),
            warnings=warnings,
            partition_selection=partition_selection(plan),
        )


def _phases(plan: Plan) -> list[Phase]:
    steps_by_phase: dict[int, list[str]] = {}
    for node, number in phases(plan).items():
        steps_by_phase.setdefault(number, []).extend([node] * len(plan.states[node].rows))
    return [
        Phase(
            PhaseReason("fan_in", steps[0]) if number else PhaseReason("initial"),
            [Stream(f"p{number}-w0", steps)],
        )
        for number, steps in sorted(steps_by_phase.items())
        if steps
    ]
