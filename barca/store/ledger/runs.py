"""The ledger's entry for a run. It is stored by position: add fields at the end, with a default."""

from msgspec import Struct


class Attempt(Struct, array_like=True):
    """The part of a run that one process executed. A run that a server resumes has several."""

    started: float
    until: float  # its end, or if it was killed the last time that it was known to be alive
    steps: dict[str, float] = {}  # those that were running then, each with its start


class Run(Struct, array_like=True, kw_only=True):
    number: int = 0
    run_id: str
    command: str
    target: str | None
    job: str
    files: list[str]
    started: float
    finished: float | None = None
    status: str = "running"
    steps_total: int = 0
    steps_executed: int = 0
    steps_cached: int = 0
    attempts: int = 0
    failed_node: str | None = None
    error: str | None = None
    triggered_by: str = "manual"
    scheduled_at: str | None = None
    schedule_id: str | None = None
    client_run_id: str | None = None
    tasks_begun: dict[str, int] = {}  # each task's number of steps, for a run that may be resumed
    params: str = ""  # its `--set` overrides, if any, as a JSON object
    git_commit: str | None = None
    git_branch: str | None = None
    git_dirty: bool | None = None  # whether a tracked file differed from the commit
    run_attempts: list[Attempt] = []  # a run of a teammate or of an earlier version has none
    request: str = ""  # see `barca.runtime.run.request_text`
    skipped: dict[str, str] = {}  # the first nodes that it left out although nothing failed, and why

    @property
    def elapsed(self) -> float | None:
        """The seconds that a finished run took, without the time between its attempts."""
        if self.finished is None:
            return None
        if self.run_attempts:
            return sum(each.until - each.started for each in self.run_attempts)
        return self.finished - self.started

    @property
    def has_failed(self) -> bool:
        """Whether it ended badly. A killed run has an error only if its server did not resume it."""
        return self.status in ("failed", "error") or (self.status == "interrupted" and bool(self.error))
