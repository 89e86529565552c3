"""Locks on a whole file or folder. The kernel frees them however their holder ends."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager


@contextmanager
def locked_file(path: str, wait: bool = True, flags: int = os.O_RDWR | os.O_CREAT) -> Iterator[int]:
    """Hold an exclusive lock, and yield its descriptor. Without `wait`, raise `BlockingIOError` if it is
    taken.
    """
    descriptor = os.open(path, flags, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield descriptor
    finally:
        os.close(descriptor)


def locked_folder(path: str, wait: bool = True) -> AbstractContextManager[int]:
    return locked_file(path, wait, os.O_RDONLY)


def is_locked(descriptor: int) -> bool:
    """Return whether another process holds the lock. If not, the descriptor has a shared lock until it is
    closed.
    """
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
