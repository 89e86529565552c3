"""A run's events as server-sent events. They are kept in a temporary file, so memory use stays flat."""

import asyncio
import json
import os
import tempfile
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from typing import IO

from barca.commands.report import Document
from barca.text.formats import precise

MAX_BYTES = 256 << 20
"""Beyond this size, a stream drops every event but its run's outcome."""
_READ_BYTES = 1 << 18
_KEEP_ALIVE_SECONDS = 10
_encode = json.JSONEncoder(separators=(",", ":")).encode
_FULL = {
    "type": "line",
    "line": f"[barca] this run's events fill {MAX_BYTES >> 20} MiB, so only its outcome follows",
    "when": "always",
}


class EventStream:
    """One run's events, for any number of readers. An event's id is the stream's name and its offset."""

    def __init__(self, folder: str) -> None:
        self._folder, self._name = folder, os.urandom(4).hex()
        self._file: IO[bytes] | None = None  # a run that is only queued holds no descriptor
        self.size = 0
        self._last = b""
        self._ended = False
        self._changed = asyncio.Event()

    def add(self, events: Iterable[Document]) -> None:
        data = bytearray()
        for event in _one_per_line(events) if self.size < MAX_BYTES else ():
            data += f"id: {self._name}.{self.size + len(data)}\n".encode() + framed(event)
        if data and self.size + len(data) >= MAX_BYTES:
            data += framed(_FULL)
        with suppress(OSError):  # a full disk costs these events, and not the run
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
            if os.pwrite(self._file.fileno(), data, self.size) == len(data):
                self.size += len(data)
        self._wake()

    def end(self, last: Document | None) -> None:
        self._last, self._ended = framed(last) if last else b"", True
        self._wake()

    @property
    def memory_bytes(self) -> int:
        """The size of the final event, which is held in memory."""
        return len(self._last)

    async def read(self, after: str) -> AsyncIterator[bytes]:
        """Yield the events as they come: all of them, or those `after` the one with this id."""
        name, _, offset = after.partition(".")
        seen = name == self._name and offset.isdecimal() and len(offset) < 20
        position = int(offset) if seen else 0
        while position < self.size or not self._ended:
            if self._file and position < self.size:
                data = os.pread(self._file.fileno(), min(_READ_BYTES, self.size - position), position)
                position += len(data)
                if seen:
                    _, ended, data = data.partition(b"\n\n")
                    seen = not ended
                yield data
                continue
            try:
                await asyncio.wait_for(self._changed.wait(), _KEEP_ALIVE_SECONDS)
            except TimeoutError:
                yield b": alive\n\n"
        yield self._last

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def __del__(self) -> None:
        """Close the file only now, since a reader may outlive the run's entry in the queue."""
        if self._file:
            self._file.close()


def framed(event: Document) -> bytes:
    return f"data: {_encode(event)}\n\n".encode()


def run_finished(run_id: str, outcome: Document) -> Document:
    return {
        "type": "run_finished",
        "run_id": run_id,
        "ok": outcome["status"] in ("success", "skipped"),
        "outcome": outcome,
    }


def _one_per_line(events: Iterable[Document]) -> Iterator[Document]:
    for event in events:
        if event["type"] == "log":
            shared = {key: event[key] for key in ("type", "node_id", "stream")} | {"ts": precise(event["at"])}
            yield from (shared | {"line": line} for line in event["lines"])
        else:
            yield event
