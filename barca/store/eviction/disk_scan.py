"""Walking `.barca/` to find its size and every item that could be deleted, and classifying the artifacts.

Sizes are those on disk, since a 20-byte result in a folder of its own takes two blocks. A symbolic link
below `.barca/` is neither followed nor offered for deletion.
"""

import os
import re
import time
from collections import Counter
from contextlib import suppress
from functools import cache, lru_cache
from stat import S_ISDIR, S_ISREG

from msgspec import msgpack

from barca.planner.records import Artifact, Record
from barca.store import packs
from barca.store.eviction.policy import Folder, Item, Kind, Pack
from barca.store.ledger.ledger import Ledger
from barca.store.ledger.tags import tagged_records
from barca.store.ledger.usage import Usage
from barca.store.remote.catalog import holds, upload_state
from barca.store.values import EXTENSIONS

_TOP = ".barca"
_RECENTLY_USED = 300
"""Seconds for which a cached copy of a remote object is left alone."""
_RESUMABLE = 7 * 86400
"""Seconds for which the scratch folder of a step that has not finished is left alone."""
_EVICTED_FROM = ("artifacts", "staging", "scratch", "unpacked", "sql-cache", "range-cache")
_COPY = re.compile(r"(ledger|metadata\.db)\.(?!lock$).+")
Entry = tuple[str, os.stat_result]
_AWAITING_RECORD = 60
"""Seconds for which a file that no record names is kept, since its record may be about to be committed."""


class DiskScan:
    """One walk of `.barca/`. Every artifact is `UNRECORDED` until `identify` classifies it."""

    def __init__(self, root: str) -> None:
        self._root, self._now = root, time.time()
        self.items: list[Item] = []
        self.artifacts: dict[str, dict[str, Item]] = {}  # by state folder, then by path
        self.fixed = Counter[
            str
        ]()  # bytes that are never evicted: "metadata", "db_copies", "backups" or "other"
        self.size = 0
        self._links: dict[tuple[int, int], Folder] = {}  # by device and inode
        if os.path.isdir(f"{root}/{_TOP}"):
            self._state_folder(_TOP)

    def _state_folder(self, state_folder: str) -> None:
        self.artifacts[state_folder] = {}
        for path, status in self._entries(state_folder):
            name, is_folder = os.path.basename(path), S_ISDIR(status.st_mode)
            if is_folder and (name in _EVICTED_FROM or path == ".barca/envs"):
                self.fixed["other"] += disk_size(status)
                for entry in self._entries(path):
                    self._content(state_folder, name, *entry)
            else:
                self.fixed[_category(name)] += self._tree(path, status)[0]

    def _content(self, state_folder: str, parent: str, path: str, status: os.stat_result) -> None:
        is_folder = S_ISDIR(status.st_mode)
        if parent == "sql-cache":
            self._sql_copies(path, status)
        elif parent == "artifacts" and is_folder:
            self._artifact_folder(state_folder, path, status)
        elif parent == "artifacts":
            self._artifact(state_folder, path, status, None)
        elif not is_folder:
            self.fixed["other"] += disk_size(status)
        elif parent == "envs":
            self.fixed["other"] += disk_size(status)
            self._state_folder(path)
        elif parent == "staging":
            self._add_folder(path, status, Kind.STAGING).kept = is_running(os.path.basename(path))
        elif parent == "scratch":
            item = self._add_folder(path, status, Kind.STAGING)
            item.kept = self._now - item.used < _RESUMABLE
        else:
            item = self._add_folder(path, status, Kind.RANGES)
            item.kept = self._now - item.used < _RECENTLY_USED

    def _artifact_folder(self, state_folder: str, path: str, status: os.stat_result) -> None:
        entries = self._entries(path)
        if entries:
            folder = Folder(path, disk_size(status), len(entries))
            for entry in entries:
                self._artifact(state_folder, *entry, folder)
        else:
            self._add(path, status, Kind.UNRECORDED).folder = Folder(path, 0, 1)

    def _artifact(self, state_folder: str, path: str, status: os.stat_result, folder: Folder | None) -> None:
        if S_ISREG(status.st_mode):
            item = self.artifacts[state_folder][path] = self._add(path, status, Kind.UNRECORDED)
            item.folder, item.home = folder, state_folder
            if status.st_nlink > 1 and path.endswith(EXTENSIONS["pickle"]):
                self._count_once(item, status)
        elif S_ISDIR(status.st_mode) and ".moved-aside" in os.path.basename(path):
            self._add_folder(path, status, Kind.MOVED_ASIDE).folder = folder
        else:
            self.fixed["other"] += self._tree(path, status)[0]

    def _count_once(self, item: Item, status: os.stat_result) -> None:
        """Move a hard link's size to what it shares with the others. Those outside `.barca/` do not count."""
        item.links = self._links.setdefault((status.st_dev, status.st_ino), Folder(item.path, item.size, 0))
        self.size -= item.size if item.links.entries else 0
        item.links.entries += 1
        item.size = 0

    def _sql_copies(self, path: str, status: os.stat_result) -> None:
        if S_ISREG(status.st_mode):
            item = self._add(path, status, Kind.SQL_COPY)
            item.kept = self._now - item.used < _RECENTLY_USED
            return
        self.fixed["other"] += disk_size(status)
        for entry in self._entries(path) if S_ISDIR(status.st_mode) else ():
            self._sql_copies(*entry)

    def _add(self, path: str, status: os.stat_result, kind: Kind) -> Item:
        self.items.append(item := Item(path, kind, disk_size(status), status.st_mtime, status.st_mtime_ns))
        return item

    def _add_folder(self, path: str, status: os.stat_result, kind: Kind) -> Item:
        item = self._add(path, status, kind)
        item.size, item.used = self._tree(path, status)
        return item

    def _tree(self, path: str, status: os.stat_result) -> tuple[int, float]:
        """Return the size of a file or folder, and when anything in it was last modified."""
        size, used = disk_size(status), status.st_mtime
        for entry in self._entries(path) if S_ISDIR(status.st_mode) else ():
            below = self._tree(*entry)
            size, used = size + below[0], max(used, below[1])
        return size, used

    def _entries(self, folder: str) -> list[Entry]:
        """List a folder and add its entries to the size. Other commands may be adding and removing files."""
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
    """Return the space that a file takes. Some filesystems report its blocks only once it is flushed."""
    return max(status.st_blocks * 512, status.st_size)


