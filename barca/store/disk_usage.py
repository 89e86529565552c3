"""An estimate of the size of `.barca/` that needs no walk: the last measurement, plus growth since.

`.barca/gc-state.json` holds the sum. Each environment has a gauge that is cheap to read and rises with what
it stores. A command adds the rise of its own gauge, so the results of a killed run are counted by the next.
The sum errs upwards, which at worst causes an early measurement.
"""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from msgspec import DecodeError, Struct, json

from barca.planner.records import Artifact
from barca.store import artifacts
from barca.store.ledger.ledger import Ledger
from barca.store.ledger.usage import OVERHEAD, Usage, space_for
from barca.system.file_locks import locked_file

_MEASURE_EVERY = 24 * 3600
"""Seconds. It finds what no gauge sees, such as the half-written file of a killed worker."""
_RETRY_AFTER = 600


class Stuck(Struct):
    """An eviction that could not get under the limit. `by_a_run` says that another command held it back."""

    limit: str
    size: int
    by_a_run: bool


class Reading(Struct):
    """The content of `gc-state.json`, which is stored by field name."""

    size: int = 0
    measured_at: float = 0
    gauges: dict[str, int] = {}  # by state folder
    stuck: Stuck | None = None

    def is_old(self, seconds: float = _MEASURE_EVERY) -> bool:
        return abs(time.time() - self.measured_at) > seconds

    def is_stuck(self, limit: int, limit_text: str) -> bool:
        """Return whether eviction has just failed to reach this limit, and little was added since."""
        if not self.stuck or self.stuck.limit != limit_text or self.is_old(_RETRY_AFTER):
            return False
        return self.size - self.stuck.size <= max(limit // 5, self.stuck.size // 10)


class CacheUsage(Struct):
    """The size of `.barca/` after a run that found it over its limit, and what was evicted."""

    size_bytes: int
    limit_bytes: int
    evicted_files: int = 0
    evicted_bytes: int = 0


def start(root: str, state_folder: str) -> None:
    """Note that a new `.barca/` is empty, which saves its first run a walk of all that it wrote."""
    try:
        os.mkdir(f"{root}/.barca")
        with updating(root) as reading:
            reading.measured_at = time.time()
    except OSError:
        forget(root, state_folder)


def forget(root: str, state_folder: str) -> None:
    """Reset the gauge of an environment with a new ledger, which starts lower and would hide its growth."""
    with suppress(OSError), updating(root) as reading:
        reading.gauges.pop(state_folder, None)
        reading.stuck = None


def read(root: str, state_folder: str, ledger: Ledger) -> Reading:
    """Add this environment's growth to the estimate, and return it."""
    with updating(root) as reading:
        now = gauge(ledger)
        reading.size += max(0, now - reading.gauges.get(state_folder, 0))
        reading.gauges[state_folder] = now
    return reading


def note_files(root: str, sizes: list[int]) -> None:
    """Count files that no new record names."""
    _note(root, sum(sizes) + OVERHEAD * len(sizes))


def note_artifacts(root: str, downloaded: list[Artifact]) -> None:
    packs: set[str] = set()
    _note(root, sum(space_for(each, packs) for each in downloaded))


def write_out(root: str, named: Iterable[Artifact]) -> None:
    """Write and count the files of packed artifacts, whose paths are about to be given to the user."""
    note_files(root, [each.size for each in named if artifacts.write_out(root, each)])


def _note(root: str, size: int) -> None:
    if size:
        with suppress(OSError), updating(root) as reading:
            reading.size += size


def gauge(ledger: Ledger) -> int:
    """Return a number that rises by at least the disk space that an environment adds."""
    folder = os.path.dirname(ledger.folder)
    paths = [f"{ledger.folder}/data.mdb", f"{ledger.folder}/lock.mdb", f"{folder}/metadata.db"]
    with suppress(OSError):
        paths += [f"{folder}/backups/{name}" for name in os.listdir(f"{folder}/backups")]
    total = Usage(ledger).written()
    for path in paths:
        with suppress(OSError):
            total += os.stat(path).st_size
    return total


@contextmanager
def updating(root: str) -> Iterator[Reading]:
    """Yield the estimate under a lock, and save any change.

    A missing or torn file reads as never measured.
    """
    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
    with locked_file(f"{root}/.barca/gc-state.json", flags=flags) as descriptor:
        before = os.read(descriptor, os.fstat(descriptor).st_size)
        try:
            reading = json.decode(before, type=Reading)
        except (DecodeError, UnicodeError):
            reading = Reading()
        yield reading
        if (after := json.encode(reading)) != before:
            os.pwrite(descriptor, after.ljust(len(before)), 0)
