"""The run queue. Runs start in the order in which they were accepted, and each one reaches an end.

A run is saved (`queue_store.py`) before anyone is told its id, and is removed by the write that stores its
outcome. So whatever stops the server, the next one finds the run and continues it
(`barca.runtime.attempts`).
"""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto

from msgspec import structs

from barca.commands.alerts import may_alert
from barca.commands.maintenance import CloseRun, SendAlerts
from barca.commands.report import Document
from barca.commands.run import RunCommand
from barca.daemon.rpc import Call
from barca.errors import BarcaError, Cancelled, EngineLost, InfraError, unexpected
from barca.runtime.attempts import RunAttempt
from barca.server.capacity import Capacity
from barca.server.event_stream import MAX_BYTES, EventStream, run_finished
from barca.server.http_errors import HttpError
from barca.server.queue_store import QueuedRun, QueueStore
from barca.server.runner_client import RunnerClient, follow
from barca.server.state_dir import has_server

MAX_QUEUED = 10_000
MAX_CRASHES = 3
"""A run that was running when its server or engine died this often may be what kills them."""
STOP_SECONDS = 8
"""How long a run that was told to stop has, before its process is ended."""
_RETRY_SECONDS = 1
_KEPT_STREAMS, _KEPT_STREAM_BYTES = 50, 16 << 20


class Stop(Enum):
    """Why the server stopped a run."""

    CANCEL = auto()
    TIMEOUT = auto()
    DRAIN = auto()


class QueueEntry:
    """A run that is queued or running. `progress` is its last `running` event."""

    def __init__(self, run: QueuedRun, events: EventStream) -> None:
        self.run, self.events, self.run_id = run, events, run.run_id
        self.call: Call | None = None
        self.stop: Stop | None = Stop.CANCEL if run.cancelled else None
        self.progress: Document | None = None
        self.started_at: float | None = None
        # The last attempt was killed, and this one has not yet passed the check for an interrupted task.
        self.follows_a_kill = False


Listener = Callable[[QueueEntry, Document], None]
"""Gets `run_started`, the events of `barca.commands.events`, and `run_finished` or `run_requeued`."""


