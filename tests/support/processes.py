"""Finding the processes of a test's own engine."""

from contextlib import suppress
from pathlib import Path


def processes_of(project):
    return [pid for engine in project.json("engine", "status")["engines"] for pid in engine["processes"]]


def process_named(pids, name):
    (pid,) = [pid for pid in pids if _read(f"/proc/{pid}/comm").strip() == name]
    return pid


def in_a_task(pids):
    return [pid for pid in pids if _read(f"/proc/{pid}/comm").startswith("ray::perform")]


def runner_of(project):
    """The process that has the project's ledger open."""
    ledger = str(project.root / ".barca/ledger/data.mdb")
    (pid,) = [pid for pid in processes_of(project) if ledger in _read(f"/proc/{pid}/maps")]
    return pid


def _read(path):
    with suppress(OSError):
        return Path(path).read_text()
    return ""
