"""Turning what the hooks report into a step's evidence.

Inside the project Barca watches: each file, listing, pattern and variable is fingerprinted when it
is first read. What the step writes does not count. What a holder read earlier in this worker (see
`holders`) counts for every step that reaches the holder.
"""

import ast
import glob
import importlib
import os
import sys
from fnmatch import fnmatchcase
from types import FrameType, ModuleType

from barca.planner import variables
from barca.planner.evidence import (
    ENVIRONMENT,
    FILE,
    FOLDER,
    GLOB,
    IGNORED_FOLDERS,
    PACKAGE,
    PATH,
    UNKNOWN,
    VARIABLE,
    Fingerprints,
    Item,
    reads_id,
)
from barca.planner.hashing import bytes_digest
from barca.planner.packages import is_installed_path
from barca.planner.reach import Place
from barca.planner.records import Reads
from barca.runtime.messages import NodeSpec, Setup
from barca.runtime.worker.holders import UNPLANNED, Holders
from barca.runtime.worker.importing import is_users

_PASS_THROUGH = ("<frozen os>", "<frozen _collections_abc>", "<frozen posixpath>")
_HOOKS = os.path.join(os.path.dirname(__file__), "")
_JOURNALS = ("-wal", ".wal")
_MAX_WORD = 60


