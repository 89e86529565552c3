"""The dispatcher's I/O: passing it events, and carrying out the instructions that it returns."""

import os
import select
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Protocol

from barca.planner.node_state import NodeState, Step
from barca.planner.planning import find_lost
from barca.runtime import messages
from barca.runtime.dispatch import events as ev
from barca.runtime.dispatch.batching import group_steps
from barca.runtime.dispatch.dispatcher import Dispatcher
from barca.runtime.dispatch.pool import Pool
from barca.runtime.events import Observer
from barca.runtime.project import Project
from barca.store.ledger.locks import claims_offset
from barca.store.redactor import Redactor
from barca.system import log


class Caller(Protocol):
    """The RPC by which the server started this run."""

    socket: socket.socket

    def send(self, events: list[dict[str, Any]]) -> None: ...


class CapacityClient:
    """A run's connection to the capacity that all the runs of a server share: see `server/capacity.py`."""

    def __init__(self, server: Caller, total: int) -> None:
        self.socket, self._send, self.total = server.socket, server.send, total
        self._awaits_grant = False

    def report(self, report: ev.ReportCapacity) -> None:
        event: dict[str, object] = {"type": "weight", "change": report.change}
        if report.wanted:
            event |= {"wanted": report.wanted, "step": report.step}
            self._awaits_grant = True
        self._send([event])

    def take_grant(self) -> bool:
        """Return whether the server has just granted the wanted weight, which it does with one byte."""
        if self._awaits_grant and select.select([self.socket], [], [], 0)[0]:
            with suppress(OSError):  # a dead server grants nothing more, and the engine ends its runs
                self._awaits_grant = not self.socket.recv(1)
            return not self._awaits_grant
        return False


class Effects:
    def __init__(
        self,
        dispatcher: Dispatcher,
        pool: Pool,
        project: Project,
        observer: Observer,
        redact: Redactor,
        capacity: CapacityClient | None,
        before_start: Callable[[ev.Start], None],
    ) -> None:
        self._dispatcher, self._pool, self._project, self._observer = dispatcher, pool, project, observer
        self._ledger, self._redact = project.cache.ledger, redact
        self._capacity, self._before_start = capacity, before_start
        self._first_locks: dict[NodeState, int] = {}
        self._wait: ev.Wait | None = None
        states = dispatcher.plan.states.values()
        self._with_index = [s for s in reversed(states) if s.results and s.node.dimensions]
        self.libraries: set[str] = set()  # the table libraries that steps used
        if capacity:
            pool.poller.watch(capacity.socket, lambda: None)

    def tick(self) -> ev.Wait | None:
        """Start all that can start. Returns how long to wait for events, or None if the plan is done."""
        if self._capacity and self._capacity.take_grant():
            self.handle(ev.CapacityGranted(at=time.monotonic()))
        self.handle(ev.Tick(at=time.monotonic()))
        return self._wait

    def poll(self, timeout: float, busy: bool = False) -> None:
        """Wait for the pool's events, and handle them. Partition indexes are read instead of waiting."""
        events = self._pool.events
        if timeout and self._with_index and not events:
            timeout, state = 0, self._with_index.pop()
            if not state.opened and self._dispatcher.plan.expander.keeps_index(state):
                self._project.cache.read_index_ahead(state.node.id)
        try:
            self._pool.poll(0 if events else timeout, busy)
        finally:  # if the pool fails, the steps that ended before that are still recorded
            while events:
                if self._take_in(event := events.popleft()):
                    self.handle(event)

    def handle(self, event: ev.Event | None) -> None:
        """Give the dispatcher an event, and then the answer to each request that it makes."""
        while event:
            instructions, event = self._dispatcher.handle(event), None
            for instruction in instructions:
                event = self._carry_out(instruction) or event

    def release(self, steps: Iterable[Step]) -> None:
        self._ledger.locks.release(*[self._lock_of(step) for step in steps if step.node_state.reusable])

    def _take_in(self, event: ev.Event) -> bool:
        """Store an event's file accesses and secrets, and redact it. False if it needs nothing more."""
        if not isinstance(event, ev.Reported):
            if isinstance(event, ev.TaskEnded) and event.cause:
                event.error = self._redact(event.error)
                log.debug("Ray task %d ended with an error: %s", event.task, event.cause.value)
        elif isinstance(report := event.report, messages.Result):
            self._store_accesses(report)
            for outcome in report.outcomes:
                if outcome.failure:
                    outcome.failure = self._redact.failure(outcome.failure)
                elif outcome.not_ready:
                    outcome.not_ready = self._redact(outcome.not_ready).partition("\n")[0]
        elif isinstance(report, messages.NestedReads):
            self._store_accesses(report.accesses)
        elif isinstance(report, messages.Secrets):
            self._redact.add(map(os.fsdecode, report.values))
            self._pool.send(event.worker, None)
            return False
        return True

    def _store_accesses(self, result: messages.Result) -> None:
        if result.reads or result.digests or result.libraries or result.writes:
            self._ledger.written_files.note(result.writes, result.reads.values())
            self._ledger.new_reads |= result.reads
            self._ledger.new_digests |= result.digests
            self.libraries.update(result.libraries)
        if result.wrote_files:
            self._project.cache.changes.forget()

    def _carry_out(self, instruction: ev.Instruction) -> ev.Event | None:
        """Carry out an instruction, and return the answer if it is a request."""
        pool, plan = self._pool, self._dispatcher.plan
        match instruction:
            case ev.Wait():
                self._wait = instruction
            case ev.Done():
                self._wait = None
            case ev.Claim(steps):
                by_lock = {self._lock_of(step): step for step in steps if step.node_state.reusable}
                refused = map(by_lock.__getitem__, self._ledger.locks.take_each(by_lock))
                return ev.Claimed(frozenset(refused), at=time.monotonic())
            case ev.Start():
                self._before_start(instruction)
                log.debug("starting task %d, with %d jobs", instruction.task, len(instruction.chunk.jobs))
                pool.submit(instruction)
            case ev.Log(step, stream, lines, show):
                self._ledger.log.add(step, stream, lines)
                if show:
                    self._observer.printed(step, stream, lines)
            case ev.Release(steps):
                self.release(steps)
            case ev.Sync(worker, until):
                pool.sync(worker, until)
            case ev.Reply(worker, message):
                pool.send(worker, message)
            case ev.Interrupt(worker):
                log.debug("interrupting worker %d", worker)
                pool.interrupt(worker)
            case ev.Kill(worker):
                log.debug("killing worker %d", worker)
                pool.kill(worker)
            case ev.Withdraw(task):
                pool.withdraw(task)
            case ev.GetExitStatus(worker):
                return ev.ExitStatus(worker, pool.exit_status(worker), at=time.monotonic())
            case ev.GroupKeys(steps):
                return ev.KeysGrouped(group_steps(plan, steps, self._project.ask), at=time.monotonic())
            case ev.CheckInputs(rows, damaged):
                log.debug("an input is missing or damaged: %s", damaged)
                find_lost(plan, rows, damaged)
            case ev.ReportCapacity() if self._capacity:
                self._capacity.report(instruction)
            case ev.Note(text):
                self._observer.note(text)
        return None

    def _lock_of(self, step: Step) -> int:
        state = step.node_state
        if state not in self._first_locks:
            identity = state.definition if state.node.dimensions else step.run_hash
            self._first_locks[state] = claims_offset(state.node.id, identity)
        return self._first_locks[state] + step.row
