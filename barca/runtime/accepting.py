"""`barca accept`: adopting existing results after an edit that the user knows to be harmless.

Only changes to a step's own code, packages, files and variables are overlooked. A step whose
input has a new result is left stale, since new data is not an edit.
"""

from msgspec import structs

from barca.planner.evidence import reads_id
from barca.planner.hashing import same_result
from barca.planner.plan import Plan
from barca.planner.records import Reads, Record
from barca.planner.tables import Step
from barca.runtime.project import Project
from barca.runtime.running import begin_run, end_run
from barca.store.cache import Cache
from barca.store.runs import Run


def accept(project: Project, plan: Plan, started: float) -> Run:
    cache = project.cache
    run = begin_run(project, plan, started)
    cache.commit()
    retaken = {"": ""}
    while plan.ready:
        step = plan.ready.popleft()
        if record := _adoptable(cache, step):
            reads = tuple(_retake(cache, each, retaken) for each in record.outcome.reads)
            plan.accept(step, record, structs.replace(record.outcome, reads=reads, elapsed=0, cpu=0))
    end_run(project, plan, run, whole=True)
    return run


def _adoptable(cache: Cache, step: Step) -> Record | None:
    table = step.table
    candidates = cache.candidates(table.node.id, step.key)
    if table.node.kind != "asset" or not candidates:
        return None
    record = cache.record(candidates[0][1])
    tokens = [link.token(step.index) or "" for link in table.links]
    same_inputs = len(tokens) == len(record.inputs) and all(map(same_result, tokens, record.inputs))
    return (
        record if same_inputs and (cache.stored(record.artifact) or cache.intact(record.artifact)) else None
    )


def _retake(cache: Cache, newest: str, retaken: dict[str, str]) -> str:
    """The id of the same chain of reads with the fingerprints of now. `retaken` has those done so far."""
    chain, each = [], newest
    while each not in retaken:
        chain.append((each, reads := cache.reads(each)))
        each = reads.earlier
    for each, reads in reversed(chain):
        items = tuple((kind, name, cache.fingerprints.take(kind, name)) for kind, name, _ in reads.items)
        fresh = Reads(items, retaken[reads.earlier])
        retaken[each] = reads_id(fresh)
        cache.ledger.new_reads[retaken[each]] = fresh
    return retaken[newest]
