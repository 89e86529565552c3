"""Ray tasks and actors that a step starts itself, as Ray Data does.

They get workers of their own, which join the run before their first task: they import the project
from its snapshot and have the run's variables. What they read and write is reported before each task
returns, and counts for every step of their node that ends afterwards.
"""

import functools
import os
import sys
import threading
from types import FrameType
from typing import Any

from barca.planner.analysis.reach import Code
from barca.planner.sensor_coverage import NOTHING
from barca.runtime.messages import NodeSpec, Result, Seen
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
    """From now on, whatever this process starts on Ray joins the run."""
    from ray._private import ray_constants
    from ray._private.utils import get_runtime_env_info
    from ray.actor import ActorClass
    from ray.remote_function import RemoteFunction
    from ray.runtime_env import RuntimeEnv

    def joining(options: dict[str, Any]) -> dict[str, Any]:
        given = dict(options.get("runtime_env") or {})
        if given.keys() - {"env_vars", "config"}:  # it has code or packages of its own
            return given
        theirs = given.get("env_vars", {})
        ours = {
            ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR: _JOIN,
            VARIABLE: f"{step[0]}:{step[1]} {address}",
        }
        ours |= monitor.WORKER_VARIABLES
        return given | {"env_vars": theirs | ours | ({ITS_OWN: "=".join(theirs)} if theirs else {})}

    tasks: Any = RemoteFunction
    actors: Any = ActorClass
    start_task, start_actor = tasks._remote, actors._remote

    @functools.wraps(start_task)
    def task(self: Any, *arguments: Any, **options: Any) -> Any:
        options["serialized_runtime_env_info"] = get_runtime_env_info(
            RuntimeEnv(**joining(options)), is_job_runtime_env=False, serialize=True
        )
        return start_task(self, *arguments, **options)

    @functools.wraps(start_actor)
    def actor(self: Any, *arguments: Any, **options: Any) -> Any:
        if options.get("lifetime") != "detached":  # which outlives the run
            options["runtime_env"] = RuntimeEnv(**joining(options))
        return start_actor(self, *arguments, **options)

    tasks._remote, actors._remote = task, actor
    # They are printed as JSON, for a part of Ray's driver that a run does without.
    os.environ.setdefault("RAY_DATA_DISABLE_PROGRESS_BARS", "1")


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
    from ray._private.serialization import SerializationContext

    global step
    rank, kind = os.environ[VARIABLE].split()[0].split(":")
    step, told, listener = (int(rank), kind), {""}, _OneAtATime(watcher)
    code = Code({}, frozenset(), frozenset(), words, loads_code=True)
    spec = NodeSpec("", "", kind, "", (), [], None, False, False, code, NOTHING)
    context: Any = SerializationContext
    serialize = context.serialize

    @functools.wraps(serialize)
    def report_and_serialize(*arguments: Any, **keywords: Any) -> Any:
        """Ray serialises what a task returns, yields or raises, and this is the only sign of its end."""
        if not _is_in_users_code(sys._getframe(1)):
            with listener.lock, hooks.paused():
                ids, evidence = set(watcher.end(os.urandom(8))) - told, Result([])
                add_evidence(watcher, evidence)
                watcher.begin(spec)
                if ids or evidence.reads:
                    evidence.digests = {}  # on a node, they go by its inodes
                    channel.ask(Seen(step[0], sorted(ids), evidence))
                    told.update(ids)
        return serialize(*arguments, **keywords)

    context.serialize = report_and_serialize
    hooks.install(listener)
    watcher.begin(spec)
    channel.streams.start(0, step[0] + 1)
    channel.streams.end()


def _is_in_users_code(frame: FrameType | None) -> bool:
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None
