"""The scheduler's loop: it gives the timetable the time, and queues the ticks that fire.

Just before a tick it has a runner read the source and the ledger, so it never fires a node that is no
longer scheduled, or one that a shell is running. A tick is in the durable queue before the timetable is
saved: after a crash between the two, the next server finds it in flight.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from datetime import datetime

from msgspec import structs

from barca.commands.report import Document
from barca.commands.run import RunCommand
from barca.commands.schedules import (
    SKIP_REASONS,
    Job,
    LoadError,
    ReadSchedules,
    SchedulesReport,
    ScheduleStatus,
    describe_schedule,
)
from barca.errors import BarcaError, NotFound, UsageError, join_truncated, unexpected
from barca.planner.declarations.cron import next_fire
from barca.planner.scope import Request
from barca.server.options import Options
from barca.server.queue import Queue, QueueEntry
from barca.server.runner_client import RunnerClient
from barca.server.scheduler.timetable import Fire, Skip, Timetable
from barca.settings.config import Settings
from barca.store.ledger.database import translate_errors
from barca.store.schedules import JobState, ScheduleFile
from barca.text.formats import count, zulu

RECHECK_SECONDS = 5
"""How often the scheduler checks whether a fault has been fixed, or the clock has been changed."""
_ERROR_LENGTH = 1000


class Scheduler:
    """Fires the schedules. A server that fires none has one too, to report their state."""

    def __init__(
        self,
        settings: Settings,
        options: Options,
        runners: RunnerClient,
        queue: Queue,
        log: Callable[[str], None],
    ) -> None:
        self._options, self._runners, self._queue, self._log = options, runners, queue, log
        self._file = ScheduleFile(settings)
        self.timetable = Timetable(options.zone, {})
        self.load_errors: list[LoadError] = []
        self._woken = asyncio.Event()
        self._lock = ExitStack()
        self._outdated = False
        self._declared: dict[str, Job] = {}  # as the source was last read
        self._read_at = 0.0
        self._held_up_by = ""  # the error that keeps every tick from firing
        self._logged_skips: dict[str, Skip] = {}
        self._progressed: set[str] = set()  # the jobs whose running tick has computed something new
        queue.subscribe(self._on_event)

    @property
    def enabled(self) -> bool:
        return self._options.schedule and not self._options.read_only and not self._queue.draining

    async def load(self) -> None:
        """Read the schedules. Call it before any run starts, since an invalid one stops the server."""
        self.timetable.states = self._file.load()
        self._set_jobs((await self._read_schedules([], refuse_bad_cron=self.enabled)).jobs)

    async def run(self) -> None:
        with self._lock:
            if self.enabled:
                self._lock.enter_context(self._file.hold())
            recheck = False
            while True:
                try:
                    await self._check(recheck)
                    self._held_up_by = ""
                    recheck = await self._sleep()
                except Exception as raised:  # due ticks stay due, and the scheduler goes on
                    error = raised if isinstance(raised, BarcaError) else unexpected()
                    if error.message != self._held_up_by:
                        self._log(f"warning: the scheduler will try again: {error.message}")
                    recheck, self._held_up_by = True, error.message
                    await asyncio.sleep(1)

    def restore(self) -> None:
        """Write the scheduler's files again after they were deleted."""
        self._save()
        self._lock.close()
        if self.enabled:
            self._lock.enter_context(self._file.hold())

    def wake(self) -> None:
        """Make the loop read the source and the ledger now."""
        self._woken.set()

    def wake_if_outdated(self) -> None:
        """Have the source read again, unless it has been lately."""
        if time.monotonic() > self._read_at + RECHECK_SECONDS:
            self.wake()

    def entries(self) -> list[Document]:
        """Return the state of each schedule, as `GET /schedule` gives it."""
        states, live = self.timetable.states, self.enabled
        jobs = self.timetable.jobs | {n: j for n, j in self._declared.items() if n not in self.timetable.jobs}
        if self._options.read_only:  # another server may be keeping the timetable
            states, live = self._file.load(), self._file.is_held()
            jobs = {
                n: j for n, j in jobs.items() if live and n in states and states[n].loaded
            } | self._declared
        return [self._entry(job, states.get(job.id, JobState()), live) for job in jobs.values()]

    def entry(self, job: Job) -> Document:
        return self._entry(job, self.timetable.states[job.id], self.enabled)

    def _entry(self, job: Job, state: JobState, live: bool) -> Document:
        now, declared = time.time(), self._declared.get(job.id)
        paused, failing = state.is_paused(now), state.is_failing(job.max_failures)
        is_kept = live and state.loaded
        fire = state.next_fire if is_kept else next_fire(job.cron, now, self.timetable.zone)
        name, reason = describe_schedule(state, declared.cron if declared else None, failing, live, now)
        if self._held_up_by and name == "active":
            name, reason = "skipping", f"no tick can start: {self._held_up_by}"
        return {
            "id": job.id,
            "name": job.name,
            "kind": job.kind,
            "cron": state.cron if is_kept else job.cron,
            "state": name,
            "reason": reason,
            "loaded": state.loaded,
            "next_fire": int(fire),
            "last_fired": state.last_fired and int(state.last_fired),
            "last_run": state.last_run,
            "last_status": state.last_status,
            "last_error": state.last_error,
            "lag_seconds": max(state.lag, now - fire),
            "failures": state.failures,
            "max_failures": job.max_failures,
            "failing": failing,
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
        self._log(f"schedule {job.id} is paused until {zulu(until) if until else 'it is resumed'}")

    def resume(self, job: Job) -> None:
        self.timetable.resume(job.id, time.time())
        self._save()
        self._log(f"schedule {job.id} is resumed")

    async def _sleep(self) -> bool:
        """Sleep until a tick is due.

        Returns whether there is another reason to read the source and the ledger.
        """
        wait = self.timetable.next_due - time.time() if self.enabled else RECHECK_SECONDS
        with suppress(TimeoutError):
            await asyncio.wait_for(self._woken.wait(), min(wait, RECHECK_SECONDS))
        woken = self._woken.is_set()
        self._woken.clear()
        return woken or bool(self.load_errors or self._jobs_with_failures())

    async def _check(self, recheck: bool) -> None:
        """Fire or skip the ticks that are due. With `recheck`, read the schedules even if none is."""
        timetable, now = self.timetable, time.time()
        due = timetable.due(now) if self.enabled else []
        if not (due or recheck):
            return
        job_ids = list(dict.fromkeys([*due, *self._jobs_with_failures()]))
        # Both before and after: a tick that ends meanwhile must not count as a fix for its own failure.
        before = self._in_flight(job_ids)
        report = await self._read_schedules(job_ids)
        queued = before | self._in_flight(job_ids)
        if self._options.watch:
            self._set_jobs(report.jobs)
        elif self.enabled and not self._outdated and not set(report.jobs) <= set(timetable.jobs.values()):
            self._outdated = True
            self._log("note: the source has a new or changed schedule, which takes a restart, or --watch")
        statuses: dict[str, ScheduleStatus | None] = {}
        for job_id in filter(timetable.jobs.__contains__, job_ids):
            found = report.statuses.get(job_id)
            statuses[job_id] = found and structs.replace(found, in_flight=queued.get(job_id, found.in_flight))
        for instruction in timetable.advance(time.time(), statuses):
            self._carry_out(instruction)
        if job_ids:
            self._save()

    async def _read_schedules(self, job_ids: list[str], refuse_bad_cron: bool = False) -> SchedulesReport:
        states = {job: structs.replace(self.timetable.states[job]) for job in job_ids}
        command = ReadSchedules(files=self._options.files, states=states, refuse_bad_cron=refuse_bad_cron)
        self._read_at = time.monotonic()
        report = await self._runners.execute(command)
        self._declared = {job.id: job for job in report.jobs}
        for each in report.load_errors:
            if each not in self.load_errors:
                without = (
                    f" (which leaves out {join_truncated(each.affected_nodes)})"
                    if each.affected_nodes
                    else ""
                )
                self._log(f"warning: not loaded: {each.error}{without}. {each.remediation}")
        if self.load_errors and not report.load_errors:
            self._log("every file is loaded again")
        self.load_errors = report.load_errors
        return report

    def _set_jobs(self, jobs: list[Job]) -> None:
        timetable, before = self.timetable, self.timetable.jobs
        if jobs and jobs == list(before.values()):
            return
        timetable.load(jobs, time.time())
        if self.enabled and timetable.states:
            self._save()
            for job in jobs:
                if job != before.get(job.id):
                    fire = datetime.fromtimestamp(timetable.states[job.id].next_fire, timetable.zone)
                    self._log(f"schedule {job.id} ({job.cron}): next {fire:%Y-%m-%d %H:%M:%S %Z}".strip())

    def _jobs_with_failures(self) -> list[str]:
        return [job for job in self.timetable.jobs if self.enabled and self.timetable.states[job].failures]

    def _in_flight(self, job_ids: Iterable[str]) -> dict[str, str]:
        """Return, for each of these jobs that the queue has a run of, that run's id."""
        runs: dict[str, str] = {}
        for entry in (*self._queue.pending.values(), *self._queue.running.values()):
            runs |= dict.fromkeys(entry.run.nodes or [""], entry.run_id)
        found = {}
        for job in map(self.timetable.jobs.__getitem__, job_ids):
            if run_id := runs.get(job.id) or (runs.get("") if job.kind != "task" else None):
                found[job.id] = run_id
        return found

    def _carry_out(self, instruction: Fire | Skip) -> None:
        job = instruction.job
        if isinstance(instruction, Skip):
            if self._logged_skips.get(job.id) != instruction:
                self._logged_skips[job.id] = instruction
                why = SKIP_REASONS[instruction.reason].format(run=instruction.run_id)
                self._log(f"schedule {job.id} skips its ticks: {why}")
            return
        self._logged_skips.pop(job.id, None)
        request = Request(command="run" if job.kind == "task" else "get", targets=[job.id], tick=job.id)
        timeout = self._options.run_timeout
        if job.timeout_seconds is not None:
            timeout = (job.timeout_seconds, f"Schedule(timeout_seconds=) of {job.name}")
        command = RunCommand(files=self._options.files, request=request)
        tick = job.id, zulu(instruction.due)
        try:
            self.timetable.started(
                job.id, self._queue.submit(command, [job.id], timeout=timeout, tick=tick).run_id
            )
        except BarcaError as error:
            self._log(f"warning: the tick of {job.id} could not be queued: {error.message}")
            self.timetable.ended(job.id, "error", time.time(), error=error.message)

    def _on_event(self, entry: QueueEntry, event: Document) -> None:
        job_id, timetable = entry.run.attempt.schedule_id, self.timetable
        if job_id and event["type"] in ("run_started", "run_requeued"):
            timetable.started(
                job_id, entry.run_id, "running" if event["type"] == "run_started" else "pending"
            )
        elif job_id and event["type"] == "step_finished":
            if _is_new_result(event, entry.run.command.request):
                self._progressed.add(job_id)
        elif job_id and event["type"] == "run_finished":
            outcome = event["outcome"]
            stopped = [
                step
                for step in outcome.get("steps", ())
                if step["status"] == "failed" or step.get("reason") == "cancelled"
            ]
            error = outcome["envelope"]["error"][:_ERROR_LENGTH] if "envelope" in outcome else None
            timetable.ended(job_id, outcome["status"], time.time(), [step["id"] for step in stopped], error)
            if job_id in self._progressed and "steps" in outcome:
                cut_short = [step for step in outcome["steps"] if step["status"] == "partial"]
                timetable.progressed(job_id, any(step["kind"] == "task" for step in stopped + cut_short))
            self._progressed.discard(job_id)
            timetable.states[job_id].skip_detail = _why_skipped(outcome)
            self._save()
            job, state = timetable.jobs.get(job_id), timetable.states[job_id]
            if job and state.is_failing(job.max_failures):
                self._log(f"warning: schedule {job_id} is failing: {count(state.failures, 'tick')} in a row")
        elif event["type"] == "run_finished" and self._jobs_with_failures():
            self.wake()

    def _save(self) -> None:
        with translate_errors(self._file.path):
            self._file.save(self.timetable.states)


def _why_skipped(outcome: Document) -> str | None:
    steps = outcome["steps"] if outcome["status"] == "skipped" else []
    return next((step["detail"] for step in reversed(steps) if step["status"] == "skipped"), None)


def _is_new_result(step_finished: Document, tick: Request) -> bool:
    """Return whether a step ran because it was stale. Sensors always run, and so does a scheduled task."""
    kinds = ("asset",) if tick.command == "run" else ("asset", "task")
    return bool(step_finished["ok"] and not step_finished.get("cached") and step_finished["kind"] in kinds)
