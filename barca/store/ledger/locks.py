"""Locks between commands: one per live run, and one per result that a run is computing.

Each is a byte of one empty file, so the kernel frees them however their holder ends. A node's
keys lie side by side, which lets the kernel merge a chunk's locks into one.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from barca.errors import InfraError
from barca.planner.hashing import digest

SERVE_LOCK = "serve.lock"
_PRESENCE = 0
"""Shared by every command that relies on artifacts staying where they are."""
_KEY_BITS = 23
_CLAIMS_FROM = 1 << 61
_LEDGER = 1 << 62
"""Shared by every command that has the ledger open. Whoever replaces the ledger takes it alone."""


class Locks:
    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self._path, self._entered = path, False

    def enter(self) -> None:
        """Keep eviction off current results until this is closed. Waits for a turn of it to end."""
        if not self._entered:
            fcntl.lockf(self._descriptor, fcntl.LOCK_SH, 1, _PRESENCE)
            self._entered = True

    @contextmanager
    def solitude(self) -> Iterator[bool]:
        """Whether no other process has entered. If so, none can until the block ends."""
        try:
            yield self.take(_PRESENCE)
        finally:
            if self._entered:
                self._try(fcntl.LOCK_SH, _PRESENCE)
            else:
                self.release(_PRESENCE)

    def take(self, place: int) -> bool:
        return self._try(fcntl.LOCK_EX, place)

    def release(self, *places: int) -> None:
        """With one call for each row of neighbours."""
        given = set(places)
        firsts = sorted(place for place in given if place - 1 not in given)
        lasts = sorted(place for place in given if place + 1 not in given)
        for first, last in zip(firsts, lasts, strict=True):
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, last - first + 1, first)

    def release_claims(self) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, _LEDGER - _CLAIMS_FROM, _CLAIMS_FROM)

    def is_held(self, place: int) -> bool:
        """By another process."""
        if free := self._try(fcntl.LOCK_SH, place):
            self.release(place)
        return not free

    def share_ledger(self) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_SH, 1, _LEDGER)

    def take_ledger(self) -> bool:
        return self.take(_LEDGER)

    def is_alone(self) -> bool:
        """Whether no other process shares the ledger, which this one does."""
        alone = self.take_ledger()
        self.share_ledger()
        return alone

    def is_gone(self) -> bool:
        """Whether the ledger's folder has been deleted or moved since this was opened."""
        try:
            return not os.path.samestat(os.fstat(self._descriptor), os.stat(self._path))
        except FileNotFoundError:
            return True

    def close(self) -> None:
        os.close(self._descriptor)

    def _try(self, mode: int, place: int) -> bool:
        try:
            fcntl.lockf(self._descriptor, mode | fcntl.LOCK_NB, 1, place)
        except (BlockingIOError, PermissionError):
            return False
        return True


@contextmanager
def without_a_server(home: str) -> Iterator[None]:
    """Holds `serve.lock` in an environment's folder: as its server, or to keep one from starting."""
    with open(f"{home}/{SERVE_LOCK}", "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InfraError(
                f"`barca serve` is running on {home}", "Stop it first, or use another --env."
            ) from None
        yield


def claims_place(node: str, identity: str) -> int:
    """Where the claim on a node's first key is. Run locks lie below all claims, at their number."""
    return _CLAIMS_FROM + (int(digest(node, identity)[:9], 16) << _KEY_BITS)
