"""What the source and the ledger say about a schedule: is its node being run, and has it been mended?"""

from collections.abc import Iterable
from itertools import takewhile

from barca.commands.timetable import ScheduleStatus
from barca.planner import hashing
from barca.planner.graph import Graph
from barca.planner.nodes import Node
from barca.planner.scope import updated_by
from barca.runtime.project import Project
from barca.store.ledger.ledger import Ledger
from barca.store.ledger.runs import Run
from barca.store.schedules import JobState


def sight(project: Project, node: Node, state: JobState, going: Iterable[tuple[str, str]]) -> ScheduleStatus:
    """`going` has the id and the `job` of each run that is queued or running."""
    graph, ledger = project.graph, project.cache.ledger
    cone = graph.cone(updated_by(graph, node))
    code = hashing.digest(*(f"{n} {graph.wirings[n].definition}" for n in cone))
    recovered = bool(state.failures) and (
        code != state.code or _has_news(graph, ledger, state) or _was_requested(ledger, node, state.failed_at)
    )
    return ScheduleStatus(code, next((run_id for run_id, job in going if _is_of(job, node)), None), recovered)


def running(ledger: Ledger) -> list[tuple[str, str]]:
    """Whoever started them. A run that was killed holds no lock, and is not among them."""
    runs = filter(None, map(ledger.run, sorted(ledger.running())))
    return [(run.run_id, run.job) for run in runs if run.status == "running"]


def _is_of(job: str, node: Node) -> bool:
    return f",{node.id}," in f",{job}," or (job == "all" and node.kind != "task")


def _was_requested(ledger: Ledger, node: Node, since: float) -> bool:
    def succeeded(run: Run) -> bool:
        return run.status == "success" and run.triggered_by != "schedule" and _is_of(run.job, node)

    return any(map(succeeded, takewhile(lambda run: run.started > since, ledger.runs())))


def _has_news(graph: Graph, ledger: Ledger, state: JobState) -> bool:
    """Whether a node that failed has succeeded since, or one of its inputs has a new result."""
    failed = [node for node in state.failed_on if node in graph.nodes]
    for node_id in {*failed, *(above for node in failed for above in graph.inputs(node))}:
        last_id = ledger.history(node_id).last
        last = ledger.record(last_id) if last_id else None
        if not last or last.outcome.failure or last.created <= state.failed_at:
            continue
        if node_id in failed or not graph.nodes[node_id].by_value:
            return True
        for _, record_id in ledger.candidates(node_id, last.key):  # a poll that says the same is no news
            earlier = ledger.record(record_id)
            if earlier.token(by_value=True) != last.token(by_value=True):
                return True
            if earlier.created <= state.failed_at:
                break
    return False
