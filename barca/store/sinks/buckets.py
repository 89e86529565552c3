"""A sink's folder in an object store. Each object is replaced whole; a key's several files, one by one.

To lock the folder, a writer puts an object of its own under `LOCK` and lists them: it has the lock if
there is no other. That needs no conditional write, which not every store has. The holder rewrites its
object now and then, and one that has stayed the same for a while is a dead writer's.
"""

import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from barca.settings.remote import Access
from barca.store.remote import connections
from barca.store.sinks.destination import LOCK, Pause, Written, without
from barca.store.sinks.rendering import Staged

T = TypeVar("T")
_FEW = 8
"""For more objects than this, a listing is quicker than asking about each."""
RENEW_SECONDS, EXPIRY_SECONDS = 5.0, 30.0
_VERSIONS = ("ETag", "etag", "md5Hash", "LastModified", "last_modified", "mtime", "created")


class Bucket:
    def __init__(self, url: str, access: Access) -> None:
        self._url, self._access = url, access

    def signatures(self, names: list[str]) -> list[str]:
        if len(names) <= _FEW:
            return list(map(self._signature, names))
        folder = os.path.commonpath(names)
        deep = any("/" in name[len(folder) + 1 :] for name in names)
        found = self._listing(folder, deep)
        return [found.get(name, "") for name in names]

    def publish(self, stem: str, staged: list[Staged], old: Collection[Written]) -> list[Written]:
        names = [stem + ending for ending, _, _ in staged]
        self._each(lambda file: self._put(stem + file[0], file[1]), staged)
        self._each(self._delete, [file.name for file in without(old, names)])
        return list(map(Written, names, self.signatures(names), [content for _, _, content in staged]))

    def remove(self, files: Collection[Written]) -> None:
        found = self.signatures([file.name for file in files])
        ours = [file.name for file, now in zip(files, found, strict=True) if now == file.signature]
        self._each(self._delete, ours)

    def is_unchanged(self, file: Written) -> bool:
        return self._signature(file.name) == file.signature

    def dataset_files(self) -> dict[str, str]:
        return self._listing("", deep=True)

    @contextmanager
    def locked(self, holder: str, pause: Pause) -> Iterator[None]:
        own, ended = f"{LOCK}/{holder}", threading.Event()
        self._take_lock(own, pause)
        keeper = threading.Thread(target=self._keep_lock, args=(own, ended), daemon=True)
        keeper.start()
        try:
            yield
        finally:
            ended.set()
            keeper.join(RENEW_SECONDS)  # a store that hangs is not waited for again

    def read(self, name: str) -> bytes:
        return bytes(self._call(name, "cat_file"))

    def has_files(self) -> bool:
        return any(not name.startswith(".") and "/." not in name for name in self._listing("", deep=True))

    def _take_lock(self, own: str, pause: Pause) -> None:
        first_seen: dict[tuple[str, str], float] = {}

        def is_contested() -> bool:
            locks, now = self._listing(LOCK, deep=False).items(), time.monotonic()
            others = {lock: now - first_seen.setdefault(lock, now) for lock in locks if lock[0] != own}
            for name in (name for (name, _), age in others.items() if age > EXPIRY_SECONDS):
                self._delete(name)
            return any(age <= EXPIRY_SECONDS for age in others.values())

        while True:
            self._put(own, os.urandom(16))
            if not is_contested():
                return
            self._delete(own)
            while True:
                for _ in range(1 + os.urandom(1)[0] // 16):  # so that two writers do not collide again
                    pause()
                if not is_contested():
                    break

    def _keep_lock(self, own: str, ended: threading.Event) -> None:
        """Renew the lock until the work has ended, and then release it. If that fails, it expires."""
        while not ended.wait(RENEW_SECONDS):
            with suppress(connections.StoreError):
                self._put(own, os.urandom(16))
        with suppress(connections.StoreError):
            self._delete(own)

    def _signature(self, name: str) -> str:
        try:
            return _signature_of(self._call(name, "info"))
        except FileNotFoundError:
            return ""

    def _listing(self, folder: str, deep: bool) -> dict[str, str]:
        try:
            listing = self._call(folder, "find" if deep else "ls", detail=True)
        except FileNotFoundError:
            return {}
        start = connections.filesystem(self._url, self._access)[1].rstrip("/") + "/"
        files = [each for each in (listing.values() if deep else listing) if not each["name"].endswith("/")]
        return {each["name"].removeprefix(start): _signature_of(each) for each in files}

    def _each(self, request: Callable[[T], None], items: list[T]) -> None:
        if len(items) > 1:
            connections.map_concurrently(request, items, self._access)
        elif items:
            request(items[0])

    def _put(self, name: str, source: str | bytes) -> None:
        """Upload these bytes, or this staged file, which is then deleted."""
        try:
            connections.put(source, f"{self._url}/{name}", self._access)
        except FileNotFoundError:
            connections.check(self._url, self._access)  # which names the missing bucket
            raise
        if isinstance(source, str):
            os.unlink(source)

    def _delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._call(name, "rm_file")

    def _call(self, name: str, method: str, **options: Any) -> Any:
        return connections.call(f"{self._url}/{name}".rstrip("/"), self._access, method, **options)


def _signature_of(info: dict[str, Any]) -> str:
    version = next(filter(None, map(info.get, _VERSIONS)), "")
    return f"{info['size']}:{version}" if info["type"] == "file" else ""