class Watcher:
    """A `hooks.Listener`, for one step at a time."""

    def __init__(self, setup: Setup) -> None:
        snapshot = self._snapshot = setup.snapshot
        self._root = snapshot.root + os.sep
        packages = [folder for name, (_, folder) in snapshot.modules.items() if folder and "." not in name]
        self._other_roots = tuple(folder + os.sep for folder in packages if not folder.startswith(self._root))
        self.fingerprints = Fingerprints(snapshot.root, setup.environ, setup.digests.get)
        self.unsent: dict[str, Reads] = {}
        self._sent: set[str] = set()
        self._holders = Holders(snapshot)
        self._held: dict[Place, tuple[str, dict[Item, str]]] = {}  # the id of a holder's reads, and the reads
        self._loaded: dict[str, bytes] = {}
        self._spec: NodeSpec | None = None
        self._seen: dict[Item, str] = {}
        self._own: set[Item] = set()
        self._newly_held: dict[Place, set[Item]] = {}
        self._databases: set[str] = set()
        self.written: set[str] = set()
        self.from_branches: list[str] = []
        self._watch_dynamic_imports()

    def begin(self, spec: NodeSpec) -> None:
        self._spec = spec
        for each in (
            self._seen,
            self._own,
            self._newly_held,
            self._databases,
            self.written,
            self.from_branches,
        ):
            each.clear()

    def end(self) -> tuple[str, ...]:
        """The ids of the step's reads: its own, then those it inherits."""
        spec, self._spec = self._spec, None
        assert spec
        if spec.code.loads_code:
            for path, data in self._loaded.items():
                file = self._snapshot.files.get(path)
                if not (file and file.has_nodes):
                    self._keep_source(path, data)
        if not (self._seen or self._held or self.from_branches):
            return ()
        seen = {
            item: now for item, then in self._seen.items() if (now := self._confirmed(item, then)) is not None
        }
        for holder, items in self._newly_held.items():
            earlier, kept = self._held.get(holder, ("", {}))
            if fresh := {item: seen[item] for item in items if item in seen and kept.get(item) != seen[item]}:
                kept.update(fresh)
                self._held[holder] = (self._identify(fresh, earlier), kept)
        reached = [
            ids for place, (ids, _) in self._held.items() if spec.code.loads_code or place in spec.code.places
        ]
        own = self._identify({item: seen[item] for item in self._own if item in seen}, "")
        inherited = sorted({*reached, *self.from_branches} - {""})
        return (own, *inherited) if own or inherited else ()

    def loaded(self, path: str, data: bytes) -> None:
        """A first-party file is being imported."""
        self._loaded[path] = data
        if path not in self._snapshot.files:
            self._holders.unplanned.add(path)
            self._keep_source(path, data)
            for holder in (UNPLANNED, *self._holders.on_stack(frozenset())[0]):
                self._newly_held.setdefault(holder, set()).add((FILE, path.removeprefix(self._root)))
            for node in ast.walk(ast.parse(data)):
                if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                    for name in (
                        [node.module or ""]
                        if isinstance(node, ast.ImportFrom)
                        else [a.name for a in node.names]
                    ):
                        self._note_package(name, UNPLANNED)

    def read(self, path: str) -> None:
        if name := self._name(path):
            self._note(FILE, name)
            for journal in _JOURNALS if name.endswith((".db", ".duckdb", ".sqlite", ".sqlite3")) else ():
                self._note(FILE, name + journal)

    def opened(self, path: str) -> None:
        if name := self._name(path):
            self._databases.add(name)
            for suffix in ("", *_JOURNALS):
                self._note(FILE, name + suffix)

    def listed(self, path: str) -> None:
        if name := self._name(path):
            self._note(FOLDER, name)

    def probed(self, path: str) -> None:
        if (name := self._name(path)) and name != ".":
            self._note(PATH, name)

    def matched(self, pattern: str) -> None:
        pattern = os.path.normpath(os.path.join(glob.escape(os.getcwd()), pattern))
        root = glob.escape(self._root)
        if name := self._name(
            self._root + pattern.removeprefix(root) if pattern.startswith(root) else pattern
        ):
            self._note(GLOB, name)

    def wrote(self, path: str) -> None:
        if name := self._name(path):
            self.written.add(name)

    def variable(self, name: str) -> None:
        spec = self._spec
        if (
            spec
            and (VARIABLE, name) not in self._own
            and (name in spec.code.words or is_users(_caller()))
            and variables.counts(name)
        ):
            self._note(VARIABLE, name)

    def environment(self) -> None:
        caller = _caller()
        if self._spec and (
            is_users(caller) or "settings" in caller or "environ" in caller or "dynaconf" in caller
        ):
            words = {word.lower() for word in self._spec.code.words if 1 < len(word) <= _MAX_WORD}
            self._note(ENVIRONMENT, ",".join(sorted(words)))

    def _name(self, path: str) -> str | None:
        """The name under which a path is evidence, or None for one that Barca does not watch."""
        if not self._spec or is_installed_path(path) or "/.barca/" in path:
            return None
        full = os.path.join(os.path.abspath(path), "")
        if not full.startswith((self._root, *self._other_roots)):
            full = os.path.join(os.path.realpath(path), "")
            if not full.startswith(self._root):
                return None
        name = full.removeprefix(self._root)[:-1] or "."
        return (
            name if IGNORED_FOLDERS.isdisjoint(name.split(os.sep)) and not is_installed_path(full) else None
        )

    def _note(self, kind: str, name: str) -> None:
        spec, item = self._spec, (kind, name)
        if not spec:
            return
        holders, importing = self._holders.on_stack(spec.code.remembering)
        if item not in self._seen:
            skipped = name in self.written or (name in spec.spoken_for and kind != PATH and not holders)
            self._seen[item] = UNKNOWN  # what stands if taking the fingerprint fails
            if not skipped:
                self._seen[item] = self.fingerprints.take(kind, name)
        if not importing:
            self._own.add(item)
        for holder in holders:
            self._newly_held.setdefault(holder, set()).add(item)

    def _confirmed(self, item: Item, then: str) -> str | None:
        """The fingerprint to record now that the step has ended, or None if the step wrote the thing."""
        kind, name = item
        if kind in (VARIABLE, ENVIRONMENT, PACKAGE) or os.path.join(self._root, name) in self._loaded:
            return then
        if kind in (FILE, PATH) and name in self.written:
            return None
        database = name.removesuffix(_JOURNALS[0]).removesuffix(_JOURNALS[1])
        if then == UNKNOWN:
            return then
        if database in self._databases:
            if self.fingerprints.take(FILE, database) != self._seen[FILE, database]:
                return None
            return self.fingerprints.take(kind, name)
        now = self.fingerprints.take(kind, name)
        if now == then or database != name:
            return now
        # A listing that holds the step's own output is taken as it left it.
        inside = name + "/*" if kind == FOLDER else name.replace("**/", "*")
        return (
            now
            if kind in (FOLDER, GLOB) and any(name == "." or fnmatchcase(w, inside) for w in self.written)
            else UNKNOWN
        )

    def _keep_source(self, path: str, data: bytes) -> None:
        item = (FILE, path.removeprefix(self._root))
        self._seen[item] = bytes_digest(data)[:32]
        self._own.add(item)

    def _note_package(self, module: str, holder: Place | None) -> None:
        top = module.partition(".")[0]
        if top not in sys.stdlib_module_names and top != "barca" and top not in self._snapshot.modules:
            self._note(PACKAGE, top)
            if holder:
                self._newly_held.setdefault(holder, set()).add((PACKAGE, top))

    def uses_package(self, module: str) -> None:
        """The step gets an object of this package without importing it, as with a table input."""
        if self._spec and f"package {module}" not in self._spec.code.parts:
            self._note_package(module, None)

    def _identify(self, items: dict[Item, str], earlier: str) -> str:
        if not items:
            return ""
        reads = Reads(tuple(sorted((kind, name, value) for (kind, name), value in items.items())), earlier)
        identity = reads_id(reads)
        if identity not in self._sent:
            self._sent.add(identity)
            self.unsent[identity] = reads
        return identity

    def _watch_dynamic_imports(self) -> None:
        import_module = importlib.import_module

        def watched_import_module(name: str, package: str | None = None) -> ModuleType:
            module = import_module(name, package)
            if self._spec and is_users(sys._getframe(1).f_code.co_filename):
                path = getattr(module, "__file__", None) or ""
                if path in self._loaded:
                    self._keep_source(path, self._loaded[path])
                else:
                    self._note_package(module.__name__, None)
            return module

        importlib.import_module = watched_import_module


def _caller() -> str:
    """The file of the code that touched the environment."""
    frame: FrameType | None = sys._getframe(2)
    while frame:
        code = frame.f_code
        if not (
            code.co_filename in _PASS_THROUGH
            or code.co_filename.startswith(_HOOKS)
            or code.co_name == "<barca hook>"
        ):
            return code.co_filename
        frame = frame.f_back
    return ""
