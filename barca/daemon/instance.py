"""An engine's private folder, with Ray's files, its token and its sockets. It is removed when the engine
ends.
"""

import fcntl
import os
import re
import shutil
import socket
import sys
from contextlib import AbstractContextManager, suppress

from barca.system.file_locks import locked_folder

MAX_FOLDER_LENGTH = 30
"""A socket's path may have 103 bytes on macOS and 107 on Linux. Ray adds up to 64, and the pid up to 8."""
START_FAILED = "!"
"""If Ray did not start, the address file holds this and the traceback."""
_SOCKET = re.compile(r"[0-9a-f]{12,16}\.sock|(\d{1,7})\.private")


class Instance:
    """The folder of the engine with this pid, inside the folder that all of a user's engines share."""

    def __init__(self, engines: str, pid: int) -> None:
        self.pid = pid
        self.started = 0.0  # known once it is found to be live
        self.folder = os.path.join(engines, str(pid))
        self.fork_socket = os.path.join(self.folder, "fork")
        self.address_file = os.path.join(self.folder, "address")
        self.log = os.path.join(self.folder, "engine.log")
        self._identity = os.path.join(self.folder, "barca-engine")

    def run_socket(self, runner: int) -> str:
        """Return the path at which the runner with this pid listens for its workers."""
        return os.path.join(self.folder, f"run-{runner}")

    def create(self) -> None:
        """Make the folder, and hold its lock for as long as this process lives."""
        self.remove()
        os.mkdir(self.folder, 0o700)
        descriptor = os.open(self._identity, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
        os.write(descriptor, os.fsencode(sys.prefix))

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def is_live(self) -> bool:
        """Return whether the engine is running, and serves this Python environment."""
        return self._state() == (sys.prefix, True)

    def is_abandoned(self) -> bool:
        """Return whether the engine was killed. A folder with no identity file may be the user's, or new."""
        python, locked = self._state()
        return bool(python) and not locked

    def _state(self) -> tuple[str, bool]:
        """Return the Python environment that the engine serves, and whether it holds its lock."""
        python = ""
        try:
            with open(self._identity, "rb") as file:
                python, self.started = os.fsdecode(file.read()), os.fstat(file.fileno()).st_mtime
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return python, isinstance(error, BlockingIOError | PermissionError)
        return python, False

    def remove_logs(self, pids: set[int]) -> None:
        """Remove Ray's log files of these ended processes. It leaves a dozen for each job."""
        endings = tuple(
            f"{dash}{pid}.{suffix}" for pid in pids for dash in "-_" for suffix in ("log", "out", "err")
        )
        for folder, _, names in os.walk(os.path.join(self.folder, "session_latest", "logs")):
            for name in names:
                if name.endswith(endings):
                    with suppress(OSError):
                        os.unlink(os.path.join(folder, name))


def instances(engines: str) -> list[Instance]:
    names = os.listdir(engines) if os.path.isdir(engines) else []
    return [Instance(engines, int(name)) for name in sorted(names) if name.isdecimal()]


def is_listening(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(path)
        except (ConnectionRefusedError, FileNotFoundError):
            return False
        except BlockingIOError:  # its queue is full
            pass
    return True


def exclusively(engines: str) -> AbstractContextManager[int]:
    """Take the lock that whoever adds or removes an engine's socket in this folder must hold."""
    return locked_folder(engines)


def remove_abandoned(engines: str) -> None:
    """Remove the folders and sockets of engines that were killed."""
    with suppress(OSError), exclusively(engines):
        for instance in instances(engines):
            if instance.is_abandoned():
                instance.remove()
        for name in filter(None, map(_SOCKET.fullmatch, os.listdir(engines))):
            path, owner = os.path.join(engines, name[0]), name[1]
            # A private engine would take a probe for its one command, so its socket goes with its owner.
            if not (_exists(int(owner)) if owner else is_listening(path)):
                with suppress(FileNotFoundError):
                    os.unlink(path)


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
