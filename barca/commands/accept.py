"""`barca accept`: keep existing results after an edit that the user knows to be harmless.

Changes to a step's own code, packages, files and environment variables are ignored for the targets and
everything upstream of them, or with no target for every node. Adopting a result gives it a new run hash, so
downstream results are adopted too, unless they have changes of their own. A step whose input has a new
result stays stale, since new data is not an edit.

A task downstream of a schedule counts as a result here, so that an accepted edit does not repeat it.
"""

from collections.abc import Iterable

from msgspec import structs

from barca.commands.base import CommandContext, ProjectCommand
from barca.commands.explain import describe_status
from barca.commands.report import JsonObject
from barca.commands.run import with_the_team
from barca.errors import UsageError, join_truncated
from barca.planner.graph import Graph
from barca.planner.hashing import PARAM, WIDTH, moved_files, same_result
from barca.planner.node_state import NodeState, Step
from barca.planner.node_status import node_statuses
from barca.planner.nodes import Node
from barca.planner.observed import reads_id
from barca.planner.patterns import select_nodes
from barca.planner.plan import Plan
from barca.planner.records import Reads, Record
from barca.planner.scope import Request, updated_by
from barca.planner.staleness import changed_reads, differences
from barca.runtime.events import Observer
from barca.runtime.project import Project
from barca.runtime.run import begin_run, end_run
from barca.store.cache import Cache


class AcceptedNode(JsonObject):
    id: str
    steps: int


class AcceptReport(JsonObject):
    run_id: str
    accepted: list[AcceptedNode]
    stale: list[str]
    reasons: dict[str, str]  # for each stale node, why its result was not kept
    stale_pins: dict[str, str]  # the same for Manual assets, which are served although they are stale


class Accept(ProjectCommand[AcceptReport], frozen=True, kw_only=True):
    targets: list[str] = []

    def execute(self, context: CommandContext) -> AcceptReport:
        with context.project(self.files) as project:
            report = accept(project, self.targets, context.observer, context.started)
            context.export_and_back_up(project.cache.ledger)
        return report


def accept(project: Project, targets: list[str], observer: Observer, started: float) -> AcceptReport:
    """Adopt the results that can be kept, and report why the others cannot."""
    graph, cache = project.graph, project.cache
    keepable = _keepable(graph)
    chosen = [
        _target(name, node, keepable) for name, node in select_nodes(graph, targets, "accept").items()
    ] or [n for n in graph.own if n in keepable]
    manual = [n for n, node in graph.nodes.items() if _is_manual_asset(node)]
    whole_pins = (n for n in manual if targets and n not in chosen and not graph.nodes[n].dimensions)
    named = set(graph.with_upstream(chosen, whole_pins))
    affected = _with_downstream(graph, named) & keepable
    edges = (edge for node in affected if graph.nodes[node].kind == "asset" for edge in graph.edges[node])
    read = {edge.upstream for edge in edges if not edge.skips_keys}
    read -= {upstream for node in manual for upstream in graph.inputs(node)}  # a plan stops at them
    roots = [n for n in graph.nodes if n in affected and (n not in read or (targets and n in chosen))]
    request, adopter = Request(command="accept", targets=roots), _Adopter(cache, named, set(roots))
    with with_the_team(project, request, observer):
        # A plan serves a Manual asset as it is, so those to be accepted first need a plan of their own.
        pins = [n for n in manual if n in chosen and cache.has_result(n)]
        plan = (
            project.plan(Request(command="accept", targets=pins), pins=False)
            if pins
            else project.plan(request)
        )
        run = begin_run(project, plan, started)
        run.target, run.job = ",".join(targets) or None, ",".join(sorted(chosen)) if targets else "all"
        cache.commit()
        adopter.adopt_ready(plan)
        pins_left = adopter.reasons(plan, pins)
        if pins:
            plan = project.plan(request, progress=plan.progress)
            adopter.adopt_ready(plan)
        adopter.adopt_sensors(plan)
        reasons = adopter.reasons(plan, _with_downstream(graph, {*chosen, *plan.progress.tallies}) | named)
        end_run(project, plan, run, whole=True)
    return AcceptReport(
        run_id=run.run_id,
        accepted=[AcceptedNode(node, tally.successes) for node, tally in plan.progress.tallies.items()],
        stale=list(reasons),
        reasons=reasons,
        stale_pins={node: reason for node, reason in pins_left.items() if node not in reasons},
    )


