"""The thin client: handing a command, its environment and its streams to the resident engine.

Its start-up is most of what a cached command costs, so it imports only what is built into the
interpreter.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import sys

from barca.system.permissions import is_private_folder, umask

ACCEPTED = b"A"
"""A runner's first reply. Until it comes nothing has happened, so the command may be tried again."""
LOST, CANCELLED = -1, -2
"""Returned in place of an exit code when the runner ended without sending one."""
AS_ENGINE = "--as-engine"
"""The first argument with which `control` runs `barca` to start an engine."""
COMPLETING = "_BARCA_COMPLETE"
"""Set by a shell that wants completions. click reads the rest of its request from `os.environ`."""
IDEMPOTENCY_KEY = "_BARCA_IDEMPOTENCY_KEY"
"""Set for a command that only submits a run to a server and follows it."""
RETRY = "_BARCA_RETRY"
"""Set when the client executes such a command again itself, because its runner was lost."""
_START_UP_PREFIXES = (
    *("PYTHON", "LD_", "DYLD_", "LC_", "MALLOC_", "GLIBC_", "BARCA_PORTABLE"),
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),  # the GPUs that Ray hands out
    *("GCSFS_", "GCE_", "NO_GCE_"),  # read as a prewarmed runner imports the library for GCS
)
_APPLIED_PER_RUN = (
    "PYTHONPATH",
    "PYTHONUNBUFFERED",
    "PYTHONDONTWRITEBYTECODE",
    "PYTHONSTARTUP",
    "PYTHONBREAKPOINT",
)


def engines_folder() -> str:
    return os.environ.get("BARCA_ENGINE_DIR") or f"/tmp/barca-{os.getuid()}"


def start_up_variables() -> dict[str, str]:
    """Return the variables that a process reads only as it starts. An engine serves one set of them."""
    return {
        name: value
        for name, value in os.environ.items()
        if (name.startswith(_START_UP_PREFIXES) or name == "LANG") and name not in _APPLIED_PER_RUN
    }


def _inherited_limits() -> list[object]:
    """Return what children inherit and cannot undo: priority, groups, cores, limits and mounts."""
    found: list[object] = [os.getpriority(os.PRIO_PROCESS, 0), os.getgid(), os.getgroups()]
    if sys.platform == "linux" and os.path.exists("/proc/self/limits"):
        with open("/proc/self/limits", "rb", 0) as limits:
            found += [limits.read(4096), sorted(os.sched_getaffinity(0))]
        found += [os.readlink("/proc/self/ns/mnt"), os.readlink("/proc/self/ns/net")]
    return found


def engine_socket() -> str:
    """Return the socket of the engine for this Python environment and this shell's start-up settings."""
    variables = sorted(start_up_variables().items())
    identity = ascii((sys.prefix, sys.version, __file__, variables, _inherited_limits()))
    return f"{engines_folder()}/{int.from_bytes(identity.encode()) % (2**64 - 59):x}.sock"


def send(path: str, argv: list[str]) -> int | None:
    """Have an engine execute the command, and return its exit code, or None if no engine took it."""
    try:
        connection = hand_over(path, (argv, os.getcwd(), dict(os.environ), umask()), (1, 2))
    except FileNotFoundError:  # the working directory is gone
        return None
    if connection is None:
        return None
    try:
        return _await_exit_code(connection)
    finally:
        connection.close()


def hand_over(path: str, request: tuple[object, ...], streams: tuple[int, int]) -> _socket.socket | None:
    """Send the arguments, directory, environment and umask, and two streams. Return None if no engine
    listens.
    """
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        if is_private_folder(os.path.dirname(path)):  # the environment goes to whoever listens there
            connection.settimeout(None)
            if IDEMPOTENCY_KEY in os.environ:
                # The engine reads no request. A named socket tells it that this command needs no workers.
                connection.bind(name := f"{path}.{os.getpid()}")
                os.unlink(name)
            connection.connect(path)
            data = marshal.dumps(request)  # type: ignore[arg-type]
            descriptors = b"".join(number.to_bytes(4, sys.byteorder) for number in streams)
            rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)
            connection.sendmsg([len(data).to_bytes(4)], [rights])
            connection.sendall(data)
            return connection
    except OSError:
        pass
    connection.close()
    return None


def _await_exit_code(connection: _socket.socket) -> int | None:
    """Wait for the runner's reply, relaying Ctrl-C and SIGTERM to it as a byte."""
    interrupted = []

    def relay(*_: object) -> None:
        interrupted.append(True)
        connection.send(b"!")

    handlers = {number: _signal.signal(number, relay) for number in (_signal.SIGINT, _signal.SIGTERM)}
    replies = b""
    try:
        while len(replies) < 2 and (reply := connection.recv(2)):
            replies += reply
    except OSError:
        pass
    for number, handler in handlers.items():
        _signal.signal(number, handler)
    if len(replies) == 2:
        return replies[1]
    return CANCELLED if interrupted else LOST if replies else None
