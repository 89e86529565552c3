"""An engine's private folder: Ray's files, its token and its sockets. It goes when the engine does."""

import fcntl
import os
import shutil
import sys
from contextlib import suppress

from barca.store.locks import Locks

MAX_FOLDER_LENGTH = 30
"""Ray adds to it, and the path of a socket may not pass about a hundred bytes."""


class Instance:
    def __init__(self, engines: str, pid: int) -> None:
        self.pid = pid
        self.folder = os.path.join(engines, str(pid))
        self.fork_socket = os.path.join(self.folder, "fork")
        self.address_file = os.path.join(self.folder, "address")
        self.log = os.path.join(self.folder, "engine.log")
        self._identity = os.path.join(self.folder, "python")

    def create(self) -> None:
        """Make the folder, and hold its lock for as long as this process lives."""
        self.remove()
        os.mkdir(self.folder, 0o700)
        descriptor = os.open(self._identity, os.O_RDWR | os.O_CREAT, 0o600)
        os.write(descriptor, os.fsencode(sys.prefix))
        fcntl.lockf(descriptor, fcntl.LOCK_EX)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def started(self) -> float:
        return os.path.getmtime(self._identity)

    def is_live(self) -> bool:
        """Whether its engine is running, and serves this Python environment."""
        try:
            with open(self._identity, "rb") as file:
                ours = file.read() == os.fsencode(sys.prefix)
            locks = Locks(self._identity)
        except OSError:
            return False
        held = locks.is_held(0)
        locks.close()
        return ours and held

    def remove_logs(self, pids: set[int]) -> None:
        """Ray leaves a dozen files for each job. Those of ended processes tell nobody anything."""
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


def remove_abandoned(engines: str) -> None:
    for instance in instances(engines):
        try:
            os.kill(instance.pid, 0)
        except OSError:
            instance.remove()
