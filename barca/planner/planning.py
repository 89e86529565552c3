"""Making a plan in which every artifact that will be read is there to read.

Only needed artifacts are checked: the outputs, and the cached inputs of steps that will run. One
that is missing or damaged is lost, so its step has to run, which makes its own inputs needed.
"""

from collections.abc import Iterable

from barca.planner.known import Known
from barca.planner.plan import Plan
from barca.planner.progress import LISTED_KEYS, Progress
from barca.planner.scope import Scope
from barca.planner.tables import State, Table

Row = tuple[Table, int]


def make_plan(scope: Scope, known: Known, progress: Progress) -> Plan:
    while True:
        plan = Plan(scope, known, progress)
        if is_sound(plan):
            return plan


def is_sound(plan: Plan) -> bool:
    """Whether a plan in which no step has started can go ahead. If not, another has to be made."""
    if not plan.progress.executed:
        plan.opener.check_selection()
    return not find_lost(plan, [*output_rows(plan), *_inputs_of_due_steps(plan)]) and not plan.outdated


def output_rows(plan: Plan) -> list[Row]:
    """The results that the command hands to the user."""
    rows: list[Row] = []
    for node_id in plan.scope.outputs:
        table = plan.tables[node_id]
        if table.opened and table.node.kind != "task":
            listed = table.selected is not None or len(table.keys) <= LISTED_KEYS
            if listed or plan.known.thinned(node_id) or _seems_wiped(plan, table):
                rows += [(table, index) for index in table.rows]
    return rows


def _seems_wiped(plan: Plan, table: Table) -> bool:
    """A tick cannot afford to check every key, but two are enough to notice an emptied folder."""
    known, ids = plan.known, table.sheet.ids
    samples = {next(filter(None, ids), 0), next(filter(None, reversed(ids)), 0)} - {0}
    return not all(known.intact(known.record(record_id).artifact) for record_id in samples)


def input_rows(table: Table, indexes: Iterable[int]) -> list[Row]:
    rows: list[Row] = []
    for link in table.links:
        if link.source.results and link.edge.loaded:
            for index in indexes:
                rows += [(link.source, row) for row in link.rows_read(index)]
                if not link.per_key:
                    break
    return rows


def find_lost(plan: Plan, rows: list[Row], damaged: str = "") -> bool:
    """Check these results, and the inputs of any that are lost. `damaged` is a path known to be.

    A task's result is never lost, because making it again would repeat the task. Its reader fails.
    """
    known, lost, checked = plan.known, plan.progress.lost, set()
    before = len(lost)
    while rows:
        table, index = rows.pop()
        record_id = table.sheet.ids[index]
        ran_already = table.node.kind == "task" and table.node.id not in plan.scope.pinned
        if record_id and record_id not in checked and not ran_already:
            checked.add(record_id)
            artifact = known.record(record_id).artifact
            if artifact.path == damaged or not known.intact(artifact):
                lost.add(record_id)
                rows += input_rows(table, [index])
    return len(lost) > before


def _inputs_of_due_steps(plan: Plan) -> list[Row]:
    rows: list[Row] = []
    for table in plan.tables.values():
        if table.steps and any(link.source.results for link in table.links):
            rows += input_rows(
                table, [index for index, step in table.steps.items() if step.state is State.DUE]
            )
    return rows
