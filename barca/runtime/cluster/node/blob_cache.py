"""The parcels that a node has seen, by digest: the project's files, and large inputs and results.

They take a tenth of the disk at most, the least recently used going first. Each is checked when a
worker first uses it.
"""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from barca.planner.hashing import file_digest
from barca.settings.sizes import DEFAULT_LIMIT
from barca.system.file_locks import locked_file
from barca.tracking import hooks


def get(reference: Any) -> Any:
    """In another thread: Ray lends a task's CPUs to others while its main thread waits for an object."""
    import ray

    def fetch() -> Any:
        with hooks.paused():
            return ray.get(reference)

    threads = ThreadPoolExecutor(1)
    try:
        return threads.submit(fetch).result()
    finally:
        threads.shutdown(wait=False)


def write_pieces(references: Iterable[Any], path: str) -> None:
    with open(path, "wb") as file:
        for reference in references:
            file.write(get(reference))


class BlobCache:
    def __init__(self, node_folder: str) -> None:
        self._folder = f"{node_folder}/parcels"
        self._checked: set[tuple[str, int, int]] = set()

    def link(self, digest: str, path: str, fetch: Callable[[str], None] | None) -> bool:
        """Put the parcel at `path`, which no eviction then affects. False if it cannot be had whole.

        `fetch` writes it to a path, and is called by one worker of the node at a time.
        """
        with locked_file(f"{self._folder}/.{digest[:2]}"):
            with suppress(FileNotFoundError):
                os.link(f"{self._folder}/{digest}", path)
                if self._is_whole(digest, path):
                    return True
                os.unlink(path)
                os.unlink(f"{self._folder}/{digest}")
            if not fetch:
                return False
            try:
                fetch(path)
                if not self._is_whole(digest, path):
                    os.unlink(path)
                    return False
            except BaseException:
                with suppress(OSError):
                    os.unlink(path)
                raise
            self.keep(digest, path)
        return True

    def keep(self, digest: str, path: str) -> None:
        with suppress(OSError):  # they are only a saving
            os.link(path, f"{self._folder}/{digest}")
            self._evict()

    def _is_whole(self, digest: str, path: str) -> bool:
        status = os.stat(path)
        identity = (digest, status.st_ino, status.st_mtime_ns)
        if identity not in self._checked and file_digest(path) == digest:
            self._checked.add(identity)
        return identity in self._checked

    def _evict(self) -> None:
        """Linking a file sets its change time, so that tells when it was last used."""
        with os.scandir(self._folder) as entries:
            files = sorted(((e.stat(), e.path) for e in entries), key=lambda each: -each[0].st_ctime_ns)
        room = DEFAULT_LIMIT.bytes_at(self._folder) or 0
        for status, path in files:
            room -= status.st_size
            if room < 0 and status.st_size:
                os.unlink(path)
