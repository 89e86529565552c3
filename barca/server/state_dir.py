"""The server's hold on its environment's folder, which a user may delete under it."""

import asyncio
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress

from barca.errors import BarcaError
from barca.settings.config import Settings
from barca.store.ledger.database import translate_errors
from barca.store.ledger.ledger import keep_out_of_git
from barca.store.ledger.locks import SERVE_LOCK, without_a_server

_CHECK_SECONDS = 1


class StateDir(ExitStack):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._root, self._folder = settings.root, settings.state_path
        self._lock = f"{self._folder}/{SERVE_LOCK}"
        self._held: int | None = None

    def make(self) -> None:
        os.makedirs(self._folder, exist_ok=True)
        keep_out_of_git(self._root)

    def take(self) -> None:
        self.close()
        self.make()
        self.enter_context(without_a_server(self._folder))
        self._held = inode(self._lock)

    async def keep(self, restorers: Iterable[Callable[[], None]], say: Callable[[str], None]) -> None:
        """`restorers` write the server's files again. A project that has itself gone is not brought back."""
        lost, said = False, ""
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            lost = lost or inode(self._lock) != self._held
            if not (lost and os.path.isdir(self._root)):
                continue
            try:
                with translate_errors(self._folder):
                    self.take()
                    for restore in restorers:
                        restore()
                lost, news = False, "the server's queue, schedules and token are written again"
            except BarcaError as error:
                news = error.message
            if news != said:
                say(f"warning: {self._folder} was deleted: {news}")
            said = news if lost else ""


def inode(path: str) -> int | None:
    with suppress(OSError):
        return os.stat(path).st_ino
    return None
