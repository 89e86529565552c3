"""Recording each access that the hooks and the kernel watch report while a step runs."""

import ast
import glob
import os
import sys
from collections.abc import Callable, Container, Iterable
from types import FrameType
from typing import TYPE_CHECKING, Protocol

from barca.planner import observed, paths, variables
from barca.planner.analysis.reach import Code
from barca.planner.changes import SensorCoverage
from barca.planner.hashing import bytes_digest
from barca.planner.observed import CODE, FILE, GLOB, PACKAGE, VARIABLE, Digests, Fingerprints, Item, State
from barca.planner.snapshot import Snapshot
from barca.tracking import hooks, importing
from barca.tracking.cached_reads import UNPLANNED, Candidate, Holder, Holders
from barca.tracking.file_access import Opening, StepFiles, WatchedPaths, files_of
from barca.tracking.importing import is_users
from barca.tracking.kernel import monitor, notifications
from barca.tracking.kernel.native_reads import NativeReads
from barca.tracking.kernel.notifications import Access
from barca.tracking.kernel.watch import Cause, KernelWatch

if TYPE_CHECKING:
    from barca.tracking.read_log import ReadLog

_PASS_THROUGH = ("<frozen os>", "<frozen _collections_abc>", "<frozen posixpath>")
_BARCA = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_MISSED = next(iter(observed.MISSED))
_WHOLE_PROJECT = (observed.TREE, "")

# Hints are not dependencies themselves. `Watcher` turns them into variables and files for each step.
COPIED: Item = ("copied the environment", "")
SPAWNED: Item = ("gave the environment to a child", "")
BY_NAME: Item = ("a library reached project code by its name", "")
BY_LIBRARY, BRANCH, BY_CHILD = "variable read by a library", "reads of a branch", "file read by a child"
HINTS = (COPIED[0], SPAWNED[0], BY_NAME[0], BY_LIBRARY, BRANCH, BY_CHILD)


class Watched(Protocol):
    """What tracking needs to know of a step's node."""

    module: str
    function: str
    kind: str
    code: Code
    cover: SensorCoverage


