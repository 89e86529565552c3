"""Walking `.barca/`: its size, and every item that could be deleted.

Sizes are those on disk, since a 20-byte result in a folder of its own takes two blocks. A symbolic
link below `.barca/` is neither followed nor offered for deletion.
"""

import os
import re
import time
from collections import Counter
from contextlib import suppress
from stat import S_ISDIR, S_ISREG

from barca.store.eviction.policy import Folder, Item, Kind

_TOP = ".barca"
_RECENTLY_USED = 300
"""Seconds for which a cached copy of a remote object is left alone."""
_COPY = re.compile(r"(ledger|metadata\.db)\.(?!lock$).+")
Entry = tuple[str, os.stat_result]


class DiskScan:
    """Every artifact is `UNRECORDED` until `identify` says otherwise."""

    def __init__(self, root: str) -> None:
        self._root, self._now = root, time.time()
        self.items: list[Item] = []
        self.artifacts: dict[str, dict[str, Item]] = {}  # by state folder, then by path
        self.fixed = Counter[str]()  # the bytes of no item: "metadata", "db_copies", "backups" or "other"
        self.size = 0
        if os.path.isdir(f"{root}/{_TOP}"):
            self._state_folder(_TOP)

    def _state_folder(self, home: str) -> None:
        self.artifacts[home] = {}
        for path, status in self._entries(home):
            name, is_folder = os.path.basename(path), S_ISDIR(status.st_mode)
            if is_folder and (
                name in ("artifacts", "staging", "sql-cache", "range-cache") or path == ".barca/envs"
            ):
                self.fixed["other"] += disk_size(status)
                for entry in self._entries(path):
                    self._content(home, name, *entry)
            else:
                self.fixed[_holder(name)] += self._tree(path, status)[0]

    def _content(self, home: str, parent: str, path: str, status: os.stat_result) -> None:
        is_folder = S_ISDIR(status.st_mode)
        if parent == "sql-cache":
            self._sql_copies(path, status)
        elif parent == "artifacts" and is_folder:
            self._artifact_folder(home, path, status)
        elif parent == "artifacts":
            self._artifact(home, path, status, None)
        elif not is_folder:
            self.fixed["other"] += disk_size(status)
        elif parent == "envs":
            self.fixed["other"] += disk_size(status)
            self._state_folder(path)
        elif parent == "staging":
            self._whole(path, status, Kind.STAGING).kept = is_running(os.path.basename(path))
        else:
            item = self._whole(path, status, Kind.RANGES)
            item.kept = self._now - item.used < _RECENTLY_USED

    def _artifact_folder(self, home: str, path: str, status: os.stat_result) -> None:
        entries = self._entries(path)
        if entries:
            folder = Folder(path, disk_size(status), len(entries))
            for entry in entries:
                self._artifact(home, *entry, folder)
        else:
            self._add(path, status, Kind.UNRECORDED).folder = Folder(path, 0, 1)

    def _artifact(self, home: str, path: str, status: os.stat_result, folder: Folder | None) -> None:
        if S_ISREG(status.st_mode):
            item = self.artifacts[home][path] = self._add(path, status, Kind.UNRECORDED)
            item.folder, item.home = folder, home
        elif S_ISDIR(status.st_mode) and ".moved-aside" in os.path.basename(path):
            self._whole(path, status, Kind.MOVED_ASIDE).folder = folder
        else:
            self.fixed["other"] += self._tree(path, status)[0]

    def _sql_copies(self, path: str, status: os.stat_result) -> None:
        if S_ISREG(status.st_mode):
            item = self._add(path, status, Kind.SQL_COPY)
            item.kept = self._now - item.used < _RECENTLY_USED
            return
        self.fixed["other"] += disk_size(status)
        for entry in self._entries(path) if S_ISDIR(status.st_mode) else ():
            self._sql_copies(*entry)

    def _add(self, path: str, status: os.stat_result, kind: Kind) -> Item:
        self.items.append(item := Item(path, kind, disk_size(status), status.st_mtime, status.st_ctime_ns))
        return item

    def _whole(self, path: str, status: os.stat_result, kind: Kind) -> Item:
        item = self._add(path, status, kind)
        item.size, item.used = self._tree(path, status)
        return item

    def _tree(self, path: str, status: os.stat_result) -> tuple[int, float]:
        """Its size, and when anything in it was last modified."""
        size, used = disk_size(status), status.st_mtime
        for entry in self._entries(path) if S_ISDIR(status.st_mode) else ():
            below = self._tree(*entry)
            size, used = size + below[0], max(used, below[1])
        return size, used

    def _entries(self, folder: str) -> list[Entry]:
        """Counts them too. Other commands may be adding and removing files meanwhile."""
        found = []
        with suppress(OSError), os.scandir(f"{self._root}/{folder}") as entries:
            for entry in entries:
                try:
                    status = entry.stat(follow_symlinks=False)
                except OSError:
                    continue
                self.size += disk_size(status)
                found.append((f"{folder}/{entry.name}", status))
        return found


def disk_size(status: os.stat_result) -> int:
    """Some filesystems report a new file's blocks only once it is flushed."""
    return max(status.st_blocks * 512, status.st_size)


def is_running(pid: str) -> bool:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", pid):
        return False
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _holder(name: str) -> str:
    if _COPY.fullmatch(name):
        return "db_copies"
    if name == "ledger" or name.startswith("metadata.db"):
        return "metadata"
    return "backups" if name == "backups" else "other"
