"""The log of what a run's steps printed, which each commit adds to the ledger as a numbered chunk.

A chunk is JSON, so that the export can show its lines as rows without storing them twice.
"""

import time
from typing import NamedTuple

from msgspec import json

MAX_RUN_BYTES = 16 << 20
"""How much of one run's output is kept. It counts the steps' names too."""
_BURST_OVERHEAD, _LINE_OVERHEAD = 32, 3
_CAP_NOTE = (
    f"[barca] this run has printed {MAX_RUN_BYTES >> 20} MiB, which is all that is kept: "
    "later lines were shown but not recorded"
)


class Burst(NamedTuple):
    """Lines that arrived together. Barca's own have no step."""

    step: str | None
    stream: str
    milliseconds: int
    lines: list[str]


decode_chunk = json.Decoder(list[Burst]).decode


class Log:
    """A run's lines that are not committed yet."""

    def __init__(self) -> None:
        self.buffered: list[Burst] = []
        self._room = MAX_RUN_BYTES
        self.chunks = 0

    def add(self, step: str | None, stream: str, lines: list[str]) -> None:
        if self._room < 0:
            return
        now, room = time.time_ns() // 1_000_000, self._room - len(step or "") - _BURST_OVERHEAD
        self._room = room - len("".join(lines).encode()) - _LINE_OVERHEAD * len(lines)
        if self._room >= 0:
            self.buffered.append(Burst(step, stream, now, lines))
            return
        fitting = [line for line in lines if (room := room - len(line.encode()) - _LINE_OVERHEAD) >= 0]
        self.buffered += [Burst(step, stream, now, fitting), Burst(None, "stderr", now, [_CAP_NOTE])]

    def take_chunk(self, run: int) -> tuple[bytes, bytes]:
        """Empty the buffer, and return the key and value under which its lines are stored."""
        chunk = chunk_key(run, self.chunks), json.encode(self.buffered)
        self.chunks += 1
        self.buffered.clear()
        return chunk


def chunk_key(run: int, chunk: int) -> bytes:
    return run.to_bytes(8) + chunk.to_bytes(4)
