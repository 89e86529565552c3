"""Sending files to the nodes as blobs in the object store, and each node's cache of them.

Blobs hold the project's files, and large inputs and results. A node keeps them by digest, in a tenth of its
disk at most, and evicts the least recently used first. A worker verifies each on first use.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import Any

from barca.planner.hashing import file_digest
from barca.runtime.cluster.protocol import Blob
from barca.settings.sizes import DEFAULT_LIMIT
from barca.system.file_locks import locked_file
from barca.tracking import hooks

_PIECE = 32 << 20


def pieces_of(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from iter(partial(file.read, _PIECE), b"")


def put_blob(pieces: Iterable[bytes]) -> Blob:
    """Put the pieces into the object store, and return them as a blob."""
    import ray

    content, references = sha256(), []
    for piece in pieces:
        content.update(piece)
        references.append(ray.put(piece))
    return Blob(content.hexdigest(), references)


def get(reference: Any) -> Any:
    """Fetch an object in another thread, since Ray lends out a task's CPUs while its main thread waits."""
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
    """The blobs on one node, which its workers share."""

    def __init__(self, node_folder: str) -> None:
        self._folder = f"{node_folder}/blobs"
        self._checked: set[tuple[str, int, int]] = set()

    def link(self, digest: str, path: str, fetch: Callable[[str], None] | None) -> bool:
        """Hard-link the blob at `path`, which is then safe from eviction. False if no intact copy is to be
        had.

        `fetch` writes the blob to a path, and is called by one worker of the node at a time.
        """
        with locked_file(f"{self._folder}/.{digest[:2]}"):
            with suppress(FileNotFoundError):
                os.link(f"{self._folder}/{digest}", path)
                if self._is_intact(digest, path):
                    return True
                os.unlink(path)
                os.unlink(f"{self._folder}/{digest}")
            if not fetch:
                return False
            try:
                fetch(path)
                if not self._is_intact(digest, path):
                    os.unlink(path)
                    return False
            except BaseException:
                with suppress(OSError):
                    os.unlink(path)
                raise
            self.keep(digest, path)
        return True

    def keep(self, digest: str, path: str) -> None:
        """Add the file at `path` to the cache."""
        with suppress(OSError):  # the cache is only an optimisation
            os.link(path, f"{self._folder}/{digest}")
            self._evict()

    def _is_intact(self, digest: str, path: str) -> bool:
        status = os.stat(path)
        identity = (digest, status.st_ino, status.st_mtime_ns)
        if identity not in self._checked and file_digest(path) == digest:
            self._checked.add(identity)
        return identity in self._checked

    def _evict(self) -> None:
        """Remove the least recently used blobs. Linking a file sets its change time, which marks its last
        use.
        """
        with os.scandir(self._folder) as entries:
            files = sorted(((e.stat(), e.path) for e in entries), key=lambda each: -each[0].st_ctime_ns)
        space = DEFAULT_LIMIT.bytes_at(self._folder) or 0
        for status, path in files:
            space -= status.st_size
            if space < 0 and status.st_size:
                os.unlink(path)
