"""The names of backups, and which ones are kept.

A backup is `<time>-<origin>.db` with a sidecar `.json`. Only files named like that are ever removed.
"""

import os
import re
import time
from collections.abc import Iterable

from msgspec import Struct

from barca.planner.hashing import digest
from barca.settings.config import Settings
from barca.text.formats import iso

KEPT = 5
_OTHERS_KEPT_SECONDS = 7 * 86400
_NAME = re.compile(r"(\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d\.\d{3}Z-[0-9a-f]{8})\.db")


class Sidecar(Struct):
    """The description of a backup, which is stored beside it as JSON."""

    run_id: str | None = None
    rows: int | None = None
    digest: str | None = None
    barca_version: str | None = None
    db_format: int | None = None
    host: str | None = None
    project: str | None = None


def local_folder(settings: Settings) -> str:
    return f"{settings.state_path}/backups"


def store_folder(settings: Settings) -> str | None:
    return f"{settings.remote.state}/backups" if settings.remote and settings.remote.state else None


def origin(root: str, ledger_identity: bytes) -> str:
    """Identify the ledger that a backup is of.

    A new ledger differs, so its backups do not displace a lost one's.
    """
    return digest(os.uname().nodename, root, ledger_identity.hex())[:8]


def origin_of(name: str) -> str:
    return name[-8:]


def backups_among(paths: Iterable[str]) -> list[str]:
    """Return the names of the backups among these paths, without `.db` and newest first."""
    found = (_NAME.fullmatch(os.path.basename(path)) for path in paths)
    return sorted({match[1] for match in found if match}, reverse=True)


def surplus(names: list[str], newest: str) -> list[str]:
    """Return the backups to remove: all but the newest five, and other origins' last within a week."""
    others = [name for name in names if name != newest]
    since = iso(time.time() - _OTHERS_KEPT_SECONDS).replace(":", "-")
    last = {origin_of(name): name for name in reversed(others) if name >= since}
    last.pop(origin_of(newest), None)
    spared = sorted(last.values(), reverse=True)[:KEPT]
    return [name for name in others[KEPT - 1 :] if name not in spared]
