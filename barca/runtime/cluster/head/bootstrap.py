"""What a run sends each worker on a node: the project's files and a part of the environment.

The files are taken as they are when the run starts, less those that stay on the head. Each large file is a
blob of its own and the small ones share one, so a node fetches only what it has not seen.
"""

import glob
import os
import re
import stat
from base64 import b64encode
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

from msgspec import structs

from barca.errors import UsageError
from barca.planner import variables
from barca.planner.declarations.discovery import is_excluded
from barca.planner.declarations.sinks import locate, sinks_in
from barca.planner.nodes import Node
from barca.planner.paths import IGNORED_FOLDERS
from barca.planner.snapshot import Snapshot
from barca.planner.variables import is_dotenv
from barca.runtime.cluster.blobs import pieces_of, put_blob
from barca.runtime.cluster.protocol import (
    EXCLUDED,
    INLINE,
    IS_SINK,
    Blob,
    Entry,
    Tree,
    WorkerBootstrap,
    build_id,
    is_sink_path,
)
from barca.runtime.messages import Setup
from barca.runtime.project import Project
from barca.settings.config import ENV_VARIABLES, Settings
from barca.settings.remote import PROTOCOLS
from barca.settings.sizes import format_size

_ALWAYS = ("TZ", "PYTHONPATH", *ENV_VARIABLES)
_STORE_PREFIXES = {"s3": "AWS_", "gcs": "GOOGLE_|GCSFS_|STORAGE_EMULATOR_", "abfs": "AZURE_"}
_HEAD_ONLY = re.compile(r"_FILE$|_PROFILE$|_BUNDLE$|APPLICATION_CREDENTIALS|^AWS_(CONTAINER|ROLE)_")
"""Settings of a store that name a file or an identity of this machine. A node has its own."""
_COPIES_ENVIRON = re.compile(rb"environ\b(?!\[|\.get\b)|Settings\b|[Dd]ynaconf")
"""Code that picks from a copy of the environment: a settings class reads APP_REGION for its `region`."""
_TOOLS_FOLDERS = {"node_modules", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".ipynb_checkpoints", ".tox"}
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_READS_DOTENV = re.compile(rb"""dotenv|decouple|environs|\.env["'.]""")


class BootstrapBuilder:
    def __init__(self, project: Project) -> None:
        """List the project's files. One that is too large is refused before the cluster is contacted."""
        self._project, self._nodes = project, list(project.graph.nodes.values())
        self._files = ProjectFiles(project.settings, project.snapshot, self._nodes)

    def build(self, setup: Setup, host: str, port: int, tls: bool) -> tuple[WorkerBootstrap, str]:
        """Put the bootstrap into the object store. Returns it, and the address by which a task finds it.

        The address is no secret, and may appear in Ray's logs.
        """
        import ray

        settings = self._project.settings
        environ = variables_to_send(settings, setup.snapshot, self._nodes)
        store = setup.store and _for_the_store(settings, environ)
        bootstrap = WorkerBootstrap(
            host=host,
            port=port,
            tls=tls,
            password=os.urandom(32),
            run_password=os.urandom(32),
            run=os.urandom(8).hex(),
            setup=Setup(setup.snapshot, environ, setup.umask, {}, store),
            unset=[name for node in self._nodes for name in node.env if name not in environ],
            withheld=frozenset(settings.environ.keys() - environ.keys()),
            packages=self._project.graph.modules.packages.everything,
            tree=self._files.packed(put_blob),
        )
        return bootstrap, f"{build_id()} {b64encode(pickle_reference(ray.put(bootstrap))).decode()}"


def pickle_reference(reference: Any) -> bytes:
    """Pickle an object reference to be sent outside Ray. Its object then stays until the run ends."""
    from ray import cloudpickle

    return bytes(cloudpickle.dumps(reference))


def _for_the_store(settings: Settings, environ: dict[str, str]) -> Settings:
    access = structs.replace(settings.access, environ=environ)
    return structs.replace(settings, environ=environ, access=access, server=None, telemetry=None)