class Recorder:
    """The hooks' listener. It records one step at a time, and which statements may cache each read."""

    def __init__(
        self, snapshot: Snapshot, environ: dict[str, str], digests: Digests, own_folders: Iterable[str]
    ) -> None:
        self._snapshot, self._environ = snapshot, environ
        self._places, self._holders = WatchedPaths(snapshot, environ, own_folders), Holders(snapshot)
        self._here = self.fingerprints = Fingerprints(snapshot.root, environ, digests.get)
        if monitor.current:
            self.fingerprints = monitor.MonitoredFingerprints(
                monitor.current, snapshot.root, environ, digests
            )
        self._kernel = KernelWatch(monitor.current, self._places, self._holders, self._seen_by_kernel)
        self._loaded: dict[str, str] = {}  # the digest of each first-party file as it was imported
        self._dotenv_files: set[Item] = set()
        self._databases: set[str] = set()  # that any step of this worker has connected to
        self._unplanned_serves_all = self._missed = self._ran_unwatched = False
        self._spec: Watched | None = None
        self._log: ReadLog | None = None  # if the step has a scratch folder
        self._forget_step()
        importing.watch(self._imported, self._not_found)

    def _forget_step(self) -> None:
        self._files, self._native = StepFiles(self.fingerprints), NativeReads(self._snapshot.root)
        self._own: set[Item] = set()
        self._by_candidate: dict[Candidate, set[Item]] = {}
        self._written_by_holders: set[str] = set()
        self._written_by_import: set[str] = set()
        self._is_used = False  # whether any of these has been added to

    def missed(self) -> None:
        """Note that an access was lost. It may be cached, so no later result of this worker is reused."""
        self._missed = True

    # Code

    def loaded(self, path: str, data: bytes) -> None:
        """Record that a first-party source file is being imported."""
        self._loaded[path] = bytes_digest(data)[:32]
        file, item = self._snapshot.files.get(path), (CODE, path.removeprefix(self._places.root))
        if file and file.has_nodes:
            return
        items, self._is_used = [item], True
        if not file:
            self._holders.unplanned.add(path)
            items += filter(None, map(self._package, _imports(data)))
            importing_now = False
            with hooks.paused():
                for each in items:
                    importing_now = self._note(*each)
            # Loaded in a way that the source does not show (a pickle, an entry point): any step may do so.
            self._unplanned_serves_all |= not (importing_now or self._spec and self._spec.code.loads_code)
        self._by_candidate.setdefault(UNPLANNED, set()).update(items)

    def uses_package(self, module: str) -> None:
        """Record a package whose objects the step gets without importing it, such as a table input's."""
        if (
            self._spec
            and f"package {module}" not in self._spec.code.parts
            and (item := self._package(module))
        ):
            self._own.add(item)
            self._is_used = True

    def branched(self, ids: Iterable[str]) -> None:
        """Add the reads of the step's `parallel` branches and Ray tasks, given by their ids."""
        with hooks.paused():
            for each in filter(None, ids):
                self._note(BRANCH, each)

    def unpickled(self, name: str) -> None:
        module, _, member = name.partition(":")
        path = self._snapshot.modules.get(module, (None, None))[0]
        if not (path and (spec := self._spec)):
            return
        is_kept = any(isinstance(each, Holder) for each in self._holders.on_stack(spec.code)[0])
        if is_kept or not self._is_hashed(spec.code.places, path, member):
            self._note(*BY_NAME)
            self._imported(module, path)

    def _is_hashed(self, places: Container[tuple[str, int]], path: str, name: str) -> bool:
        """Return whether all that binds the name in this file is at these places, on lines of its own."""
        statements = file.statements if (file := self._snapshot.files.get(path)) else []
        lines = {line for line, binds in statements if name in binds}
        found = [name in binds and (path, line) in places for line, binds in statements if line in lines]
        return bool(found) and all(found)

    def _imported(self, module: str, path: str) -> None:
        with hooks.paused():
            if path in self._loaded:
                self._note(*BY_NAME)
                self._note(CODE, path.removeprefix(self._places.root))
            elif item := self._package(module):
                self._note(*item)

    def _not_found(self, module: str, places: list[str]) -> None:
        with hooks.paused():
            self._imported(module, "")
            for path in places:
                self.probed(path)

    def _package(self, module: str) -> Item | None:
        top = module.partition(".")[0]
        known = top in sys.stdlib_module_names or top == "barca" or top in self._snapshot.modules
        return None if known else (PACKAGE, top)

    # Variables

    def variable(self, name: str) -> None:
        if self._spec and variables.is_tracked(name):
            by_the_user = reads_for_the_user()
            self._note(VARIABLE if by_the_user else BY_LIBRARY, name)
            if self._dotenv_files and by_the_user and os.environ.get(name) != self._environ.get(name):
                for item in list(self._dotenv_files):  # an earlier step may have loaded it
                    self._note(*item)

    def environment(self) -> None:
        if self._spec and reads_for_the_user():
            self._note(*COPIED)

    # Files that are read

    def read(self, path: str) -> None:
        if name := self._name(path):
            self._read(name, take=self._take_if_small)

    def read_natively(self, path: str) -> None:
        if name := self._name(path):
            self._read(name)

    def queried(self, path: str) -> None:
        if name := self._name(path):
            self._databases.add(name)
            for item in files_of(name):
                self._note(*item)

    def listed(self, path: str) -> None:
        self._note_path(observed.FOLDER, path)

    def scanned(self, path: str) -> None:
        self.listed(path)
        if self._name(path) and os.path.isdir(path):
            for entry in os.scandir(path):
                self._note_path(observed.TIME if entry.is_file() else observed.PATH, entry.path)

    def probed(self, path: str) -> None:
        if (name := self._name(path)) and not self._places.is_on_the_way(name):
            self._places.follow(name)
            self._note(observed.PATH, name)

    def sized(self, path: str) -> None:
        self._note_path(observed.SIZE, path)

    def dated(self, path: str) -> None:
        self._note_path(observed.TIME, path)

    def matched(self, pattern: str) -> None:
        self._note_path(GLOB, self._absolute(pattern))

    def globbed(self, pattern: str) -> None:
        self._note_path(observed.NAMES, self._absolute(pattern))

    def may_match(self, pattern: str) -> None:
        if name := self._name(self._absolute(pattern)):
            self._native.possible_patterns.add(name)
            self._is_used = True

    def _absolute(self, pattern: str) -> str:
        """Make a glob pattern absolute. The project's root is not escaped, so that it can be removed."""
        pattern, root = os.path.join(glob.escape(os.getcwd()), pattern), self._places.root
        return (
            root + pattern.removeprefix(glob.escape(root))
            if pattern.startswith(glob.escape(root))
            else pattern
        )

    def _read(
        self,
        name: str,
        cause: Cause | None = None,
        signature: str | None = None,
        take: Callable[[str, str], str | None] | None = None,
    ) -> None:
        self._files.see_read(name)
        if variables.is_dotenv(name):
            self._dotenv_files.add((observed.DOTENV, name))
            self._note(observed.DOTENV, name, cause)
            return
        self._note(FILE, name, cause, None if signature is None else {name: signature}, take)
        for journal in files_of(name)[1:] if name.endswith(paths.DATABASES) else ():
            self._note(*journal, cause)

    def _take_if_small(self, kind: str, name: str) -> str | None:
        """Digest a small file at once. Python is about to open and close it anyway, so no lock is lost."""
        size = self._here.signature(name).partition(":")[0]
        return self._here.take(kind, name) if int(size or 0) < observed.LARGE_FILE else None

    # Files that are written

    def opened(self, path: str) -> None:
        if name := self._name(path):
            self._opened(name, paths.is_database(name))

    def connected(self, path: str) -> None:
        if name := self._name(path):
            self._databases.add(name)
            self._opened(name, is_database=True)

    def wrote(self, path: str) -> None:
        self._wrote(path, notifications.WRITE)

    def filled(self, path: str) -> None:
        self._wrote(path, notifications.MOVED_IN)

    def partitioned(self, path: str) -> None:
        """Record a write to a dataset folder. Only the kernel can tell which of its files are this step's."""
        name, spec = self._wrote(path, notifications.MOVED_IN), self._spec
        if name and spec and spec.kind != "task" and self._turn_on_the_kernel_watch(spec):
            self._files.filled.discard(name)

    def appended(self, path: str) -> None:
        self._wrote(path, notifications.APPEND)

    def made_folder(self, path: str) -> None:
        self._wrote(path, notifications.MKDIR, is_present=os.path.exists(path))

    def logged(self, path: str) -> None:
        if name := self._wrote(path, notifications.APPEND):
            self._files.logs.add(name)

    def _opened(
        self, name: str, is_database: bool, cause: Cause | None = None, opening: Opening | None = None
    ) -> None:
        self._files.see_updatable(name, opening)
        for item in self._files.see_database(paths.database_of(name)) if is_database else [(FILE, name)]:
            if self._note(*item, cause):
                self._written_by_import.add(item[1])

    def _wrote(
        self,
        path: str,
        action: str,
        cause: Cause | None = None,
        opening: Opening | None = None,
        is_present: bool = False,
    ) -> str | None:
        if not ((name := self._name(path)) and (spec := self._spec)):
            return None
        files, self._is_used = self._files, True
        if action == notifications.MKDIR:
            files.folders.add(name)
            if is_present:  # `makedirs("data", exist_ok=True)` has not written what is in `data`
                return None
        files.see_written(name, opening, extends=action == notifications.APPEND)
        if self._log:
            self._log.wrote(name, files.was_read_first(name))
        if action == notifications.MOVED_IN:
            files.filled.add(name)
        candidates, is_import = cause or self._holders.on_stack(spec.code)
        if any(isinstance(each, Holder) for each in candidates):
            self._written_by_holders.add(name)
        (self._written_by_import.add if is_import else self._written_by_import.discard)(name)
        return name

    # Child processes and native code

    def spawned(self) -> None:
        self._note(*SPAWNED)
        self.unhooked()
        self._kernel.spawning()

    def unhooked(self) -> None:
        """Turn the kernel watch on. Where that is refused, the step depends on all the project's files."""
        if (spec := self._spec) and not self._kernel.is_on:
            if spec.kind == "task":  # its result is never reused, and the watch would stop `sudo`
                self._ran_unwatched = True
            elif not self._turn_on_the_kernel_watch(spec):
                self._note(*_WHOLE_PROJECT, take=self.fingerprints.take)

    def _turn_on_the_kernel_watch(self, spec: Watched) -> bool:
        if self._kernel.turn_on(spec.code) and isinstance(self.fingerprints, monitor.MonitoredFingerprints):
            self.fingerprints.set_up()
        if self._log:
            self._kernel.log_to(self._log.descriptor)
        return self._kernel.is_on

    def _seen_by_kernel(self, access: Access, cause: Cause) -> None:
        """Record one system call that the monitor kept."""
        action, path, state, process, when = access
        is_file = isinstance(state, str) and state[:1].isdigit()
        is_empty_journal = is_file and state.startswith("0:") and path.endswith(paths.JOURNALS)
        signature = state if is_file and not is_empty_journal else ""
        in_a_child = process > notifications.OTHER_THREAD
        self._native.reporting = self._native.in_children if in_a_child else self._native.in_process
        try:
            if action == notifications.UNREADABLE:
                self._note(*_MISSED, cause)
            elif action == notifications.PACKAGE:
                self._imported_by_a_child(path, cause)
            elif action in (
                notifications.WRITE,
                notifications.APPEND,
                notifications.MKDIR,
                notifications.MOVED_IN,
            ):
                self._wrote(path, action, cause, Opening(signature, when), is_present=bool(state))
            elif not (name := self._name(path)):
                pass
            elif action == notifications.UPDATE:
                self._opened(name, paths.is_database(name), cause, Opening(signature, when))
            elif action == notifications.LIST:
                self._note(observed.FOLDER, name, cause, observed.folder_state(name, state))
            elif action == notifications.IMPORT_LIST:
                start = "" if name == "." else glob.escape(name) + "/"
                for pattern in ("*.py", "*/__init__.py"):
                    self._note(observed.NAMES, start + pattern, cause)
            elif action == notifications.POOL_IMPORT and self._is_planned(path):
                pass
            elif action in (notifications.READ, notifications.POOL_IMPORT) and state in (signature, ""):
                self._read(name, cause, signature)
                if in_a_child and is_file and not paths.is_table(name):
                    self._note(BY_CHILD, name, cause)
            elif action == notifications.STAT and not in_a_child and name in self._databases:
                pass  # SQLite does this when a connection that an earlier step left open is collected
            elif action == notifications.STAT and signature:  # which gives the caller the size and the times
                self._note(observed.TIME, name, cause, {name: signature})
            elif not (self._places.is_on_the_way(name) or name.endswith(paths.JOURNALS)):
                self._places.follow(name)
                now = self._here.state(observed.PATH, name)
                has_changed = bool(state) == now[name].startswith(observed.ABSENT)
                self._note(observed.PATH, name, cause, {name: ""} if has_changed else now)
        finally:
            self._native.reporting = self._native.from_hooks

    def _is_planned(self, path: str) -> bool:
        """Return whether a pool's process imported exactly the source that the planner has hashed."""
        file = self._snapshot.files.get(path)
        if not (file and self._spec) or self._spec.code.loads_code:
            return False
        return self._here.take(CODE, path) == bytes_digest(file.data)[:32]

    def _imported_by_a_child(self, path: str, cause: Cause) -> None:
        folder, entry = os.path.split(path)
        if folder not in sys.path:  # another environment, whose entries have the packages' versions
            self._note(observed.NAMES, glob.escape(folder.removeprefix(self._places.root)) + "/*-info", cause)
        elif (entry.isidentifier() or entry.endswith((".py", ".so"))) and entry[0] != "_":
            for item in filter(None, [self._package(entry)]):
                self._note(*item, cause)

    # All of them

    def _name(self, path: str) -> str | None:
        return self._places.name(path) if self._spec else None

    def _note_path(self, kind: str, path: str) -> None:
        if name := self._name(path):
            self._note(kind, name)

    def _note(
        self,
        kind: str,
        name: str,
        cause: Cause | None = None,
        state: State | None = None,
        take: Callable[[str, str], str | None] | None = None,
    ) -> bool:
        """Record a read, and return whether an import made it. The kernel watch supplies `cause` and
        `state`.
        """
        spec, item = self._spec, (kind, name)
        if not spec:
            return False
        if cause is None and self._kernel.has_accesses:
            self._kernel.collect()
        candidates, is_import = cause or self._holders.on_stack(spec.code)
        self._is_used = True
        if kind in observed.ON_DISK:
            self._native.reporting.add(item)
            # These need no fingerprint, which spares reading a large file twice, unless a holder keeps them.
            is_spared = spec.cover.has(kind, name) or self._files.is_output(item)
            if not is_spared or any(isinstance(each, Holder) for each in candidates):
                is_cheap = cause is None and kind not in (*observed.CONTENTS, observed.TREE)
                self._files.see(item, state, self._here.take if is_cheap else take)
        if self._log and cause is None:  # the monitor logs the others
            self._log_read(self._log, item, spec)
        if not is_import:
            self._own.add(item)
        for candidate in candidates:
            self._by_candidate.setdefault(candidate, set()).add(item)
        return is_import

    def _log_read(self, log: "ReadLog", item: Item, spec: Watched) -> None:
        if item[0] == BY_LIBRARY and item[1] in spec.code.words:
            log.read((VARIABLE, item[1]))
        if item[0] == BRANCH or item == _MISSED:  # a later worker cannot check these
            log.read(item, observed.UNKNOWN)
        elif item[0] not in observed.ON_DISK or not (spec.cover.has(*item) or self._files.is_output(item)):
            log.read(item, "" if item[0] in HINTS else None)


def _imports(source: bytes) -> Iterable[str]:
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:
        return  # compiling it is about to say so
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


def reads_for_the_user() -> bool:
    """Return whether project code, or a settings library on its behalf, is reading the environment."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        path = frame.f_code.co_filename
        if not (path in _PASS_THROUGH or path.startswith(_BARCA) or frame.f_code.co_name == "<barca hook>"):
            return is_users(path) or variables.is_settings_library(str(frame.f_globals.get("__name__")))
        frame = frame.f_back
    return False
