"""Making a plan in which every artifact that will be read is there to read.

Only needed artifacts are checked: the outputs, and the cached inputs of steps that will run. One
that is missing or damaged is lost, so its step has to run, which makes its own inputs needed.
"""

from collections.abc import Iterable

from barca.planner.known import Known
from barca.planner.plan import Plan, check_selection
from barca.planner.progress import LISTED_KEYS, Progress
from barca.planner.scope import Scope
from barca.planner.tables import State, Table

Row = tuple[Table, int]


def make_plan(scope: Scope, known: Known, progress: Progress) -> Plan:
    while True:
        plan = Plan(scope, known, progress)
        check_selection(plan)
        if not find_lost(plan, [*output_rows(plan), *_inputs_of_due_steps(plan)]) and not plan.outdated:
            return plan


def output_rows(plan: Plan) -> list[Row]:
    """The results that the command hands to the user."""
    tables = [plan.tables[node_id] for node_id in plan.scope.outputs]
    listed = [
        t
        for t in tables
        if t.opened and t.node.kind != "task" and (t.selected is not None or len(t.keys) <= LISTED_KEYS)
    ]
    return [(table, index) for table in listed for index in table.rows]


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
    """Check these results, and the inputs of any that are lost. `damaged` is a path known to be."""
    known, lost, checked = plan.known, plan.progress.lost, set()
    before = len(lost)
    while rows:
        table, index = rows.pop()
        record_id = table.sheet.ids[index]
        if record_id and record_id not in checked:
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