class Queue:
    def __init__(
        self,
        store: QueueStore,
        runners: RunnerClient,
        folder: str,
        max_runs: int,
        capacity: Capacity | None,
        log: Callable[[str], None],
    ) -> None:
        self._store, self._runners, self._folder, self._log = store, runners, folder, log
        self.max_runs, self.capacity = max_runs, capacity
        self._listeners: list[Listener] = []
        self.pending: dict[str, QueueEntry] = {}
        self.running: dict[str, QueueEntry] = {}
        self.paused_at: float | None = None
        self.draining = False
        self._closing: dict[str, QueueEntry] = {}  # cancelled before they started
        self._ended: dict[str, EventStream] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def resume(self) -> None:
        """Load the runs that the last server left unfinished, and start them."""
        self.paused_at = self._store.get_value("paused_at")
        with suppress(InfraError):  # a full disk must not keep the server from starting
            self._store.set_value("max_runs", self.max_runs)
        for run in self._store.runs():
            if run.started:
                run.crashes, run.started = run.crashes + 1, False
                with suppress(InfraError):
                    self._store.save(run)
            self.pending[run.run_id] = QueueEntry(run, EventStream(self._folder))
        for entry in [entry for entry in self.pending.values() if entry.stop]:
            self.cancel(entry)
        self._start_runs()

    def subscribe(self, listener: Listener) -> None:
        self._listeners.append(listener)

    def refresh(self) -> None:
        """On a read-only server, reload the queue, which another server may be running."""
        if not self._store.read_only:
            return
        self.paused_at = self._store.get_value("paused_at")
        self.max_runs = self._store.get_value("max_runs") or self.max_runs
        entries = [QueueEntry(run, EventStream(self._folder)) for run in self._store.runs()]
        is_served = has_server(self._folder)
        self.running = {entry.run_id: entry for entry in entries if entry.run.started and is_served}
        self.pending = {entry.run_id: entry for entry in entries if entry.run_id not in self.running}

    def submit(
        self,
        command: RunCommand,
        nodes: list[str],
        *,
        agent: bool = False,
        timeout: tuple[float, str] = (0, ""),
        tick: tuple[str, str] | None = None,
        key: str = "",
    ) -> QueueEntry:
        """Save a run and queue it. `nodes` are the ids of its targets, and `key` is its idempotency key.

        `timeout` has the seconds and the name of their setting. `tick` has a schedule's id and the time.
        """
        if len(self.pending) >= MAX_QUEUED:
            raise HttpError(429, f"{MAX_QUEUED:,} runs are queued already", "Wait, or cancel some.")
        attempt = RunAttempt(run_id=os.urandom(6).hex(), number=0)
        if tick:
            attempt = structs.replace(
                attempt, triggered_by="schedule", schedule_id=tick[0], scheduled_at=tick[1]
            )
        run = QueuedRun(command=command, attempt=attempt, nodes=nodes, queued_at=time.time(), agent=agent)
        run.timeout, run.timeout_source = timeout
        self._store.save(run, key)
        entry = self.pending[run.run_id] = QueueEntry(run, EventStream(self._folder))
        self._start_runs()
        return entry

    def find(self, run_id: str) -> QueueEntry | None:
        return self.running.get(run_id) or self.pending.get(run_id) or self._closing.get(run_id)

    def events_of(self, run_id: str) -> EventStream | None:
        return entry.events if (entry := self.find(run_id)) else self._ended.get(run_id)

    def cancel(self, entry: QueueEntry) -> None:
        entry.run.cancelled = True
        try:
            self._store.save(entry.run)
        except InfraError as error:  # it may be this run that fills the disk
            self._log(f"warning: {error.message}")
        self.stop(entry, Stop.CANCEL)
        if self.pending.pop(entry.run_id, None):
            self._closing[entry.run_id] = entry
            self._spawn(entry)

    def stop(self, entry: QueueEntry, why: Stop) -> None:
        """Interrupt a running run, and end its runner if it has not stopped after `STOP_SECONDS`."""
        entry.stop = entry.stop if entry.stop is Stop.CANCEL else why
        if call := entry.call:
            call.cancel()
            asyncio.get_running_loop().call_later(STOP_SECONDS, call.hang_up)

    def pause(self, paused: bool) -> None:
        if paused != (self.paused_at is not None):
            self._store.set_value("paused_at", at := time.time() if paused else None)
            self.paused_at = at
            self._log(f"the run queue is {'paused' if paused else 'resumed'}")
            self._start_runs()

    async def wait_until_idle(self) -> None:
        """Wait until no run is running."""
        while self._tasks:
            await asyncio.wait(self._tasks)

    def end_streams(self) -> None:
        for entry in self.pending.values():
            entry.events.end(None)

    def _start_runs(self) -> None:
        while self.pending and len(self.running) < self.max_runs and not self.draining and not self.paused_at:
            run_id = next(iter(self.pending))
            entry = self.running[run_id] = self.pending.pop(run_id)
            self._spawn(entry)

    def _spawn(self, entry: QueueEntry) -> None:
        task = asyncio.create_task(self._run_to_end(entry))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _run_to_end(self, entry: QueueEntry) -> None:
        try:
            try:
                outcome: Document | None = await self._attempt_until_done(entry)
            except BarcaError as error:
                outcome = await self._after_error(entry, error)
            except Exception:
                outcome = await self._after_error(entry, unexpected())
            if outcome is None:
                self._requeue(entry)
            else:
                await self._send_alerts(entry, outcome)
                await self._finish(entry, outcome)
        except BarcaError as error:
            self._log(f"warning: run {entry.run_id} stays queued for the next start: {error.message}")
        finally:
            self.running.pop(entry.run_id, None)
            self._closing.pop(entry.run_id, None)
            self._start_runs()

    async def _attempt_until_done(self, entry: QueueEntry) -> Document:
        """Return the run's report, starting a new attempt each time that the engine is lost."""
        run = entry.run
        while run.crashes < MAX_CRASHES and not entry.stop:
            with suppress(EngineLost):
                return await self._attempt(entry)
            if not entry.stop:  # or it was this server that ended the runner
                run.crashes += 1
        if entry.stop:
            raise Cancelled
        raise InfraError(
            f"the server or its engine died {MAX_CRASHES} times during this run, so it is not tried again",
            "See whether the machine ran out of memory, and start the run again.",
        )

    async def _attempt(self, entry: QueueEntry) -> Document:
        run = entry.run
        attempt = structs.replace(run.attempt, number=run.attempt.number + 1)
        run.attempt, run.started = structs.replace(attempt, drained=False), True
        entry.follows_a_kill = attempt.number > 1 and not attempt.drained
        if not await self._retry_write(
            lambda: self._store.save(run), lambda: self.draining or bool(entry.stop)
        ):
            raise Cancelled
        entry.started_at = time.time()
        self._publish(entry, [{"type": "run_started", "run_id": entry.run_id}])
        command = structs.replace(
            run.command, attempt=attempt, shared_capacity=self.capacity and self.capacity.total
        )
        with await self._runners.start(command, run.agent, True) as call:
            entry.call, loop = call, asyncio.get_running_loop()
            if entry.stop:
                self.stop(entry, entry.stop)
            timer = loop.call_later(run.timeout, self.stop, entry, Stop.TIMEOUT) if run.timeout else None
            try:
                return await follow(call, lambda events: self._publish(entry, events))
            finally:
                entry.call = None
                if self.capacity:
                    self._admit(self.capacity.leave(entry.run_id))
                if timer:
                    timer.cancel()

    def _admit(self, run_ids: list[str]) -> None:
        """Tell these runs that their next step may start.

        One that has just died frees its weight as it leaves.
        """
        for call in filter(None, (self.running[run_id].call for run_id in run_ids)):
            with suppress(OSError):
                call.socket.send(b"+")

    async def _after_error(self, entry: QueueEntry, error: BarcaError) -> Document | None:
        """Record the failure in the ledger, and return the outcome, or None to requeue the run."""
        run, report, status = entry.run, error.report, None
        if isinstance(error, Cancelled):
            # A supervisor's signal may reach the engine as well as the server.
            if entry.stop is Stop.DRAIN or (self.draining and not entry.stop):
                if entry.started_at:
                    await self._record_end(
                        run, "interrupted", "the server stopped, and the run is queued again"
                    )
                return None
            status = "cancelled"
            if entry.stop is Stop.TIMEOUT:
                status, cause = "error", f"run timed out after {run.timeout:g}s ({run.timeout_source})"
                error = InfraError(cause, "Raise that limit, and run it again: finished assets are cached.")
        if report is None or status == "error":
            status = await self._record_end(run, status, error.message)
        outcome = report or {"run_id": entry.run_id}
        return outcome | {"status": status or outcome["status"], "envelope": error.envelope()}

    async def _record_end(self, run: QueuedRun, status: str | None, cause: str) -> str:
        try:
            return await self._runners.execute(_end_of(run, status, cause))
        except BarcaError as error:
            self._log(f"warning: the end of run {run.run_id} is not in the history: {error.message}")
            return status or "error"

    async def _send_alerts(self, entry: QueueEntry, outcome: Document) -> None:
        """Send them while the run is still saved, so that a server that is killed loses none."""
        if not may_alert(self._runners.environ, status := outcome["status"]):
            return
        command = SendAlerts(end=_end_of(entry.run, status, outcome.get("envelope", {}).get("error", "")))
        try:  # not with `execute`, where a hook that hangs would keep other commands waiting
            with await self._runners.start(command) as call:
                await follow(call, lambda events: self._publish(entry, events))
        except BarcaError as error:
            self._log(f"warning: the alerts of run {entry.run_id} were not sent: {error.message}")

    def _requeue(self, entry: QueueEntry) -> None:
        run = entry.run
        if run.started:
            run.attempt = structs.replace(run.attempt, drained=not entry.follows_a_kill)
        run.started = False
        self.pending = {entry.run_id: entry} | self.pending
        self._store.save(run)
        self._publish(entry, [{"type": "run_requeued", "run_id": entry.run_id}])

    async def _finish(self, entry: QueueEntry, outcome: Document) -> None:
        last = run_finished(entry.run_id, outcome)
        entry.events.end(last)
        ended = self._ended
        ended[entry.run_id] = entry.events
        while (
            len(ended) > _KEPT_STREAMS
            or sum(stream.memory_bytes for stream in ended.values()) > _KEPT_STREAM_BYTES
            or sum(stream.size for stream in ended.values()) > MAX_BYTES
        ):
            del ended[next(iter(ended))]
        self._notify(entry, last)
        if not await self._retry_write(
            lambda: self._store.finish(entry.run_id, outcome), lambda: self.draining
        ):
            self._log(
                f"warning: the end of run {entry.run_id} could not be saved, so the next start resumes it"
            )

    async def _retry_write(self, write: Callable[[], None], give_up: Callable[[], bool]) -> bool:
        """Repeat a failing write until it works or `give_up` says so, and return whether it worked.

        So a full disk blocks the queue. Otherwise runs would end here, and the next server start them
        again.
        """
        warned = False
        while True:
            try:
                write()
                return True
            except InfraError as error:
                if not warned:
                    self._log(f"warning: the queue waits: {error.message}. {error.remediation}")
                warned = True
            if give_up():
                return False
            await asyncio.sleep(_RETRY_SECONDS)

    def _publish(self, entry: QueueEntry, events: list[Document]) -> None:
        changed = []
        for event in events:
            if event["type"] == "weight" and self.capacity:
                self._admit(self.capacity.update(entry.run_id, event, time.monotonic()))
                continue
            if event["type"] == "running":
                if event == entry.progress:
                    continue
                entry.progress, entry.follows_a_kill = event, False
            changed.append(event)
            self._notify(entry, event)
        if changed:
            entry.events.add(changed)

    def _notify(self, entry: QueueEntry, event: Document) -> None:
        for listener in self._listeners:
            try:
                listener(entry, event)
            except Exception:  # a fault in a listener must not fail the run
                self._log(f"warning: {unexpected().message}")


def _end_of(run: QueuedRun, status: str | None, cause: str) -> CloseRun:
    request, files = run.command.request, run.command.files
    return CloseRun(
        attempt=run.attempt, request=request, files=files, job=run.job, error=cause, status=status
    )
