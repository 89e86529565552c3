"""Bringing a run's sinks up to date: inspecting them and writing results, as the plan requests.

Sinks are written from artifacts, by the run itself, so no step and no Ray is needed. While steps run, the
writing is done in a thread, a batch at a time, and only the run's own thread touches the plan. A batch
holds one sink's lock at a time, and never waits for a step.
"""

import os
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

from msgspec import structs

from barca.errors import BarcaError, Cancelled, join_truncated
from barca.planner.declarations.sinks import is_url, locate, sinks_in
from barca.planner.graph import Graph
from barca.planner.node_state import NodeState, Step
from barca.planner.nodes import Expression
from barca.planner.plan import Plan
from barca.planner.planning import has_needed_artifacts, make_plan
from barca.planner.records import SINK_ERROR, Failure, Outcome, Record
from barca.settings.config import Settings
from barca.store.artifacts import Damaged
from barca.store.ledger.ledger import Ledger
from barca.store.remote import connections, downloads
from barca.store.safe_pickle import NotPlain
from barca.store.sinks.buckets import Bucket
from barca.store.sinks.destination import Destination, LocalFolder
from barca.store.sinks.failures import update_sink_failures
from barca.store.sinks.ownership import check_owners
from barca.store.sinks.rendering import RenderJob, Staged, describe, render
from barca.store.sinks.writer import RunInfo, SinkWriter
from barca.store.values import ValueFault
from barca.system import timing
from barca.text.formats import count
from barca.text.redaction import redact

_MANY_FILES = 1000
_WAIT_SECONDS = 0.05


class _Delivery:
    """A step's result on its way to its sinks."""

    def __init__(self, step: Step, record: Record) -> None:
        self.step, self.record = step, record
        self.errors: dict[SinkWriter, str] = {}
        self.lost = False


