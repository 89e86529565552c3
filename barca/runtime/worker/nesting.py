"""Ray tasks and actors that a step starts itself, as Ray Data does.

They get workers of their own, which join the run before their first task: they import the project from its
snapshot and have the run's environment. What they read and write is reported before each task returns, and
counts for every step of their node that ends afterwards.
"""

import functools
import os
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from barca.planner.analysis.reach import Code
from barca.planner.changes import NO_COVERAGE
from barca.runtime import ray_compat
from barca.runtime.messages import NestedReads, NodeSpec, Result
from barca.runtime.worker.channel import Channel
from barca.tracking import hooks
from barca.tracking.importing import is_users
from barca.tracking.kernel import monitor
from barca.tracking.watcher import Watcher

VARIABLE = "RAY_BARCA_STARTED_BY"
"""The node's number and kind, and the run's address. Ray logs it, and passes it on to further tasks."""
GIVEN_NAMES = "RAY_BARCA_ITS_OWN"
"""The names of the variables that the step gave the task, between `=` signs."""
step = (0, "asset")
"""The number and the kind of the node whose step this worker is in."""


@functools.cache
def enable(address: str, join: Callable[[], None]) -> None:
    """Make the worker of any Ray task or actor that this process starts call `join` first."""

    def variables(given: list[str]) -> dict[str, str]:
        ours = {VARIABLE: f"{step[0]}:{step[1]} {address}"} | monitor.WORKER_VARIABLES
        return ours | ({GIVEN_NAMES: "=".join(given)} if given else {})

    ray_compat.set_up_nested_workers(f"{join.__module__}.{join.__name__}", variables)


def add_accesses(watcher: Watcher, result: Result) -> None:
    """Add to a result the last step's file accesses that the run has not been sent yet."""
    if watcher.ids.unsent or watcher.fingerprints.learned or watcher.writes:
        result.reads, watcher.ids.unsent = watcher.ids.unsent, {}
        result.digests, watcher.fingerprints.learned = watcher.fingerprints.learned, {}
        result.writes = watcher.writes
    result.wrote_files = watcher.has_written


class _OneAtATime:
    """A listener that makes an actor's other threads wait while one task's accesses are reported."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self.lock = watcher, threading.RLock()

    def __getattr__(self, name: str) -> Any:
        def tell(*subject: str) -> None:
            with self.lock:
                getattr(self._watcher, name)(*subject)

        return tell


def watch(watcher: Watcher, channel: Channel, words: frozenset[str]) -> None:
    """Watch each task of a nested worker like a step. `words` replace the words of the step's code."""
    global step
    rank, kind = os.environ[VARIABLE].split()[0].split(":")
    step, sent, listener = (int(rank), kind), {""}, _OneAtATime(watcher)
    code = Code({}, frozenset(), frozenset(), words, loads_code=True)
    spec = NodeSpec("", "", kind, "", (), [], None, False, False, code, NO_COVERAGE)

    def report(caller: FrameType) -> None:
        """Report the task's accesses. Ray serializing what it returns or raises is the only sign of its
        end.
        """
        if not _is_in_users_code(caller):
            with listener.lock, hooks.paused():
                ids, accesses = set(watcher.end(os.urandom(8))) - sent, Result([])
                add_accesses(watcher, accesses)
                watcher.begin(spec)
                if ids or accesses.reads:
                    accesses.digests = {}  # on a node, they go by its inodes
                    channel.ask(NestedReads(step[0], sorted(ids), accesses))
                    sent.update(ids)

    ray_compat.before_serializing(report)
    hooks.install(listener)
    watcher.begin(spec)
    channel.streams.start(0, step[0] + 1)
    channel.streams.end()


def _is_in_users_code(frame: FrameType | None) -> bool:
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None
