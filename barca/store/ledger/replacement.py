"""Replacing a ledger, for `barca state restore` and `reset`.

The new one is built whole beside the old, which is then swapped out while no command has it open.
Nothing is lost: the old one stays as its export, and as itself too if it could not be exported.
"""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from barca.errors import InfraError
from barca.settings.config import Settings, env_of
from barca.store.eviction import meter
from barca.store.ledger.database import has_problems, translate_errors
from barca.store.ledger.export import Note, export, files, locked
from barca.store.ledger.export.loading import Unusable, load
from barca.store.ledger.ledger import Ledger, decode_record
from barca.store.ledger.locks import Locks, without_a_server

_WAIT_SECONDS = 2
"""For a command that is only reading, such as `barca status`."""


class Replacement:
    """A new ledger that is built in a staging folder and then swapped for the environment's own."""

    def __init__(self, settings: Settings) -> None:
        self._root, self._state_folder = settings.root, settings.state_folder
        self._state_path = settings.state_path
        self._staging = f"{self._state_folder}/staging/{os.getpid()}"  # where it is evicted if this is killed
        self.folder = f"{self._root}/{self._staging}"
        self.copy = f"{self.folder}/metadata.db"

    def __enter__(self) -> "Replacement":
        os.makedirs(self.folder, exist_ok=True)
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(OSError):
            os.rmdir(os.path.dirname(self.folder))

    def build(self, empty: bool = False) -> None:
        """Build the new ledger from the export at `self.copy`, or an empty one. Raises `Unusable`."""
        shutil.rmtree(f"{self.folder}/ledger", ignore_errors=True)
        with closing(Ledger(self._root, self._staging)) as ledger:
            if empty:
                ledger.fill({})
            else:
                load(self.copy, ledger)
                self._refuse_another_environment(ledger)

    def _refuse_another_environment(self, ledger: Ledger) -> None:
        """Refuse another environment's history, whose records name files that its owner may evict."""
        found = (decode_record(data).outcome.artifact for _, data in ledger.scan("records"))
        artifact = next(filter(None, found), None)
        if artifact and (owner := artifact.path.rpartition("/artifacts/")[0]) != self._state_folder:
            raise Unusable(f"is the history of env {env_of(owner)}, not of {env_of(self._state_folder)}")

    def swap(self, suffix: str, note: Note) -> tuple[list[str], str | None]:
        """Put the new ledger in place.

        Return the old export's new paths, and the old ledger's if it was kept.
        """
        folder, path = f"{self._state_path}/ledger", f"{self._state_path}/metadata.db"
        kept = None if self._export_old(note) else f"{folder}.unreadable-{files.stamp()}"
        with without_a_server(self._state_path), _exclusive_ledger(folder), locked(path):
            moved = _move_aside(path, path + suffix) if files.format_of(path) is not None else []
            if kept:
                os.mkdir(kept)
                os.rename(f"{folder}/data.mdb", f"{kept}/data.mdb")
            with suppress(FileNotFoundError):
                os.unlink(f"{folder}/lock.mdb")
            os.replace(f"{self.folder}/ledger/data.mdb", f"{folder}/data.mdb")
        with closing(Ledger(self._root, self._state_folder)) as ledger:
            ledger.is_new = True
            export(ledger, note)
        meter.forget(self._root, self._state_folder)
        return moved, kept

    def _export_old(self, note: Note) -> bool:
        """Export the old ledger, and return whether that worked.

        It is verified first, since damage can crash LMDB.
        """
        folder = f"{self._state_path}/ledger"
        if not os.path.exists(f"{folder}/data.mdb"):
            return True
        live = []
        with suppress(InfraError), translate_errors(folder):
            if not has_problems(folder):
                with closing(Ledger(self._root, self._state_folder)) as ledger:
                    runs = filter(None, map(ledger.run, ledger.running()))
                    if not (live := [run.run_id for run in runs if run.status == "running"]):
                        export(ledger, note)
                        return True
        if live:
            raise _busy(f"run {live[0]} is in progress")
        return False


def _move_aside(path: str, to: str) -> list[str]:
    """Move an export without overwriting what an earlier restore moved, which may be the only copy of it."""
    if os.path.exists(to):
        files.move(to, f"{to}-{files.stamp()}")
    return files.move(path, to)


@contextmanager
def _exclusive_ledger(folder: str) -> Iterator[None]:
    os.makedirs(folder, exist_ok=True)
    with closing(Locks(f"{folder}/claims")) as locks:
        deadline = time.monotonic() + _WAIT_SECONDS
        while not locks.take_ledger():
            if time.monotonic() > deadline:
                raise _busy("another barca command is using this environment")
            time.sleep(0.02)
        yield


def _busy(cause: str) -> InfraError:
    return InfraError(f"{cause}, so nothing was changed", "Wait for it to end, or stop it, and try again.")
