"""The engine process from start to end."""

import gc
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from barca.daemon.fork import fork
from barca.daemon.host import host_ray
from barca.daemon.instance import Instance
from barca.runtime import ray_compat
from barca.system import process_tree

if TYPE_CHECKING:
    from barca.daemon.runner import Command

_END_SECONDS = 5


def run_engine(
    listening: int, private: bool, idle_seconds: int, eager: bool, load_command: Callable[[], "Command"]
) -> None:
    """`listening` is the socket that commands arrive on. A `private` engine ends after the first.

    Its Ray starts at once if it is `eager`, or else when a run needs it: one on a cluster never does.
    """
    commands = socket.socket(fileno=listening)
    instance = Instance(os.path.dirname(commands.getsockname()), os.getpid())
    instance.create()
    process_tree.adopt_orphans()
    host = 0
    try:
        ray_compat.import_ray(instance.folder)
        log = os.open(instance.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        ray_ready, ready = os.pipe()
        engine_alive, to_host = os.pipe()
        start_ray = cache(lambda: os.write(to_host, b"."))
        if eager:
            start_ray()
        host = fork(lambda: host_ray(instance, ready, engine_alive, log), keep=(ready, engine_alive, log))
        os.close(ready)
        # Imported while Ray starts.
        from barca.daemon.server import Server
        from barca.runtime.dispatch import driver  # noqa: F401

        server = Server(instance, commands, host, start_ray, ray_ready, load_command(), private)
        os.dup2(log, 2)  # until here, an error reaches whoever started the engine
        gc.freeze()  # a collection in a child would otherwise copy every page that it shares
        server.serve(idle_seconds)
    finally:
        if host:
            process_tree.kill_group(host)
        _end_children()
        instance.remove()


def _end_children() -> None:
    """Wait for them, so that none writes a last log file into a folder that is being removed."""
    deadline = time.monotonic() + _END_SECONDS
    with suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for pid in process_tree.descendants(os.getpid()):
                    process_tree.kill(pid)
                time.sleep(0.005)
