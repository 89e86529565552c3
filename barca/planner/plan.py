"""The plan: every decision about what runs, as a state machine that does no I/O of its own.

`get`, `run`, `--dry-run`, `status` and `accept` all build one with `planning.make_plan`. A preview only
reads it. A run takes steps from `ready`, and tells the plan when each is `made` or has `failed`.

A table opens once its keys and all that its run hashes need are known. A step is then a hit, due
or pending. A due step starts as soon as its inputs have values, written or not; it is recorded,
and so settled, only after they are. When a needed artifact turns out to be gone, the plan is
`outdated`: the run lets its steps end and makes another, which `Progress` carries across.

In a run, a table with sinks opens only once they have been surveyed, and a step of it settles only
once they hold its result. So nothing below is decided or started before the files are in place.
Blocking checks come between the two: see `checks`.
"""

import time
from collections import deque
from collections.abc import Container, Iterable

from msgspec import structs

from barca.errors import UsageError
from barca.planner import hashing
from barca.planner.cache_reader import CacheReader
from barca.planner.checks import CheckBarrier, barrier_of, since_failure
from barca.planner.expand_partitions import PartitionExpander
from barca.planner.lookup import StaleReason, differences, newest_match
from barca.planner.node_state import NodeState, State, Step
from barca.planner.nodes import Mode
from barca.planner.partition_index import BLANK
from barca.planner.prior_results import (
    compare_with_previous,
    last_success_if_current,
    result_of_equal_rerun,
    standing_record,
    token_of_equal_previous,
)
from barca.planner.progress import Progress
from barca.planner.records import RUN_SHIFT, Failure, Outcome, Record
from barca.planner.scope import Scope
from barca.planner.sensor_coverage import covered_by_default
from barca.planner.variables import declared_values

EXPLAINED_KEYS = 20
"""How many of a node's keys keep the reason why they run."""


