"""Answering a plan's requests about sinks: surveying them, and writing those that are behind.

Sinks are written from artifacts, by the run itself, so no step and no Ray is needed. While steps
run, the writing is done in a thread, a batch at a time, and only the run's own thread touches the
plan and the ledger.
"""

import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress

from barca import timing
from barca.errors import BarcaError
from barca.formats import count
from barca.planner.declaring.sinks import is_url, locate
from barca.planner.plan import Plan
from barca.planner.planning import is_sound, make_plan
from barca.planner.records import SINK_ERROR, Failure, Record
from barca.planner.tables import Step, Table
from barca.redaction import redact
from barca.runtime.events import Observer
from barca.runtime.project import Project
from barca.store import remote
from barca.store.artifacts import Damaged
from barca.store.plain import NotPlain
from barca.store.remote import connections
from barca.store.sinks.buckets import Bucket
from barca.store.sinks.mirror import Mirror
from barca.store.sinks.places import Folder, Place
from barca.store.sinks.rendering import Order, Staged, describe, render
from barca.store.values import ValueFault

_MANY_FILES = 1000
_WAIT_SECONDS = 0.05


class _Copy:
    """A step's result on its way to its sinks."""

    def __init__(self, step: Step, record: Record) -> None:
        self.step, self.record = step, record
        self.errors: dict[Mirror, str] = {}
        self.lost = False