def is_running(pid: str) -> bool:
    """Return whether this text is the id of a running process."""
    if not re.fullmatch(r"[1-9][0-9]{0,8}", pid):
        return False
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _category(name: str) -> str:
    if _COPY.fullmatch(name):
        return "db_copies"
    if name == "ledger" or name.startswith("metadata.db"):
        return "metadata"
    return "backups" if name == "backups" else "other"


class _Members:
    """Makes an item of each member of a pack that a record names."""

    def __init__(self, root: str, files: dict[str, Item]) -> None:
        self._files, self._read = files, lru_cache(64)(lambda path: packs.read(f"{root}/{path}"))
        self._by_pack: dict[str, dict[str, Item]] = {}

    def item_of(self, artifact: Artifact) -> Item | None:
        if not artifact.pack or not (file := self._files.get(packs.path_of(artifact))):
            return None
        members = self._by_pack.setdefault(file.path, {})
        if artifact.path not in members and packs.find(self._read(file.path), artifact):
            size = artifact.size + packs.MARKER_BYTES
            members[artifact.path] = Item(artifact.path, Kind.UNRECORDED, size, file.used, home=file.home)
        return members.get(artifact.path)

    def in_place_of_packs(self) -> list[Item]:
        """Return all items. That of a pack with members stays only for bytes that no record names."""
        items = [item for item in self._files.values() if not self._by_pack.get(item.path)]
        for path, members in self._by_pack.items():
            if inside := list(members.values()):
                file, length = self._files[path], len(self._read(path))
                slack, file.size = file.size - length, length - sum(item.size for item in inside)
                inside += [file] * (file.size > 0)
                pack = Pack(path, slack, len(inside), file.stamp, inside)
                for item in inside:
                    item.folder = pack
                items += inside
        return items


def identify(ledger: Ledger, files: dict[str, Item], scanned_at: float, store: str | None) -> list[Item]:
    """Return a ledger's artifact files and packs' members, each as current, superseded or unrecorded.

    Several records may name one file, which is current if any of them is. `store` is where this
    environment's results are uploaded, and one that has not arrived there is kept.
    """
    usage = Usage(ledger)
    confirmed_there = upload_state(ledger).store == store
    in_use = usage.nodes_in_use()  # first: a run that ends now is then seen in the records
    decode, node_read = msgpack.Decoder(Record).decode, cache(lambda node: usage.last_read(node, ""))
    shared = set()  # by two nodes: one was renamed, and the other took its name and gave the same bytes
    members = _Members(ledger.root, files)
    for _, data in ledger.scan("records"):
        record = decode(data)
        if not (artifact := record.outcome.artifact):
            continue
        for item in filter(None, (files.get(artifact.path), members.item_of(artifact))):
            if item.records and item.node != record.node:
                shared.add(item.path)
            item.node, item.key, item.artifact = record.node, record.key, artifact
            item.used = max(item.used, record.created) if item.records else record.created
            item.records.append(record.id)
    tagged = tagged_records(ledger)
    recent = max(scanned_at - _AWAITING_RECORD, _created(ledger))
    for item in (items := members.in_place_of_packs()):
        if not item.artifact:
            item.kept = item.used >= recent
            continue
        held = confirmed_there and holds(ledger, item.artifact)
        item.kept = item.node in in_use or item.path in shared or bool(store and not held)
        item.kept = item.kept or not tagged.isdisjoint(item.records)
        if is_current(ledger, item):
            item.kind = Kind.STORE_HELD if held else Kind.CURRENT
            item.used = max(item.used, node_read(item.node), usage.last_read(item.node, item.key))
            if item.artifact.pack and not isinstance(item.folder, Pack):
                item.used = 0  # a file that was written out goes first, since its pack has the same bytes
        else:
            item.kind = Kind.SUPERSEDED
    return items


def is_current(ledger: Ledger, item: Item) -> bool:
    return any(record in item.records for _, record in ledger.candidates(item.node, item.key)[:1])


def _created(ledger: Ledger) -> float:
    """Return when a ledger was created, by its lock file. No older file can be waiting for its record."""
    try:
        return os.path.getmtime(f"{ledger.folder}/claims")
    except OSError:
        return time.time()
