"""The server's lock on its environment's folder, and restoring that folder if a user deletes it."""

import asyncio
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress

from barca.errors import BarcaError
from barca.settings.config import Settings
from barca.store.ledger.database import translate_errors
from barca.store.ledger.ledger import keep_out_of_git
from barca.store.ledger.locks import SERVE_LOCK, without_a_server
from barca.system.file_locks import is_locked, locked_file

_CHECK_SECONDS = 1
_ALIVE_LOCK = "queue.lock"
"""A second lock for others to test, since testing `SERVE_LOCK` could keep a server from starting."""


class StateDir(ExitStack):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._root, self._folder = settings.root, settings.state_path
        self._lock = f"{self._folder}/{SERVE_LOCK}"
        self._held: int | None = None

    def make(self) -> None:
        os.makedirs(self._folder, exist_ok=True)
        keep_out_of_git(self._root)

    def lock(self) -> None:
        self.close()
        self.make()
        self.enter_context(without_a_server(self._folder))
        self.enter_context(locked_file(f"{self._folder}/{_ALIVE_LOCK}"))
        self._held = inode(self._lock)

    async def restore_when_deleted(
        self, restorers: Iterable[Callable[[], None]], log: Callable[[str], None]
    ) -> None:
        """Watch the folder, and call `restorers` to write the server's files again.

        If the whole project was deleted, it is not brought back.
        """
        lost, last_message = False, ""
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            lost = lost or inode(self._lock) != self._held
            if not (lost and os.path.isdir(self._root)):
                continue
            try:
                with translate_errors(self._folder):
                    self.lock()
                    for restore in restorers:
                        restore()
                lost, message = False, "the server's queue, schedules and token are written again"
            except BarcaError as error:
                message = error.message
            if message != last_message:
                log(f"warning: {self._folder} was deleted: {message}")
            last_message = message if lost else ""


def has_server(folder: str) -> bool:
    """Return whether a server that executes runs is using this folder."""
    with suppress(OSError), open(f"{folder}/{_ALIVE_LOCK}", "rb") as file:
        return is_locked(file.fileno())
    return False


def inode(path: str) -> int | None:
    with suppress(OSError):
        return os.stat(path).st_ino
    return None
