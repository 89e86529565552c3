"""The run queue: runs start in the order they were accepted, and each reaches an end.

A run is in the book before anyone hears its id, and leaves it in the write that stores its outcome.
So whatever stops the server, the next one finds the run and carries it on (`runtime/tickets.py`).
"""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto

from msgspec import structs

from barca.commands.maintenance import CloseRun
from barca.commands.reports.wording import Document
from barca.commands.run import RunCommand
from barca.daemon.rpc import Call
from barca.errors import BarcaError, Cancelled, EngineLost, InfraError, unexpected
from barca.runtime.attempts import RunAttempt
from barca.server.capacity import Capacity
from barca.server.event_stream import MAX_BYTES, EventStream, run_finished
from barca.server.queue_store import QueuedRun, QueueStore
from barca.server.refusals import Refusal
from barca.server.runner_client import RunnerClient, follow

MAX_QUEUED = 10_000
MAX_CRASHES = 3
"""A run that was going when its server or engine died this often may be what kills them."""
STOP_SECONDS = 8
"""How long a run that was told to stop has, before its process is ended."""
_RETRY_SECONDS = 1
_KEPT_FEEDS, _KEPT_FEED_BYTES = 50, 16 << 20


class Stop(Enum):
    CANCEL = auto()
    TIMEOUT = auto()
    DRAIN = auto()


class Entry:
    """A run that is queued or going. `progress` is its last `running` event."""

    def __init__(self, order: QueuedRun, feed: EventStream) -> None:
        self.order, self.feed, self.run_id = order, feed, order.run_id
        self.call: Call | None = None
        self.stop: Stop | None = Stop.CANCEL if order.cancelled else None
        self.progress: Document | None = None
        self.started_at: float | None = None
        self.may_hide_a_cut_task = False  # it follows a kill, and has not been seen to get past that


Listener = Callable[[Entry, Document], None]
"""It hears `run_started`, the events of `runtime/narrating.py`, and `run_finished` or `run_requeued`."""