def variables_to_send(settings: Settings, snapshot: Snapshot, nodes: Collection[Node]) -> dict[str, str]:
    """Return the environment variables that are declared, that the code names, or that a store needs."""
    declared = {name for node in nodes for name in node.env}
    quoted = {word for file in snapshot.files.values() for word in variables.quoted_words(file.data)}
    words = frozenset(word for node in nodes for word in node.code.words)
    if any(_COPIES_ENVIRON.search(file.data) for file in snapshot.files.values()):
        declared.update(variables.named_by(variables.vocabulary(words), settings.environ))
    of_store = _store_pattern(settings, snapshot)
    return {"TZ": variables.time_zone(settings.environ)} | {
        name: value
        for name, value in settings.environ.items()
        if name in declared
        or name in _ALWAYS
        or (not variables.is_machine_specific(name) and name in quoted)
        or (variables.is_tracked(name) and name in words)
        or (of_store and re.match(of_store, name) and not _HEAD_ONLY.search(name))
    }


def _store_pattern(settings: Settings, snapshot: Snapshot) -> str:
    """Return a pattern for the variables of the remote store, and of any bucket that the code names."""
    texts = [file.data for file in snapshot.files.values()]
    texts += [settings.remote.artifacts.encode()] if settings.remote else []
    used = {kind for scheme, kind in PROTOCOLS.items() if any(f"{scheme}://".encode() in t for t in texts)}
    return (
        "|".join([*map(_STORE_PREFIXES.__getitem__, used), "FSSPEC_|BARCA_STORAGE_OPTIONS"]) if used else ""
    )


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

    def packed(self, put_blob: Callable[[Iterable[bytes]], Blob]) -> Tree:
        """Put the files into blobs. A source file gets the bytes that were hashed, whatever is on disk by
        now.
        """
        small, bundle, blobs = list[Entry](), bytearray(), self.tree.blobs
        for entry in (each for each in self.tree.entries if stat.S_ISREG(each.mode)):
            source = self._sources.get(path := self._root + entry.name)
            try:
                if is_dotenv(entry.name):
                    entry.secret = b"".join(pieces_of(path))
                    continue
                if entry.size > INLINE and not source:
                    blob = put_blob(self._counted(entry, pieces_of(path)))
                    entry.blob, blobs[blob.digest] = blob.digest, blob
                    continue
                data = source.data if source else b"".join(pieces_of(path))
            except OSError as error:
                self.tree.left_out[entry.name] = f"it could not be read ({error.strerror})"
                entry.mode = stat.S_IFLNK
                continue
            entry.offset, entry.size = len(bundle), len(data)
            bundle += data
            small.append(entry)
        blob = put_blob([bytes(bundle)])
        blobs[blob.digest] = blob
        for entry in small:
            entry.blob = blob.digest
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
        """Add a folder's entries. `above` has the real paths of its parents, since a link may lead back to
        one.
        """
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
        """Return whether a link is relative and stays in the project. Any other is replaced by its target."""
        inside = os.path.join(os.path.realpath(self._root), "")
        target = os.path.normpath(os.path.join(os.path.dirname(path), link))
        return not os.path.isabs(link) and (
            f"{target}/".startswith(self._root) and f"{os.path.realpath(path)}/".startswith(inside)
        )

    def _reason(self, entry: Entry) -> str:
        """Return why the entry is left out, or "" if it is sent."""
        name, path, remote = entry.name, self._root + entry.name, self._settings.remote
        base, is_folder = os.path.basename(name), stat.S_ISDIR(entry.mode)
        if is_excluded(self._cluster.exclude, name):
            return EXCLUDED
        if is_sink_path(name, self.tree.sinks):
            return IS_SINK
        if base in IGNORED_FOLDERS or (is_folder and base in _TOOLS_FOLDERS):
            return f"{base} is not uploaded to the cluster"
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
            f"the project is over {format_size(self._cluster.max_bytes)}, the most that goes to a cluster: "
            f"`{largest}` has {format_size(sizes[largest])} or more",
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
