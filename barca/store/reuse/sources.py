"""The ledgers that hold another environment's records. They are only read.

Copies of its backups and of its server's records are kept in this environment's `reuse/<env>/` folder.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, suppress

from barca.errors import UsageError
from barca.planner.records import Reads, Record
from barca.planner.renames import Identity
from barca.settings.config import Settings
from barca.store.backups import names
from barca.store.ledger.database import translate_errors
from barca.store.ledger.identities import Identities
from barca.store.ledger.ledger import Ledger
from barca.store.remote import catalog, connections
from barca.store.team.bundles import check_artifacts

Found = tuple[Record, str | None]
"""A record, and its artifact's pack in the store: "" for no known pack, and None if it was not uploaded."""


class Source:
    """One ledger of the other environment, which is opened when it is first asked."""

    def __init__(self, other: Settings, folder: str, declared: Callable[[], dict[str, Identity]]) -> None:
        self._other, self._folder, self._declared = other, folder, declared
        self._ledger: Ledger | None = None
        self._old_names: dict[str, str] = {}  # of the nodes renamed since that environment last ran
        self._copied: set[str] = set()

    def close(self) -> None:
        if self._ledger:
            self._ledger.close()
            self._ledger = None

    def find(self, node: str, key: str, run_hash: str, reads: dict[str, Reads]) -> list[Found]:
        """Return a key's results with this run hash, newest first, and add what they read to `reads`.

        A check's pass does not count if it has failed since.
        """
        with translate_errors(f"{self._other.root}/{self._folder}/ledger"):
            ledger = self._open()
            node = self._old_names.get(node, node)
            records = [ledger.record(i) for each, i in ledger.candidates(node, key) if each == run_hash]
            failures = (i for each, i in ledger.failures(node, key) if each == run_hash) if records else ()
            failed = max((ledger.record(each).created for each in failures), default=-1)
            found = []
            for record in (each for each in records if each.created > failed):
                copy = catalog.copy_of(ledger, record.artifact)
                pack = copy.pack if copy else None if self._folder == self._other.state_folder else ""
                with suppress(UsageError):  # a backup may come from any machine
                    check_artifacts([record.artifact], [pack or ""], self._other.state_folder)
                    found.append((record, pack))
                for name in record.outcome.reads:
                    while name and name not in self._copied:
                        self._copied.add(name)
                        name = reads.setdefault(name, ledger.reads(name)).parent
            return found

    def origin(self) -> str:
        """Return the origin in the names of this ledger's backups, or "" if there is no ledger."""
        with translate_errors(f"{self._other.root}/{self._folder}/ledger"):
            ledger = self._open()
        return names.origin(ledger.root, ledger.identity) if ledger.exists else ""

    def _open(self) -> Ledger:
        if not self._ledger:
            self._ledger = Ledger(self._other.root, self._folder)
            self._old_names = Identities(self._ledger).renames(self._declared())
        return self._ledger


def copies_folder(settings: Settings, other: Settings) -> str:
    return f"{settings.state_folder}/reuse/{other.env}"


def backup_folders(settings: Settings, other: Settings, skipped: str) -> Iterator[str]:
    """Yield a ledger for the newest backup that each machine has put in the other environment's store.

    A backup is downloaded once. `skipped` is the origin whose ledger is on this disk.
    """
    from barca.store.backups.restore import Replacement, Unusable, fetch_backup, load, stored_backups

    store = names.store_folder(other)
    backups = stored_backups(store, other) if store else {}
    newest = {names.origin_of(name): name for name in sorted(backups) if names.origin_of(name) != skipped}
    folder = f"{copies_folder(settings, other)}/backups"
    path = f"{settings.root}/{folder}"
    for name in set(os.listdir(path) if os.path.isdir(path) else ()).difference(newest.values()):
        shutil.rmtree(f"{path}/{name}", ignore_errors=True)
    for name in sorted(newest.values(), reverse=True):
        if not os.path.exists(f"{path}/{name}"):
            with Replacement(settings) as staged:
                try:
                    fetch_backup("store", backups[name], staged.copy, other)
                    with closing(Ledger(settings.root, f"{staged.folder}/loaded")) as ledger:
                        load(staged.copy, ledger)
                except Unusable as error:
                    raise connections.StoreError(f"{backups[name].source} {error}") from None
                os.makedirs(path, exist_ok=True)
                with suppress(OSError):  # another command was quicker
                    os.rename(f"{staged.folder}/loaded", f"{path}/{name}")
        yield f"{folder}/{name}"
