"""A file that another thread digests as it is written, which saves reading it again."""

import io
from hashlib import sha256
from threading import Thread
from typing import Any

from barca.store.values.fault import Unwritable

_BLOCK = 4 << 20


class DigestedFile(io.RawIOBase):
    """A new file to write to, whose data must not change until it is closed.

    It has no descriptor, since polars would write to that directly.
    """

    def __init__(self, path: str) -> None:
        self._content, self._waiting, self._waiting_size = sha256(), list[Any](), 0
        self._digester: Thread | None = None
        self._failure: OSError | None = None
        self._file = open(path, "wb")  # noqa: SIM115

    @property
    def digest(self) -> str:
        self._add_to_digest(self._take_waiting())
        return self._content.hexdigest()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._waiting.append(data)
        self._waiting_size += len(data)
        if self._waiting_size >= _BLOCK:
            digester = Thread(target=self._add_to_digest, args=(self._take_waiting(),))
            digester.start()
            self._digester = digester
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

    def _take_waiting(self) -> list[Any]:
        """Return the data that has yet to be digested, once all before it has been."""
        if self._digester:
            self._digester.join()
        waiting, self._waiting, self._waiting_size = self._waiting, [], 0
        return waiting

    def _add_to_digest(self, pieces: list[Any]) -> None:
        for piece in pieces:
            self._content.update(piece)
