"""Listing the backups here and in the store, and bringing a copy of one to where it can be checked."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from msgspec import DecodeError, Struct, json

from barca.planner.hashing import file_digest
from barca.settings.config import Settings
from barca.store import remote
from barca.store.backups import names
from barca.store.ledger.export import files
from barca.store.ledger.export.loading import Unusable
from barca.store.remote.connections import each


class BackupCopy(Struct):
    """One copy of a backup, on this disk or in the store."""

    source: str  # a path or a URL
    size: int
    sidecar: names.Sidecar


Backups = dict[str, dict[str, BackupCopy]]
"""The copies of each backup, by name (newest first) and then by location ("local" before "store")."""


def find_backups(settings: Settings) -> tuple[Backups, remote.StoreError | None]:
    """Return all backups, and the error if the store could not be listed."""
    locations, failure = {"local": _local(names.local_folder(settings))}, None
    try:
        if store := names.store_folder(settings):
            locations["store"] = _stored(store, settings)
    except remote.StoreError as error:
        failure = error
    found = sorted({name for copies in locations.values() for name in copies}, reverse=True)
    return {
        n: {location: copies[n] for location, copies in locations.items() if n in copies} for n in found
    }, failure


def bring(location: str, copy: BackupCopy, to: str, settings: Settings) -> None:
    """Copy a backup to the path `to`. Raises `Unusable` unless it is the file that its sidecar describes."""
    files.remove(to)
    try:
        if location == "store":
            remote.get(copy.source, to, settings)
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


def _stored(store: str, settings: Settings) -> dict[str, BackupCopy]:
    try:
        listed = remote.call(store, settings, "ls", detail=True)
    except FileNotFoundError:
        remote.check(store, settings)  # a bucket that does not exist is not one with no backups
        return {}
    sizes = {os.path.basename(entry["name"]): entry["size"] for entry in listed}

    def describe(name: str) -> BackupCopy:
        data = b""
        with suppress(FileNotFoundError):
            data = remote.call(f"{store}/{name}.json", settings, "cat_file")
        return BackupCopy(f"{store}/{name}.db", sizes[f"{name}.db"], _sidecar(data))

    found = names.backups_among(sizes)
    return dict(zip(found, each(describe, found, settings.access), strict=True))


def _sidecar(data: bytes) -> names.Sidecar:
    """Decode a sidecar. A missing or damaged one reads as empty, since a backup does not depend on it."""
    try:
        return json.decode(data, type=names.Sidecar)
    except (DecodeError, UnicodeError):
        return names.Sidecar()
