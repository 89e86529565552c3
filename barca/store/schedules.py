"""The scheduler's state, in `schedules.json` beside the ledger, which the server never opens.

Only a server writes the file, and atomically. While its scheduler runs it holds a lock on `schedules.lock`.
"""

import fcntl
import os
from typing import BinaryIO

import msgspec

from barca.errors import InfraError
from barca.settings.config import Settings
from barca.system.file_locks import is_locked
from barca.system.files import StagedFile, write_bytes


class JobState(msgspec.Struct, omit_defaults=True):
    """One scheduled job's state, stored by field name. Times are seconds since the epoch."""

    cron: str = ""
    handled: float = 0  # every tick up to this time has been fired or skipped
    next_fire: float = 0
    last_fired: float | None = None
    lag: float = 0  # how long after its time the last tick was fired
    last_run: str | None = None
    last_status: str | None = None
    code: str = ""  # a digest of all that the last tick could run
    failures: int = 0
    failed_at: float = 0
    failed_on: list[str] = []  # the nodes that failed or were stopped
    last_error: str | None = None
    paused: bool = False
    paused_until: float | None = None
    last_skipped: float | None = None
    skip_reason: str | None = None
    skipped_for: str | None = None
    skip_detail: str | None = None  # what blocked the last tick's run
    loaded: bool = False  # it is in the timetable of the last server
    identity: str = ""  # see `Job`

    def is_paused(self, at: float) -> bool:
        return self.paused and (self.paused_until is None or at < self.paused_until)

    def is_failing(self, max_failures: int) -> bool:
        return 0 < max_failures <= self.failures


class ScheduleFile:
    def __init__(self, settings: Settings) -> None:
        self._folder = settings.state_path
        self.path, self._lock = f"{self._folder}/schedules.json", f"{self._folder}/schedules.lock"

    def load(self) -> dict[str, JobState]:
        try:
            with open(self.path, "rb") as file:
                return msgspec.json.decode(file.read(), type=dict[str, JobState])
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, msgspec.DecodeError) as error:
            raise InfraError(
                f"{self.path} cannot be read: {error}",
                "Repair it, or delete it to forget which schedules are paused or failing.",
            ) from None

    def save(self, states: dict[str, JobState]) -> None:
        os.makedirs(self._folder, exist_ok=True)
        with StagedFile(self.path, only_writer=True) as staged:
            write_bytes(staged.path, msgspec.json.encode(states))
            staged.commit(sync=True)

    def hold(self) -> BinaryIO:
        """Mark a scheduler as running, until the returned file is closed."""
        os.makedirs(self._folder, exist_ok=True)
        file = open(self._lock, "ab")  # noqa: SIM115
        fcntl.flock(file, fcntl.LOCK_EX)
        return file

    def is_held(self) -> bool:
        """Return whether a scheduler is running."""
        try:
            with open(self._lock, "rb") as file:
                return is_locked(file.fileno())
        except OSError:
            return False
