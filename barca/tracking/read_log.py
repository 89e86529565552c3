"""The log of what a step has read, kept beside its scratch folder for an attempt that resumes from there.

The folder's files may come from any of those reads. So they are kept only while all the reads are unchanged,
and the attempt that resumes depends on them too. A step may be killed at any time, so each read is logged as
it happens: by the worker if a hook saw it, and by the monitor if the kernel did.
"""

import marshal
import os
from collections.abc import Iterable
from typing import Any

from barca.planner.observed import UNKNOWN, Fingerprints, Item
from barca.planner.paths import is_log
from barca.tracking.kernel import notifications
from barca.tracking.kernel.notifications import ACCESS, Access

_READ, _WROTE, _LEFT = "read", "wrote", "left"
_WRITES = (notifications.WRITE, notifications.APPEND, notifications.MKDIR, notifications.MOVED_IN)


class ReadLog:
    def __init__(self, path: str, fingerprints: Fingerprints) -> None:
        self._fingerprints = fingerprints
        self.descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._logged: set[Item] = set()

    def begin(self, computation: str) -> None:
        os.write(self.descriptor, marshal.dumps(computation))

    def read(self, item: Item, fingerprint: str | None = None) -> None:
        """Log a read, by default with its present fingerprint. With "", it always counts as unchanged."""
        if item not in self._logged:
            self._append(_READ, item, self._fingerprints.take(*item) if fingerprint is None else fingerprint)

    def wrote(self, name: str, was_read: bool) -> None:
        if (_WROTE, name) not in self._logged:
            self._append(_WROTE, (_WROTE, name), _READ * was_read)

    def end(self, written: Iterable[str]) -> None:
        """Log the state in which the attempt leaves the files that it wrote, and close the log."""
        for name in written:
            self._append(_LEFT, (_LEFT, name), self._fingerprints.signature(name))
        os.close(self.descriptor)

    def _append(self, entry: str, item: Item, fingerprint: str) -> None:
        self._logged.add(item)
        os.write(self.descriptor, marshal.dumps((entry, item, fingerprint)))


def earlier_reads(path: str, computation: str, now: Fingerprints) -> tuple[list[Item], list[Access]] | None:
    """Return what earlier attempts read, or None if any of it, their code or their inputs have changed."""
    entries: list[Any] = []
    try:
        with open(path, "rb") as file:
            while file.peek(1):
                entries.append(marshal.load(file))
    except (OSError, EOFError, ValueError, TypeError):
        return None
    if entries[:1] != [computation]:
        return None
    accesses: list[Access] = [entry[1] for entry in entries[1:] if entry[0] == ACCESS]
    written = {now.path(entry[1][1]) for entry in entries[1:] if entry[0] == _WROTE}
    written |= {access[1] for access in accesses if access[0] in _WRITES}
    left = {now.path(entry[1][1]): entry[2] for entry in entries[1:] if entry[0] == _LEFT}
    if any(
        left.get(path) != now.signature(path) for path in _read_before_written(entries[1:], now) & written
    ):
        return None
    reads = [entry[1:] for entry in entries[1:] if entry[0] == _READ and now.path(entry[1][1]) not in written]
    accesses = [access for access in accesses if access[1] not in written]
    is_unchanged = all(then != UNKNOWN and now.take(*item) == then for item, then in reads if then)
    if not (is_unchanged and all(map(notifications.is_unchanged, accesses))):
        return None
    return [item for item, _ in reads], accesses


def _read_before_written(entries: list[Any], now: Fingerprints) -> set[str]:
    """Return the files, logs aside, whose earlier content an attempt has read."""
    found, written = set[str](), set[str]()
    for kind, detail, *rest in entries:
        path = now.path(detail[1])
        if kind == _WROTE or (kind == ACCESS and detail[0] in _WRITES):
            found.update([path] if rest == [_READ] else ())
            written.add(path)
        elif kind == ACCESS and detail[0] == notifications.READ and detail[2] and path not in written:
            found.add(path)
    return {path for path in found if not is_log(path)}
