"""The progress of each running run, which the web UI shows whoever started the run.

The ledger records only what has finished. So a run keeps what is running in a small file that it holds a
lock on, and a file without a lock is a killed run's. Only a server creates the folder for these files, and
without the folder a run writes none.
"""

import fcntl
import os
import time
from collections import Counter
from contextlib import suppress
from typing import Any

from msgspec import DecodeError, json

from barca.planner.node_state import split_step_id
from barca.planner.plan import Plan
from barca.settings.config import Settings
from barca.store.ledger.runs import Run
from barca.system.file_locks import is_locked

LISTED_STEPS = 64
_PAUSE_FACTOR, _MAX_PAUSE_SECONDS = 100, 2
"""After a write the run pauses for this many times as long as the write took, so as not to slow down."""


def folder_of(settings: Settings) -> str:
    return f"{settings.state_path}/live"


class ProgressFile:
    def __init__(self, settings: Settings, run: Run) -> None:
        self._path, self._run = f"{folder_of(settings)}/{run.run_id}", run
        self._descriptor: int | None = None
        self._written = b""
        self._next_write = 0.0

    def show(self, plan: Plan, running: list[str], bars: dict[str, str]) -> None:
        """Write the run's progress, unless the last write was too recent."""
        if (began := time.monotonic()) < self._next_write:
            return
        with suppress(OSError):  # there is no server, or the disk is full, which the run reports itself
            if self._descriptor is None:
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
                fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            if (data := json.encode(self._progress(plan, running, bars))) != self._written:
                # In place, to keep the lock. The padding covers the end of a longer text.
                self._written = data
                os.pwrite(self._descriptor, data.ljust(os.fstat(self._descriptor).st_size), 0)
            self._next_write = began + min(_MAX_PAUSE_SECONDS, _PAUSE_FACTOR * (time.monotonic() - began))

    def close(self) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                os.unlink(self._path)
            os.close(self._descriptor)

    def _progress(self, plan: Plan, running: list[str], bars: dict[str, str]) -> dict[str, Any]:
        run = self._run
        busy = Counter(step if step in plan.states else split_step_id(step)[0] for step in running)
        return {
            "run_id": run.run_id,
            "command": run.command,
            "target": run.target,
            "started": run.started,
            "steps": run.run_attempts[-1].steps,
            "bars": dict(list(bars.items())[:LISTED_STEPS]),
            "nodes": _nodes(plan, busy),
        }


def _nodes(plan: Plan, busy: Counter[str]) -> dict[str, dict[str, int]]:
    """Return the step counts of each node that was not cached from the start."""
    found: dict[str, dict[str, int]] = {}
    stopped = set()
    not_ready = Counter(node for node, _ in plan.progress.not_ready)
    for node, state in plan.states.items():
        tally = plan.progress.tallies.get(node)
        if tally or not state.ended:
            failed = tally.failures if tally else 0
            blocked = any(edge.upstream in stopped for edge in state.edges)
            check_failed = bool(state.barrier.failed_check)
            if failed or blocked or check_failed or node in not_ready:
                stopped.add(node)
            found[node] = {
                "total": len(state.rows),
                "done": len(state.rows) - len(state.steps) + not_ready[node] if state.opened else 0,
                "failed": failed,
                "not_ready": not_ready[node],
                "running": busy[node],
                "started": bool(tally),
                "blocked": blocked,
                "check_failed": check_failed,
            }
    return found


def read_progress_files(folder: str) -> dict[str, dict[str, Any] | None]:
    """Return each running run's progress by run id, or None for a file that is being written."""
    found: dict[str, dict[str, Any] | None] = {}
    with suppress(OSError):
        for run_id in os.listdir(folder):
            with suppress(OSError), open(f"{folder}/{run_id}", "rb") as file:
                data = file.read()
                if is_locked(file.fileno()):
                    found[run_id] = None
                    with suppress(DecodeError, UnicodeDecodeError):
                        found[run_id] = json.decode(data)
                elif data:  # an empty one is about to be locked
                    os.unlink(file.name)
    return found