class Sinks:
    def __init__(self, project: Project, observer: Observer) -> None:
        self._project, self._observer, self._root = project, observer, project.settings.root
        self._staging = f"{self._root}/.barca/staging/{os.getpid()}/sinks"
        self._mirrors: dict[str, list[Mirror]] = {}
        self._tables: list[Table] = []
        self._copies: dict[Table, list[_Copy]] = {}
        self._ending: set[Table] = set()  # whose last keys are in this batch
        self._notes: list[str] = []
        self._thread: threading.Thread | None = None
        self._done = threading.Event()
        self._crash: BaseException | None = None
        self._cancelled = False

    def catch_up(self, plan: Plan) -> Plan:
        """Do all that can be done before any step runs. A lost artifact takes a new plan."""
        while plan.awaited_sinks:
            while plan.awaited_sinks:
                self._take(plan)
                try:
                    self._work()
                finally:
                    self._save()
                self._answer(plan)
            if not is_sound(plan):
                plan = make_plan(plan.scope, plan.known, plan.progress)
        timing.mark("sinks")
        return plan

    def turn(self, plan: Plan, wake: Callable[[], None], idle: bool, interrupts: int) -> bool:
        """Collect a batch that has ended, and start the next. False once there is nothing to wait for."""
        self._cancelled = interrupts > 0
        if self._thread:
            if self._cancelled:
                connections.abandon()
            if not self._done.wait(_WAIT_SECONDS if idle else 0):
                return interrupts < 2
            self._thread.join()
            self._thread = None
            if self._crash:
                raise self._crash
            self._save()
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

    def _take(self, plan: Plan) -> None:
        self._tables, plan.to_survey = plan.to_survey, []
        self._copies = {}
        for step, record in plan.to_sink:
            self._copies.setdefault(step.table, []).append(_Copy(step, record))
        plan.to_sink.clear()
        self._ending = {table for table, copies in self._copies.items() if len(copies) == len(table.steps)}
        ledger, environ = self._project.cache.ledger, self._project.settings.environ
        for node in (table.node for table in self._tables):
            self._mirrors[node.id] = [
                Mirror(ledger, node, sink, locate(sink, self._root, environ), self._place_at)
                for sink in node.sinks
            ]

    def _save(self) -> None:
        for table in (*self._tables, *self._copies):
            for mirror in self._mirrors[table.node.id]:
                mirror.save()

    def _answer(self, plan: Plan) -> None:
        for note in self._notes:
            self._observer.note(note)
        self._notes.clear()
        plan.known.evidence.forget()  # a step below may read a sink's file
        for table in self._tables:
            first, *others = [mirror.held for mirror in self._mirrors[table.node.id]]
            for held in others:
                first = [one if one == other else 0 for one, other in zip(first, held, strict=True)]
            plan.surveyed(table, first[:])
        for copy in (copy for copies in self._copies.values() for copy in copies):
            if copy.lost:
                plan.lost_before_sunk(copy.step, copy.record)
            else:
                causes = "; ".join(f"sink {each.sink.path}: {cause}" for each, cause in copy.errors.items())
                plan.sunk(copy.step, copy.record, Failure(SINK_ERROR + redact(causes)) if causes else None)

    def _work_apart(self, wake: Callable[[], None]) -> None:
        try:
            self._work()
        except BaseException as error:
            self._crash = error
        self._done.set()
        if not self._cancelled:  # or the run may have ended without this thread
            wake()

    def _work(self) -> None:
        stages = self._copies or any(sink.is_dataset for table in self._tables for sink in table.node.sinks)
        if stages:
            os.makedirs(self._staging, exist_ok=True)
        try:
            for table in self._tables:
                for mirror in self._mirrors[table.node.id]:
                    self._survey(table, mirror)
            for table, copies in self._copies.items():
                for mirror in self._mirrors[table.node.id]:
                    self._write(table, mirror, copies)
        finally:
            if stages:
                shutil.rmtree(self._staging, ignore_errors=True)
                with suppress(OSError):
                    os.rmdir(os.path.dirname(self._staging))

    def _survey(self, table: Table, mirror: Mirror) -> None:
        staging, path = f"{self._staging}/marker", redact(mirror.sink.path)
        try:
            removed = mirror.survey(table.keys, staging, prune=table.selected is None)
            mirror.update_marker(staging)
        except Exception as error:  # each filesystem has its own family of errors
            mirror.fault, mirror.held = describe(error), [0] * len(table.keys)
            if not table.rows:
                self._notes.append(f"warning: sink {path}: {mirror.fault}")
            return
        if removed:
            keys = count(removed, "key")
            self._notes.append(f"sink {path}: removed {keys} that {table.node.name} no longer has")

    def _write(self, table: Table, mirror: Mirror, copies: list[_Copy]) -> None:
        project, settings = self._project, self._project.settings
        behind: list[_Copy] = []
        pickles: dict[_Copy, Order] = {}

        def compare(copy: _Copy) -> None:
            if not mirror.keep(copy.step.index, copy.record):
                behind.append(copy)

        def fetch(_: _Copy) -> None:
            remote.fetch(settings, [copy.record.artifact for copy in behind], project.cache.ledger)

        def write(copy: _Copy) -> None:
            staging = f"{self._staging}/{id(mirror)}-{copy.record.id}"
            order = Order(mirror.sink, table.keys.dimensions, copy.record.artifact, staging)
            try:
                self._publish(mirror, copy, render(settings.root, order))
            except NotPlain:
                pickles[copy] = order

        self._each(mirror, compare, copies)
        if behind and settings.remote:
            self._each(mirror, fetch, behind[:1])
        self._each(mirror, write, behind)
        if pickles and not self._cancelled:
            rendered = dict(zip(pickles, self._render_apart(list(pickles.values())), strict=True))
            self._each(mirror, lambda copy: self._publish(mirror, copy, rendered[copy]), list(pickles))
        if table in self._ending:
            self._each(mirror, lambda _: mirror.update_marker(f"{self._staging}/marker"), copies[-1:])

    def _each(self, mirror: Mirror, work: Callable[[_Copy], None], copies: list[_Copy]) -> None:
        """What goes wrong is put down to its copy. A store that has failed once is not waited for again."""

        def attempt(copy: _Copy) -> None:
            try:
                if mirror.fault:
                    copy.errors.setdefault(mirror, mirror.fault)
                elif not (self._cancelled or copy.lost):
                    work(copy)
            except Damaged:
                copy.lost = copy.step.table.node.kind != "task"  # which must not be repeated
                copy.errors[mirror] = "the task's result is missing or damaged"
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
        mirror.write(copy.step.index, copy.record, staged)
        if len(staged) > _MANY_FILES:
            self._notes.append(
                f"warning: sink {redact(mirror.sink.path)}: {copy.step.id} made {len(staged):,} files, "
                "which are slow to read. Use coarser partition_by= columns, or a larger rows_per_file="
            )

    def _place_at(self, location: str) -> Place:
        return Bucket(location, self._project.settings.access) if is_url(location) else Folder(location)
