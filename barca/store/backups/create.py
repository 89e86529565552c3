"""Taking a backup, and deciding when to.

A command backs up before it exits if the ledger has anything worth keeping that the last backup
lacks. Once a backup has taken over a second, the next waits a minute for each second that it
took, so that backups never cost more than a few percent of the time.
"""

import math
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from msgspec import DecodeError, Struct, field, json, structs

from barca import __version__
from barca.errors import InfraError, UsageError
from barca.planner.hashing import file_digest
from barca.settings.config import Settings
from barca.settings.sizes import format_size
from barca.store.backups import names
from barca.store.ledger.database import FORMAT
from barca.store.ledger.export import Note, export, files, locked
from barca.store.ledger.ledger import Ledger
from barca.store.remote import connections
from barca.store.remote.catalog import unmounted, upload_state
from barca.system.file_locks import locked_file
from barca.system.files import StagedFile

_STATE_FILE = "pace.json"
_SLOW_SECONDS = 1
_URGENT_SECONDS, _CACHED_RUN_SECONDS = 2, 10
"""The timeout after Ctrl-C, or when the store may have just used up its whole timeout."""


class BackupState(Struct):
    """What is remembered of the last backup, to decide when the next is due. It is stored by field name."""

    at: float = 0
    seconds: float = 0
    uploads: int = 0  # how many results the store had confirmed: only those survive the machine
    store: str | None = None
    outdated: bool = field(default=False, name="owed")  # something has been recorded since

    @property
    def interval(self) -> int:
        return 60 * math.ceil(self.seconds) if self.seconds > _SLOW_SECONDS else 0


def take_backup(settings: Settings, ledger: Ledger, note: Note) -> str:
    """Take a backup now, for `barca state backup`, and return its name."""
    if not ledger.exists:
        raise UsageError(f"env {settings.env} has no history to back up", "Run `barca get` first.")
    with _backing_up(settings):
        return _back_up(settings, ledger, note)


def back_up_if_due(settings: Settings, ledger: Ledger, note: Note, min_interval: int = 0) -> None:
    """Take a backup if one is due. After a `StoreError`, the next command uploads it."""
    with _backing_up(settings):
        _back_up_if_due(settings, ledger, note, min_interval)


def _back_up_if_due(settings: Settings, ledger: Ledger, note: Note, min_interval: int) -> None:
    folder = names.local_folder(settings)
    state = _read_state(folder)
    if state.store != (store := names.store_folder(settings)):
        state = BackupState(store=store, outdated=True)
    if ledger.needs_backup or state.outdated or state.uploads != ledger.count("uploads"):
        if not 0 <= time.time() - state.at < max(state.interval, min_interval):
            _back_up(settings, ledger, note)
            return
        _write_state(folder, structs.replace(state, outdated=True))
        if ledger.needs_backup and not min_interval:
            note(
                f"not backed up yet: a backup takes {state.seconds:.1f}s, so there is one every "
                f"{state.interval // 60} minutes at most. `barca state backup` takes one now"
            )
    elif unsent := names.backups_among(f"{path.stem}.db" for path in Path(folder).glob("*.unsent")):
        _send(settings, ledger, unsent[0], note, 0)


def _back_up(settings: Settings, ledger: Ledger, note: Note) -> str:
    """Take a backup now, upload it if there is a store, and return its name."""
    folder, started = names.local_folder(settings), time.monotonic()
    os.makedirs(folder, exist_ok=True)
    name = f"{files.stamp()}-{names.origin(settings.root, ledger.identity)}"
    state = BackupState(time.time(), uploads=ledger.count("uploads"), store=names.store_folder(settings))
    _write(settings, ledger, f"{folder}/{name}", note)
    for old in names.surplus(names.backups_among(os.listdir(folder)), name):
        for suffix in (".unsent", ".db", ".json"):
            Path(f"{folder}/{old}{suffix}").unlink(missing_ok=True)
    state.seconds = time.monotonic() - started
    try:
        if names.store_folder(settings):
            Path(f"{folder}/{name}.unsent").touch()
            state.seconds = _send(settings, ledger, name, note, state.seconds)
    finally:
        _write_state(folder, state)
    return name


