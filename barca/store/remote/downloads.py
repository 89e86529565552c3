"""Downloading artifacts from the store. Nothing is put in place unless it has the recorded digest.

The catalog says where a copy is. Without it, as on a restored machine, an artifact is looked for as an
object of its own and in the packs.
"""

import os
from collections.abc import Iterable, Mapping
from functools import cached_property

from barca.planner.hashing import bytes_digest, file_digest
from barca.planner.records import Artifact
from barca.settings.config import Settings
from barca.store import artifacts, disk_usage
from barca.store.ledger.ledger import Ledger
from barca.store.remote import catalog, connections, packs
from barca.store.remote.catalog import RemoteCopy

_BY_STORE_FROM = 1 << 20
_FEW = 8
"""For more small artifacts than this, reading the packs' lists is quicker than asking for each."""


def fetch(
    settings: Settings,
    wanted: Iterable[Artifact],
    ledger: Ledger | None = None,
    packs: Mapping[str, str] = {},
) -> list[Artifact]:
    """Download the artifacts that are not intact here, and return those that the store lacks too.

    With the `ledger`, or the `packs` by path, it need not search the store. An unreachable store is a
    `StoreError`.
    """
    absent = [artifact for artifact in wanted if not artifacts.intact(settings.root, artifact)]
    if not (absent and settings.remote):
        return absent
    found = Downloads(settings, ledger, packs).fetch(absent)
    return [artifact for artifact in absent if not found[artifact.path]]


def goes_by_store(settings: Settings, artifact: Artifact) -> bool:
    """Return whether a cluster's nodes transfer an artifact themselves.

    They may not have a directory store.
    """
    return bool(settings.remote and "://" in settings.remote.artifacts and artifact.size >= _BY_STORE_FROM)


def object_name(settings: Settings, artifact: Artifact) -> str:
    return artifact.path.removeprefix(f"{settings.state_folder}/artifacts/")


def object_url(settings: Settings, artifact: Artifact, folder: str = "") -> str:
    assert settings.remote
    return "/".join(filter(None, (settings.remote.artifacts, folder, object_name(settings, artifact))))


