"""Ray tasks and actors that a step starts itself, as Ray Data does.

They get workers of their own, which join the run before their first task: they import the project
from its snapshot and have the run's variables. What they read is reported at once, and counts for
every step of their node that ends afterwards.
"""

import functools
import os
from typing import Any

from barca.planner import evidence
from barca.planner.code.reach import Code
from barca.planner.records import Reads
from barca.runtime.messages import NodeSpec, Seen
from barca.runtime.worker.channel import Channel
from barca.tracking import hooks
from barca.tracking.watcher import Watcher

VARIABLE = "RAY_BARCA_STARTED_BY"
"""The node's number and the run's address. Ray logs it, and hands it down to further tasks."""
ITS_OWN = "RAY_BARCA_ITS_OWN"
"""The names of the variables that the step gave the task, between `=` signs."""
_JOIN = "barca.runtime.worker.task.join_as_nested"
node = 0
"""The one whose step this worker is in."""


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
        ours = {ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR: _JOIN, VARIABLE: f"{node} {address}"}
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


def watch(watcher: Watcher, channel: Channel, words: frozenset[str]) -> None:
    """In a nested worker, where no step begins or ends. `words` stand for those of the step's code."""
    rank, told = int(os.environ[VARIABLE].split()[0]), set[evidence.Item]()
    code = Code({}, frozenset(), frozenset(), words, loads_code=True)

    def tell(item: evidence.Item) -> None:
        if item not in told:
            told.add(item)
            with hooks.paused():
                if found := watcher.taken_now(item, code):
                    channel.ask(Seen(rank, Reads(tuple((*each, value) for each, value in found.items()))))

    watcher.on_read = tell
    watcher.begin(NodeSpec("", "", "asset", "", (), [], None, False, False, code, frozenset()))
    channel.streams.start(0, rank + 1)
    channel.streams.end()
