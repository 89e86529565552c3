"""The project's files as they are when the run starts, less what stays on the head.

Each large file is a parcel, and the small ones share one, so a node fetches only what it has not seen.
"""

import glob
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from barca.errors import UsageError
from barca.planner.declarations.discovery import is_excluded
from barca.planner.declarations.sinks import locate, sinks_in
from barca.planner.nodes import Node
from barca.planner.paths import IGNORED_FOLDERS
from barca.planner.snapshot import Snapshot
from barca.planner.variables import is_dotenv
from barca.runtime.cluster.head.blobs import pieces_of
from barca.runtime.cluster.protocol import EXCLUDED, INLINE, SUNK, Blob, Entry, Tree, is_sunk
from barca.settings.config import Settings
from barca.settings.sizes import human

_TOOLS_FOLDERS = {"node_modules", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".ipynb_checkpoints", ".tox"}
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_READS_DOTENV = re.compile(rb"""dotenv|decouple|environs|\.env["'.]""")


class ProjectFiles:
    def __init__(self, settings: Settings, snapshot: Snapshot, nodes: Iterable[Node]) -> None:
        assert settings.cluster
        self._settings, self._cluster, self._sources = settings, settings.cluster, snapshot.files
        self._root = os.path.join(settings.root, "")
        self._reads_dotenv = any(_READS_DOTENV.search(file.data) for file in snapshot.files.values())
        sinks = [each for node in nodes for each in self._sinks_of(node)]
        self.tree = Tree([], {}, {}, sinks, _beside(settings.root))
        self._size = 0
        self._walk("", (os.path.realpath(settings.root),))

    def packed(self, post: Callable[[Iterable[bytes]], Blob]) -> Tree:
        """A source file has the bytes that were hashed, whatever is on disk by now."""
        small, bundle, parcels = list[Entry](), bytearray(), self.tree.parcels
        for entry in (each for each in self.tree.entries if stat.S_ISREG(each.mode)):
            source = self._sources.get(path := self._root + entry.name)
            try:
                if is_dotenv(entry.name):
                    entry.secret = b"".join(pieces_of(path))
                    continue
                if entry.size > INLINE and not source:
                    parcel = post(self._counted(entry, pieces_of(path)))
                    entry.parcel, parcels[parcel.digest] = parcel.digest, parcel
                    continue
                data = source.data if source else b"".join(pieces_of(path))
            except OSError as error:
                self.tree.left_out[entry.name] = f"it could not be read ({error.strerror})"
                entry.mode = stat.S_IFLNK
                continue
            entry.offset, entry.size = len(bundle), len(data)
            bundle += data
            small.append(entry)
        parcel = post([bytes(bundle)])
        parcels[parcel.digest] = parcel
        for entry in small:
            entry.parcel = parcel.digest
        return self.tree

    def _counted(self, entry: Entry, pieces: Iterator[bytes]) -> Iterator[bytes]:
        entry.size = 0
        for piece in pieces:
            entry.size += len(piece)
            yield piece

    def _sinks_of(self, node: Node) -> Iterator[str]:
        envs = {self._settings.env, *self._settings.environments()} if node.sinks else ()
        for sink in {sink: None for env in sorted(envs) for sink in sinks_in(env, node)}:
            place = locate(sink, self._settings.root, self._settings.environ)
            if place.startswith(self._root):
                name = glob.escape(place.removeprefix(self._root))
                start, extension = os.path.splitext(name)
                by_key = node.dimensions and not sink.is_dataset
                yield f"{start}_{min(node.dimensions)}_*{extension}" if by_key else name

    def _walk(self, folder: str, above: tuple[str, ...]) -> None:
        """`above` has the real paths of the folders that lead here, since a link may lead back to one."""
        for name in (folder + each for each in sorted(os.listdir(self._root + folder))):
            path = self._root + name
            try:
                status = os.lstat(path)
                link = os.readlink(path) if stat.S_ISLNK(status.st_mode) else ""
                if link and os.path.exists(path) and not self._stays_a_link(path, link):
                    status, link = os.stat(path), ""
            except FileNotFoundError:
                continue
            entry = Entry(name, status.st_mode, status.st_mtime_ns, link=link)
            is_folder = stat.S_ISDIR(entry.mode)
            real = os.path.realpath(path) if is_folder else ""
            self.tree.entries.append(entry)
            if reason := "it links to a folder above it" if real in above else self._reason(entry):
                self.tree.left_out[name] = reason
                entry.mode, entry.link = entry.mode if is_folder else stat.S_IFLNK, ""
            elif is_folder:
                self._walk(f"{name}/", (*above, real))
            elif not link:
                entry.size = status.st_size
                self._count(entry)

    def _stays_a_link(self, path: str, link: str) -> bool:
        """Any other is replaced by what it leads to."""
        inside = os.path.join(os.path.realpath(self._root), "")
        target = os.path.normpath(os.path.join(os.path.dirname(path), link))
        return not os.path.isabs(link) and (
            f"{target}/".startswith(self._root) and f"{os.path.realpath(path)}/".startswith(inside)
        )

    def _reason(self, entry: Entry) -> str:
        name, path, remote = entry.name, self._root + entry.name, self._settings.remote
        base, is_folder = os.path.basename(name), stat.S_ISDIR(entry.mode)
        if is_excluded(self._cluster.exclude, name):
            return EXCLUDED
        if is_sunk(name, self.tree.sinks):
            return SUNK
        if base in IGNORED_FOLDERS or (is_folder and base in _TOOLS_FOLDERS):
            return f"no {base} folder travels"
        if is_folder and any(os.path.exists(f"{path}/{mark}") for mark in _ENVIRONMENT_MARKS):
            return "it is a Python environment"
        if remote and path in (remote.artifacts, remote.state):
            return "it is the remote store"
        if is_dotenv(name) and not is_folder and not self._reads_dotenv:
            return "it may hold secrets, and no code of the project names it or uses dotenv"
        if not (is_folder or entry.link or stat.S_ISREG(entry.mode)):
            return "it is not a plain file"
        return "it could not be listed" if is_folder and not os.access(path, os.R_OK | os.X_OK) else ""

    def _count(self, entry: Entry) -> None:
        self._size += entry.size
        if self._size <= self._cluster.max_bytes:
            return
        sizes: dict[str, int] = {}
        for each in self.tree.entries:
            top = each.name.partition("/")[0]
            sizes[top] = sizes.get(top, 0) + each.size
        largest = max(sizes, key=sizes.__getitem__)
        raise UsageError(
            f"the project is over {human(self._cluster.max_bytes)}, the most that goes to a cluster: "
            f"`{largest}` has {human(sizes[largest])} or more",
            f'Leave out what no step reads, as with [cluster] exclude = ["{largest}"] in barca.toml. '
            "Or keep it in a bucket, or raise [cluster] max_project_size.",
        )


def _beside(path: str) -> set[str]:
    found = set()
    while (above := os.path.dirname(path)) != path:
        with suppress(OSError):
            found |= {os.path.join(above, name) for name in set(os.listdir(above)) - IGNORED_FOLDERS} - {path}
        path = above
    return found
