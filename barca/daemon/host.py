"""The process that owns the engine's Ray cluster. It, Ray and the engine end together."""

import os
import signal
import threading
import time
import traceback
from contextlib import suppress

from barca.daemon import shim
from barca.daemon.instance import Instance, remove_abandoned
from barca.runtime import ray_compat
from barca.system import process_tree

_LAST_WRITES_SECONDS = 0.2


def host_ray(instance: Instance, ready: int, engine_alive: int, log: int) -> None:
    """Starts Ray at the first byte on `engine_alive`, which reads as ended when the engine has.

    Closes `ready` once the address is written.
    """
    wanted = threading.Event()

    def end_with_engine() -> None:
        while os.read(engine_alive, 1):
            wanted.set()
        for pid in process_tree.descendants(os.getpid()):
            process_tree.kill(pid)
        time.sleep(_LAST_WRITES_SECONDS)
        instance.remove()
        remove_abandoned(os.path.dirname(instance.folder))
        os.killpg(0, signal.SIGKILL)

    os.dup2(log, 2)
    threading.Thread(target=end_with_engine, daemon=True).start()
    os.environ[shim.FORK_SOCKET_VARIABLE] = instance.fork_socket
    wanted.wait()
    try:
        address = ray_compat.start(instance.folder, shim.__file__)
    except Exception:
        address = "!" + traceback.format_exc()
    with suppress(FileNotFoundError), open(instance.address_file, "w") as file:
        file.write(address)
    os.close(ready)
    if address.startswith("!"):
        signal.pause()  # until a runner has told its user, and stopped the engine
    os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
    if os.getppid() != instance.pid:
        signal.pause()  # the other thread is clearing up
