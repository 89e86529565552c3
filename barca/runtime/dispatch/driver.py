"""The loop of a run that has steps to execute: dispatch, commit, and plan again if an artifact is lost."""

import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from msgspec import structs

from barca.errors import InfraError
from barca.planner.node_state import State, Step, step_id
from barca.planner.plan import Plan
from barca.planner.planning import find_lost, make_plan, output_rows
from barca.runtime.dispatch.dispatcher import Dispatcher
from barca.runtime.dispatch.effects import CapacityClient, Effects
from barca.runtime.dispatch.events import Cancel, Replanned, Start
from barca.runtime.dispatch.pool import Pool
from barca.runtime.dispatch.timeouts import EXIT_HANDLER_SECONDS
from barca.runtime.events import Observer
from barca.runtime.messages import Setup, Warm
from barca.runtime.progress_file import LISTED_STEPS, ProgressFile
from barca.runtime.project import Project
from barca.runtime.run import Workers
from barca.store.backups.automatic import export_meanwhile
from barca.store.ledger.runs import Run
from barca.store.redactor import Redactor
from barca.system import log, permissions, timing
from barca.system.limits import gpus
from barca.text.terminal import single_line

if TYPE_CHECKING:
    from barca.store.remote.uploads import RunUploads
    from barca.store.sinks.updater import Sinks

COMMIT_SECONDS = 0.1
"""How long a finished step may go unrecorded, and so the most work that `kill -9` can cost."""
_EXPORT_SECONDS = 0.15
"""A larger batch would outlast the workers' tasks, and leave them idle."""
_REDRAW_SECONDS = 0.5
"""How often steps' progress bars are passed on. A server keeps each update until the run ends."""
_MAX_PLANS = 20
_HEARTBEAT_SECONDS, _HEARTBEAT_SHARE = 1, 0.05
"""A run with nothing to record still commits after this long, or this share of its age if that is more.

So the ledger knows about when a killed run stopped, and what it was running.
"""


