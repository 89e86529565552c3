"""Locks between commands: one per running run, and one per result that a run is computing.

Each is a byte of one empty file, so the kernel frees them however their holder ends. A node's keys are
adjacent, which lets the kernel merge the locks of many keys into one.
"""

import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from barca.errors import InfraError
from barca.planner.hashing import digest

SERVE_LOCK = "serve.lock"
_ARTIFACTS = 0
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
        """Declare that this command uses the artifacts, which keeps eviction off current results."""
        if not self._entered:
            fcntl.lockf(self._descriptor, fcntl.LOCK_SH, 1, _ARTIFACTS)
            self._entered = True

    @contextmanager
    def exclusive_lock(self) -> Iterator[bool]:
        """Yield whether no other process uses the artifacts. If none does, none can until the block ends."""
        try:
            yield self.take(_ARTIFACTS)
        finally:
            if self._entered:
                self._try(fcntl.LOCK_SH, _ARTIFACTS)
            else:
                self.release(_ARTIFACTS)

    def take(self, offset: int) -> bool:
        """Try to lock the byte at this offset, and return whether that succeeded."""
        return self._try(fcntl.LOCK_EX, offset)

    def take_each(self, offsets: Iterable[int]) -> list[int]:
        """Lock those of these bytes that are free, and return the others."""
        contested = [each for each in _ranges(offsets) if not self._try(fcntl.LOCK_EX, each.start, len(each))]
        return [offset for each in contested for offset in each if not self.take(offset)]

    def release(self, *offsets: int) -> None:
        for each in _ranges(offsets):
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, len(each), each.start)

    def release_claims(self) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, _LEDGER - _CLAIMS_FROM, _CLAIMS_FROM)

    def is_held(self, offset: int) -> bool:
        """Return whether another process has locked the byte at this offset."""
        if free := self._try(fcntl.LOCK_SH, offset):
            self.release(offset)
        return not free

    def share_ledger(self) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_SH, 1, _LEDGER)

    def take_ledger(self) -> bool:
        return self.take(_LEDGER)

    def is_alone(self) -> bool:
        """Return whether this is the only process that has the ledger open."""
        alone = self.take_ledger()
        self.share_ledger()
        return alone

    def is_gone(self) -> bool:
        """Return whether the ledger's folder has been deleted or moved since it was opened."""
        try:
            return not os.path.samestat(os.fstat(self._descriptor), os.stat(self._path))
        except FileNotFoundError:
            return True

    def close(self) -> None:
        os.close(self._descriptor)

    def _try(self, mode: int, offset: int, length: int = 1) -> bool:
        try:
            fcntl.lockf(self._descriptor, mode | fcntl.LOCK_NB, length, offset)
        except (BlockingIOError, PermissionError):
            return False
        return True


def _ranges(offsets: Iterable[int]) -> Iterator[range]:
    """Join adjacent offsets, so that they take one system call."""
    given = set(offsets)
    after = {offset + 1 for offset in given}
    return map(range, sorted(given - after), sorted(after - given))


@contextmanager
def without_a_server(state_path: str) -> Iterator[None]:
    """Hold an environment's `serve.lock`, either as its server or to keep one from starting."""
    with open(f"{state_path}/{SERVE_LOCK}", "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InfraError(
                f"`barca serve` is running on {state_path}", "Stop it first, or use another --env."
            ) from None
        yield


def claims_offset(node: str, identity: str) -> int:
    """Return the offset of the lock on a node's first key.

    A run's lock is at its number, below all of these.
    """
    return _CLAIMS_FROM + (int(digest(node, identity)[:9], 16) << _KEY_BITS)
