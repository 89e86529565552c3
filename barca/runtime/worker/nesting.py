"""Ray tasks and actors that a step starts itself, as Ray Data does.

They get workers of their own, which join the run before their first task: they import the project
from its snapshot and have the run's variables. What they read and write is reported before each task
returns, and counts for every step of their node that ends afterwards.
"""

import functools
import os
import threading
from types import FrameType
from typing import Any

from barca.planner.analysis.reach import Code
from barca.planner.changes import NOTHING
from barca.runtime import ray_compat
from barca.runtime.messages import NestedReads, NodeSpec, Result
from barca.runtime.worker.channel import Channel
from barca.tracking import hooks, monitor
from barca.tracking.importing import is_users
from barca.tracking.watcher import Watcher

VARIABLE = "RAY_BARCA_STARTED_BY"
"""The node's number and kind, and the run's address. Ray logs it, and hands it down to further tasks."""
ITS_OWN = "RAY_BARCA_ITS_OWN"
"""The names of the variables that the step gave the task, between `=` signs."""
_JOIN = "barca.runtime.worker.task.join_as_nested"
step = (0, "asset")
"""The number and the kind of the node whose step this worker is in."""


@functools.cache
def invite(address: str) -> None:
    """Make the worker of whatever this process starts on Ray join the run."""

    def variables(given: list[str]) -> dict[str, str]:
        ours = {VARIABLE: f"{step[0]}:{step[1]} {address}"} | monitor.WORKER_VARIABLES
        return ours | ({ITS_OWN: "=".join(given)} if given else {})

    ray_compat.set_up_nested_workers(_JOIN, variables)


def add_evidence(watcher: Watcher, result: Result) -> None:
    """Put into a result what the run has yet to hear of the files that the last step read and wrote."""
    if watcher.ids.unsent or watcher.fingerprints.learned or watcher.writes:
        result.reads, watcher.ids.unsent = watcher.ids.unsent, {}
        result.digests, watcher.fingerprints.learned = watcher.fingerprints.learned, {}
        result.writes = watcher.writes
    result.wrote_files = watcher.has_written


class _OneAtATime:
    """A listener that makes an actor's other threads wait while one task is being concluded."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self.lock = watcher, threading.RLock()

    def __getattr__(self, name: str) -> Any:
        def tell(*subject: str) -> None:
            with self.lock:
                getattr(self._watcher, name)(*subject)

        return tell


def watch(watcher: Watcher, channel: Channel, words: frozenset[str]) -> None:
    """In a nested worker, each task is watched as a step is. `words` stand for those of the step's code."""
    global step
    rank, kind = os.environ[VARIABLE].split()[0].split(":")
    step, told, listener = (int(rank), kind), {""}, _OneAtATime(watcher)
    code = Code({}, frozenset(), frozenset(), words, loads_code=True)
    spec = NodeSpec("", "", kind, "", (), [], None, False, False, code, NOTHING)

    def report(caller: FrameType) -> None:
        """Ray serialises what a task returns, yields or raises, and this is the only sign of its end."""
        if not _is_in_users_code(caller):
            with listener.lock, hooks.paused():
                ids, evidence = set(watcher.end(os.urandom(8))) - told, Result([])
                add_evidence(watcher, evidence)
                watcher.begin(spec)
                if ids or evidence.reads:
                    evidence.digests = {}  # on a node, they go by its inodes
                    channel.ask(NestedReads(step[0], sorted(ids), evidence))
                    told.update(ids)

    ray_compat.before_serializing(report)
    hooks.install(listener)
    watcher.begin(spec)
    channel.streams.start(0, step[0] + 1)
    channel.streams.end()


def _is_in_users_code(frame: FrameType | None) -> bool:
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None