class _Adopter:
    """Records old results under the run hashes of the current code.

    `named` are the nodes whose own changes are ignored. The artifacts of `outputs` must still exist.
    """

    def __init__(self, cache: Cache, named: set[str], outputs: set[str]) -> None:
        self._cache, self._named, self._outputs = cache, named, outputs
        self._new_ids = {"": ""}
        self._refused: dict[NodeState, str] = {}

    def adopt_ready(self, plan: Plan) -> None:
        """Adopt the last result of each ready step, and of each step that this makes ready."""
        cache = self._cache
        while plan.ready:
            step = plan.ready.popleft()
            state = step.node_state
            if state.node.kind == "check":  # a check always runs again after an edit
                continue
            candidates = cache.candidates(state.node.id, step.key)
            record = cache.record(candidates[0][1]) if candidates else None
            if refusal := self._refusal(step, record) if record else "it has no result to keep":
                self._refused.setdefault(state, f"{refusal} (key {step.key})" if step.key else refusal)
                continue
            assert record
            reads = record.outcome.reads
            if state.node.id in self._named:
                reads = tuple(map(self._refingerprint, reads))
            plan.accept(step, record, structs.replace(record.outcome, reads=reads, elapsed=0, cpu=0))
            if cache.evicted(record.id):
                cache.usage.note_evicted([state.index.ids[step.row]], ())

    def adopt_sensors(self, plan: Plan) -> None:
        """Record sensors' values under their new run hashes, or one that reports no change would lose its
        value.
        """
        for node, state in plan.states.items():
            if state.node.kind == "sensor" and node in self._named and state.ended:
                for row in state.rows:
                    step, record = Step(state, row), self._cache.record(state.index.ids[row])
                    step.set_run_hash(tokens := step.tokens())
                    if step.run_hash != record.run_hash and not _new_inputs(step, record):
                        adopted = step.new_record(tuple(tokens), record.result, record.outcome)
                        adopted.accepted, adopted.created = True, record.created
                        self._cache.add(adopted, state.parts)

    def reasons(self, plan: Plan, nodes: Iterable[str]) -> dict[str, str]:
        """Map each of these nodes that still has to run to why its result was not kept."""
        wanted, found = set(nodes), {}
        for node, status in node_statuses(plan).items():
            state = plan.states[node]
            shown = state.node.kind == "asset" or (state.node.kind == "task" and state.results)
            if node not in wanted or state.ended or not shown:
                continue
            waits_for = next(
                (n for n in plan.scope.graph.inputs(node) if n in plan.states and not plan.states[n].ended),
                "",
            )
            if state in self._refused:
                found[node] = self._refused[state]
            elif status.unknown or not waits_for:
                found[node] = describe_status(plan, node, status)
            else:
                found[node] = f"its input '{plan.states[waits_for].node.name}' has to run first"
        return found

    def _refusal(self, step: Step, record: Record) -> str:
        """Return why the record cannot be adopted, or an empty string if it can."""
        cache, state, node = self._cache, step.node_state, step.node_state.node
        if refusal := _new_inputs(step, record):
            return refusal
        for part in (each for each in state.parts if each.startswith(PARAM)) if node.params else ():
            if (
                cache.definition(record.definition).get(part, state.parts[part]) != state.parts[part]
            ):  # as after a run with --set
                return f"its last result is for another value of {part}"
        if node.id not in self._named and (
            record.definition != state.definition
            or (node.kind == "asset" and changed_reads(cache, state, record.outcome.reads))
        ):
            own = [
                each for each in differences(cache, state, record, step.row) if not each.startswith("input ")
            ]
            listed = join_truncated(own, 3)
            return f"it has changes of its own ({listed}), which `barca accept {node.name}` accepts"
        if node.kind == "task":
            return "its last run failed" if cache.record(cache.history(node.id).last).outcome.failure else ""
        if record.artifact.is_pickled and state.may_hold_code:
            for file in moved_files(cache.definition(record.definition), state.parts):
                return f"its result is a pickle that may name code in {file}, which has moved"
        if node.id in self._outputs and not (cache.stored(record.artifact) or cache.intact(record.artifact)):
            return (
                "its result was evicted" if cache.evicted(record.id) else "its result is missing or damaged"
            )
        return ""

    def _refingerprint(self, newest: str) -> str:
        """Store the same chain of reads with their current fingerprints, and return its id."""
        cache, new_ids, chain, each = self._cache, self._new_ids, [], newest
        while each not in new_ids:
            chain.append((each, reads := cache.reads(each)))
            each = reads.parent
        for each, reads in reversed(chain):
            items = tuple((*item[:2], cache.fingerprints.retake(*item)) for item in reads.items)
            fresh = Reads(items, new_ids[reads.parent])
            new_ids[each] = reads_id(fresh)
            cache.ledger.new_reads[new_ids[each]] = fresh
        return new_ids[newest]


def _new_inputs(step: Step, record: Record) -> str:
    """Say which input differs from the record's, if any. Order is ignored, since a rename can change it."""
    tokens, links = step.tokens(), step.node_state.links
    if len(tokens) != len(record.inputs):
        return "an input was added or removed"
    if sorted(each[-WIDTH:] for each in tokens) == sorted(each[-WIDTH:] for each in record.inputs):
        return ""
    source = next(
        link.source.node
        for link, now, then in zip(links, tokens, record.inputs, strict=True)
        if not same_result(now, then)
    )
    if source.kind == "sensor":
        return f"the sensor '{source.name}' has a new value"
    return f"its input '{source.name}' has a new result"


def _is_manual_asset(node: Node) -> bool:
    return node.kind == "asset" and node.freshness == "manual"


def _keepable(graph: Graph) -> set[str]:
    """Return every node except the tasks that no schedule triggers, which run on every request."""
    scheduled = (node for node in graph.nodes.values() if node.schedule)
    following = {each for node in scheduled for each in updated_by(graph, node)[1:]}
    return {n for n, node in graph.nodes.items() if node.kind != "task" or n in following}


def _target(name: str, node: Node, keepable: set[str]) -> str:
    if node.id not in keepable:
        raise UsageError(f"'{name}' is a task, which is never cached", f"Use `barca run {name}`.")
    return node.id


def _with_downstream(graph: Graph, nodes: set[str]) -> set[str]:
    reached = set(nodes)
    for node in graph.nodes:
        if not reached.isdisjoint(graph.inputs(node)):
            reached.add(node)
    return reached