class Queue:
    def __init__(
        self, book: QueueStore, asker: RunnerClient, folder: str, max_runs: int, say: Callable[[str], None]
    ) -> None:
        self._book, self._asker, self._folder, self._say = book, asker, folder, say
        self.max_runs = max_runs
        self.capacity: Capacity | None = None
        self.listeners: list[Listener] = []
        self.pending: dict[str, Entry] = {}
        self.running: dict[str, Entry] = {}
        self.paused_at: float | None = None
        self.draining = False
        self._closing: dict[str, Entry] = {}  # cancelled before they started
        self._ended: dict[str, EventStream] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def resume(self) -> None:
        """Take up what the last server left."""
        self.paused_at = self._book.fact("paused_at")
        for order in self._book.orders():
            order.crashes += order.started
            order.started = False
            self.pending[order.run_id] = Entry(order, EventStream(self._folder))
        for entry in [entry for entry in self.pending.values() if entry.stop]:
            self.cancel(entry)
        self._advance()

    def observe(self) -> None:
        """Show what another server's book holds now, and start nothing."""
        self.paused_at = self._book.fact("paused_at")
        entries = [Entry(order, EventStream(self._folder)) for order in self._book.orders()]
        self.pending = {entry.run_id: entry for entry in entries if not entry.order.started}
        self.running = {entry.run_id: entry for entry in entries if entry.order.started}

    def submit(
        self,
        update: RunCommand,
        nodes: list[str],
        *,
        agent: bool = False,
        timeout: tuple[float, str] = (0, ""),
        tick: tuple[str, str] | None = None,
        key: str = "",
    ) -> Entry:
        """`timeout` has its seconds and its setting's name, and `tick` the schedule's id and the time."""
        if len(self.pending) >= MAX_QUEUED:
            raise Refusal(429, f"{MAX_QUEUED:,} runs are queued already", "Wait, or cancel some.")
        ticket = RunAttempt(run_id=os.urandom(6).hex(), attempt=0)
        if tick:
            ticket = structs.replace(
                ticket, triggered_by="schedule", schedule_id=tick[0], scheduled_at=tick[1]
            )
        order = QueuedRun(update=update, ticket=ticket, nodes=nodes, queued_at=time.time(), agent=agent)
        order.timeout, order.timeout_source = timeout
        self._book.save(order, key)
        entry = self.pending[order.run_id] = Entry(order, EventStream(self._folder))
        self._advance()
        return entry

    def find(self, run_id: str) -> Entry | None:
        return self.running.get(run_id) or self.pending.get(run_id) or self._closing.get(run_id)

    def feed(self, run_id: str) -> EventStream | None:
        return entry.feed if (entry := self.find(run_id)) else self._ended.get(run_id)

    def cancel(self, entry: Entry) -> None:
        entry.order.cancelled = True
        try:
            self._book.save(entry.order)
        except InfraError as error:  # it may be this run that fills the disk
            self._say(f"warning: {error.message}")
        self.stop(entry, Stop.CANCEL)
        if self.pending.pop(entry.run_id, None):
            self._closing[entry.run_id] = entry
            self._spawn(entry)

    def stop(self, entry: Entry, why: Stop) -> None:
        entry.stop = entry.stop if entry.stop is Stop.CANCEL else why
        if call := entry.call:
            call.cancel()
            asyncio.get_running_loop().call_later(STOP_SECONDS, call.hang_up)

    def pause(self, paused: bool) -> None:
        if paused != (self.paused_at is not None):
            self._book.remember("paused_at", at := time.time() if paused else None)
            self.paused_at = at
            self._say(f"the run queue is {'paused' if paused else 'resumed'}")
            self._advance()

    async def settle(self) -> None:
        """Until no run is going."""
        while self._tasks:
            await asyncio.wait(self._tasks)

    def end_feeds(self) -> None:
        for entry in self.pending.values():
            entry.feed.end(None)

    def _advance(self) -> None:
        while self.pending and len(self.running) < self.max_runs and not self.draining and not self.paused_at:
            run_id = next(iter(self.pending))
            entry = self.running[run_id] = self.pending.pop(run_id)
            self._spawn(entry)

    def _spawn(self, entry: Entry) -> None:
        task = asyncio.create_task(self._see_through(entry))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _see_through(self, entry: Entry) -> None:
        try:
            try:
                outcome: Document | None = await self._attempts(entry)
            except BarcaError as error:
                outcome = await self._after_error(entry, error)
            except Exception:
                outcome = await self._after_error(entry, unexpected())
            if outcome is None:
                self._put_back(entry)
            else:
                await self._finish(entry, outcome)
        except BarcaError as error:
            self._say(f"warning: run {entry.run_id} stays queued for the next start: {error.message}")
        finally:
            self.running.pop(entry.run_id, None)
            self._closing.pop(entry.run_id, None)
            self._advance()

    async def _attempts(self, entry: Entry) -> Document:
        order = entry.order
        while order.crashes < MAX_CRASHES and not entry.stop:
            with suppress(EngineLost):
                return await self._attempt(entry)
            if not entry.stop:  # or it was this server that ended the runner
                order.crashes += 1
        if entry.stop:
            raise Cancelled
        raise InfraError(
            f"the server or its engine died {MAX_CRASHES} times during this run, so it is not tried again",
            "See whether the machine ran out of memory, and start the run again.",
        )

    async def _attempt(self, entry: Entry) -> Document:
        order = entry.order
        ticket = structs.replace(order.ticket, attempt=order.ticket.attempt + 1)
        order.ticket, order.started = structs.replace(ticket, drained=False), True
        entry.may_hide_a_cut_task = ticket.attempt > 1 and not ticket.drained
        if not await self._insist(lambda: self._book.save(order), lambda: self.draining or bool(entry.stop)):
            raise Cancelled
        entry.started_at = time.time()
        self._tell(entry, [{"type": "run_started", "run_id": entry.run_id}])
        update = structs.replace(
            order.update, attempt=ticket, shared_capacity=self.capacity and self.capacity.total
        )
        with await self._asker.start(update, order.agent, True) as call:
            entry.call, loop = call, asyncio.get_running_loop()
            if entry.stop:
                self.stop(entry, entry.stop)
            timer = loop.call_later(order.timeout, self.stop, entry, Stop.TIMEOUT) if order.timeout else None
            try:
                return await follow(call, lambda events: self._tell(entry, events))
            finally:
                entry.call = None
                if self.capacity:
                    self._admit(self.capacity.leave(entry.run_id))
                if timer:
                    timer.cancel()

    def _admit(self, run_ids: list[str]) -> None:
        """One that has died meanwhile is about to leave, which frees its weight."""
        for call in filter(None, (self.running[run_id].call for run_id in run_ids)):
            with suppress(OSError):
                call.socket.send(b"+")

    async def _after_error(self, entry: Entry, error: BarcaError) -> Document | None:
        """The run's outcome, once the ledger has it too. None if the run is for the next server."""
        order, report, status = entry.order, error.report, None
        if isinstance(error, Cancelled):
            # A supervisor's signal may reach the engine as well as the server.
            if entry.stop is Stop.DRAIN or (self.draining and not entry.stop):
                if entry.started_at:
                    await self._close(order, "interrupted", "the server stopped, and the run is queued again")
                return None
            status = "cancelled"
            if entry.stop is Stop.TIMEOUT:
                status, cause = "error", f"run timed out after {order.timeout:g}s ({order.timeout_source})"
                error = InfraError(cause, "Raise that limit, and run it again: finished steps are cached.")
        if report is None or status == "error":
            status = await self._close(order, status, error.message)
        outcome = report or {"run_id": entry.run_id}
        return outcome | {"status": status or outcome["status"], "envelope": error.envelope()}

    async def _close(self, order: QueuedRun, status: str | None, cause: str) -> str:
        question = CloseRun(ticket=order.ticket, request=order.update.request, error=cause, status=status)
        try:
            return str((await self._asker.execute(question))["status"])
        except BarcaError as error:
            self._say(f"warning: the end of run {order.run_id} is not in the history: {error.message}")
            return status or "error"

    def _put_back(self, entry: Entry) -> None:
        order = entry.order
        if order.started:
            order.ticket = structs.replace(order.ticket, drained=not entry.may_hide_a_cut_task)
        order.started = False
        self.pending = {entry.run_id: entry} | self.pending
        self._book.save(order)
        self._tell(entry, [{"type": "run_requeued", "run_id": entry.run_id}])

    async def _finish(self, entry: Entry, outcome: Document) -> None:
        last = run_finished(entry.run_id, outcome)
        entry.feed.end(last)
        ended = self._ended
        ended[entry.run_id] = entry.feed
        while (
            len(ended) > _KEPT_FEEDS
            or sum(feed.weight for feed in ended.values()) > _KEPT_FEED_BYTES
            or sum(feed.size for feed in ended.values()) > MAX_BYTES
        ):
            del ended[next(iter(ended))]
        self._notify(entry, last)
        if not await self._insist(
            lambda: self._book.close_order(entry.run_id, outcome), lambda: self.draining
        ):
            self._say(f"warning: the end of run {entry.run_id} is not in the queue, so the next start has it")

    async def _insist(self, write: Callable[[], None], give_up: Callable[[], bool]) -> bool:
        """A full disk holds the queue up. Going on would end runs that the next server then starts."""
        said = False
        while True:
            try:
                write()
                return True
            except InfraError as error:
                if not said:
                    self._say(f"warning: the queue waits: {error.message}. {error.remediation}")
                said = True
            if give_up():
                return False
            await asyncio.sleep(_RETRY_SECONDS)

    def _tell(self, entry: Entry, events: list[Document]) -> None:
        news = []
        for event in events:
            if event["type"] == "weight" and self.capacity:
                self._admit(self.capacity.hear(entry.run_id, event, time.monotonic()))
                continue
            if event["type"] == "running":
                if event == entry.progress:
                    continue
                entry.progress, entry.may_hide_a_cut_task = event, False
            news.append(event)
            self._notify(entry, event)
        if news:
            entry.feed.add(news)

    def _notify(self, entry: Entry, event: Document) -> None:
        for listener in self.listeners:
            try:
                listener(entry, event)
            except Exception:  # a fault in a listener must not cost the run
                self._say(f"warning: {unexpected().message}")
