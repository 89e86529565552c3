"""Locks on a whole file or folder. The kernel frees them however their holder ends."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager


@contextmanager
def locked_file(path: str, wait: bool = True, flags: int = os.O_RDWR | os.O_CREAT) -> Iterator[int]:
    """Yields its descriptor. Without `wait`, a lock that another holds is a `BlockingIOError`."""
    descriptor = os.open(path, flags, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield descriptor
    finally:
        os.close(descriptor)


def locked_folder(path: str, wait: bool = True) -> AbstractContextManager[int]:
    return locked_file(path, wait, os.O_RDONLY)


def is_locked(descriptor: int) -> bool:
    """By another. If it is not, the descriptor holds a shared lock until it is closed."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