class Driver:
    def __init__(
        self,
        project: Project,
        observer: Observer,
        workers: Workers,
        run: Run,
        sinks: "Sinks | None",
        sync: "RunUploads | None",
        capacity: CapacityClient | None,
    ) -> None:
        self._project, self._observer, self._workers, self._run = project, observer, workers, run
        self._sinks, self._sync, self._capacity = sinks, sync, capacity
        self._progress_file = ProgressFile(project.settings, run)
        self._planning = False
        self._interrupts = 0

    def drive(self, plan: Plan) -> Plan:
        """Execute the plan, and return the last plan that the run made, which holds the results."""
        with closing(self._progress_file):
            return self._drive(plan)

    def _drive(self, plan: Plan) -> Plan:
        project, settings = self._project, self._project.settings
        files = [project.graph.files[path] for path in {state.node.path for state in plan.states.values()}]
        packages = {package for file in files for package in file.packages}
        snapshot = project.snapshot
        pristine = project.graph.modules.hides_a_library() or any(file.changes_environment for file in files)
        project.cache.commit()
        plan.progress.run = self._run.number
        self._progress_file.show(plan, [], {})
        timing.mark("enter run")

        pool = self._get_pool(sorted(packages), pristine)
        store = settings if settings.remote else None
        redact = Redactor(snapshot, settings.environ, settings.access.options)
        setup = Setup(snapshot, settings.environ, permissions.umask(), project.cache.digests, store)
        setup.capacity = 0 if settings.cluster else settings.capacity
        limits = pool.start(setup, settings, redact)
        if not settings.cluster and any(
            "GPU" in dict(s.node.needs) for s in plan.states.values() if s.node.needs
        ):
            names = gpus(settings.environ)  # one alone needs no handing out, which costs a worker per task
            limits = structs.replace(limits, gpus=names if len(names) > 1 else [])
        log.debug("the pool takes %d tasks, with a total weight of %d", limits.pool_size, limits.capacity)
        dispatcher = Dispatcher(plan, settings, limits, self._capacity.total if self._capacity else 0)
        before_start = partial(self._record_task_start, dispatcher)
        effects = Effects(dispatcher, pool, project, self._observer, redact, self._capacity, before_start)
        timing.mark("get workers")

        with self._counting_interrupts(pool):
            self._execute_plans(dispatcher, effects, pool, redact)
            timing.mark("steps")
            pool.finish()  # the engine ends the workers afterwards
            deadline = time.monotonic() + EXIT_HANDLER_SECONDS
            while pool.is_finishing() and time.monotonic() < deadline:
                effects.poll(0.1)
            timing.mark("end workers")
        if dispatcher.cancelled:
            self._run.status = "cancelled"
        if not settings.cluster:
            self._expect_next_run([] if pristine else packages | effects.libraries, dispatcher.most_at_once)
        return dispatcher.plan

    def _get_pool(self, packages: list[str], pristine: bool) -> Pool:
        settings = self._project.settings
        if not settings.cluster:
            wanted = Warm(settings.root, settings.pool_size, settings.environ, packages)
            return self._workers.pool(wanted, pristine)
        from barca.runtime.cluster.head.pool import ClusterPool

        self._workers.release()
        return ClusterPool(self._project, self._observer)

    def _expect_next_run(self, packages: Iterable[str], at_once: int) -> None:
        """Tell the engine how to warm the next run's workers, going by what this run used."""
        settings = self._project.settings
        workers = min(settings.pool_size, max(at_once, 2))
        store = settings.remote.artifacts if settings.remote else ""
        warm = Warm(settings.root, workers, settings.environ, sorted(packages), store)
        self._workers.expect(self._project, warm, at_once)

    def _execute_plans(self, dispatcher: Dispatcher, effects: Effects, pool: Pool, redact: Redactor) -> None:
        """Execute the dispatcher's plan, and then a new one for as long as results turn out to be lost."""
        progress = dispatcher.plan.progress
        for _ in range(_MAX_PLANS + len(dispatcher.plan.states)):  # each node may reveal a loss
            plan, lost = dispatcher.plan, len(progress.lost)
            self._execute(dispatcher, effects, pool, redact)
            earlier = {node: why for node, why in progress.reasons.items() if progress.has_run(node)}
            progress.reasons = plan.reasons | earlier
            if dispatcher.cancelled or not (another := self._plan_again(plan, lost)):
                return
            log.debug("planned again, with %d results lost", len(progress.lost))
            effects.handle(Replanned(another, at=time.monotonic()))
        raise InfraError(
            "results keep disappearing from .barca/ as they are written",
            "Stop whatever deletes or changes them.",
        )

    def _plan_again(self, plan: Plan, lost_before: int) -> Plan | None:
        """Return a new plan, or None if every needed artifact is there."""
        self._planning = self._sync is not None  # it may wait for the store, so Ctrl-C raises at once
        try:
            if not (find_lost(plan, [*output_rows(plan), *plan.suspect_inputs]) or plan.outdated):
                return None
            plan = make_plan(plan.scope, self._project.cache, plan.progress)
        finally:
            self._planning = False
        if len(plan.progress.lost) > lost_before:
            self._observer.note("a cached result is missing or damaged, so it is computed again")
        return plan

    def _execute(self, dispatcher: Dispatcher, effects: Effects, pool: Pool, redact: Redactor) -> None:
        """Run the event loop until the dispatcher's plan and its sinks are done."""
        project, observer, plan = self._project, self._observer, dispatcher.plan
        ledger, attempt = project.cache.ledger, self._run.run_attempts[-1]
        observer.planned(plan)
        claimed: list[Step] = []
        next_commit, going = time.monotonic() + COMMIT_SECONDS, True
        next_export = time.monotonic() + _EXPORT_SECONDS
        bars: dict[str, str] = {}
        next_redraw = 0.0
        while going:
            if self._interrupts:
                self._note_running(dispatcher)
                effects.handle(Cancel(at_once=self._interrupts > 1, at=time.monotonic()))
            if wait := effects.tick():
                effects.poll(max(0, min(wait.until, next_commit) - time.monotonic()), wait.busy)
            going = wait is not None
            if self._sinks and plan.awaited_sinks:
                going |= self._sinks.turn(plan, pool.poller.wake, not going, self._interrupts)
            for step, record in plan.recorded:
                observer.recorded(step.node_state, record)
                attempt.steps.pop(step_id(record.node, record.key), None)
                claimed.append(step)
            plan.recorded.clear()
            if time.monotonic() >= next_commit:
                if going and not self._interrupts:
                    effects.tick()  # so that no worker waits for the commit
                self._note_running(dispatcher)
                now = time.time()
                heartbeat = max(_HEARTBEAT_SECONDS, _HEARTBEAT_SHARE * (now - attempt.started))
                if ledger.has_uncommitted or now > attempt.until + heartbeat:
                    self._run.steps_executed, attempt.until = plan.progress.executed, now
                    project.cache.commit()
                effects.release(claimed)  # only now can a waiting run see their records
                claimed.clear()
                if dispatcher.idle:  # a run that only waits holds nothing, so two never wait for each other
                    ledger.locks.release_claims()
                if ledger.changed and time.monotonic() >= next_export:
                    export_meanwhile(ledger, observer.note)
                    next_export = time.monotonic() + _EXPORT_SECONDS
                if self._sync:
                    self._sync.advance()
                redrawn = dispatcher.redrawn
                if redrawn.keys() != bars.keys() or time.monotonic() >= next_redraw:
                    bars = {step: single_line(redact.unfinished(line)) for step, line in redrawn.items()}
                    next_redraw = time.monotonic() + _REDRAW_SECONDS
                observer.redrawn(bars)
                observer.tick(dispatcher.running)
                self._progress_file.show(plan, dispatcher.running, bars)
                next_commit = time.monotonic() + COMMIT_SECONDS

    def _note_running(self, dispatcher: Dispatcher) -> None:
        """Keep the running steps in the run's entry. Those that a cancellation stops stay there."""
        if not dispatcher.cancelled:
            attempt, now = self._run.run_attempts[-1], time.time()
            attempt.steps = {step: attempt.steps.get(step, now) for step in dispatcher.running[:LISTED_STEPS]}

    def _record_task_start(self, dispatcher: Dispatcher, start: Start) -> None:
        """Commit that a server's run is starting a @task, so that a later attempt at the run knows."""
        plan, state = dispatcher.plan, start.node_state
        is_served_task = self._project.settings.served and state.node.kind == "task"
        if is_served_task and state.node.id not in self._run.tasks_begun:
            tally = plan.progress.tallies.get(state.node.id)
            ended = tally.successes + tally.failures if tally else 0
            left = sum(step.state not in (State.FAILED, State.BLOCKED) for step in state.steps.values())
            self._run.tasks_begun[state.node.id] = ended + left
            self._project.cache.commit()

    @contextmanager
    def _counting_interrupts(self, pool: Pool) -> Iterator[None]:
        """Count Ctrl-C for the loop to act on, since it must not raise in the middle of a commit."""

        def count(*_: object) -> None:
            if self._planning:
                raise KeyboardInterrupt
            self._interrupts += 1
            pool.poller.wake()

        before = signal.signal(signal.SIGINT, count)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)