def _write(settings: Settings, ledger: Ledger, stem: str, note: Note) -> None:
    base = f"{os.path.dirname(stem)}/backup"
    with locked_file(f"{base}.lock"), StagedFile(base, only_writer=True) as staged:
        _copy_export(ledger, staged.path, note)
        with closing(files.connect(staged.path)) as copy:
            counts = "SELECT (SELECT count(*) FROM runs) + (SELECT count(*) FROM materializations)"
            (rows,) = copy.execute(counts).fetchone()
        run_id = ledger.current_run.run_id if ledger.current_run else None
        sidecar = names.Sidecar(
            run_id, rows, file_digest(staged.path), __version__, FORMAT, os.uname().nodename, settings.root
        )
        Path(f"{stem}.json").write_bytes(json.encode(sidecar) + b"\n")
        staged.commit(f"{stem}.db", sync=True)


def _copy_export(ledger: Ledger, to: str, note: Note) -> None:
    """Copy the export with VACUUM, which reads every table.

    So damage is found and repaired, and not copied.
    """

    def copy() -> None:
        files.remove(to)
        with locked(path := export(ledger, note)), closing(files.connect(path)) as connection:
            connection.execute("VACUUM INTO ?", (to,))

    try:
        copy()
    except sqlite3.DatabaseError as error:
        if not files.is_damage(error):
            raise
        export(ledger, note, damaged=True)
        copy()


def _send(settings: Settings, ledger: Ledger, name: str, note: Note, spent: float) -> float:
    """Upload a backup and remove old ones.

    Return the seconds that the whole backup took, without connecting.
    """
    folder, store, access = names.local_folder(settings), names.store_folder(settings), settings.access
    assert store and settings.remote
    if error := unmounted(ledger, settings.remote.artifacts):
        raise error
    run = ledger.current_run
    is_urgent = run and (run.status in ("error", "cancelled") or upload_state(ledger).error)
    if is_urgent or (run and not run.steps_executed):  # a hung store must not hold up a cached `get`
        connections.disconnect()
        limit = _URGENT_SECONDS if is_urgent else _CACHED_RUN_SECONDS
        access = structs.replace(access, timeout=min(access.timeout, limit))
    connections.filesystem(store, access)
    started, found = time.monotonic(), list[str]()

    def list_stored() -> None:
        with suppress(FileNotFoundError):
            found.extend(connections.call(store, access, "ls", detail=False))

    def remove(file: str) -> None:
        with suppress(FileNotFoundError):
            connections.call(f"{store}/{file}", access, "rm_file")

    requests: list[Callable[[], None]] = [
        partial(connections.put, f"{folder}/{name}{s}", f"{store}/{name}{s}", access)
        for s in (".db", ".json")
    ]
    requests.append(list_stored)
    try:
        connections.map_concurrently(lambda request: request(), requests, access)
    except FileNotFoundError:
        raise connections.StoreError(f"cannot write to {store}: no such bucket or directory") from None
    for marker in Path(folder).glob("*.unsent"):  # this backup has all that the older ones do
        if marker.stem <= name:
            marker.unlink(missing_ok=True)
    stored = names.backups_among(found)
    try:
        connections.map_concurrently(
            remove, [old + s for old in names.surplus(stored, name) for s in (".db", ".json")], access
        )
    except connections.StoreError as error:
        note(f"warning: old backups were not removed: {error.message}")
    _warn_of_others(stored, name, store, note)
    seconds, size = spent + time.monotonic() - started, os.path.getsize(f"{folder}/{name}.db")
    note(f"backed up the history ({format_size(size)}) to {store}/{name}.db in {seconds:.2f}s")
    return seconds


def _warn_of_others(stored: list[str], name: str, store: str, note: Note) -> None:
    earlier = [each for each in stored if each != name]
    if not earlier or names.origin_of(earlier[0]) == names.origin_of(name):
        return
    if any(names.origin_of(each) == names.origin_of(name) for each in earlier):
        note(
            f"warning: another machine or project also backs up to {store}, and nothing merges the two "
            "histories. Give each its own [remote] uri"
        )
    else:
        note(f"note: {store} also has backups of another or a lost .barca/: see `barca state backups`")


def _read_state(folder: str) -> BackupState:
    try:
        return json.decode(Path(folder, _STATE_FILE).read_bytes(), type=BackupState)
    except (OSError, DecodeError):
        return BackupState()


def _write_state(folder: str, state: BackupState) -> None:
    Path(folder, _STATE_FILE).write_bytes(json.encode(state))


@contextmanager
def _backing_up(settings: Settings) -> Iterator[None]:
    """Name the cause of a local failure, and drop the connection, whose timeout may have been shortened."""
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise InfraError(
            f"cannot write to {settings.state_folder}/backups: {getattr(error, 'strerror', None) or error}",
            "Free some disk space, or make the folder writable.",
        ) from None
    finally:
        connections.disconnect()