class Plan:
    def __init__(self, scope: Scope, known: CacheReader, progress: Progress) -> None:
        self.scope, self.known, self.progress = scope, known, progress
        self.tables: dict[str, NodeState] = {}
        self.ready: deque[Step] = deque()
        self.recorded: list[tuple[Step, Record]] = []  # since the run last took them
        self.to_survey: list[NodeState] = []
        self.to_sink: list[tuple[Step, Record]] = []
        self.doubted: list[tuple[NodeState, int]] = []  # the inputs of steps that could not read one
        self.awaited_sinks = 0  # how many of those two have had no answer
        self.reasons: dict[str, dict[int, StaleReason]] = {}
        self.opener = PartitionExpander(scope, known, self.tables, progress)
        self._put_off = False
        self._previewing = not scope.request.executes
        self._excused = {*scope.forced, *scope.behind} if scope.behind else set()
        self._openable: deque[NodeState] = deque()
        self._inputs_settled: deque[Step] = deque()
        for node_id in scope.order:
            if node_id not in scope.skipped:
                self._add_table(node_id)
        self._advance()
        for table in () if scope.tick else self.tables.values():
            self.opener.find_keys(table)  # keys that are wrong are refused before anything runs

    @property
    def outdated(self) -> bool:
        return self._put_off or self.opener.lost_a_source

    def start(self, step: Step) -> None:
        step.state = State.RUNNING

    def hand_back(self, step: Step) -> None:
        """The step did not start, or is to be tried again. If it is ready, the caller queues it."""
        if step.state is State.RUNNING:
            step.state = State.DUE

    def made(self, step: Step, outcome: Outcome) -> None:
        """The step has a value. A large one is told twice: without its artifact, then with it."""
        if step.state is State.BLOCKED:
            return
        step.outcome = outcome
        if step.state is not State.MADE:
            step.state = State.MADE
            if step.table.sunk is None:
                self._offer(step)
        if outcome.artifact and not step.unsettled:
            self._record(step)
            self._advance()

    def failed(self, step: Step, outcome: Outcome) -> None:
        if step.state is not State.BLOCKED:
            is_check = step.table.node.kind == "check"
            record = step.new_record(tuple(step.tokens()) if is_check else (), "", outcome)
            if is_check:
                step.table.failures[step.index] = record
            self._enter(step, record)
            step.stop(State.FAILED)

    def put_off(self, step: Step) -> None:
        """The step needs an artifact that is gone. The next plan takes it up again."""
        self._put_off = True
        step.stop(State.BLOCKED)

    def reuse(self, step: Step) -> bool:
        """Settle a due step if another run has recorded its result since this plan was made."""
        table = step.table
        if (
            step.unsettled
            or self._must_run(table)
            or self.known.history(table.node.id).results == table.results
        ):
            return False
        ids = [
            i for run_hash, i in self.known.candidates(table.node.id, step.key) if run_hash == step.run_hash
        ]
        self.known.evidence.forget()
        record = (
            last_success_if_current(step, step.tokens(), self.known)
            if table.node.kind == "task"
            else self._match(step, ids, step.tokens(), ())
        )
        if record is None or record.id in self.progress.lost:
            return False
        self._settle(step, record)
        self._advance()
        return True

    def accept(self, step: Step, record: Record, outcome: Outcome) -> None:
        """Adopt an earlier record's result for this step, under the hashes that it has now."""
        step.outcome = outcome
        self._record(step, adopted=record)
        self._advance()

    def surveyed(self, table: NodeState, sunk: list[int], failure: Failure | None) -> None:
        """With a failure the table never opens, so nothing below it runs."""
        self.awaited_sinks -= 1
        if failure:
            self.fail(table, "", failure)
            return
        table.sunk = sunk
        self._openable.append(table)
        self._advance()

    def sunk(self, step: Step, record: Record, failure: Failure | None) -> None:
        self.awaited_sinks -= 1
        if failure:
            self.progress.note_fault(structs.replace(record, outcome=Outcome(failure=failure)))
            step.stop(State.FAILED)
            return
        assert step.table.sunk
        step.table.sunk[step.index] = record.id
        self._settle(step, record)
        self._advance()

    def lost_before_sunk(self, step: Step, record: Record) -> None:
        self.awaited_sinks -= 1
        self.progress.lost.add(record.id)
        self.put_off(step)

    def sheets(self) -> Iterable[tuple[NodeState, str]]:
        """The tables whose sheet is worth storing, each with its basis."""
        for table in self.tables.values():
            changed = table.sheet.dirty or not table.sheet.version
            if table.opened and changed and self.opener.keeps_sheet(table) and (basis := table.basis()):
                yield table, basis

    def _add_table(self, node_id: str) -> None:
        graph, modules = self.scope.graph, self.scope.graph.modules
        node = graph.nodes[node_id]
        env = declared_values(node.env, modules.root, modules.environ) if node.env else {}
        table = self.tables[node_id] = NodeState(graph.wirings[node_id], len(self.tables), env)
        table.results = self.known.history(node_id).results
        table.reusable |= node_id in self.scope.following
        for edge in () if self.scope.is_whole_pin(node_id) else table.edges:
            source = self.tables[edge.upstream]
            if source.sensors:
                table.sensors |= source.sensors
            if source.node.kind == "sensor":
                table.sensors |= {source}
            whole_value = edge.mode is Mode.WHOLE and source.node.by_value
            waits_for_end = whole_value or edge.mode in (Mode.COLLECT, Mode.SOURCE)
            outlet = table.waits_at(source)
            (outlet.awaiting_end if waits_for_end else outlet.awaiting_open).append(table)
            table.gates += 1
        if not table.gates:
            self._openable.append(table)
        if node.kind == "check" and node.blocking:
            barrier_of(source, graph, self._previewing).add_check(table)

    def _advance(self) -> None:
        while self._inputs_settled or self._openable:
            if not self._inputs_settled:
                table = self._openable.popleft()
                try:
                    self._open(table)
                except UsageError as error:
                    self._refuse(table, "", error)
                continue
            step = self._inputs_settled.popleft()
            if step.state is State.PENDING:
                self._decide(step)
            elif step.state is State.MADE and step.outcome and step.outcome.artifact:
                self._record(step)

    def _open(self, table: NodeState) -> None:
        gate = table if isinstance(table, CheckBarrier) else None
        if gate:
            gate.take_keys()
        elif not self.opener.find_keys(table):
            return
        has_sinks = table.node.sinks and table.node.has_sinks_in(
            self.scope.graph.modules.environ["BARCA_ENV"]
        )
        if has_sinks and table.outlet is table and table.sunk is None and not self._previewing:
            self.to_survey.append(table)
            self.awaited_sinks += 1
            return
        rows = gate.unsettled_rows() if gate else self.opener.open(table)
        if (sunk := table.sunk) and sunk != (ids := (gate.checked if gate else table).sheet.ids):
            rows = sorted({*rows, *(row for row in table.rows if sunk[row] != ids[row])})
        for index in rows:
            self._consider(Step(table, index))
        table.opened = True
        self._release(table.awaiting_open)
        if not table.steps:
            self._release(table.awaiting_end)

    def _consider(self, step: Step) -> None:
        table, index = step.table, step.index
        table.steps[index] = step
        if isinstance(table, CheckBarrier):
            table.hold(step)
            if step.state is State.PENDING and not step.unsettled:
                self._decide(step)
            return
        if table.sheet.ids[index]:
            table.sheet.put(index, BLANK, None, 0, "")
        try:
            record = standing_record(step, self.scope, self.known, self.progress) if table.results else None
        except UsageError as error:
            self._refuse(table, step.key, error)
            record = None
        if record:
            self._settle(step, record)
            return
        progress = self.progress
        if (progress.failed or progress.tolerated) and (failure := progress.failure(table.node.id, step.key)):
            if table.node.kind == "check":
                table.failures[index] = failure
            step.stop(State.FAILED)
            return
        if self.scope.tick and table.node.id in self.scope.pinned:  # with no result, and not a tick's to run
            step.stop(State.BLOCKED)
            return
        for link in table.links:
            if above := link.step(index):
                if above.state in (State.FAILED, State.BLOCKED):
                    step.stop(State.BLOCKED)
                    return
                above.dependents.append(step)
                step.unsettled += 1
                step.unavailable += above.state is not State.MADE or above.table.sunk is not None
        self._decide(step)

    def _refuse(self, table: NodeState, key: str, error: UsageError) -> None:
        """Wrong keys or a lost pin end a command. In a tick they stop only what depends on them."""
        if not self.scope.tick:
            raise error
        self.fail(table, key, Failure(str(error)))

    def fail(self, table: NodeState, key: str, failure: Failure) -> None:
        """Fail the run for a reason that is not a step's own."""
        outcome = Outcome(failure=failure)
        self.progress.note_fault(
            Record(0, table.node.id, key, table.definition, "", (), "", outcome, time.time())
        )

    def _decide(self, step: Step) -> None:
        table, node = step.table, step.table.node
        if isinstance(table, CheckBarrier):
            self._settle(step, table.checked.record or self.known.record(table.checked.sheet.ids[step.index]))
            return
        tokens = step.tokens()
        if "" in tokens:
            return
        step.set_run_hash(tokens)
        if not node.is_cached:
            if not table.reusable:
                self._explain(step, StaleReason(node.kind))
            elif not step.unsettled:
                self._follow(step, tokens)
            return
        candidates = self.known.candidates(node.id, step.key) if table.results else []
        ids = [record_id for run_hash, record_id in candidates if run_hash == step.run_hash]
        if node.id in self.scope.forced:
            if ids and self.progress.as_if_refreshed:
                self._settle(step, self.known.record(ids[0]))
                return
            ids = [record_id for record_id in ids if record_id >> RUN_SHIFT == self.progress.run]
        if ids and (step.unsettled or table.sunk is not None):  # its readers are decided before it settles
            step.by_value |= any(
                not self.known.record(each).token(False).startswith(step.run_hash) for each in ids
            )
        if ids and step.unsettled:
            return
        excused = self._excused if node.id in self.scope.behind else ()
        record = self._match(step, ids, tokens, excused)
        if record and record.id not in self.progress.lost:
            if record.id != candidates[0][1]:
                self._revert_to(record)
            self._settle(step, record)
        elif node.id in self.scope.forced:
            self._explain(step, StaleReason(self.scope.forced[node.id][0]))
        elif record:
            self._explain(
                step, StaleReason("evicted" if self.known.evicted(record.id) else "artifact_missing")
            )
        else:
            self._explain(
                step,
                StaleReason("not_materialized"),
                ids[0] if ids else candidates[0][1] if candidates else 0,
            )

    def _follow(self, step: Step, tokens: list[str]) -> None:
        if record := last_success_if_current(step, tokens, self.known):
            self._settle(step, record)
        else:
            earlier = self.known.candidates(step.table.node.id, step.key)
            self._explain(step, StaleReason("task"), earlier[0][1] if earlier else 0)

    def _match(self, step: Step, ids: list[int], tokens: list[str], excused: Container[str]) -> Record | None:
        if step.table.node.kind == "check" and not step.unsettled:
            ids = since_failure(self.known, step, tokens, ids)
        return newest_match(self.known, step.table, ids, tokens, excused) if ids else None

    def _revert_to(self, record: Record) -> None:
        if record.key and self.known.evicted(record.id):
            self.progress.thinned.add(record.node)
        if not self._previewing:
            self.known.promote(record)

    def _explain(self, step: Step, why: StaleReason, earlier: int = 0) -> None:
        """The step is due, for this reason and for what has changed since the `earlier` record."""
        reasons = self.reasons.setdefault(step.table.node.id, {})
        if len(reasons) < EXPLAINED_KEYS:
            changed = (
                differences(self.known, step.table, self.known.record(earlier), step.index) if earlier else ()
            )
            reasons[step.index] = StaleReason(why.reason, changed)
        step.state = State.DUE
        if not step.unavailable:
            self.ready.append(step)

    def _offer(self, step: Step) -> None:
        for below in step.dependents:
            below.unavailable -= 1
            if not below.unavailable and below.state is State.DUE:
                self.ready.append(below)

    def _record(self, step: Step, adopted: Record | None = None) -> None:
        table, node, outcome = step.table, step.table.node, step.outcome
        assert outcome and outcome.artifact
        tokens = tuple(step.tokens())
        # Each run of a task is news to the tasks that follow it, whatever it returned.
        content = outcome.artifact.digest + (f" {self.progress.run}" if node.kind == "task" else "")
        result = (
            adopted.result if adopted else hashing.result_id(step.run_hash, tokens, outcome.reads, content)
        )
        record = step.new_record(tokens, result, outcome)
        if table.results and outcome.reads and node.kind == "asset" and not adopted:
            record.result = result_of_equal_rerun(table, record, self.known) or result
        if adopted:
            record.accepted, record.inherited_token = True, adopted.inherited_token
        elif node.cutoff and table.results:
            record.inherited_token = token_of_equal_previous(table, record, self.known)
        if node.kind == "sensor" or node.id in self.scope.forced or self.progress.lost:
            compare_with_previous(node, record, self.known)
        self._enter(step, record)
        table.results += 1
        if len(table.steps) == 1:
            self.known.evidence.forget()
        self._settle(step, record)

    def _enter(self, step: Step, record: Record) -> None:
        self.known.add(record, step.table.parts)
        self.progress.note(record, step.table.node.blocking)
        self.recorded.append((step, record))

    def _settle(self, step: Step, record: Record) -> None:
        table, node, reads = step.table, step.table.node, record.outcome.reads
        if table.sunk and table.sunk[step.index] != record.id:
            step.state = State.SINKING
            self.to_sink.append((step, record))
            self.awaited_sinks += 1
            return
        stamp, table.record = (table.stamp(step.index), None) if node.dimensions else (BLANK, record)
        watched = "" if node.kind == "task" else " ".join(reads)
        table.sheet.put(step.index, stamp, record.token(node.kind == "sensor"), record.id, watched)
        if node.kind == "sensor" and reads and not node.dimensions:
            table.sensed = covered_by_default(
                i for each in filter(None, reads) for i in self.known.reads(each).items
            )
        del table.steps[step.index]
        if table.failures:
            table.failures.pop(step.index, None)
        if step.state is not State.MADE:
            self._offer(step)
        step.state, step.outcome = State.SETTLED, None
        for below in step.dependents:
            below.unsettled -= 1
            if not below.unsettled:
                self._inputs_settled.append(below)
        if table.ended:
            self._release(table.awaiting_end)

    def _release(self, tables: list[NodeState]) -> None:
        for table in tables:
            table.gates -= 1
            if not table.gates:
                self._openable.append(table)

    def _must_run(self, table: NodeState) -> bool:
        return not table.reusable or table.node.id in self.scope.forced
