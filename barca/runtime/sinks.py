"""Answering a plan's requests about sinks: surveying them, and writing those that are behind.

Sinks are written from artifacts, by the run itself, so no step and no Ray is needed. While steps
run, the writing is done in a thread, a batch at a time, and only the run's own thread touches the
plan. A batch holds one sink's lock at a time, and never waits for a step.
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
from barca.runtime.events import Observer
from barca.runtime.project import Project
from barca.runtime.sink_owners import check_owners
from barca.store import remote
from barca.store.artifacts import Damaged
from barca.store.remote import connections
from barca.store.safe_pickle import NotPlain
from barca.store.sinks.buckets import Bucket
from barca.store.sinks.mirror import Mirror, Writer
from barca.store.sinks.places import Folder, Place
from barca.store.sinks.rendering import Order, Staged, describe, render
from barca.store.values import ValueFault
from barca.system import timing
from barca.text.formats import count
from barca.text.redaction import redact

_MANY_FILES = 1000
_WAIT_SECONDS = 0.05


class _Copy:
    """A step's result on its way to its sinks."""

    def __init__(self, step: Step, record: Record) -> None:
        self.step, self.record = step, record
        self.errors: dict[Mirror, str] = {}
        self.lost = False


class Sinks:
    """The sinks of one run. Creating it raises if one of them is another environment's."""

    def __init__(self, project: Project, plan: Plan, observer: Observer, started: float) -> None:
        settings, self._request = project.settings, plan.scope.request
        self._project, self._observer, self._root = project, observer, settings.root
        self._staging = f"{self._root}/.barca/staging/{os.getpid()}/sinks"
        self._started = started
        self._tables: list[NodeState] = []
        self._copies: dict[NodeState, list[_Copy]] = {}
        self._notes: deque[str] = deque()
        self._thread: threading.Thread | None = None
        self._done = threading.Event()
        self._crash: BaseException | None = None
        self._cancelled = False
        self._waited: dict[str, float] = {}  # for other writers, by the sink's path
        self._mirrors: dict[str, list[Mirror]] = {}
        refreshes = bool(plan.scope.forced)
        for node in (state.node for state in plan.states.values() if state.node.sinks):
            code = project.graph.wirings[node.id].identity.code
            for sink in sinks_in(settings.env, node):
                pause, location = partial(self._pause, sink.path), locate(sink, self._root, settings.environ)
                writer = Writer(settings.env, started, refreshes, self._staging, pause, self._place_at)
                mirror = Mirror(project.cache.ledger, node, code, sink, location, writer)
                self._mirrors.setdefault(node.id, []).append(mirror)
        taken = check_owners(project, self._all_mirrors(), self._request.take_over)
        for mirror, owners in taken.items():
            verb = "would take" if self._request.dry_run else "takes"
            others = join_truncated([env for env in owners if env != settings.env])
            self._say(mirror, f"env {settings.env} {verb} it over from {others}")

    def preview(self, plan: Plan) -> None:
        """Work out for a dry run which keys the sinks would lose, where the keys are known."""
        for mirror in self._all_mirrors():
            state = plan.states[mirror.node.id]
            if state.has_keys and state.selected is None and not mirror.fault:
                try:
                    removal = mirror.removal(state.keys)
                except Exception as error:
                    mirror.fault = describe(error)
                else:
                    refused = removal.is_most and self._is_guarded(mirror)
                    (mirror.refused if refused else mirror.removed).extend(removal.stems)
            if mirror.fault:
                self._say(mirror, redact(mirror.fault), "warning: ")

    def removals(self, node: str) -> list[tuple[str, list[str], list[str]]]:
        """List each of a node's sinks that loses keys: its path, the keys removed, and those refused."""
        return [
            (redact(mirror.sink.path), mirror.removed, mirror.refused)
            for mirror in self._mirrors.get(node, ())
            if mirror.removed or mirror.refused
        ]

    def catch_up(self, plan: Plan) -> Plan:
        """Do all that can be done before any step runs. A lost artifact takes a new plan."""
        while plan.awaited_sinks:
            while plan.awaited_sinks:
                self._take(plan)
                self._work()
                self._answer(plan)
            if not has_needed_artifacts(plan):
                plan = make_plan(plan.scope, plan.cache, plan.progress)
        timing.mark("sinks")
        return plan

    def turn(self, plan: Plan, wake: Callable[[], None], idle: bool, interrupts: int) -> bool:
        """Collect a batch that has ended, and start the next. False once there is nothing to wait for."""
        self._cancelled = interrupts > 0
        if self._thread:
            if self._cancelled:
                connections.abandon()
            done = self._done.wait(_WAIT_SECONDS if idle else 0)
            while self._notes:
                self._observer.note(self._notes.popleft())
            if not done:
                return interrupts < 2
            self._thread.join()
            self._thread = None
            if self._crash:
                raise self._crash
            if not self._cancelled:
                self._answer(plan)
        if self._cancelled:
            return False
        if plan.awaited_sinks:
            self._take(plan)
            self._done.clear()
            self._thread = threading.Thread(target=self._work_apart, args=(wake,), daemon=True)
            self._thread.start()
        return True

    def finish(self, plan: Plan, cancelled: bool) -> None:
        """After the last step: settle matters with runs that overlap this one, and say what was done."""
        ledger = self._project.cache.ledger
        others = filter(None, map(ledger.run, ledger.running()))
        outlasted = any(run.status == "running" and run.started < self._started for run in others)
        for node, mirrors in self._mirrors.items():
            state = plan.states[node].barrier
            for mirror in mirrors if state.opened and not cancelled else ():
                if not mirror.fault and (outlasted or mirror.manifest.wrote_marker or mirror.has_changed()):
                    self._assert_results(plan, state, mirror)
        for mirror in self._all_mirrors():
            self._tell_changes(mirror)

    def _assert_results(self, plan: Plan, state: NodeState, mirror: Mirror) -> None:
        """Keep earlier runs off what this one found current, and undo what they wrote there meanwhile."""
        assert state.in_sinks is not None
        rows, copies = [row for row in state.rows if row not in state.steps], []
        with self._staged():
            try:
                mirror.confirm(None if len(rows) == len(state.keys) else rows)
            except Exception as error:
                mirror.fault = describe(error)
            if disturbed := mirror.manifest.disturbed:
                self._survey(state, mirror)
            if disturbed and not mirror.fault:
                behind = (row for row in rows if mirror.held[row] != state.in_sinks[row])
                copies = [_Copy(Step(state, row), plan.cache.record(state.in_sinks[row])) for row in behind]
                self._write(state, mirror, copies)
        for copy in (copy for copy in copies if copy.errors):
            plan.progress.note_fault(
                structs.replace(copy.record, outcome=Outcome(failure=_failure(copy.errors)))
            )
        if mirror.fault and not copies:
            plan.fail(state, "", _failure({mirror: mirror.fault}))

    def _tell_changes(self, mirror: Mirror) -> None:
        if mirror.removed:
            keys = count(len(mirror.removed), "key")
            self._say(mirror, f"removed {keys} that {mirror.node.name} no longer has")
        if mirror.replaced:
            files = f"{count(len(mirror.replaced), 'file')} that Barca did not write, or has no record of"
            self._say(mirror, f"replaced {files}: {join_truncated(sorted(mirror.replaced), 3)}")
        if mirror.mended:
            files = f"{count(len(mirror.mended), 'file')} that did not belong to the current result"
            self._say(mirror, f"deleted {files}: {join_truncated(sorted(mirror.mended), 3)}")
        if mirror.left:
            keys = f" for {count(len(mirror.left), 'key')}" if mirror.node.dimensions else ""
            self._say(mirror, f"kept the newer result of another run{keys}")

    def _all_mirrors(self) -> list[Mirror]:
        return [mirror for mirrors in self._mirrors.values() for mirror in mirrors]

    def _is_guarded(self, mirror: Mirror) -> bool:
        allowed = self._request.prune or mirror.sink.prune
        return not allowed and _has_keys_from_data(self._project.graph, mirror.node.id)

    def _say(self, mirror: Mirror, text: str, start: str = "") -> None:
        self._note(f"{start}sink {redact(mirror.sink.path)}: {text}")

    def _note(self, text: str) -> None:
        (self._notes.append if self._thread else self._observer.note)(text)

    def _pause(self, path: str) -> None:
        if self._cancelled:
            raise Cancelled()
        before = self._waited.get(path, 0)
        self._waited[path] = before + _WAIT_SECONDS
        if before < 1 <= self._waited[path]:
            self._note(f"waiting for the sink {redact(path)}, which another run is writing")
        time.sleep(_WAIT_SECONDS)

    def _take(self, plan: Plan) -> None:
        self._tables, plan.sinks_to_inspect = plan.sinks_to_inspect, []
        self._copies = {}
        for step, record in plan.sinks_to_write:
            self._copies.setdefault(step.node_state, []).append(_Copy(step, record))
        plan.sinks_to_write.clear()

    def _answer(self, plan: Plan) -> None:
        plan.cache.changes.forget()  # a step below may read a sink's file
        for state in self._tables:
            mirrors = self._mirrors[state.node.id]
            faults = {mirror: mirror.fault for mirror in mirrors if mirror.fault}
            first, *others = [[0] * len(state.keys)] if faults else [mirror.held for mirror in mirrors]
            for held in others:
                first = [one if one == other else 0 for one, other in zip(first, held, strict=True)]
            # With keys, each of them fails in its turn, once the other sinks have it.
            plan.sinks_inspected(state, first[:], _failure(faults) if faults and not state.rows else None)
        for copy in (copy for copies in self._copies.values() for copy in copies):
            if copy.lost:
                plan.lost_before_sinks(copy.step, copy.record)
            else:
                plan.sinks_written(copy.step, copy.record, _failure(copy.errors) if copy.errors else None)

    def _work_apart(self, wake: Callable[[], None]) -> None:
        try:
            self._work()
        except BaseException as error:
            self._crash = error
        self._done.set()
        if not self._cancelled:  # or the run may have ended without this thread
            wake()

    def _work(self) -> None:
        stages = self._copies or any(sink.is_dataset for state in self._tables for sink in state.node.sinks)
        with self._staged() if stages else nullcontext():
            for state in self._tables:
                for mirror in self._mirrors[state.node.id]:
                    self._survey(state, mirror)
            for state, copies in self._copies.items():
                for mirror in self._mirrors[state.node.id]:
                    self._write(state, mirror, copies)

    @contextmanager
    def _staged(self) -> Iterator[None]:
        os.makedirs(self._staging, exist_ok=True)
        try:
            yield
        finally:
            shutil.rmtree(self._staging, ignore_errors=True)
            with suppress(OSError):
                os.rmdir(os.path.dirname(self._staging))

    def _survey(self, state: NodeState, mirror: Mirror) -> None:
        try:
            if not mirror.fault:
                mirror.survey(state.keys, prune=state.selected is None, guarded=self._is_guarded(mirror))
        except Exception as error:  # each filesystem has its own family of errors
            mirror.fault = describe(error)

    def _write(self, state: NodeState, mirror: Mirror, copies: list[_Copy]) -> None:
        """Give the sink these results, in its turn. What goes wrong is put down to the copies."""
        behind = copies
        try:
            if not mirror.fault:
                with mirror.turn():
                    if behind := self._behind(mirror, copies):
                        with mirror.changing():
                            # Another machine may have written while this one waited.
                            behind = self._behind(mirror, behind) if mirror.manifest.disturbed else behind
                            self._replace(state, mirror, behind)
                return
        except Exception as error:
            mirror.fault = describe(error)
        for copy in behind or copies:
            copy.errors.setdefault(mirror, mirror.fault)

    def _behind(self, mirror: Mirror, copies: list[_Copy]) -> list[_Copy]:
        behind: list[_Copy] = []

        def compare(copy: _Copy) -> None:
            if not mirror.keep(copy.step.row, copy.record):
                behind.append(copy)

        self._each(mirror, compare, copies)
        return behind

    def _replace(self, state: NodeState, mirror: Mirror, behind: list[_Copy]) -> None:
        project, settings = self._project, self._project.settings
        pickles: dict[_Copy, Order] = {}

        def fetch(_: _Copy) -> None:
            remote.fetch(settings, [copy.record.artifact for copy in behind], project.cache.ledger)

        def write(copy: _Copy) -> None:
            staging = f"{self._staging}/{id(mirror)}-{copy.record.id}"
            order = Order(mirror.sink, state.keys.dimensions, copy.record.artifact, staging)
            try:
                self._publish(mirror, copy, render(settings.root, order))
            except NotPlain:
                pickles[copy] = order

        if behind and settings.remote:
            self._each(mirror, fetch, behind[:1])
        self._each(mirror, write, behind)
        if pickles and not self._cancelled:
            rendered = dict(zip(pickles, self._render_apart(list(pickles.values())), strict=True))
            self._each(mirror, lambda copy: self._publish(mirror, copy, rendered[copy]), list(pickles))

    def _each(self, mirror: Mirror, work: Callable[[_Copy], None], copies: list[_Copy]) -> None:
        """What goes wrong is put down to its copy. A store that has failed once is not waited for again."""

        def attempt(copy: _Copy) -> None:
            try:
                if mirror.fault:
                    copy.errors.setdefault(mirror, mirror.fault)
                elif not (self._cancelled or copy.lost):
                    work(copy)
            except Damaged:
                copy.lost = copy.step.node_state.node.kind != "task"  # which must not be repeated
                copy.errors[mirror] = f"the {mirror.node.kind}'s result is missing or damaged"
            except BarcaError as error:
                copy.errors[mirror] = mirror.fault = describe(error)
            except Exception as error:
                copy.errors[mirror] = describe(error)

        if isinstance(mirror.place, Bucket) and len(copies) > 1:
            connections.each(attempt, copies, self._project.settings.access)
        else:
            for copy in copies:
                attempt(copy)

    def _render_apart(self, orders: list[Order]) -> list[list[Staged] | str]:
        from barca.runtime.probe import Unanswered

        try:
            return list(self._project.ask("rendered", self._root, orders))
        except Unanswered as error:
            return [str(error)] * len(orders)

    def _publish(self, mirror: Mirror, copy: _Copy, staged: list[Staged] | str) -> None:
        if isinstance(staged, str):
            raise ValueFault(staged)
        mirror.write(copy.step.row, copy.record, staged)
        if len(staged) > _MANY_FILES:
            advice = "Use coarser partition_by= columns, or a larger rows_per_file="
            made = f"{copy.step.id} made {len(staged):,} files, which are slow to read"
            self._say(mirror, f"{made}. {advice}", "warning: ")

    def _place_at(self, location: str) -> Place:
        return Bucket(location, self._project.settings.access) if is_url(location) else Folder(location)


def _failure(causes: dict[Mirror, str]) -> Failure:
    paths: dict[str, list[str]] = {}
    for mirror, cause in causes.items():
        paths.setdefault(cause, []).append(mirror.sink.path)
    text = "; ".join(f"sink {' and '.join(each)}: {cause}" for cause, each in paths.items())
    return Failure(SINK_ERROR + redact(text))


def _has_keys_from_data(graph: Graph, node: str) -> bool:
    """Whether a result or an expression gives any of a node's keys, which can then go without an edit."""
    wiring = graph.wirings[node]
    return any(isinstance(spec, Expression) for spec in wiring.node.dimensions.values()) or any(
        not graph.nodes[source].dimensions or _has_keys_from_data(graph, source)
        for source in wiring.key_sources.values()
    )