class Downloads:
    """Finds and fetches artifacts. `packs` names the pack of each path, where the caller knows it."""

    def __init__(self, settings: Settings, ledger: Ledger | None, packs: Mapping[str, str] = {}) -> None:
        assert settings.remote
        self._given_packs = packs
        self._settings, self._access, self._store = settings, settings.access, settings.remote.artifacts
        self._ledger = ledger if ledger and catalog.upload_state(ledger).store == self._store else None
        self._checked = False
        self._sizes: dict[str, int | None] = {}

    def known(self, artifact: Artifact) -> RemoteCopy | None:
        """Return where the store is known to have an artifact, without a request."""
        if artifact.path in self._given_packs:
            return RemoteCopy(self._given_packs[artifact.path])
        return catalog.copy_of(self._ledger, artifact) if self._ledger else None

    def is_there(self, artifact: Artifact) -> bool:
        """Ask the store whether it can return the artifact's object, or its pack, right now."""
        pack = (self.known(artifact) or RemoteCopy()).pack
        url = f"{self._store}/{packs.FOLDER}/{pack}" if pack else object_url(self._settings, artifact)
        if url not in self._sizes:
            self._sizes[url] = connections.readable_size(url, self._access)
        return bool(self._sizes[url]) if pack else self._sizes[url] == artifact.size

    def read(self, artifact: Artifact) -> bytes:
        """Return the bytes of an artifact that the catalog knows, without writing it. Raises `Damaged`."""
        copy, name = self.known(artifact), object_name(self._settings, artifact)
        try:
            if copy and copy.pack:
                data = packs.read(self._pack(copy.pack), [name]).get(name, b"")
            else:
                data = connections.call(object_url(self._settings, artifact), self._access, "cat_file")
        except FileNotFoundError:
            self._check_store_if_missing({artifact.path: None})
            raise artifacts.Damaged(artifact) from None
        if bytes_digest(data) != artifact.digest:
            raise artifacts.Damaged(artifact)
        return data

    def fetch(self, wanted: list[Artifact]) -> dict[str, RemoteCopy | None]:
        """Download artifacts. Return where each path came from, or None if the store has no intact copy."""
        wanted = list({artifact.path: artifact for artifact in wanted}.values())
        tried = {path: copy or RemoteCopy() for path, copy in self._locate(wanted).items()}
        found = self._download([(artifact, tried[artifact.path]) for artifact in wanted])
        elsewhere = [
            (artifact, other)
            for artifact in wanted
            if not found[artifact.path]
            and (other := RemoteCopy() if tried[artifact.path].pack else self._in_a_pack(artifact))
        ]
        found |= self._download(elsewhere)
        self._check_store_if_missing(found)
        return found

    def _locate(self, wanted: list[Artifact]) -> dict[str, RemoteCopy | None]:
        """Return where to look first for each path. For many unknown small ones, read the packs' lists."""
        found = {artifact.path: self.known(artifact) for artifact in wanted}
        unknown = [a for a in wanted if not found[a.path] and a.size <= packs.SMALL]
        return found | {a.path: self._in_a_pack(a) for a in unknown if len(unknown) > _FEW}

    def _check_store_if_missing(self, found: dict[str, RemoteCopy | None]) -> None:
        """If anything is missing, check that the store exists.

        Otherwise everything would be computed again.
        """
        if self._checked or all(found.values()):
            return
        connections.check(self._store, self._access)
        if self._ledger and (error := catalog.unmounted(self._ledger, self._store)):
            raise error
        self._checked = True

    def _download(self, sources: list[tuple[Artifact, RemoteCopy]]) -> dict[str, RemoteCopy | None]:
        by_pack: dict[str, list[Artifact]] = {}
        for artifact, copy in sources:
            by_pack.setdefault(copy.pack, []).append(artifact)
        jobs = [("", [artifact]) for artifact in by_pack.pop("", [])] + list(by_pack.items())
        found: dict[str, RemoteCopy | None] = {artifact.path: None for artifact, _ in sources}
        for (pack, _), arrived in zip(
            jobs, connections.map_concurrently(self._download_job, jobs, self._access), strict=True
        ):
            for artifact in arrived:
                stamp = 0 if artifact.pack else os.stat(self._local(artifact)).st_ctime_ns
                found[artifact.path] = RemoteCopy(pack, stamp)
        disk_usage.note_artifacts(self._settings.root, [a for a, _ in sources if found[a.path]])
        return found

    def _download_job(self, job: tuple[str, list[Artifact]]) -> list[Artifact]:
        pack, wanted = job
        try:
            return self._unpack(pack, wanted) if pack else [self._get(wanted[0])]
        except (FileNotFoundError, artifacts.Damaged):
            return []

    def _get(self, artifact: Artifact) -> Artifact:
        url, path = object_url(self._settings, artifact), self._local(artifact)
        with connections.downloaded(url, path, self._access) as staged:
            if file_digest(staged.path) != artifact.digest:
                raise artifacts.Damaged(artifact)
            artifacts.commit(staged, path)
        return artifact

    def _unpack(self, pack: str, wanted: list[Artifact]) -> list[Artifact]:
        names = {object_name(self._settings, artifact): artifact for artifact in wanted}
        arrived = []
        for name, member in packs.read(self._pack(pack), names).items():
            if bytes_digest(member) == names[name].digest:
                artifacts.put(self._settings.root, names[name], member)
                arrived.append(names[name])
        return arrived

    def _pack(self, name: str) -> bytes:
        return bytes(connections.call(f"{self._store}/{packs.FOLDER}/{name}", self._access, "cat_file"))

    def _in_a_pack(self, artifact: Artifact) -> RemoteCopy | None:
        return (
            self._packed.get(object_name(self._settings, artifact)) if artifact.size <= packs.SMALL else None
        )

    @cached_property
    def _packed(self) -> dict[str, RemoteCopy]:
        """The pack of every packed object, by the object's name."""
        folder = f"{self._store}/{packs.FOLDER}"
        try:
            listing = connections.call(folder, self._access, "ls", detail=True)
        except FileNotFoundError:
            return {}
        sizes = {os.path.basename(each["name"]): each["size"] for each in listing}

        def members(pack: str) -> list[str]:
            if not (pack.endswith(".zip") and sizes[pack]):
                return []
            start = max(0, sizes[pack] - packs.TAIL)
            try:
                tail = connections.call(f"{folder}/{pack}", self._access, "cat_file", start=start)
            except FileNotFoundError:  # it is archived, or has just expired
                return []
            return packs.names(tail)

        lists = zip(
            map(RemoteCopy, sizes),
            connections.map_concurrently(members, list(sizes), self._access),
            strict=True,
        )
        return {name: copy for copy, names in lists for name in names}

    def _local(self, artifact: Artifact) -> str:
        return f"{self._settings.root}/{artifact.path}"