class Sinks:
    """The sinks of one run. The constructor raises if one of them belongs to another environment."""

    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
        plan: Plan,
        started: float,
        note: Callable[[str], None],
        render_pickles: Callable[[list[RenderJob]], list[list[Staged] | str]],
    ) -> None:
        """`render_pickles` calls `rendering.render_all` in a process that may import the project."""
        self._settings, self._ledger, self._graph = settings, ledger, plan.scope.graph
        self._request, self._root = plan.scope.request, settings.root
        self._show_note, self._render_pickles = note, render_pickles
        self._staging = f"{self._root}/.barca/staging/{os.getpid()}/sinks"
        self._started = started
        self._states: list[NodeState] = []
        self._deliveries: dict[NodeState, list[_Delivery]] = {}
        self._notes: deque[str] = deque()
        self._thread: threading.Thread | None = None
        self._done = threading.Event()
        self._crash: BaseException | None = None
        self._cancelled = False
        self._waited: dict[str, float] = {}  # for other writers, by the sink's path
        self._writers: dict[str, list[SinkWriter]] = {}
        refreshes = bool(plan.scope.forced)
        for node in (state.node for state in plan.states.values() if state.node.sinks):
            code = self._graph.wirings[node.id].identity.code
            for sink in sinks_in(settings.env, node):
                pause, location = partial(self._pause, sink.path), locate(sink, self._root, settings.environ)
                run = RunInfo(settings.env, started, refreshes, self._staging, pause, self._destination_at)
                writer = SinkWriter(self._ledger, node, code, sink, location, run)
                self._writers.setdefault(node.id, []).append(writer)
        taken = check_owners(settings, ledger, self._all_writers(), self._request.take_over)
        for writer, owners in taken.items():
            verb = "would take" if self._request.dry_run else "takes"
            others = join_truncated([env for env in owners if env != settings.env])
            self._note_about(writer, f"env {settings.env} {verb} it over from {others}")

    def preview(self, plan: Plan) -> None:
        """Work out for a dry run which keys the sinks would lose, where the keys are known."""
        for writer in self._all_writers():
            state = plan.states[writer.node.id]
            if state.has_keys and state.selected is None and not writer.error:
                try:
                    removal = writer.removal(state.keys)
                except Exception as error:
                    writer.error = describe(error)
                else:
                    refused = removal.is_most and self._is_guarded(writer)
                    (writer.refused if refused else writer.removed).extend(removal.stems)
            if writer.error:
                self._note_about(writer, redact(writer.error), "warning: ")

    def removals(self, node: str) -> list[tuple[str, list[str], list[str]]]:
        """List each of a node's sinks that loses keys: its path, the keys removed, and those refused."""
        return [
            (redact(writer.sink.path), writer.removed, writer.refused)
            for writer in self._writers.get(node, ())
            if writer.removed or writer.refused
        ]

    def catch_up(self, plan: Plan) -> Plan:
        """Write all that can be written before any step runs. Returns a new plan if an artifact was lost."""
        while plan.awaited_sinks:
            while plan.awaited_sinks:
                self._take_requests(plan)
                self._work()
                self._report_to_plan(plan)
            if not has_needed_artifacts(plan):
                plan = make_plan(plan.scope, plan.cache, plan.progress)
        timing.mark("sinks")
        return plan

    def turn(self, plan: Plan, wake: Callable[[], None], idle: bool, interrupts: int) -> bool:
        """Collect a finished batch and start the next. Return False once there is nothing to wait for."""
        self._cancelled = interrupts > 0
        if self._thread:
            if self._cancelled:
                connections.abandon()
            done = self._done.wait(_WAIT_SECONDS if idle else 0)
            while self._notes:
                self._show_note(self._notes.popleft())
            if not done:
                return interrupts < 2
            self._thread.join()
            self._thread = None
            if self._crash:
                raise self._crash
            if not self._cancelled:
                self._report_to_plan(plan)
        if self._cancelled:
            return False
        if plan.awaited_sinks:
            self._take_requests(plan)
            self._done.clear()
            self._thread = threading.Thread(target=self._work_in_thread, args=(wake,), daemon=True)
            self._thread.start()
        return True

    def finish(self, plan: Plan, cancelled: bool) -> None:
        """After the last step, reconcile the sinks with overlapping runs and report what was changed."""
        ledger = self._ledger
        others = filter(None, map(ledger.run, ledger.running()))
        has_older_run = any(run.status == "running" and run.started < self._started for run in others)
        for node, writers in self._writers.items():
            state = plan.states[node].barrier
            for writer in writers if state.opened and not cancelled else ():
                if not writer.error and (
                    has_older_run or writer.manifest.wrote_marker or writer.has_changed()
                ):
                    self._confirm_results(plan, state, writer)
        for writer in self._all_writers():
            self._report_changes(writer)

    def record_failures(self, plan: Plan) -> None:
        """Store what could not be written, for `barca status`. Call it once the run has been committed."""
        if not self._graph.overrides:  # with which a sink has another path
            for node in (node for node, state in plan.states.items() if state.node.sinks):
                update_sink_failures(self._ledger, plan, node)

    def _confirm_results(self, plan: Plan, state: NodeState, writer: SinkWriter) -> None:
        """Keep earlier runs off the keys that this one found current, and undo what they wrote meanwhile."""
        assert state.in_sinks is not None
        rows, deliveries = [row for row in state.rows if row not in state.steps], []
        with self._staged():
            try:
                writer.confirm(None if len(rows) == len(state.keys) else rows)
            except Exception as error:
                writer.error = describe(error)
            if changed_by_others := writer.manifest.changed_by_others:
                self._inspect(state, writer)
            if changed_by_others and not writer.error:
                outdated = (row for row in rows if writer.current[row] != state.in_sinks[row])
                deliveries = [
                    _Delivery(Step(state, row), plan.cache.record(state.in_sinks[row])) for row in outdated
                ]
                self._write(state, writer, deliveries)
        for delivery in (delivery for delivery in deliveries if delivery.errors):
            plan.progress.note_fault(
                structs.replace(delivery.record, outcome=Outcome(failure=_failure(delivery.errors)))
            )
        if writer.error and not deliveries:
            plan.fail(state, "", _failure({writer: writer.error}))

    def _report_changes(self, writer: SinkWriter) -> None:
        if writer.removed:
            keys = count(len(writer.removed), "key")
            self._note_about(writer, f"removed {keys} that {writer.node.name} no longer has")
        if writer.replaced:
            files = f"{count(len(writer.replaced), 'file')} that Barca did not write, or has no record of"
            self._note_about(writer, f"replaced {files}: {join_truncated(sorted(writer.replaced), 3)}")
        if writer.deleted_strays:
            files = f"{count(len(writer.deleted_strays), 'file')} that did not belong to the current result"
            self._note_about(writer, f"deleted {files}: {join_truncated(sorted(writer.deleted_strays), 3)}")
        if writer.kept_newer:
            keys = f" for {count(len(writer.kept_newer), 'key')}" if writer.node.dimensions else ""
            self._note_about(writer, f"kept the newer result of another run{keys}")

    def _all_writers(self) -> list[SinkWriter]:
        return [writer for writers in self._writers.values() for writer in writers]

    def _is_guarded(self, writer: SinkWriter) -> bool:
        """Return whether a sink is protected against losing most of its keys in one run."""
        allowed = self._request.prune or writer.sink.prune
        return not allowed and _has_keys_from_data(self._graph, writer.node.id)

    def _note_about(self, writer: SinkWriter, text: str, start: str = "") -> None:
        self._note(f"{start}sink {redact(writer.sink.path)}: {text}")

    def _note(self, text: str) -> None:
        (self._notes.append if self._thread else self._show_note)(text)

    def _pause(self, path: str) -> None:
        if self._cancelled:
            raise Cancelled()
        before = self._waited.get(path, 0)
        self._waited[path] = before + _WAIT_SECONDS
        if before < 1 <= self._waited[path]:
            self._note(f"waiting for the sink {redact(path)}, which another run is writing")
        time.sleep(_WAIT_SECONDS)

    def _take_requests(self, plan: Plan) -> None:
        self._states, plan.sinks_to_inspect = plan.sinks_to_inspect, []
        self._deliveries = {}
        for step, record in plan.sinks_to_write:
            self._deliveries.setdefault(step.node_state, []).append(_Delivery(step, record))
        plan.sinks_to_write.clear()

    def _report_to_plan(self, plan: Plan) -> None:
        plan.cache.changes.forget()  # a downstream step may read a sink's file
        for state in self._states:
            writers = self._writers[state.node.id]
            errors = {writer: writer.error for writer in writers if writer.error}
            first, *others = [[0] * len(state.keys)] if errors else [writer.current for writer in writers]
            for current in others:
                first = [one if one == other else 0 for one, other in zip(first, current, strict=True)]
            # With keys, each key fails separately, once the other sinks have it.
            plan.sinks_inspected(state, first[:], _failure(errors) if errors and not state.rows else None)
        for delivery in (delivery for deliveries in self._deliveries.values() for delivery in deliveries):
            if delivery.lost:
                plan.lost_before_sinks(delivery.step, delivery.record)
            else:
                plan.sinks_written(
                    delivery.step, delivery.record, _failure(delivery.errors) if delivery.errors else None
                )

    def _work_in_thread(self, wake: Callable[[], None]) -> None:
        try:
            self._work()
        except BaseException as error:
            self._crash = error
        self._done.set()
        if not self._cancelled:  # or the run may have ended without this thread
            wake()

    def _work(self) -> None:
        stages = self._deliveries or any(
            sink.is_dataset for state in self._states for sink in state.node.sinks
        )
        with self._staged() if stages else nullcontext():
            for state in self._states:
                for writer in self._writers[state.node.id]:
                    self._inspect(state, writer)
            for state, deliveries in self._deliveries.items():
                for writer in self._writers[state.node.id]:
                    self._write(state, writer, deliveries)

    @contextmanager
    def _staged(self) -> Iterator[None]:
        os.makedirs(self._staging, exist_ok=True)
        try:
            yield
        finally:
            shutil.rmtree(self._staging, ignore_errors=True)
            with suppress(OSError):
                os.rmdir(os.path.dirname(self._staging))

    def _inspect(self, state: NodeState, writer: SinkWriter) -> None:
        try:
            if not writer.error:
                writer.inspect(state.keys, prune=state.selected is None, guarded=self._is_guarded(writer))
        except Exception as error:  # each filesystem has its own family of errors
            writer.error = describe(error)

    def _write(self, state: NodeState, writer: SinkWriter, deliveries: list[_Delivery]) -> None:
        """Write these results to a sink, under its lock.

        An error is recorded on each delivery that it affects.
        """
        outdated = deliveries
        try:
            if not writer.error:
                with writer.locked():
                    if outdated := self._outdated(writer, deliveries):
                        with writer.modifying():
                            # Another machine may have written while this one waited.
                            outdated = (
                                self._outdated(writer, outdated)
                                if writer.manifest.changed_by_others
                                else outdated
                            )
                            self._replace(state, writer, outdated)
                return
        except Exception as error:
            writer.error = describe(error)
        for delivery in outdated or deliveries:
            delivery.errors.setdefault(writer, writer.error)

    def _outdated(self, writer: SinkWriter, deliveries: list[_Delivery]) -> list[_Delivery]:
        outdated: list[_Delivery] = []

        def compare(delivery: _Delivery) -> None:
            if not writer.is_up_to_date(delivery.step.row, delivery.record):
                outdated.append(delivery)

        self._for_each(writer, compare, deliveries)
        return outdated

    def _replace(self, state: NodeState, writer: SinkWriter, outdated: list[_Delivery]) -> None:
        settings = self._settings
        pickles: dict[_Delivery, RenderJob] = {}

        def fetch(_: _Delivery) -> None:
            downloads.fetch(settings, [delivery.record.artifact for delivery in outdated], self._ledger)

        def write(delivery: _Delivery) -> None:
            staging = f"{self._staging}/{id(writer)}-{delivery.record.id}"
            job = RenderJob(writer.sink, state.keys.dimensions, delivery.record.artifact, staging)
            try:
                self._publish(writer, delivery, render(settings.root, job))
            except NotPlain:
                pickles[delivery] = job

        if outdated and settings.remote:
            self._for_each(writer, fetch, outdated[:1])
        self._for_each(writer, write, outdated)
        if pickles and not self._cancelled:
            rendered = dict(zip(pickles, self._render_pickles(list(pickles.values())), strict=True))
            self._for_each(
                writer, lambda delivery: self._publish(writer, delivery, rendered[delivery]), list(pickles)
            )

    def _for_each(
        self, writer: SinkWriter, work: Callable[[_Delivery], None], deliveries: list[_Delivery]
    ) -> None:
        """Do some work for each delivery and record its errors. A failed store is not tried again."""

        def attempt(delivery: _Delivery) -> None:
            try:
                if writer.error:
                    delivery.errors.setdefault(writer, writer.error)
                elif not (self._cancelled or delivery.lost):
                    work(delivery)
            except Damaged:
                delivery.lost = delivery.step.node_state.node.kind != "task"  # a task must not run again
                delivery.errors[writer] = f"the {writer.node.kind}'s result is missing or damaged"
            except BarcaError as error:
                delivery.errors[writer] = writer.error = describe(error)
            except Exception as error:
                delivery.errors[writer] = describe(error)

        if isinstance(writer.destination, Bucket) and len(deliveries) > 1:
            connections.map_concurrently(attempt, deliveries, self._settings.access)
        else:
            for delivery in deliveries:
                attempt(delivery)

    def _publish(self, writer: SinkWriter, delivery: _Delivery, staged: list[Staged] | str) -> None:
        if isinstance(staged, str):
            raise ValueFault(staged)
        writer.write(delivery.step.row, delivery.record, staged)
        if len(staged) > _MANY_FILES:
            advice = "Use coarser partition_by= columns, or a larger rows_per_file="
            made = f"{delivery.step.id} made {len(staged):,} files, which are slow to read"
            self._note_about(writer, f"{made}. {advice}", "warning: ")

    def _destination_at(self, location: str) -> Destination:
        return Bucket(location, self._settings.access) if is_url(location) else LocalFolder(location)


def _failure(causes: dict[SinkWriter, str]) -> Failure:
    paths: dict[str, list[str]] = {}
    for writer, cause in causes.items():
        paths.setdefault(cause, []).append(writer.sink.path)
    text = "; ".join(f"sink {' and '.join(each)}: {cause}" for cause, each in paths.items())
    return Failure(SINK_ERROR + redact(text))


def _has_keys_from_data(graph: Graph, node: str) -> bool:
    """Return whether a result or an expression gives a node's keys, which can then go without an edit."""
    wiring = graph.wirings[node]
    return any(isinstance(spec, Expression) for spec in wiring.node.dimensions.values()) or any(
        not graph.nodes[source].dimensions or _has_keys_from_data(graph, source)
        for source in wiring.key_sources.values()
    )
