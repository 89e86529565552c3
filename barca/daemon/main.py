"""The start and end of the engine, and of the host: its child that owns the Ray cluster.

The engine, the host and Ray end together, whichever of them goes first.
"""

import gc
import os
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from barca.daemon import agent_shim, shim
from barca.daemon.instance import START_FAILED, Instance, remove_abandoned
from barca.runtime import ray_compat
from barca.system import linux, process_tree
from barca.tracking.kernel import monitor

if TYPE_CHECKING:
    from barca.daemon.runner import Handler

_END_SECONDS = 5
_LAST_WRITES_SECONDS = 0.2


def run_engine(
    listening: int,
    private: bool,
    idle_seconds: int,
    eager: bool,
    load_handler: Callable[[], "Handler"],
    preload: Callable[[], None],
) -> None:
    """Serve the commands that arrive on the socket `listening`, until the engine is idle or stopped.

    A `private` engine ends after one command. An `eager` one starts Ray at once, and any other when a
    run first needs it, which a run on a cluster never does. `preload` imports what other commands need.
    """
    gc.disable()  # nearly all that imports allocate lives on
    commands = socket.socket(fileno=listening)
    instance = Instance(os.path.dirname(commands.getsockname()), os.getpid())
    instance.create()
    process_tree.adopt_orphans()
    host = 0
    try:
        ray_compat.import_ray(instance.folder)
        log = os.open(instance.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        ray_ready, ready = os.pipe()
        from_engine, to_host = os.pipe()
        start_ray = cache(lambda: os.write(to_host, b"."))
        if eager:
            start_ray()
        host = process_tree.fork(
            lambda: _host_ray(instance, ready, from_engine, log), keep=(ready, from_engine, log)
        )
        os.close(ready)
        from barca.daemon.engine import Engine  # only now, so that it is imported while Ray starts

        engine = Engine(instance, commands, host, start_ray, ray_ready, load_handler(), private)
        os.dup2(log, 2)  # until here, an error reaches whoever started the engine
        gc.freeze()  # a collection in a child would otherwise copy every page that it shares
        gc.enable()
        engine.serve(idle_seconds, preload)
    finally:
        if host:
            process_tree.kill_tree(host)
        _end_children()
        instance.remove()


def _end_children() -> None:
    """Kill and wait for all children, so that none writes a log file into a folder that is being removed."""
    deadline = time.monotonic() + _END_SECONDS
    with suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for pid in process_tree.descendants(os.getpid()):
                    process_tree.kill(pid)
                time.sleep(0.005)


def _host_ray(instance: Instance, ready: int, from_engine: int, log: int) -> None:
    """Start Ray when a byte arrives on `from_engine`, write its address to a file, and close `ready`.

    Return when one of Ray's processes exits. If the engine exits first, kill Ray and remove its files.
    """
    wanted = threading.Event()

    def end_with_engine() -> None:
        while os.read(from_engine, 1):
            wanted.set()
        for pid in process_tree.descendants(os.getpid()):
            process_tree.kill(pid)
        time.sleep(_LAST_WRITES_SECONDS)
        instance.remove()
        remove_abandoned(os.path.dirname(instance.folder))
        os.killpg(0, signal.SIGKILL)

    def publish(address: str) -> None:
        with suppress(FileNotFoundError), open(instance.address_file, "w") as file:
            file.write(address)
        os.dup2(log, ready)  # which closes the pipe, and can be repeated

    os.dup2(log, 2)
    threading.Thread(target=end_with_engine, daemon=True).start()
    # Either the engine forks the workers, or Ray starts its own and these variables give each a monitor.
    os.environ.update(
        {shim.FORK_SOCKET_VARIABLE: instance.fork_socket} if linux.ENABLED else monitor.WORKER_VARIABLES
    )
    shims = ray_compat.Shims(shim.__file__, agent_shim.__file__) if linux.ENABLED else None
    wanted.wait()
    try:
        ray_compat.start(instance.folder, shims, publish)
    except Exception:
        publish(START_FAILED + traceback.format_exc())
        signal.pause()  # until a runner has reported the error and stopped the engine
    os.wait()
    if os.getppid() != instance.pid:
        signal.pause()  # `end_with_engine` is cleaning up
