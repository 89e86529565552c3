"""The files that a command is about to put in a dataset, noted until the ledger has them.

If it is killed in between, the next command still knows them to be Barca's. Otherwise a surplus
one would never be deleted, and readers of the dataset would count its rows.
"""

import glob
import os
from contextlib import suppress

from msgspec import DecodeError, json

from barca.store.eviction.survey import is_running
from barca.store.sinks.places import Written

_decode = json.Decoder(tuple[str, list[Written]]).decode


class Intents:
    def __init__(self, folder: str, sink: str) -> None:
        self._start = f"{folder}/sink.{sink}."
        self._own = f"{self._start}{os.getpid()}"
        self._taken: set[str] = set()

    def abandoned(self) -> list[tuple[str, list[Written]]]:
        """By the stem of their key."""
        found = []
        for path in glob.glob(glob.escape(self._start) + "*"):
            if path == self._own or not is_running(path.removeprefix(self._start)):
                self._taken.add(path)
                with suppress(FileNotFoundError, DecodeError), open(path, "rb") as file:
                    for line in file:  # the last may be cut short
                        found.append(_decode(line))
        return found

    def note(self, stem: str, files: list[Written]) -> None:
        self._taken.add(self._own)
        with open(self._own, "ab", buffering=0) as file:
            file.write(json.encode((stem, files)) + b"\n")

    def clear(self) -> None:
        while self._taken:
            with suppress(FileNotFoundError):
                os.unlink(self._taken.pop())
