"""The thin client: handing a command, its environment and its streams to the resident engine.

Its start-up is most of what a cached command costs, so it imports only what is built into the
interpreter.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import sys

ACCEPTED = b"A"
"""A runner's first reply. Until it comes nothing has happened, so the command may be tried again."""
LOST, CANCELLED = -1, -2
"""In place of an exit code, when the runner ended without giving one."""
COMPLETING = "_BARCA_COMPLETE"
"""Set by a shell that wants completions. click reads the rest of its request from `os.environ`."""
BOOKMARK = "_BARCA_BOOKMARK"
"""Set for a command that only follows a server's run: see `runtime/to_server/bookmark.py`."""
_START_UP_PREFIXES = ("PYTHON", "LD_", "DYLD_", "LC_", "MALLOC_", "GLIBC_")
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
    """Those that a process reads once, as it starts, so that an engine serves only one set of them."""
    return {
        name: value
        for name, value in os.environ.items()
        if (name.startswith(_START_UP_PREFIXES) or name == "LANG") and name not in _APPLIED_PER_RUN
    }


def _confinement() -> list[object]:
    """What a process hands down to its children for good: priority, groups, cores, limits and mounts."""
    found: list[object] = [os.getpriority(os.PRIO_PROCESS, 0), os.getgid(), os.getgroups()]
    if sys.platform == "linux" and os.path.exists("/proc/self/limits"):
        with open("/proc/self/limits", "rb", 0) as limits:
            found += [limits.read(4096), sorted(os.sched_getaffinity(0))]
        found += [os.readlink("/proc/self/ns/mnt"), os.readlink("/proc/self/ns/net")]
    return found


def engine_socket() -> str:
    variables = sorted(start_up_variables().items())
    identity = ascii((sys.prefix, sys.version, __file__, variables, _confinement()))
    return f"{engines_folder()}/{int.from_bytes(identity.encode()) % (2**64 - 59):x}.sock"


def is_private(folder: str) -> bool:
    """The environment is sent to whoever listens in this folder, so it must be this user's alone."""
    status = os.lstat(folder)
    return status.st_uid == os.getuid() and status.st_mode & 0o170077 == 0o040000


def send(path: str, argv: list[str]) -> int | None:
    """The command's exit code, or None if no engine took it."""
    umask = os.umask(0o077)
    os.umask(umask)
    try:
        connection = hand_over(path, (argv, os.getcwd(), dict(os.environ), umask), (1, 2))
    except FileNotFoundError:  # the working directory is gone
        return None
    if connection is None:
        return None
    try:
        return _await_exit_code(connection)
    finally:
        connection.close()


def hand_over(path: str, request: tuple[object, ...], streams: tuple[int, int]) -> _socket.socket | None:
    """`request` is the arguments, directory, environment and umask. None if no engine listens."""
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        if is_private(os.path.dirname(path)):
            connection.settimeout(None)
            if BOOKMARK in os.environ:
                connection.bind("")  # a name tells the engine, which reads no request, that it is a follower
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
