"""Taking a backup, and deciding when to.

A command backs up before it exits if the ledger has anything worth keeping that the last backup
lacks. Once a backup has taken over a second, the next waits a minute for each second that it
took, so that backups never cost more than a few percent of the time.
"""

import math
import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from msgspec import DecodeError, Struct, json, structs

from barca import __version__
from barca.planner.hashing import file_digest
from barca.settings.config import Settings
from barca.settings.sizes import human
from barca.store import remote
from barca.store.backups import names
from barca.store.ledger.database import FORMAT
from barca.store.ledger.export import Note, export, files, locked
from barca.store.ledger.ledger import Ledger
from barca.store.remote.catalog import account_of, unmounted
from barca.store.remote.connections import each
from barca.system.file_locks import locked_file
from barca.system.files import StagedFile

_SLOW_SECONDS = 1
_HURRIED_SECONDS, _CACHED_RUN_SECONDS = 2, 10
"""The timeout after Ctrl-C, or when the store may have just used up its whole timeout."""


class BackupState(Struct):
    """What `backups/pace.json` remembers of the last backup."""

    at: float = 0
    seconds: float = 0
    uploads: int = 0  # how many results the store had confirmed: only those survive the machine
    store: str | None = None
    owed: bool = False  # something has been recorded since

    @property
    def interval(self) -> int:
        return 60 * math.ceil(self.seconds) if self.seconds > _SLOW_SECONDS else 0


def back_up_if_due(settings: Settings, ledger: Ledger, note: Note, least_pause: int = 0) -> None:
    """Raises a `StoreError` if the store did not get it. The next command then tries again."""
    folder = names.local_folder(settings)
    pace = _read_pace(folder)
    if pace.store != (store := names.store_folder(settings)):
        pace = BackupState(store=store, owed=True)
    if ledger.has_news or pace.owed or pace.uploads != ledger.count("uploads"):
        if not 0 <= time.time() - pace.at < max(pace.interval, least_pause):
            back_up(settings, ledger, note)
            return
        _write_pace(folder, structs.replace(pace, owed=True))
        if ledger.has_news and not least_pause:
            note(
                f"not backed up yet: a backup takes {pace.seconds:.1f}s, so there is one every "
                f"{pace.interval // 60} minutes at most. `barca state backup` takes one now"
            )
    elif unsent := names.backups_among(f"{path.stem}.db" for path in Path(folder).glob("*.unsent")):
        _send(settings, ledger, unsent[0], note, 0)


def back_up(settings: Settings, ledger: Ledger, note: Note) -> str:
    """Returns its name. With no store there is only the local copy."""
    folder, started = names.local_folder(settings), time.monotonic()
    os.makedirs(folder, exist_ok=True)
    name = f"{files.stamp()}-{names.origin(settings.root, ledger.identity)}"
    pace = BackupState(time.time(), uploads=ledger.count("uploads"), store=names.store_folder(settings))
    _write(settings, ledger, f"{folder}/{name}", note)
    for old in names.surplus(names.backups_among(os.listdir(folder)), name):
        for suffix in (".unsent", ".db", ".json"):
            Path(f"{folder}/{old}{suffix}").unlink(missing_ok=True)
    pace.seconds = time.monotonic() - started
    try:
        if names.store_folder(settings):
            Path(f"{folder}/{name}.unsent").touch()
            pace.seconds = _send(settings, ledger, name, note, pace.seconds)
    finally:
        _write_pace(folder, pace)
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
    """VACUUM walks every table, so damage that no update has met yet is found here, and not copied."""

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
    """Upload, then prune. Returns the seconds that the whole backup took, connecting aside."""
    folder, store, access = names.local_folder(settings), names.store_folder(settings), settings.access
    assert store and settings.remote
    if error := unmounted(ledger, settings.remote.artifacts):
        raise error
    run = ledger.current_run
    is_hurried = run and (run.status in ("error", "cancelled") or account_of(ledger).error)
    if is_hurried or (run and not run.steps_executed):  # a hung store must not hold up a cached `get`
        remote.disconnect()
        limit = _HURRIED_SECONDS if is_hurried else _CACHED_RUN_SECONDS
        access = structs.replace(access, timeout=min(access.timeout, limit))
    remote.filesystem(store, access)
    started, found = time.monotonic(), list[str]()

    def look() -> None:
        with suppress(FileNotFoundError):
            found.extend(remote.call(store, access, "ls", detail=False))

    def remove(file: str) -> None:
        with suppress(FileNotFoundError):
            remote.call(f"{store}/{file}", access, "rm_file")

    requests: list[Callable[[], None]] = [
        partial(remote.put, f"{folder}/{name}{s}", f"{store}/{name}{s}", access) for s in (".db", ".json")
    ]
    requests.append(look)
    try:
        each(lambda request: request(), requests, access)
    except FileNotFoundError:
        raise remote.StoreError(f"cannot write to {store}: no such bucket or directory") from None
    for marker in Path(folder).glob("*.unsent"):  # this backup has all that the older ones do
        if marker.stem <= name:
            marker.unlink(missing_ok=True)
    stored = names.backups_among(found)
    try:
        each(remove, [old + s for old in names.surplus(stored, name) for s in (".db", ".json")], access)
    except remote.StoreError as error:
        note(f"warning: old backups were not removed: {error.message}")
    _warn_of_others(stored, name, store, note)
    seconds, size = spent + time.monotonic() - started, os.path.getsize(f"{folder}/{name}.db")
    note(f"backed up the history ({human(size)}) to {store}/{name}.db in {seconds:.2f}s")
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


def _read_pace(folder: str) -> BackupState:
    try:
        return json.decode(Path(folder, "pace.json").read_bytes(), type=BackupState)
    except (OSError, DecodeError):
        return BackupState()


def _write_pace(folder: str, pace: BackupState) -> None:
    Path(folder, "pace.json").write_bytes(json.encode(pace))
