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
from barca.planner.changes import covered_by_default
from barca.planner.expand_partitions import PartitionExpander
from barca.planner.node_state import CheckBarrier, NodeState, StaleReason, State, Step, barrier_of
from barca.planner.nodes import Mode
from barca.planner.partition_index import BLANK
from barca.planner.progress import Progress
from barca.planner.records import RUN_SHIFT, Failure, Outcome, Record
from barca.planner.scope import Scope
from barca.planner.staleness import (
    compare_with_previous,
    differences,
    last_success_if_current,
    newest_match,
    result_of_equal_rerun,
    since_failure,
    standing_record,
    token_of_equal_previous,
)
from barca.planner.variables import declared_values

EXPLAINED_KEYS = 20
"""How many of a node's keys keep the reason why they run."""


class Plan:
    def __init__(self, scope: Scope, cache: CacheReader, progress: Progress) -> None:
        self.scope, self.cache, self.progress = scope, cache, progress
        self.states: dict[str, NodeState] = {}
        self.ready: deque[Step] = deque()
        self.recorded: list[tuple[Step, Record]] = []  # since the run last took them
        self.sinks_to_inspect: list[NodeState] = []
        self.sinks_to_write: list[tuple[Step, Record]] = []
        self.suspect_inputs: list[tuple[NodeState, int]] = []  # the inputs of steps that could not read one
        self.awaited_sinks = 0  # how many of those two have had no answer
        self.reasons: dict[str, dict[int, StaleReason]] = {}
        self.expander = PartitionExpander(scope, cache, self.states, progress)
        self._deferred = False
        self._previewing = not scope.request.executes
        self._excused = {*scope.forced, *scope.not_cascaded} if scope.not_cascaded else set()
        self._openable: deque[NodeState] = deque()
        self._inputs_settled: deque[Step] = deque()
        for node_id in scope.order:
            if node_id not in scope.skipped:
                self._add_node(node_id)
        self._advance()
        for state in () if scope.tick else self.states.values():
            self.expander.find_keys(state)  # keys that are wrong are refused before anything runs

    @property
    def outdated(self) -> bool:
        return self._deferred or self.expander.lost_a_source

    def start(self, step: Step) -> None:
        step.state = State.RUNNING

    def reset(self, step: Step) -> None:
        """The step did not start, or is to be tried again. If it is ready, the caller queues it."""
        if step.state is State.RUNNING:
            step.state = State.DUE

    def computed(self, step: Step, outcome: Outcome) -> None:
        """The step has a value. A large one is told twice: without its artifact, then with it."""
        if step.state is State.BLOCKED:
            return
        step.outcome = outcome
        if step.state is not State.COMPUTED:
            step.state = State.COMPUTED
            if step.node_state.in_sinks is None:
                self._offer(step)
        if outcome.artifact and not step.unsettled:
            self._record(step)
            self._advance()

    def failed(self, step: Step, outcome: Outcome) -> None:
        if step.state is not State.BLOCKED:
            is_check = step.node_state.node.kind == "check"
            record = step.new_record(tuple(step.tokens()) if is_check else (), "", outcome)
            if is_check:
                step.node_state.failures[step.row] = record
            self._enter(step, record)
            step.stop(State.FAILED)

    def defer(self, step: Step) -> None:
        """The step needs an artifact that is gone. The next plan takes it up again."""
        self._deferred = True
        step.stop(State.BLOCKED)

    def reuse(self, step: Step) -> bool:
        """Settle a due step if another run has recorded its result since this plan was made."""
        state = step.node_state
        if (
            step.unsettled
            or self._must_run(state)
            or self.cache.history(state.node.id).results == state.results
        ):
            return False
        ids = [
            i for run_hash, i in self.cache.candidates(state.node.id, step.key) if run_hash == step.run_hash
        ]
        self.cache.changes.forget()
        record = (
            last_success_if_current(step, step.tokens(), self.cache)
            if state.node.kind == "task"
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

    def sinks_inspected(self, state: NodeState, sunk: list[int], failure: Failure | None) -> None:
        """With a failure the table never opens, so nothing below it runs."""
        self.awaited_sinks -= 1
        if failure:
            self.fail(state, "", failure)
            return
        state.in_sinks = sunk
        self._openable.append(state)
        self._advance()

    def sinks_written(self, step: Step, record: Record, failure: Failure | None) -> None:
        self.awaited_sinks -= 1
        if failure:
            self.progress.note_fault(structs.replace(record, outcome=Outcome(failure=failure)))
            step.stop(State.FAILED)
            return
        assert step.node_state.in_sinks
        step.node_state.in_sinks[step.row] = record.id
        self._settle(step, record)
        self._advance()

    def lost_before_sinks(self, step: Step, record: Record) -> None:
        self.awaited_sinks -= 1
        self.progress.lost.add(record.id)
        self.defer(step)

    def indexes_to_save(self) -> Iterable[tuple[NodeState, str]]:
        """The tables whose sheet is worth storing, each with its shared_hash."""
        for state in self.states.values():
            changed = state.index.dirty or not state.index.version
            if (
                state.opened
                and changed
                and self.expander.keeps_index(state)
                and (shared_hash := state.shared_hash())
            ):
                yield state, shared_hash

    def _add_node(self, node_id: str) -> None:
        graph, modules = self.scope.graph, self.scope.graph.modules
        node = graph.nodes[node_id]
        env = declared_values(node.env, modules.root, modules.environ) if node.env else {}
        state = self.states[node_id] = NodeState(graph.wirings[node_id], len(self.states), env)
        state.results = self.cache.history(node_id).results
        state.reusable |= node_id in self.scope.following
        for edge in () if self.scope.is_whole_pin(node_id) else state.edges:
            source = self.states[edge.upstream]
            if source.sensors:
                state.sensors |= source.sensors
            if source.node.kind == "sensor":
                state.sensors |= {source}
            whole_value = edge.mode is Mode.WHOLE and source.node.by_value
            waits_for_end = whole_value or edge.mode in (Mode.COLLECT, Mode.SOURCE)
            barrier = state.waits_at(source)
            (barrier.awaiting_end if waits_for_end else barrier.awaiting_open).append(state)
            state.blockers += 1
        if not state.blockers:
            self._openable.append(state)
        if node.kind == "check" and node.blocking:
            barrier_of(source, graph, self._previewing).add_check(state)

    def _advance(self) -> None:
        while self._inputs_settled or self._openable:
            if not self._inputs_settled:
                state = self._openable.popleft()
                try:
                    self._open(state)
                except UsageError as error:
                    self._refuse(state, "", error)
                continue
            step = self._inputs_settled.popleft()
            if step.state is State.PENDING:
                self._decide(step)
            elif step.state is State.COMPUTED and step.outcome and step.outcome.artifact:
                self._record(step)

    def _open(self, state: NodeState) -> None:
        gate = state if isinstance(state, CheckBarrier) else None
        if gate:
            gate.take_keys()
        elif not self.expander.find_keys(state):
            return
        has_sinks = state.node.sinks and state.node.has_sinks_in(
            self.scope.graph.modules.environ["BARCA_ENV"]
        )
        if has_sinks and state.barrier is state and state.in_sinks is None and not self._previewing:
            self.sinks_to_inspect.append(state)
            self.awaited_sinks += 1
            return
        rows = gate.unsettled_rows() if gate else self.expander.open(state)
        if (sunk := state.in_sinks) and sunk != (ids := (gate.checked if gate else state).index.ids):
            rows = sorted({*rows, *(row for row in state.rows if sunk[row] != ids[row])})
        for index in rows:
            self._consider(Step(state, index))
        state.opened = True
        self._release(state.awaiting_open)
        if not state.steps:
            self._release(state.awaiting_end)

    def _consider(self, step: Step) -> None:
        state, index = step.node_state, step.row
        state.steps[index] = step
        if isinstance(state, CheckBarrier):
            state.hold(step)
            if step.state is State.PENDING and not step.unsettled:
                self._decide(step)
            return
        if state.index.ids[index]:
            state.index.put(index, BLANK, None, 0, "")
        try:
            record = standing_record(step, self.scope, self.cache, self.progress) if state.results else None
        except UsageError as error:
            self._refuse(state, step.key, error)
            record = None
        if record:
            self._settle(step, record)
            return
        progress = self.progress
        if (progress.failed or progress.tolerated) and (failure := progress.failure(state.node.id, step.key)):
            if state.node.kind == "check":
                state.failures[index] = failure
            step.stop(State.FAILED)
            return
        if self.scope.tick and state.node.id in self.scope.pinned:  # with no result, and not a tick's to run
            step.stop(State.BLOCKED)
            return
        for link in state.links:
            if above := link.step(index):
                if above.state in (State.FAILED, State.BLOCKED):
                    step.stop(State.BLOCKED)
                    return
                above.dependents.append(step)
                step.unsettled += 1
                step.unavailable += above.state is not State.COMPUTED or above.node_state.in_sinks is not None
        self._decide(step)

    def _refuse(self, state: NodeState, key: str, error: UsageError) -> None:
        """Wrong keys or a lost pin end a command. In a tick they stop only what depends on them."""
        if not self.scope.tick:
            raise error
        self.fail(state, key, Failure(str(error)))

    def fail(self, state: NodeState, key: str, failure: Failure) -> None:
        """Fail the run for a reason that is not a step's own."""
        outcome = Outcome(failure=failure)
        self.progress.note_fault(
            Record(0, state.node.id, key, state.definition, "", (), "", outcome, time.time())
        )

    def _decide(self, step: Step) -> None:
        state, node = step.node_state, step.node_state.node
        if isinstance(state, CheckBarrier):
            self._settle(step, state.checked.record or self.cache.record(state.checked.index.ids[step.row]))
            return
        tokens = step.tokens()
        if "" in tokens:
            return
        step.set_run_hash(tokens)
        if not node.is_cached:
            if not state.reusable:
                self._explain(step, StaleReason(node.kind))
            elif not step.unsettled:
                self._follow(step, tokens)
            return
        candidates = self.cache.candidates(node.id, step.key) if state.results else []
        ids = [record_id for run_hash, record_id in candidates if run_hash == step.run_hash]
        if node.id in self.scope.forced:
            if ids and self.progress.as_if_refreshed:
                self._settle(step, self.cache.record(ids[0]))
                return
            ids = [record_id for record_id in ids if record_id >> RUN_SHIFT == self.progress.run]
        if ids and (
            step.unsettled or state.in_sinks is not None
        ):  # its readers are decided before it settles
            step.by_value |= any(
                not self.cache.record(each).token(False).startswith(step.run_hash) for each in ids
            )
        if ids and step.unsettled:
            return
        excused = self._excused if node.id in self.scope.not_cascaded else ()
        record = self._match(step, ids, tokens, excused)
        if record and record.id not in self.progress.lost:
            if record.id != candidates[0][1]:
                self._revert_to(record)
            self._settle(step, record)
        elif node.id in self.scope.forced:
            self._explain(step, StaleReason(self.scope.forced[node.id][0]))
        elif record:
            self._explain(
                step, StaleReason("evicted" if self.cache.evicted(record.id) else "artifact_missing")
            )
        else:
            self._explain(
                step,
                StaleReason("not_materialized"),
                ids[0] if ids else candidates[0][1] if candidates else 0,
            )

    def _follow(self, step: Step, tokens: list[str]) -> None:
        if record := last_success_if_current(step, tokens, self.cache):
            self._settle(step, record)
        else:
            earlier = self.cache.candidates(step.node_state.node.id, step.key)
            self._explain(step, StaleReason("task"), earlier[0][1] if earlier else 0)

    def _match(self, step: Step, ids: list[int], tokens: list[str], excused: Container[str]) -> Record | None:
        if step.node_state.node.kind == "check" and not step.unsettled:
            ids = since_failure(self.cache, step, tokens, ids)
        return newest_match(self.cache, step.node_state, ids, tokens, excused) if ids else None

    def _revert_to(self, record: Record) -> None:
        if record.key and self.cache.evicted(record.id):
            self.progress.partly_evicted.add(record.node)
        if not self._previewing:
            self.cache.promote(record)

    def _explain(self, step: Step, why: StaleReason, earlier: int = 0) -> None:
        """The step is due, for this reason and for what has changed since the `earlier` record."""
        reasons = self.reasons.setdefault(step.node_state.node.id, {})
        if len(reasons) < EXPLAINED_KEYS:
            changed = (
                differences(self.cache, step.node_state, self.cache.record(earlier), step.row)
                if earlier
                else ()
            )
            reasons[step.row] = StaleReason(why.reason, changed)
        step.state = State.DUE
        if not step.unavailable:
            self.ready.append(step)

    def _offer(self, step: Step) -> None:
        for below in step.dependents:
            below.unavailable -= 1
            if not below.unavailable and below.state is State.DUE:
                self.ready.append(below)

    def _record(self, step: Step, adopted: Record | None = None) -> None:
        state, node, outcome = step.node_state, step.node_state.node, step.outcome
        assert outcome and outcome.artifact
        tokens = tuple(step.tokens())
        # Each run of a task is news to the tasks that follow it, whatever it returned.
        content = outcome.artifact.digest + (f" {self.progress.run}" if node.kind == "task" else "")
        result = (
            adopted.result if adopted else hashing.result_id(step.run_hash, tokens, outcome.reads, content)
        )
        record = step.new_record(tokens, result, outcome)
        if state.results and outcome.reads and node.kind == "asset" and not adopted:
            record.result = result_of_equal_rerun(state, record, self.cache) or result
        if adopted:
            record.accepted, record.inherited_token = True, adopted.inherited_token
        elif node.cutoff and state.results:
            record.inherited_token = token_of_equal_previous(state, record, self.cache)
        if node.kind == "sensor" or node.id in self.scope.forced or self.progress.lost:
            compare_with_previous(node, record, self.cache)
        self._enter(step, record)
        state.results += 1
        if len(state.steps) == 1:
            self.cache.changes.forget()
        self._settle(step, record)

    def _enter(self, step: Step, record: Record) -> None:
        self.cache.add(record, step.node_state.parts)
        self.progress.note(record, step.node_state.node.blocking)
        self.recorded.append((step, record))

    def _settle(self, step: Step, record: Record) -> None:
        state, node, reads = step.node_state, step.node_state.node, record.outcome.reads
        if state.in_sinks and state.in_sinks[step.row] != record.id:
            step.state = State.SINKING
            self.sinks_to_write.append((step, record))
            self.awaited_sinks += 1
            return
        input_hash, state.record = (state.input_hash(step.row), None) if node.dimensions else (BLANK, record)
        watched = "" if node.kind == "task" else " ".join(reads)
        state.index.put(step.row, input_hash, record.token(node.kind == "sensor"), record.id, watched)
        if node.kind == "sensor" and reads and not node.dimensions:
            state.sensed = covered_by_default(
                i for each in filter(None, reads) for i in self.cache.reads(each).items
            )
        del state.steps[step.row]
        if state.failures:
            state.failures.pop(step.row, None)
        if step.state is not State.COMPUTED:
            self._offer(step)
        step.state, step.outcome = State.SETTLED, None
        for below in step.dependents:
            below.unsettled -= 1
            if not below.unsettled:
                self._inputs_settled.append(below)
        if state.ended:
            self._release(state.awaiting_end)

    def _release(self, states: list[NodeState]) -> None:
        for state in states:
            state.blockers -= 1
            if not state.blockers:
                self._openable.append(state)

    def _must_run(self, state: NodeState) -> bool:
        return not state.reusable or state.node.id in self.scope.forced
