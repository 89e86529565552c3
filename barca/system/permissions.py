"""File permissions. The thin client uses this module, so it imports only what is built in."""

import _thread
import os

_reading_umask = _thread.allocate_lock()


def umask() -> int:
    """Return this process's umask. It can be read only by setting it, so for a moment it is stricter."""
    with _reading_umask:
        mask = os.umask(0o077)
        os.umask(mask)
    return mask


def is_private_folder(path: str) -> bool:
    """Return whether the path is a folder, and not a link to one, that only this user can use."""
    status = os.lstat(path)
    return status.st_uid == os.getuid() and status.st_mode & 0o170077 == 0o040000
