"""The loop of a run that has steps to execute: dispatch, commit, and plan again if an artifact is lost."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from barca.errors import InfraError
from barca.planner.node_state import NodeState, State, Step
from barca.planner.plan import Plan
from barca.planner.planning import find_lost, make_plan, output_rows
from barca.runtime.backups import export_meanwhile
from barca.runtime.dispatch.dispatcher import Dispatcher
from barca.runtime.dispatch.fusion import Fusion
from barca.runtime.dispatch.pool import Pool
from barca.runtime.dispatch.resources import ResourceLimits
from barca.runtime.events import Observer
from barca.runtime.messages import Setup, Warm
from barca.runtime.progress_file import ProgressFile
from barca.runtime.project import Project
from barca.runtime.run import Workers
from barca.store.ledger.runs import Run
from barca.store.redactor import Redactor
from barca.system import timing

if TYPE_CHECKING:
    from barca.runtime.dispatch.capacity_client import CapacityClient
    from barca.runtime.sinks import Sinks
    from barca.runtime.uploads import Sync

COMMIT_SECONDS = 0.1
"""How long a finished step may go unrecorded, and so the most work that `kill -9` can cost."""
_EXPORT_SECONDS = 0.15
"""A larger batch would outlast the workers' tasks, and leave them idle."""
_MAX_PLANS = 20


