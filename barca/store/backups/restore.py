"""Restoring a ledger from a backup or an export, or resetting it: find, fetch, load, swap.

The new ledger is built beside the old, which is then swapped out while no command has it open.
Nothing is lost: the old one stays as its export, and as itself too if it could not be exported.
"""

import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from msgspec import DecodeError, Struct, json

from barca.errors import InfraError
from barca.planner.hashing import file_digest
from barca.settings.config import Settings, env_of
from barca.store import disk_usage
from barca.store.backups import names
from barca.store.ledger.database import FORMAT, has_problems, translate_errors
from barca.store.ledger.export import Note, export, files, locked, tables
from barca.store.ledger.ledger import EXPORTED, Ledger, decode_record, decode_run
from barca.store.ledger.locks import Locks, without_a_server
from barca.store.ledger.logs import decode_chunk
from barca.store.remote import connections

_DECODERS = {"runs": decode_run, "records": decode_record, "logs": decode_chunk}
_WAIT_SECONDS = 2
"""For a command that is only reading, such as `barca status`."""


class BackupCopy(Struct):
    """One copy of a backup, on this disk or in the store."""

    source: str  # a path or a URL
    size: int
    sidecar: names.Sidecar


Backups = dict[str, dict[str, BackupCopy]]
"""The copies of each backup, by name (newest first) and then by location ("local" before "store")."""


def find_backups(settings: Settings) -> tuple[Backups, connections.StoreError | None]:
    """Return all backups, and the error if the store could not be listed."""
    locations, failure = {"local": _local(names.local_folder(settings))}, None
    try:
        if store := names.store_folder(settings):
            locations["store"] = stored_backups(store, settings)
    except connections.StoreError as error:
        failure = error
    found = sorted({name for copies in locations.values() for name in copies}, reverse=True)
    return {
        n: {location: copies[n] for location, copies in locations.items() if n in copies} for n in found
    }, failure


def fetch_backup(location: str, copy: BackupCopy, to: str, settings: Settings) -> None:
    """Copy a backup to the path `to`. Raises `Unusable` unless it is the file that its sidecar describes."""
    files.remove(to)
    try:
        if location == "store":
            connections.get(copy.source, to, settings)
        else:
            shutil.copyfile(copy.source, to)
            if location == "file" and os.path.exists(f"{copy.source}-wal"):
                shutil.copyfile(f"{copy.source}-wal", f"{to}-wal")
    except FileNotFoundError:
        raise Unusable("is gone") from None
    if copy.sidecar.digest not in (None, file_digest(to)):
        raise Unusable("is damaged: it does not have the digest that its sidecar records")


def _local(folder: str) -> dict[str, BackupCopy]:
    found = {}
    for name in names.backups_among(os.listdir(folder) if os.path.isdir(folder) else ()):
        path, sidecar = f"{folder}/{name}.db", Path(f"{folder}/{name}.json")
        with suppress(FileNotFoundError):  # a run may be pruning
            found[name] = BackupCopy(
                path, os.path.getsize(path), _sidecar(sidecar.read_bytes() if sidecar.exists() else b"")
            )
    return found


def stored_backups(store: str, settings: Settings) -> dict[str, BackupCopy]:
    try:
        listed = connections.call(store, settings, "ls", detail=True)
    except FileNotFoundError:
        connections.check(store, settings)  # a bucket that does not exist is not one with no backups
        return {}
    sizes = {os.path.basename(entry["name"]): entry["size"] for entry in listed}

    def describe(name: str) -> BackupCopy:
        data = b""
        with suppress(FileNotFoundError):
            data = connections.call(f"{store}/{name}.json", settings, "cat_file")
        return BackupCopy(f"{store}/{name}.db", sizes[f"{name}.db"], _sidecar(data))

    found = names.backups_among(sizes)
    return dict(zip(found, connections.map_concurrently(describe, found, settings.access), strict=True))


def _sidecar(data: bytes) -> names.Sidecar:
    """Decode a sidecar. A missing or damaged one reads as empty, since a backup does not depend on it."""
    try:
        return json.decode(data, type=names.Sidecar)
    except (DecodeError, UnicodeError):
        return names.Sidecar()


class Unusable(Exception):
    """A file cannot be restored. The message continues a sentence that starts with the file's name."""


def load(path: str, ledger: Ledger) -> None:
    """Fill a new ledger. `path` must be a private copy, since SQLite may write to it."""
    found = files.format_of(path)
    if found is None:
        raise Unusable("is not a database that this Barca wrote")
    if found > FORMAT:
        raise Unusable(f"has format {found}, from a newer Barca, and this one reads up to format {FORMAT}")
    try:
        with closing(files.connect(path)) as connection:
            (verdict,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
            if verdict != "ok":
                raise Unusable(f"is damaged: {verdict.splitlines()[-1]}")
            ledger.fill({name: _checked(connection, name) for name in EXPORTED})
    except (sqlite3.DatabaseError, DecodeError, UnicodeError, TypeError) as error:
        raise Unusable(f"is damaged: {error}") from None


def _checked(connection: sqlite3.Connection, database: str) -> Iterator[tables.Entry]:
    decode = _DECODERS.get(database, len)
    for key, data in tables.select(connection, database):
        decode(data)
        yield key, data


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
        disk_usage.forget(self._root, self._state_folder)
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
