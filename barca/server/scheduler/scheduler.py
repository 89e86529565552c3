"""The scheduler: it gives the timetable the time and the facts, and queues the ticks that come out.

Just before a tick it has a runner read the source and the ledger, so it never fires a node that is
no longer scheduled, or one that a shell is running. A tick is in the durable queue before the
timetable is saved: after a crash between the two, the next server finds it in flight.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from datetime import datetime
from typing import TYPE_CHECKING

import msgspec
from msgspec import structs

from barca.commands.reports.wording import Document
from barca.commands.run import RunCommand
from barca.commands.schedules import LoadError, Survey, Surveyed
from barca.commands.timetable import Fire, Job, ScheduleStatus, Skip, Timetable
from barca.errors import BarcaError, NotFound, UsageError, join_truncated, unexpected
from barca.planner.declarations.cron import next_fire
from barca.planner.scope import Request
from barca.server.queue import Entry, Queue
from barca.server.runner_client import RunnerClient
from barca.settings.config import Settings
from barca.store.ledger.database import translate_errors
from barca.store.schedules import ScheduleFile
from barca.text.formats import count, zulu

if TYPE_CHECKING:
    from barca.server.service import Options

RECHECK_SECONDS = 5
"""How often it looks for a repair while something is wrong, and at the clock, which may have been set."""
_ERROR_LENGTH = 1000
_SKIPPED = {
    "paused": "it is paused",
    "not_loaded": "its node is broken, or no longer scheduled",
    "in_flight": "run {run} of the same node is in flight",
    "failing": "it is failing, until its code or inputs change or it is run by hand",
}


class Scheduler:
    """`entries()` is its state for routes, the UI and metrics. It has one also when it fires nothing."""

    def __init__(
        self,
        settings: Settings,
        options: "Options",
        asker: RunnerClient,
        queue: Queue,
        say: Callable[[str], None],
    ) -> None:
        self._options, self._asker, self._queue, self._say = options, asker, queue, say
        self._file = ScheduleFile(settings)
        self.timetable = Timetable(options.zone, {})
        self.load_errors: list[LoadError] = []
        self._wakened = asyncio.Event()
        self._held = ExitStack()
        self._outdated = False
        self._said: dict[str, Skip] = {}
        queue.listeners.append(self._hear)

    @property
    def enabled(self) -> bool:
        return self._options.schedule and not self._options.read_only and not self._queue.draining

    async def load(self) -> None:
        """Before any run starts, since it may end the server."""
        self.timetable.states = self._file.load()
        self._adopt((await self._survey([], refuse_bad_cron=self.enabled)).jobs)

    async def run(self) -> None:
        with self._held:
            if self.enabled:
                self._held.enter_context(self._file.hold())
            look, said = False, ""
            while True:
                try:
                    await self._turn(look)
                    look, said = await self._sleep(), ""
                except Exception as raised:  # due ticks stay due, and the scheduler goes on
                    error = raised if isinstance(raised, BarcaError) else unexpected()
                    if error.message != said:
                        self._say(f"warning: the scheduler will try again: {error.message}")
                    look, said = True, error.message
                    await asyncio.sleep(1)

    def restore(self) -> None:
        """Its files have been deleted."""
        self._save()
        self._held.close()
        if self.enabled:
            self._held.enter_context(self._file.hold())

    def look_again(self) -> None:
        self._wakened.set()

    def entries(self) -> list[Document]:
        if self._options.read_only:  # another server may be keeping the timetable
            self.timetable.states = self._file.load()
            self.timetable.load(list(self.timetable.jobs.values()), time.time())
        return [self.entry(job) for job in self.timetable.jobs.values()]

    def entry(self, job: Job) -> Document:
        state, now = self.timetable.states[job.id], time.time()
        paused = state.is_paused(now)
        fire = state.next_fire if self.enabled else next_fire(job.cron, now, self.timetable.zone)
        return {
            "id": job.id,
            "name": job.name,
            "kind": job.kind,
            "cron": job.cron,
            "next_fire": int(fire),
            "last_fired": state.last_fired and int(state.last_fired),
            "last_run": state.last_run,
            "last_status": state.last_status,
            "last_error": state.last_error,
            "lag_seconds": max(state.lag, now - fire),
            "failures": state.failures,
            "max_failures": job.max_failures,
            "failing": state.is_failing(job.max_failures),
            "paused": paused,
            "paused_until": int(state.paused_until) if paused and state.paused_until else None,
            "last_skipped": state.last_skipped and int(state.last_skipped),
            "skip_reason": state.skip_reason,
            "skipped_for": state.skipped_for,
        }

    def find(self, name: str) -> Job:
        jobs = self.timetable.jobs
        found = [jobs[name]] if name in jobs else [job for job in jobs.values() if job.name == name]
        if not found:
            raise NotFound(f"{name!r} is not a scheduled node", f"Those are: {join_truncated(list(jobs))}.")
        if len(found) > 1:
            raise UsageError(
                f"{name!r} could be {join_truncated([job.id for job in found])}", "Give the full id."
            )
        return found[0]

    def pause(self, job: Job, until: float | None) -> None:
        self.timetable.pause(job.id, until)
        self._save()
        self._say(f"schedule {job.id} is paused until {zulu(until) if until else 'it is resumed'}")

    def resume(self, job: Job) -> None:
        self.timetable.resume(job.id, time.time())
        self._save()
        self._say(f"schedule {job.id} is resumed")

    async def _sleep(self) -> bool:
        """Until a tick is due. Returns whether there is another reason to read the source and the ledger."""
        wait = self.timetable.next_due - time.time() if self.enabled else RECHECK_SECONDS
        with suppress(TimeoutError):
            await asyncio.wait_for(self._wakened.wait(), min(wait, RECHECK_SECONDS))
        wakened = self._wakened.is_set()
        self._wakened.clear()
        return wakened or bool(self.load_errors or self._troubled())

    async def _turn(self, look: bool) -> None:
        timetable, now = self.timetable, time.time()
        due = timetable.due(now) if self.enabled else []
        if not (due or look):
            return
        about = list(dict.fromkeys([*due, *self._troubled()]))
        # Both before and after: a tick that ends meanwhile must not be taken for its own repair.
        before = self._in_flight(about)
        surveyed = await self._survey(about)
        queued = before | self._in_flight(about)
        if self._options.watch:
            self._adopt(surveyed.jobs)
        elif self.enabled and not self._outdated and not set(surveyed.jobs) <= set(timetable.jobs.values()):
            self._outdated = True
            self._say("note: the source has a new or changed schedule, which takes a restart, or --watch")
        seen: dict[str, ScheduleStatus | None] = {}
        for job_id in filter(timetable.jobs.__contains__, about):
            found = surveyed.sightings.get(job_id)
            seen[job_id] = found and structs.replace(found, in_flight=queued.get(job_id, found.in_flight))
        for instruction in timetable.advance(time.time(), seen):
            self._carry_out(instruction)
        if about:
            self._save()

    async def _survey(self, about: list[str], refuse_bad_cron: bool = False) -> Surveyed:
        states = {job: structs.replace(self.timetable.states[job]) for job in about}
        question = Survey(files=self._options.files, about=states, refuse_bad_cron=refuse_bad_cron)
        surveyed = msgspec.convert(await self._asker.execute(question), Surveyed)
        for each in surveyed.load_errors:
            if each not in self.load_errors:
                without = (
                    f" (so without {join_truncated(each.affected_nodes)})" if each.affected_nodes else ""
                )
                self._say(f"warning: not loaded: {each.error}{without}. {each.remediation}")
        if self.load_errors and not surveyed.load_errors:
            self._say("every file is loaded again")
        self.load_errors = surveyed.load_errors
        return surveyed

    def _adopt(self, jobs: list[Job]) -> None:
        timetable, before = self.timetable, self.timetable.jobs
        if jobs == list(before.values()):
            return
        timetable.load(jobs, time.time())
        if self.enabled:
            self._save()
            for job in jobs:
                if job != before.get(job.id):
                    fire = datetime.fromtimestamp(timetable.states[job.id].next_fire, timetable.zone)
                    self._say(f"schedule {job.id} ({job.cron}): next {fire:%Y-%m-%d %H:%M:%S %Z}".strip())

    def _troubled(self) -> list[str]:
        return [job for job in self.timetable.jobs if self.enabled and self.timetable.states[job].failures]

    def _in_flight(self, job_ids: Iterable[str]) -> dict[str, str]:
        """For each that the queue has a run of, that run."""
        runs: dict[str, str] = {}
        for entry in (*self._queue.pending.values(), *self._queue.running.values()):
            runs |= dict.fromkeys(entry.order.nodes or [""], entry.run_id)
        found = {}
        for job in map(self.timetable.jobs.__getitem__, job_ids):
            if run_id := runs.get(job.id) or (runs.get("") if job.kind != "task" else None):
                found[job.id] = run_id
        return found

    def _carry_out(self, instruction: Fire | Skip) -> None:
        job = instruction.job
        if isinstance(instruction, Skip):
            if self._said.get(job.id) != instruction:
                self._said[job.id] = instruction
                why = _SKIPPED[instruction.reason].format(run=instruction.run_id)
                self._say(f"schedule {job.id} skips its ticks: {why}")
            return
        self._said.pop(job.id, None)
        request = Request(command="run" if job.kind == "task" else "get", targets=[job.id], tick=job.id)
        timeout = self._options.run_timeout
        if job.timeout_seconds is not None:
            timeout = (job.timeout_seconds, f"Schedule(timeout_seconds=) of {job.name}")
        update, tick = (
            RunCommand(files=self._options.files, request=request),
            (job.id, zulu(instruction.due)),
        )
        try:
            self.timetable.started(
                job.id, self._queue.submit(update, [job.id], timeout=timeout, tick=tick).run_id
            )
        except BarcaError as error:
            self._say(f"warning: the tick of {job.id} could not be queued: {error.message}")
            self.timetable.ended(job.id, "error", time.time(), error=error.message)

    def _hear(self, entry: Entry, event: Document) -> None:
        job_id, timetable = entry.order.ticket.schedule_id, self.timetable
        if job_id and event["type"] in ("run_started", "run_requeued"):
            timetable.started(
                job_id, entry.run_id, "running" if event["type"] == "run_started" else "pending"
            )
        elif job_id and event["type"] == "run_finished":
            outcome = event["outcome"]
            failed_on = [
                step["id"]
                for step in outcome.get("steps", ())
                if step["status"] == "failed" or step.get("reason") == "cancelled"
            ]
            error = outcome["envelope"]["error"][:_ERROR_LENGTH] if "envelope" in outcome else None
            timetable.ended(job_id, outcome["status"], time.time(), failed_on, error)
            self._save()
            job, state = timetable.jobs.get(job_id), timetable.states[job_id]
            if job and state.is_failing(job.max_failures):
                self._say(f"warning: schedule {job_id} is failing: {count(state.failures, 'tick')} in a row")
        elif event["type"] == "run_finished" and self._troubled():
            self.look_again()

    def _save(self) -> None:
        with translate_errors(self._file.path):
            self._file.save(self.timetable.states)