class Driver:
    def __init__(
        self,
        project: Project,
        observer: Observer,
        workers: Workers,
        run: Run,
        sinks: "Sinks | None",
        sync: "Sync | None",
        capacity: "CapacityClient | None",
    ) -> None:
        self._capacity = capacity
        self._project, self._observer, self._workers, self._run = project, observer, workers, run
        self._sinks, self._sync = sinks, sync
        self._room = ResourceLimits(project.settings)
        self._planning = False
        self._interrupts = 0
        self._awaited: set[NodeState] = set()
        self._beacon = ProgressFile(project.settings, run)

    def drive(self, plan: Plan) -> Plan:
        with closing(self._beacon):
            return self._drive(plan)

    def _drive(self, plan: Plan) -> Plan:
        project, settings, progress = self._project, self._project.settings, plan.progress
        files = [project.graph.files[path] for path in {state.node.path for state in plan.states.values()}]
        packages = {package for file in files for package in file.packages}
        wanted = Warm(settings.root, settings.pool_size, settings.environ, sorted(packages))
        snapshot = project.snapshot
        project.cache.commit()
        progress.run = self._run.number
        self._beacon.show(plan, [])
        timing.mark("enter run")
        pristine = any(file.changes_environment for file in files)
        pool = (
            self._join() if settings.cluster else self._workers.pool(wanted, pristine, set(snapshot.modules))
        )
        umask = os.umask(0o077)
        os.umask(umask)
        store = settings if settings.remote else None
        pool.prepare(Setup(snapshot, settings.environ, umask, project.cache.digests, store))
        if self._capacity:
            pool.wake_on(self._capacity.server)
        timing.mark("get workers")
        most_at_once = 0
        with self._counting_interrupts(pool):
            for _ in range(_MAX_PLANS + len(plan.states)):  # each node may bring a loss to light
                lost = len(progress.lost)
                dispatcher = self._carry_out(plan, pool)
                packages |= dispatcher.libraries
                most_at_once = max(most_at_once, dispatcher.most_at_once)
                progress.reasons = plan.reasons | {
                    n: why for n, why in progress.reasons.items() if progress.has_run(n)
                }
                if dispatcher.cancelled or not (another := self._plan_again(plan, lost)):
                    break
                plan = another
            else:
                raise InfraError(
                    "results keep disappearing from .barca/ as they are written",
                    "Stop whatever deletes or changes them.",
                )
            timing.mark("steps")
            pool.finish()
            timing.mark("end workers")
        if dispatcher.cancelled:
            self._run.status = "cancelled"
        if settings.cluster:
            return plan
        workers = min(settings.pool_size, max(most_at_once, 2))
        ahead, url = (
            [] if pristine else sorted(packages),
            settings.remote.artifacts if settings.remote else "",
        )
        self._workers.expect(
            project, Warm(settings.root, workers, settings.environ, ahead, url), most_at_once
        )
        return plan

    def _join(self) -> Pool:
        from barca.runtime.cluster.head.pool import ClusterPool

        self._workers.release()
        pool = ClusterPool(self._project, self._observer)
        self._room = pool.nodes.room
        return pool

    def _plan_again(self, plan: Plan, lost_before: int) -> Plan | None:
        """None if every needed artifact is there. Ctrl-C strikes at once, since this may wait for a store."""
        self._planning = self._sync is not None
        try:
            if not (find_lost(plan, [*output_rows(plan), *plan.suspect_inputs]) or plan.outdated):
                return None
            plan = make_plan(plan.scope, self._project.cache, plan.progress)
        finally:
            self._planning = False
        if len(plan.progress.lost) > lost_before:
            self._observer.note("a cached result is missing or damaged, so it is computed again")
        return plan

    def _carry_out(self, plan: Plan, pool: Pool) -> Dispatcher:
        project, settings, observer = self._project, self._project.settings, self._observer
        ledger = project.cache.ledger
        fusion = Fusion(
            plan,
            ledger.locks,
            self._room,
            settings.dispatch_seconds,
            project.ask,
            self._note_wait,
            pool.distant,
        )
        redact = Redactor(project.snapshot, settings.environ, settings.access.options)
        dispatcher = Dispatcher(
            plan, fusion, pool, ledger, settings, observer, self._workers.exit_status, redact
        )
        fusion.before_task = partial(self._note_task, plan) if settings.served else None
        dispatcher.gate = self._capacity
        observer.planned(plan)
        claimed: list[Step] = []
        next_commit, going = time.monotonic() + COMMIT_SECONDS, True
        next_export = time.monotonic() + _EXPORT_SECONDS
        while going:
            if self._interrupts:
                dispatcher.cancel(at_once=self._interrupts > 1)
            going = dispatcher.advance(max(0, next_commit - time.monotonic()))
            if self._sinks and plan.awaited_sinks:
                going |= self._sinks.turn(plan, pool.wake, not going, self._interrupts)
            for step, record in plan.recorded:
                observer.recorded(step.node_state, record)
                claimed.append(step)
            plan.recorded.clear()
            if time.monotonic() >= next_commit:
                if going and not self._interrupts:
                    dispatcher.admit()  # so that no worker waits for the commit
                if ledger.has_uncommitted:
                    self._run.steps_executed = plan.progress.executed
                    project.cache.commit()
                fusion.release(claimed)  # only now can a waiting run see their records
                claimed.clear()
                if dispatcher.idle:  # a run that only waits holds nothing, so two never wait for each other
                    ledger.locks.release_claims()
                if ledger.changed and time.monotonic() >= next_export:
                    export_meanwhile(ledger, observer)
                    next_export = time.monotonic() + _EXPORT_SECONDS
                if self._sync:
                    self._sync.advance()
                observer.tick(dispatcher.running)
                self._beacon.show(plan, dispatcher.running)
                next_commit = time.monotonic() + COMMIT_SECONDS
        if self._capacity:
            self._capacity.admits((), None)  # so that no weight is held while uploads finish
        return dispatcher

    def _note_task(self, plan: Plan, state: NodeState) -> None:
        """On disk before it starts, so that a later attempt at this run knows of it."""
        if state.node.id not in self._run.tasks_begun:
            tally = plan.progress.tallies.get(state.node.id)
            ended = tally.successes + tally.failures if tally else 0
            left = sum(step.state not in (State.FAILED, State.BLOCKED) for step in state.steps.values())
            self._run.tasks_begun[state.node.id] = ended + left
            self._project.cache.commit()

    def _note_wait(self, step: Step) -> None:
        if step.node_state not in self._awaited:
            self._awaited.add(step.node_state)
            self._observer.note(f"waiting for {step.id}, which another run is computing")

    @contextmanager
    def _counting_interrupts(self, pool: Pool) -> Iterator[None]:
        """Ctrl-C must not strike in the middle of a commit, so the loop acts on it between turns."""

        def count(*_: object) -> None:
            if self._planning:
                raise KeyboardInterrupt
            self._interrupts += 1
            pool.wake()

        before = signal.signal(signal.SIGINT, count)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)
