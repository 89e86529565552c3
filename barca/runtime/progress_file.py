"""How far each live run has got, for the web UI, whoever started the run.

The ledger knows what has ended and not what is running. So a run keeps that in a small file, which
it holds a lock on: a file without a lock is a killed run's. Only a server makes the folder for these
files, and without the folder a run writes none.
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

_LISTED_STEPS = 64
_REST, _LONGEST_REST = 100, 2
"""It waits this many times its own cost, up to so many seconds, so that it slows no large graph."""


def folder_of(settings: Settings) -> str:
    return f"{settings.state_path}/live"


class ProgressFile:
    def __init__(self, settings: Settings, run: Run) -> None:
        self._path, self._run = f"{folder_of(settings)}/{run.run_id}", run
        self._descriptor: int | None = None
        self._since: dict[str, float] = {}
        self._shown = b""
        self._rested_at = 0.0

    def show(self, plan: Plan, running: list[str]) -> None:
        if (began := time.monotonic()) < self._rested_at:
            return
        with suppress(OSError):  # nobody is looking, or the disk is full, which the run will say itself
            if self._descriptor is None:
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
                fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            if (data := json.encode(self._progress(plan, running))) != self._shown:
                # In place, to keep the lock. The padding covers the end of a longer text.
                self._shown = data
                os.pwrite(self._descriptor, data.ljust(os.fstat(self._descriptor).st_size), 0)
            self._rested_at = began + min(_LONGEST_REST, _REST * (time.monotonic() - began))

    def close(self) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                os.unlink(self._path)
            os.close(self._descriptor)

    def _progress(self, plan: Plan, running: list[str]) -> dict[str, Any]:
        now, run = time.time(), self._run
        self._since = {step: self._since.get(step, now) for step in running}
        busy = Counter(step if step in plan.states else split_step_id(step)[0] for step in running)
        return {
            "run_id": run.run_id,
            "command": run.command,
            "target": run.target,
            "started": run.started,
            "steps": dict(list(self._since.items())[:_LISTED_STEPS]),
            "nodes": _nodes(plan, busy),
        }


def _nodes(plan: Plan, busy: Counter[str]) -> dict[str, dict[str, int]]:
    """Those that were not cached from the start."""
    found: dict[str, dict[str, int]] = {}
    stopped = set()
    for node, state in plan.states.items():
        tally = plan.progress.tallies.get(node)
        if tally or not state.ended:
            failed = tally.failures if tally else 0
            blocked = any(edge.upstream in stopped for edge in state.edges)
            check_failed = bool(state.barrier.failed_check)
            if failed or blocked or check_failed:
                stopped.add(node)
            found[node] = {
                "total": len(state.rows),
                "done": len(state.rows) - len(state.steps) if state.opened else 0,
                "failed": failed,
                "running": busy[node],
                "started": bool(tally),
                "blocked": blocked,
                "check_failed": check_failed,
            }
    return found


def read_progress_files(folder: str) -> dict[str, dict[str, Any] | None]:
    """By run id. One that is being written just now is None."""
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
