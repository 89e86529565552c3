"""The timetable, which decides when each schedule fires. It has no clock and does no I/O.

However many ticks of a job have passed, whether the server was down or the machine asleep, they count as
one: the latest. A tick is fired or skipped, never kept for later.
"""

from collections.abc import Iterable, Mapping
from datetime import UTC
from math import inf
from zoneinfo import ZoneInfo

from msgspec import Struct

from barca.commands.schedules import Job, ScheduleStatus
from barca.errors import UsageError
from barca.planner.declarations.cron import Zone, last_fire, next_fire
from barca.store.schedules import JobState

_CORRECTION_SECONDS = 3 * 3600
"""A clock set back by less repeats no tick. One set back by more was wrong, and is not waited for."""


class Fire(Struct, frozen=True):
    """The instruction to queue a run of the job, for the tick that was `due` at this time."""

    job: Job
    due: float


class Skip(Struct, frozen=True):
    """The instruction to run nothing for a tick."""

    job: Job
    reason: str  # "paused", "not_loaded", "in_flight" or "failing"
    run_id: str | None = None


class Timetable:
    """The jobs and their next ticks.

    Only `states` has to be saved. It keeps a removed job, in case it returns.
    """

    def __init__(self, zone: Zone, states: dict[str, JobState]) -> None:
        self.zone, self.states = zone, states
        self.jobs: dict[str, Job] = {}

    @property
    def next_due(self) -> float:
        return min((self.states[job].next_fire for job in self.jobs), default=inf)

    def load(self, jobs: Iterable[Job], now: float) -> None:
        """Replace the jobs. A new job, or one with a new cron expression, has missed no tick."""
        self.jobs = {job.id: job for job in jobs}
        for job in self.jobs.values():
            state = self.states[job.id] = self.states.get(job.id) or self._state_before_rename(job)
            self._handle_until(job, state.handled if state.cron == job.cron else now)
            state.cron, state.identity = job.cron, job.identity
        for job_id, state in self.states.items():
            state.loaded = job_id in self.jobs

    def _state_before_rename(self, job: Job) -> JobState:
        """Take the state of the one removed job with this code and cron, so a pause survives a rename."""
        gone = [
            n
            for n, state in self.states.items()
            if n not in self.jobs and (state.identity, state.cron) == (job.identity, job.cron)
        ]
        return self.states.pop(gone[0]) if job.identity and len(gone) == 1 else JobState()

    def due(self, now: float) -> list[str]:
        """Return the ids of the jobs that have a tick due."""
        for job in self.jobs.values():
            if self.states[job.id].handled > now + _CORRECTION_SECONDS:
                self._handle_until(job, now)
        return [job for job in self.jobs if self.states[job].next_fire <= now]

    def advance(self, now: float, statuses: Mapping[str, ScheduleStatus | None]) -> list[Fire | Skip]:
        """Decide the due ticks of the jobs in `statuses`.

        None stands for a node that is broken or not scheduled.
        """
        instructions: list[Fire | Skip] = []
        for job_id, status in statuses.items():
            job, state = self.jobs[job_id], self.states[job_id]
            if status and status.recovered and not status.in_flight:
                _forget_failures(state)
            if state.next_fire <= now:
                instructions.append(self._tick(job, status, now))
        return instructions

    def started(self, job_id: str, run_id: str, status: str = "pending") -> None:
        state = self.states.setdefault(job_id, JobState())
        state.last_run, state.last_status = run_id, status

    def ended(
        self, job_id: str, status: str, now: float, failed_on: Iterable[str] = (), error: str | None = None
    ) -> None:
        """Record the end of a tick's run. A cancelled or skipped run is neither a success nor a failure."""
        state = self.states.setdefault(job_id, JobState())
        state.last_status = status
        if status == "success":
            _forget_failures(state)
        elif status not in ("cancelled", "skipped"):
            state.failures += 1
            state.failed_at, state.failed_on, state.last_error = now, list(failed_on), error

    def progressed(self, job_id: str, task_failed: bool) -> None:
        """Record that the tick which has just ended computed something new, so the count starts again.

        It still counts if a task failed, so that `max_failures=1` never lets a task be repeated.
        """
        state = self.states[job_id]
        state.failures = min(state.failures, int(task_failed))

    def pause(self, job_id: str, until: float | None) -> None:
        self.states[job_id].paused, self.states[job_id].paused_until = True, until

    def resume(self, job_id: str, now: float) -> None:
        state = self.states[job_id]
        if state.is_paused(now):
            self._handle_until(self.jobs[job_id], max(now, state.handled))
            state.paused, state.paused_until = False, None

    def _tick(self, job: Job, status: ScheduleStatus | None, now: float) -> Fire | Skip:
        state = self.states[job.id]
        due = last_fire(job.cron, state.next_fire, now, self.zone)
        self._handle_until(job, due)
        if state.is_paused(due):
            skip = Skip(job, "paused")
        elif status is None:
            skip = Skip(job, "not_loaded")
        elif status.in_flight:
            skip = Skip(job, "in_flight", status.in_flight)
        elif state.is_failing(job.max_failures):
            skip = Skip(job, "failing")
        else:
            state.last_fired, state.lag, state.code = due, now - due, status.code
            state.skip_reason = state.skipped_for = None
            return Fire(job, due)
        state.last_skipped, state.skip_reason, state.skipped_for = due, skip.reason, skip.run_id
        return skip

    def _handle_until(self, job: Job, time: float) -> None:
        state = self.states[job.id]
        state.handled, state.next_fire = time, next_fire(job.cron, time, self.zone)


def _forget_failures(state: JobState) -> None:
    state.failures, state.failed_at, state.failed_on, state.last_error = 0, 0, [], None


def zone_named(name: str) -> Zone:
    if name.lower() in ("local", "utc"):
        return UTC if name.lower() == "utc" else None
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise UsageError(
            f"--timezone {name!r} is not a time zone",
            "Use local, utc or an IANA name such as America/New_York.",
        ) from None
