"""Reading parts of an artifact that is only in the store, through `.barca/range-cache/`.

An artifact has a folder there, with its block digests and a file `<first>-<end>` for each run of
blocks that was fetched. Every block is checked each time it is read, wherever it came from. The
cache is only a saving: what is missing from it or damaged is fetched, and it may be unwritable.
"""

import os
import re
from contextlib import AbstractContextManager, suppress
from itertools import groupby
from typing import Any

from barca.planner.records import Artifact
from barca.settings.config import Settings
from barca.store import artifacts, disk_usage
from barca.store.remote import blocks, connections
from barca.store.remote.downloads import object_url

_MAX_BLOCKS = 1024
"""The most blocks in one request, so that a large column is downloaded in parallel."""


class Ranges:
    """A remote file for `values.remote_parquet`. It may be read from any thread."""

    def __init__(self, settings: Settings, artifact: Artifact) -> None:
        self.size = artifact.size
        self.failure: Exception | None = None  # kept, since a library or a step may hide it
        self._settings, self._artifact = settings, artifact
        self._folder = (
            f"{settings.root}/.barca/range-cache/{os.path.basename(artifact.path).partition('.')[0]}"
        )
        self._files: dict[int, tuple[str, int]] = {}  # by block, its file and that file's first block
        with suppress(OSError):
            os.utime(self._folder)  # eviction takes the least recently used
            for name in os.listdir(self._folder):
                if span := re.fullmatch(r"(\d{1,9})-(\d{1,9})", name):
                    self._index_file(int(span[1]), min(int(span[2]), self.size // blocks.SIZE + 1), name)
        self._digests = self._read_cache("blocks", 0, -1)
        if not blocks.describe(self._digests, artifact):
            self._digests = self._request(blocks.FOLDER)
            if not blocks.describe(self._digests, artifact):
                raise artifacts.Damaged(artifact)
            self._write_cache("blocks", self._digests)

    def unobserved(self) -> AbstractContextManager[Any]:
        return connections.untracked(self._settings.access)

    def read(self, spans: list[tuple[int, int]]) -> list[bytes]:
        """Return the bytes of each (start, end) span."""
        try:
            with self.unobserved():
                return self._read([(start, min(end, self.size)) for start, end in spans])
        except Exception as error:
            self.failure = self.failure or error
            raise

    def _read(self, spans: list[tuple[int, int]]) -> list[bytes]:
        numbers = [range(start // blocks.SIZE, -(-end // blocks.SIZE)) for start, end in spans]
        have = {number: self._block(number) for number in sorted({n for each in numbers for n in each})}
        lacking = [number for number, block in have.items() if not block]
        runs = [
            [number for _, number in run]
            for _, run in groupby(enumerate(lacking), lambda at: (at[1] - at[0], at[1] // _MAX_BLOCKS))
        ]
        for fetched in connections.map_concurrently(self._fetch, runs, self._settings.access):
            have |= fetched
        return [
            b"".join([have[number] for number in each])[start % blocks.SIZE :][: max(0, end - start)]
            for (start, end), each in zip(spans, numbers, strict=True)
        ]

    def _block(self, number: int) -> bytes:
        if number not in self._files:
            return b""
        name, first = self._files[number]
        block = self._read_cache(name, (number - first) * blocks.SIZE, blocks.SIZE)
        return block if blocks.matches(self._digests, number, block) else b""

    def _fetch(self, run: list[int]) -> dict[int, bytes]:
        first, end = run[0], run[-1] + 1
        data = self._request(start=first * blocks.SIZE, end=min(end * blocks.SIZE, self.size))
        fetched = {n: data[(n - first) * blocks.SIZE : (n - first + 1) * blocks.SIZE] for n in run}
        if not all(blocks.matches(self._digests, number, block) for number, block in fetched.items()):
            raise artifacts.Damaged(self._artifact)
        self._write_cache(f"{first}-{end}", data)
        self._index_file(first, end, f"{first}-{end}")
        return fetched

    def _request(self, folder: str = "", **span: Any) -> bytes:
        url = object_url(self._settings, self._artifact, folder)
        try:
            return bytes(connections.call(url, self._settings, "cat_file", **span))
        except FileNotFoundError:
            raise artifacts.Damaged(self._artifact) from None
        except connections.StoreError as error:
            if error.unreachable:
                raise
            # Such as a range past the end of an object that was cut short. A download will tell.
            raise artifacts.Damaged(self._artifact) from None

    def _index_file(self, first: int, end: int, name: str) -> None:
        self._files.update(dict.fromkeys(range(first, end), (name, first)))

    def _read_cache(self, name: str, offset: int, length: int) -> bytes:
        try:
            with open(f"{self._folder}/{name}", "rb") as file:
                file.seek(offset)
                return file.read(length)
        except OSError:
            return b""

    def _write_cache(self, name: str, data: bytes) -> None:
        with suppress(OSError):
            artifacts.restore(f"{self._folder}/{name}", data)
            disk_usage.note_files(self._settings.root, [len(data)])
