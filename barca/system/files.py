"""Writing a file so that no reader ever sees a part of it."""

import os
from contextlib import suppress


class StagedFile:
    """A temporary file that becomes its target in one rename, or is deleted.

        with StagedFile(target) as staged:
            write(staged.path)
            staged.commit()

    The temporary file is hidden, in the target's folder, and has a random name. A caller that is the
    target's `only_writer` gets a fixed name instead, so that the next attempt replaces what a killed
    process left behind.
    """

    __slots__ = ("_committed", "_target", "path")

    def __init__(self, target: str, only_writer: bool = False) -> None:
        self._target, self._committed = target, False
        folder, slash, _ = target.rpartition("/")
        self.path = f"{target}.partial" if only_writer else f"{folder}{slash}.{os.urandom(8).hex()}.partial"

    def __enter__(self) -> "StagedFile":
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()

    def commit(self, target: str | None = None, sync: bool = False) -> None:
        """Rename the file into place. `target` is for a name that depends on the content.

        With `sync`, the content reaches the disk first, so a power cut cannot leave a damaged target.
        """
        if sync:
            with open(self.path, "rb") as file:
                os.fsync(file.fileno())
        os.replace(self.path, target or self._target)
        self._committed = True

    def discard(self) -> None:
        """Delete the temporary file, unless it has been committed."""
        if not self._committed:
            with suppress(OSError):
                os.unlink(self.path)


def write_bytes(path: str, data: bytes) -> None:
    """Write a file directly, in three system calls where `open` makes six."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    try:
        written = os.write(descriptor, data)
        while written < len(data):
            written += os.write(descriptor, memoryview(data)[written:])
    finally:
        os.close(descriptor)
