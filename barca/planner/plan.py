"""The plan: a state machine that makes every decision about what runs, and does no I/O of its own.

`get`, `run`, `--dry-run`, `status` and `accept` all build one with `planning.make_plan`. A dry run only
reads it. A run takes steps from `ready`, and reports each as `computed` or `failed`.

A node is *opened* once its partition keys and everything that its run hashes need are known. Each of its
steps is then a cache hit, due or pending (see `State`). A due step starts as soon as its inputs have
values, written or not. It is recorded, and so *settled*, only after they are. If a needed artifact turns
out to be gone, the plan is `outdated`: the run lets its steps finish and makes a new plan, and `Progress`
carries over what has been done.

In a run, a node with sinks opens only once they have been inspected, and its steps settle only once the
sinks hold their results. So nothing downstream is decided or started before the files are in place.
Blocking checks run before the sinks are written: see `CheckBarrier`.
"""

import time
from collections import deque
from collections.abc import Container, Iterable

from msgspec import structs

from barca.errors import UsageError
from barca.planner import hashing
from barca.planner.cache_reader import CacheReader, OtherEnvironment
from barca.planner.changes import covered_by_default
from barca.planner.expand_partitions import PartitionExpander
from barca.planner.node_state import CheckBarrier, NodeState, StaleReason, State, Step, barrier_of
from barca.planner.nodes import Mode
from barca.planner.partition_index import BLANK
from barca.planner.progress import Progress
from barca.planner.records import Failure, Outcome, Record
from barca.planner.scope import Scope, never_computed
from barca.planner.staleness import (
    compare_with_previous,
    differences,
    has_new_inputs,
    last_success_if_current,
    match_in,
    newest_match,
    passes_since_failure,
    record_served_as_is,
    result_of_equal_rerun,
    still_hits,
    token_of_equal_previous,
)
from barca.planner.variables import declared_values

EXPLAINED_KEYS = 20
"""The number of a node's partition keys for which the plan keeps the reason why they run."""
_NOT_MATERIALIZED = StaleReason("not_materialized")


