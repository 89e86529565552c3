"""Finding the processes of a test's own engine."""

from contextlib import suppress
from pathlib import Path


def engine_of(project):
    """The oldest, which is the one that all tests share."""
    return max(project.json("engine", "status")["engines"], key=lambda engine: engine["uptime_seconds"])


def process_named(engine, name):
    (pid,) = [pid for pid in engine["processes"] if _read(f"/proc/{pid}/comm").strip() == name]
    return pid


def runner_of(project):
    """The process that has the project's ledger open."""
    ledger = str(project.root / ".barca/ledger/data.mdb")
    (pid,) = [pid for pid in engine_of(project)["processes"] if ledger in _read(f"/proc/{pid}/maps")]
    return pid


def _read(path):
    with suppress(OSError):
        return Path(path).read_text()
    return ""
