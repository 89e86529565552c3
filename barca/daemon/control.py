"""Starting, inspecting and stopping engines from another process."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

from barca.daemon import thin_client
from barca.daemon.instance import (
    MAX_FOLDER_LENGTH,
    Instance,
    exclusively,
    instances,
    is_listening,
    remove_abandoned,
)
from barca.errors import InfraError, UsageError
from barca.system import log
from barca.system.permissions import is_private_folder
from barca.system.process_tree import descendants, memory_of

T = TypeVar("T")
_RUN_BARCA = "from barca.__main__ import main; main()"
"""What the `barca` script does. With `-m`, a step's libraries would take Barca for the user's script."""
_DETACH = "import os; os.fork() and os._exit(0); os.setsid(); "
_ATTEMPTS = 3
_IDLE_SECONDS = "600"
_STOP_SECONDS = 30


def run_on_engine(argv: list[str], eager: bool) -> int:
    """Hand a command to the engine, and return its exit code."""
    return connect(lambda path: thin_client.send(path, argv), outlast=True, eager=eager)


def connect(attempt: Callable[[str], T | None], outlast: bool = False, eager: bool = False) -> T:
    """Call `attempt` with an engine's socket and return its result. While that is None, start an engine and
    retry.

    With `outlast`, a private engine has ended by the time this returns. An `eager` engine starts Ray
    without waiting for a run to need it.
    """
    if not (private := is_private_mode()) and (result := attempt(thin_client.engine_socket())) is not None:
        return result
    idle, folder = _idle_seconds(), checked_folder(create=True)
    path = f"{folder}/{os.urandom(4).hex()}.private" if private else thin_client.engine_socket()
    errors = ""
    for _ in range(_ATTEMPTS):
        awaited = private and outlast
        process = _start_unless_up(path, private, 1 if private else idle, eager, detached=not awaited)
        with process if process and not awaited else nullcontext():
            result = attempt(path)
            if process and (awaited or result is None):
                with suppress(subprocess.TimeoutExpired):
                    errors = process.communicate(timeout=_STOP_SECONDS if private else 1)[1].decode(
                        errors="replace"
                    )
        if result is not None:
            return result
    raise InfraError(f"the engine did not start: {errors.strip()[-2000:]}", "Install Barca and Ray again.")


def start_in_background() -> None:
    """Start the shared engine unless it is up, and do not wait for it."""
    checked_folder(create=True)
    with _start_unless_up(thin_client.engine_socket(), False, _idle_seconds(), False, True) or nullcontext():
        pass  # leaving reaps the process that detaches the engine


def _idle_seconds() -> int:
    idle = os.environ.get("BARCA_ENGINE_IDLE_SECS") or _IDLE_SECONDS
    if not (idle.isdecimal() and 0 < int(idle) <= 1_000_000):
        raise UsageError(f"invalid BARCA_ENGINE_IDLE_SECS={idle!r}", "Make it 1 to 1000000, or unset it.")
    return int(idle)


def describe() -> list[dict[str, Any]]:
    """Return the engines of this Python environment, with the memory of all their processes."""
    live = [instance for instance in instances(thin_client.engines_folder()) if instance.is_live()]
    processes = {instance.pid: [instance.pid, *descendants(instance.pid)] for instance in live}
    return [
        {
            "pid": instance.pid,
            "folder": instance.folder,
            "uptime_seconds": round(time.time() - instance.started),
            "processes": processes[instance.pid],
            "memory_bytes": sum(map(memory_of, processes[instance.pid])),
        }
        for instance in live
    ]


def stop() -> list[int]:
    """Cancel the engines' runs, wait for the engines to end, and return their pids."""
    live = [instance for instance in instances(thin_client.engines_folder()) if instance.is_live()]
    for instance in live:
        with suppress(ProcessLookupError):
            os.kill(instance.pid, signal.SIGTERM)
    deadline = time.monotonic() + _STOP_SECONDS
    remove_abandoned(thin_client.engines_folder())
    while any(os.path.exists(instance.folder) for instance in live):
        if time.monotonic() > deadline:
            raise InfraError(
                "the engine did not stop", f"End it with `kill -9 {live[0].pid}`; that loses no result."
            )
        time.sleep(0.02)
        for instance in filter(Instance.is_abandoned, live):
            instance.remove()
    return [instance.pid for instance in live]


def is_private_mode() -> bool:
    """Return whether `BARCA_ENGINE=off` gives each command an engine of its own."""
    mode = os.environ.get("BARCA_ENGINE") or "on"
    if mode not in ("on", "off"):
        raise UsageError(f"invalid BARCA_ENGINE={mode!r}", "Make it on or off, or unset it.")
    return mode == "off"


def checked_folder(create: bool) -> str:
    """Return the engines' folder, or raise an error that says why it cannot be used."""
    folder = thin_client.engines_folder()
    fix = (
        "Set BARCA_ENGINE_DIR to a new folder with an absolute path of at most "
        f"{MAX_FOLDER_LENGTH} characters."
    )
    if len(os.fsencode(folder)) > MAX_FOLDER_LENGTH or not os.path.isabs(folder):
        raise UsageError(f"{folder} cannot hold the engine's sockets", fix)
    if not create and not os.path.lexists(folder):
        parent = next(each for each in Path(folder).parents if each.exists())
        if not (parent.is_dir() and os.access(parent, os.W_OK)):
            raise InfraError(f"cannot create {folder}: {parent} is not a writable folder", fix)
        return folder
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
    except OSError as error:
        raise InfraError(f"cannot create {folder}: {error.strerror}", fix) from None
    if not is_private_folder(folder):
        raise InfraError(
            f"{folder} is not a folder that only you can use", f"Run `chmod 700 {folder}`. Or: {fix}"
        )
    return folder


def _start_unless_up(
    path: str, private: bool, idle_seconds: int, eager: bool, detached: bool
) -> subprocess.Popen[bytes] | None:
    """Start an engine unless one is listening. Commands queue on its socket while it starts.

    A `detached` engine is no child of this process, which may live long and would have to reap it.
    """
    folder = os.path.dirname(path)
    remove_abandoned(folder)
    with exclusively(folder):
        if is_listening(path):
            return None
        with suppress(FileNotFoundError):
            os.unlink(path)
        with socket.create_server(path, family=socket.AF_UNIX, backlog=1024) as server:
            log.debug("starts an engine at %s", path)
            # Nearly empty, since every worker of every project inherits it.
            environ = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
            arguments = [str(int(each)) for each in (server.fileno(), private, idle_seconds, eager)]
            return subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-c",
                    _DETACH * detached + _RUN_BARCA,
                    thin_client.AS_ENGINE,
                    *arguments,
                ],
                env=environ | thin_client.start_up_variables(),
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[server.fileno()],
                start_new_session=True,
                umask=0o077,
            )