class Plan:
    def __init__(self, scope: Scope, cache: CacheReader, progress: Progress) -> None:
        self.scope, self.cache, self.progress = scope, cache, progress
        self.states: dict[str, NodeState] = {}
        self.ready: deque[Step] = deque()
        self.recorded: list[tuple[Step, Record]] = []  # since the run last took them
        self.sinks_to_inspect: list[NodeState] = []
        self.sinks_to_write: list[tuple[Step, Record]] = []
        self.suspect_inputs: list[tuple[NodeState, int]] = []  # the inputs of steps that could not read one
        self.awaited_sinks = 0  # inspections and writes that have not been reported yet
        self.reasons: dict[str, dict[int, StaleReason]] = {}
        self.expander = PartitionExpander(scope, cache, self.states, progress)
        self._other = cache.reuse
        self._deferred = False
        self._previewing = not scope.request.executes
        self._not_cascaded_from = {*scope.forced, *scope.not_cascaded} if scope.not_cascaded else set()
        self._openable: deque[NodeState] = deque()
        self._inputs_settled: deque[Step] = deque()
        hits = still_hits(scope, cache, progress)
        for node_id in scope.order:
            if hit := hits.get(node_id):
                hit.rank, self.states[node_id] = len(self.states), hit
            elif node_id not in scope.skipped:
                self._add_node(node_id)
        self._advance()
        if self._previewing and scope.graph.checks:
            self._assume_checks_pass()
        for state in () if scope.tick else self.states.values():
            if not state.opened:
                self.expander.find_keys(state)  # so that invalid keys are rejected before anything runs

    @property
    def outdated(self) -> bool:
        """Whether a needed artifact was found missing, so that the run has to make a new plan."""
        return self._deferred or self.expander.lost_a_source

    def start(self, step: Step) -> None:
        step.state = State.RUNNING

    def reset(self, step: Step) -> None:
        """Make a step that did not start, or is retried, due again. The caller requeues it if it is ready."""
        if step.state is State.RUNNING:
            step.state = State.DUE

    def computed(self, step: Step, outcome: Outcome) -> None:
        """Report a step's value. A large one is reported twice: first without its artifact, then with it."""
        if step.state is State.BLOCKED:
            return
        step.outcome = outcome
        if step.state is not State.COMPUTED:
            step.state = State.COMPUTED
            if step.node_state.in_sinks is None:
                self._mark_available(step)
        if outcome.artifact and not step.unsettled:
            self._record(step)
            self._advance()

    def failed(self, step: Step, outcome: Outcome) -> None:
        """Record that a step failed or a sensor is not ready, and block everything downstream of it."""
        if step.state is not State.BLOCKED:
            record = step.new_record(tuple(step.tokens()), "", outcome)
            if step.node_state.node.kind == "check":
                step.node_state.failures[step.row] = record
            self._add_record(step, record)
            step.stop(State.FAILED)

    def defer(self, step: Step) -> None:
        """Leave a step to the next plan, because it needs an artifact that is gone."""
        self._deferred = True
        step.stop(State.BLOCKED)

    def may_reuse(self, state: NodeState) -> bool:
        """Return whether another run has added results of this node that `reuse` could take."""
        return not self._must_run(state) and self.cache.history(state.node.id).results != state.results

    def reuse(self, step: Step) -> bool:
        """Settle a due step if another run has recorded its result since this plan was made."""
        state = step.node_state
        if step.unsettled or not self.may_reuse(state):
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

    def sinks_inspected(self, state: NodeState, in_sinks: list[int], failure: Failure | None) -> None:
        """Report which record the node's sinks hold for each row. After a failure the node never opens."""
        self.awaited_sinks -= 1
        if failure:
            self.fail(state, "", failure)
            return
        state.in_sinks = in_sinks
        self._openable.append(state)
        self._advance()

    def sinks_written(self, step: Step, record: Record, failure: Failure | None) -> None:
        """Report that a step's result has been written to its sinks, or that writing failed."""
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
        """Report that the artifact to be written to a step's sinks is missing or damaged."""
        self.awaited_sinks -= 1
        self.progress.lost.add(record.id)
        self.defer(step)

    def indexes_to_save(self) -> Iterable[tuple[NodeState, str]]:
        """Yield each node whose partition index has changed, with its shared hash."""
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
        state.reusable |= node_id in self.scope.conditional_tasks
        for edge in () if self.scope.is_pinned_unpartitioned(node_id) else state.edges:
            source = self.states[edge.upstream]
            if source.opened:  # a hit that was found ahead, which has no sensor upstream
                continue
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
            barrier_of(self.states[state.edges[0].upstream], graph, self._previewing).add_check(state)

    def _assume_checks_pass(self) -> None:
        """In a preview, let no node wait for a check that cannot open until its other inputs have run."""
        for state in self.states.values():
            if state.node.kind == "check" and len(state.edges) > 1 and not state.opened:
                barriers, state.awaiting_open = state.awaiting_open, []
                self._release(barriers)
                self._advance()

    def _advance(self) -> None:
        """Open nodes and decide steps until nothing more can be done without a new result."""
        while self._inputs_settled or self._openable:
            if not self._inputs_settled:
                state = self._openable.popleft()
                try:
                    self._open(state)
                except UsageError as error:
                    self._raise_or_fail(state, "", error)
                continue
            step = self._inputs_settled.popleft()
            if step.state is State.PENDING:
                self._decide(step)
            elif step.state is State.COMPUTED and step.outcome and step.outcome.artifact:
                self._record(step)

    def _open(self, state: NodeState) -> None:
        barrier = state if isinstance(state, CheckBarrier) else None
        if barrier:
            barrier.take_keys()
        elif not self.expander.find_keys(state) or self._waits_for_keys_of_readers(state):
            return
        has_sinks = state.node.sinks and state.node.has_sinks_in(
            self.scope.graph.modules.environ["BARCA_ENV"]
        )
        if has_sinks and state.barrier is state and state.in_sinks is None and not self._previewing:
            self.sinks_to_inspect.append(state)
            self.awaited_sinks += 1
            return
        rows = barrier.unsettled_rows() if barrier else self.expander.open(state)
        if (in_sinks := state.in_sinks) and in_sinks != (
            ids := (barrier.checked if barrier else state).index.ids
        ):
            rows = sorted({*rows, *(row for row in state.rows if in_sinks[row] != ids[row])})
        for row in state.with_later_rows(rows) if state.chains else rows:
            self._consider(Step(state, row))
        state.opened = True
        self._release(state.awaiting_open)
        if not state.steps:
            self._release(state.awaiting_end)

    def _waits_for_keys_of_readers(self, state: NodeState) -> bool:
        """Postpone opening a node until it is known which of its keys are needed, or else select those."""
        sources = self.expander.awaited_sources(state)
        if sources and not self._previewing:
            for source in sources:
                source.barrier.awaiting_end.append(state)
            state.blockers = len(sources)
            return True
        if sources and any(not each.node.dimensions for each in self._openable):  # one may yet be a hit
            self._openable.append(state)
            return True
        self.expander.select_needed(state)
        return False

    def _consider(self, step: Step) -> None:
        """Settle or stop a new step if possible, or else link it to its inputs and decide it."""
        state, row = step.node_state, step.row
        state.steps[row] = step
        if isinstance(state, CheckBarrier):
            state.hold(step)
            if step.state is State.PENDING and not step.unsettled:
                self._decide(step)
            return
        if state.index.ids[row]:
            state.index.put(row, BLANK, None, 0, "")
        try:
            record = (
                record_served_as_is(step, self.scope, self.cache, self.progress) if state.results else None
            )
        except UsageError as error:
            self._raise_or_fail(state, step.key, error)
            record = None
        if record:
            self._settle(step, record)
            return
        progress = self.progress
        if (progress.failed or progress.tolerated) and (failure := progress.failure(state.node.id, step.key)):
            if state.node.kind == "check":
                state.failures[row] = failure
            step.stop(State.FAILED)
            return
        if progress.not_ready and (state.node.id, step.key) in progress.not_ready:
            step.stop(State.BLOCKED)
            return
        if self.scope.tick and state.node.id in self.scope.pinned:  # a schedule never runs a pinned node
            step.stop(State.BLOCKED)
            return
        for link in state.links:
            for upstream in link.awaited(row):
                if upstream.state in (State.FAILED, State.BLOCKED):
                    step.stop(State.BLOCKED)
                    return
                upstream.dependents.append(step)
                step.unsettled += 1
                step.unavailable += (
                    upstream.state is not State.COMPUTED or upstream.node_state.in_sinks is not None
                )
        self._decide(step)

    def _raise_or_fail(self, state: NodeState, key: str, error: UsageError) -> None:
        """Raise a usage error, except in a scheduled run, where it fails only this node."""
        if not self.scope.tick:
            raise error
        self.fail(state, key, Failure(str(error)))

    def fail(self, state: NodeState, key: str, failure: Failure) -> None:
        """Fail the run for a reason other than a step's own failure."""
        outcome = Outcome(failure=failure)
        self.progress.note_fault(
            Record(0, state.node.id, key, state.definition, "", (), "", outcome, time.time())
        )

    def _decide(self, step: Step) -> None:
        """Settle a step from the cache, mark it due, or leave it pending until its inputs are settled."""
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
                self._mark_due(step, StaleReason(node.kind))
            elif not step.unsettled:
                self._decide_conditional_task(step, tokens)
            return
        forced = node.id in self.scope.forced and step.row not in state.implied
        # A check with no result may still have a failure.
        if not (state.results or state.chains or forced or self._other or node.kind == "check"):
            self._mark_due(step, _NOT_MATERIALIZED)
            return
        candidates = self.cache.candidates(node.id, step.key) if state.results else []
        ids = [record_id for run_hash, record_id in candidates if run_hash == step.run_hash]
        if forced:
            if ids and self.progress.as_if_refreshed:
                self._settle(step, self.cache.record(ids[0]))
                return
            ids = list(filter(self.progress.counts_as_own, ids))
        if ids and (step.unsettled or state.in_sinks is not None):  # downstream is decided before it settles
            step.by_value |= any(
                not self.cache.record(each).token(False).startswith(step.run_hash) for each in ids
            )
        if state.chains and not forced and node.id not in self.scope.not_cascaded:
            step.has_new_inputs = has_new_inputs(self.cache, step, ids, tokens)
        if self._other and not forced and step.unsettled:
            theirs = [each.token(False) for each in self._other.candidates(node.id, step.key, step.run_hash)]
            step.by_value |= not all(token.startswith(step.run_hash) for token in theirs)
            if theirs:
                return
        if ids and step.unsettled and not step.has_new_inputs:
            return
        ignored = self._not_cascaded_from if node.id in self.scope.not_cascaded else ()
        record = self._match(step, ids, tokens, ignored)
        if record and record.id not in self.progress.lost:
            if record.id != candidates[0][1]:
                self._revert_to(record)
            self._settle(step, record)
        elif forced:
            self._mark_due(step, StaleReason(self.scope.forced[node.id][0]))
        elif self._other and (taken := self._take_from_other(step, self._other)):
            self._settle(step, taken)
        elif self._other and node.id in self.scope.uncomputed:
            raise never_computed(node)
        elif record:
            self._mark_due(
                step, StaleReason("evicted" if self.cache.evicted(record.id) else "artifact_missing")
            )
        else:
            self._mark_due(step, _NOT_MATERIALIZED, ids[0] if ids else candidates[0][1] if candidates else 0)

    def _decide_conditional_task(self, step: Step, tokens: list[str]) -> None:
        """Mark a task due only if its code or inputs differ from those of its last success."""
        record = last_success_if_current(step, tokens, self.cache)
        is_retried = step.node_state.node.id in self.scope.retried_tasks
        if record and (not is_retried or self.progress.counts_as_own(record.id)):
            self._settle(step, record)
        else:
            previous = self.cache.candidates(step.node_state.node.id, step.key)
            self._mark_due(step, StaleReason("task"), previous[0][1] if previous else 0)

    def _match(self, step: Step, ids: list[int], tokens: list[str], ignored: Container[str]) -> Record | None:
        if step.node_state.node.kind == "check" and not step.unsettled:
            ids = passes_since_failure(self.cache, step, tokens, ids)
        return newest_match(self.cache, step.node_state, ids, tokens, ignored) if ids else None

    def _take_from_other(self, step: Step, other: OtherEnvironment) -> Record | None:
        """Take the reused environment's result for a step, if it has one that this run has not lost."""
        state, theirs = step.node_state, match_in(other, self.cache, step)
        record = other.take(theirs, state.parts) if theirs else None
        if not record or record.id in self.progress.lost:
            return None
        state.results += 1
        step.by_value |= not record.token(False).startswith(step.run_hash)
        return record

    def _revert_to(self, record: Record) -> None:
        """Make an older record its key's current result again."""
        if record.key and self.cache.evicted(record.id):
            self.progress.partly_evicted.add(record.node)
        if not self._previewing:
            self.cache.promote(record)

    def _mark_due(self, step: Step, reason: StaleReason, previous: int = 0) -> None:
        """Mark a step as due, and note why, including what has changed since the `previous` record."""
        reasons = self.reasons.setdefault(step.node_state.node.id, {})
        if len(reasons) < EXPLAINED_KEYS:
            changed = (
                differences(self.cache, step.node_state, self.cache.record(previous), step.row)
                if previous
                else ()
            )
            reasons[step.row] = StaleReason(reason.reason, changed)
        step.state = State.DUE
        if not step.unavailable:
            self.ready.append(step)
        if step.node_state.chains and not step.by_value and (following := step.neighbour(1)):
            self._inputs_settled.append(following)  # if it is due too, both can go into one task

    def _mark_available(self, step: Step) -> None:
        """Tell a step's dependents that its value can be read, and queue those that become ready."""
        for downstream in step.dependents:
            downstream.unavailable -= 1
            if not downstream.unavailable and downstream.state is State.DUE:
                self.ready.append(downstream)

    def _record(self, step: Step, adopted: Record | None = None) -> None:
        """Create the record of a computed step whose inputs are settled, and settle the step."""
        state, node, outcome = step.node_state, step.node_state.node, step.outcome
        assert outcome and outcome.artifact
        tokens = tuple(step.tokens())
        # Each run of a task counts as a new input for downstream tasks, whatever it returned.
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
        self._add_record(step, record)
        state.results += 1
        if len(state.steps) == 1:
            self.cache.changes.forget()
        self._settle(step, record)

    def _add_record(self, step: Step, record: Record) -> None:
        self.cache.add(record, step.node_state.parts)
        self.progress.note(record, step.node_state.node.blocking)
        self.recorded.append((step, record))

    def _settle(self, step: Step, record: Record) -> None:
        """Make `record` the step's result, once its sinks hold it, and wake whatever waits for the step."""
        state, node, reads = step.node_state, step.node_state.node, record.outcome.reads
        if state.in_sinks and state.in_sinks[step.row] != record.id:
            step.state = State.SINKING
            self.sinks_to_write.append((step, record))
            self.awaited_sinks += 1
            return
        input_hash, state.record = (state.input_hash(step.row), None) if node.dimensions else (BLANK, record)
        read_ids = "" if node.kind == "task" or step.row in state.kept else " ".join(reads)
        state.index.put(step.row, input_hash, record.token(node.kind == "sensor"), record.id, read_ids)
        if node.kind == "sensor" and reads and not node.dimensions:
            items = (item for each in filter(None, reads) for item in self.cache.reads(each).items)
            state.sensed = covered_by_default(items, self.cache.changes.fingerprints.root, record.artifact)
        del state.steps[step.row]
        if state.failures:
            state.failures.pop(step.row, None)
        if step.state is not State.COMPUTED:
            self._mark_available(step)
        step.state, step.outcome = State.SETTLED, None
        for downstream in step.dependents:
            downstream.unsettled -= 1
            if not downstream.unsettled:
                self._inputs_settled.append(downstream)
        if not state.steps and state.opened:
            self._release(state.awaiting_end)

    def _release(self, states: list[NodeState]) -> None:
        for state in states:
            state.blockers -= 1
            if not state.blockers:
                self._openable.append(state)

    def _must_run(self, state: NodeState) -> bool:
        return not state.reusable or state.node.id in self.scope.forced
