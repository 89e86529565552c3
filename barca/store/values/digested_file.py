"""A file that is digested as it is written, which saves reading it again."""

import io
from hashlib import sha256
from typing import Any

from barca.store.values.fault import Unwritable


class DigestedFile(io.RawIOBase):
    """A new file for a table library to write to. It has no descriptor, which polars would use directly."""

    def __init__(self, path: str) -> None:
        self._content = sha256()
        self._failure: OSError | None = None
        self._file = open(path, "wb")  # noqa: SIM115

    @property
    def digest(self) -> str:
        return self._content.hexdigest()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._content.update(data)
        try:
            return self._file.write(data)
        except OSError as error:
            self._failure = error
            raise

    def __exit__(self, *_: object) -> None:
        """Close the file. Raise `Unwritable` for a failed write, whatever the library has made of it."""
        try:
            self._file.close()
        except OSError as error:
            self._failure = error
        if self._failure:
            raise Unwritable(*self._failure.args) from None
