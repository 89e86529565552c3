"""Restoring a worker between steps to the state that importing the project left.

A *baseline* is one import of the project's modules, with the process settings that this import changed.
Files whose imports have the same effects share a baseline. Any other file gets its own copies of the
modules, which takes milliseconds where a new worker would have to import every package again.

Whatever a step changes is undone: settings from the values that their hooks saved, and module-level objects
from a snapshot. A memoised helper or a lazy import would not repeat its changes, so these become part of
the baseline, which from then on is used only for steps that reach that code. Where a change cannot be
undone, the baseline is dropped and the project is imported again.
"""

import inspect
import io
import os
import sys
import threading
from collections.abc import Callable, Container
from contextlib import suppress
from functools import cache, partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import FrameType, ModuleType
from typing import Any

from barca.isolation import catalogs, generators, settings
from barca.isolation.analysis import Analysis
from barca.isolation.forking import Forking
from barca.isolation.memos import Memo
from barca.isolation.settings import DIRECTORY, SEARCH_PATH, CannotRestore, SearchPath, Setting
from barca.isolation.snapshots import Filled, Snapshot
from barca.isolation.source import Sources
from barca.planner import snapshot as planner
from barca.planner.analysis.effects import EVERY_LIBRARY
from barca.planner.analysis.reach import Code, Place
from barca.tracking import hooks, registry
from barca.tracking.hooks import patching
from barca.tracking.importing import is_users
from barca.tracking.recorder import Watched

_MAX_BASELINES = 8
_RUNS_A_MODULE = "_call_with_frames_removed"


class NeedsFreshWorker(BaseException):
    """The project cannot be imported a second time in this process. The step has not started."""


@cache
def install_hooks() -> None:
    """Install the hooks that report changes to settings. A prewarmed worker does this before its run."""
    with hooks.paused():
        generators.note_entropy()
        patching.watch([*settings.HOOKS, *generators.HOOKS, *catalogs.HOOKS])


class _Node:
    """A node's function as one baseline imported it, with snapshots of the objects that it may change."""

    def __init__(self, function: Callable[..., Any], unshared: set[Memo]) -> None:
        self.function, self.unshared = function, unshared
        self.memos: dict[str, list[Memo]] = {}  # the shared ones, by file
        self.snapshots: list[Snapshot] = []  # one more for each module that the present step imports
        self.saved_for: object = None  # the baseline's version when the first of them was taken
        self.is_opaque = False  # what it changes could not be worked out
        self.is_as_planned = True  # it holds the values that the plan hashed


class _Baseline:
    """One import of the project's modules, and the settings that go with it."""

    def __init__(self, effects: tuple[str, ...] | None, analysis: Analysis, planned: Container[str]) -> None:
        """`effects` names the files whose import has side effects. It is None before the first step."""
        self.effects, self.analysis, self._planned = effects, analysis, planned
        self.modules: dict[str, ModuleType] = {}
        self.files: list[io.IOBase] = []  # that the modules keep open
        self.values: dict[Setting, Any] = {}
        self.advancing: dict[Setting, Any] = {}  # those of the values that any step may have moved on from
        self.seeded: set[Setting] = set()  # those of them that an import set
        self.set_by_memos: dict[tuple[Memo | None, Setting, object], Any] = {}
        self.filled: Filled = set()
        self.requires: set[Place] = set()
        self.connection: Any = None  # DuckDB's default
        self.by_search_path: dict[tuple[str, ...], ModuleType] = {}  # imported under a step's own `sys.path`
        self.nodes: dict[int, _Node] = {}

    @property
    def version(self) -> object:
        """A value that changes whenever the nodes' snapshots must be taken again."""
        return self.analysis, len(self.modules), len(self.filled)

    def suits(self, code: Code) -> bool:
        if self.effects != code.import_effects.files:
            return False
        return not self.requires or all(
            place in code.places if place[0] in self._planned else code.loads_code for place in self.requires
        )


class _Scope:
    """An import or a memoised call that is running. Its changes to settings are kept, not undone."""

    def __init__(self, place: Place | None, memo: Memo | None = None) -> None:
        self.place, self.memo = place, memo
        self.before: dict[Setting, Any] = {}
        self.outlasts_call = False  # its function is the step's, so its end is not seen


class _WhenFreed:
    """Runs an action when a function returns, by being freed as the trace function of its frame."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def __call__(self, *_: object) -> None:
        pass

    def __del__(self) -> None:
        with hooks.paused():
            self._action()


class WorkerState(settings.Listener):
    """Imports each step's function, and undoes the step's changes before the next one starts."""

    def __init__(self, project: planner.Snapshot, on_import: Callable[[], None]) -> None:
        """`on_import` is called when a step's module has been imported."""
        install_hooks()
        registry.start(project)
        self._project, self._on_import = project, on_import
        self.is_running = False  # between Ray's tasks, what changes is Ray's own business
        self._root, self._files, self._sources = project.root, project.files, Sources(project.files)
        self._module_names = {name.rpartition(".")[2] for name in project.modules}.union(project.modules)
        self._folders = [name for name, (path, _) in project.modules.items() if not path]
        self._baseline = self._new_baseline(None)
        self._others: list[_Baseline] = []  # the most recently used is last
        self._needs_reimport = False
        self._lasting: set[tuple[str, str]] = set()  # see `ImportEffects.lasting`
        self._executed: set[str] = set()  # the files that have been imported
        self._unshared: dict[int, set[Memo]] = {}
        self._original: dict[Setting, Any] = {}  # the values before any baseline
        self._undo: dict[Setting, Any] = {}
        self._changes = 0  # how many have been announced
        self._import: _Scope | None = None
        self._memo: _Scope | None = None
        self._temporary: list[str] = []  # modules that the present step imported, and the next must not find
        self._code: Code | None = None
        self._node: _Node | None = None  # that of the present step, once it has been imported
        self._last: _Node | None = None
        self._forking = Forking(self._sources)
        self._search_path = sys.path = SearchPath(sys.path)
        settings.listener = self
        loaders: Any = SourceFileLoader
        loaders.create_module = lambda loader, spec: self._create_module(loader, spec)

    def start_task(self) -> None:
        """Begin a Ray task, and restore an import's `OMP_NUM_THREADS`, which Ray resets for each."""
        self.is_running = True
        if (threads := settings.variable("OMP_NUM_THREADS")) in self._baseline.values:
            self._undo[threads] = self._baseline.values[threads]

    def prepare(self, code: Code) -> bool:
        """Undo the last step's changes. Return False if a step with this code needs a new worker."""
        if self._forking.may_hang(code):
            return False
        node, baseline = self._node, self._baseline
        try:
            is_changed = self._undo or self._temporary or baseline.advancing
            if is_changed or (node and node.snapshots and any(map(Snapshot.needs_restore, node.snapshots))):
                self._undo_step()
            if node and node.is_opaque:
                self._needs_reimport = True
            self._node, sys.path = None, self._search_path
            if (self._needs_reimport or code is not self._code) and (
                best := self._best(code)
            ) is not baseline:
                self._switch(code, best)
        except Exception:
            return False
        self._code = code
        return True

    def function(self, rank: int, spec: Watched) -> Callable[..., Any]:
        """Return the node's function, importing it if necessary, and snapshot what a call may change."""
        baseline = self._baseline
        _return_to(baseline.values.get(DIRECTORY, self._root))
        if not (node := baseline.nodes.get(rank)):
            function, is_as_planned = registry.function_of(
                spec.module, spec.function, spec.code, self._project
            )
            self._on_import()
            node = baseline.nodes[rank] = _Node(function, self._unshared.setdefault(rank, set()))
            node.is_as_planned = is_as_planned
        if node.saved_for != baseline.version or (
            node.snapshots and node is not self._last and not all(map(Snapshot.is_unchanged, node.snapshots))
        ):
            node.snapshots.clear()
            foreign = self._take_snapshot(node)
            node.saved_for = baseline.version
            if foreign:
                baseline.requires.update(self._sources.place(each.path, each.first_line) for each in foreign)
                if not baseline.suits(spec.code):
                    self._leave(spec.code)
                    return self.function(rank, spec)
        self._node = self._last = node
        return node.function

    @property
    def is_as_planned(self) -> bool:
        """Whether the present step's function holds the values that the plan hashed."""
        return not self._node or self._node.is_as_planned

    def changing(self, setting: Setting) -> None:
        """Save a setting's value before the running code changes it."""
        is_by_the_step = self._node and not (self._node.memos or self.is_importing)
        if not self.is_running or (is_by_the_step and setting in self._undo):
            return
        is_by_a_library, memo, frame = self._callers()
        if is_by_a_library:  # it will not be imported again, and may rely on the change
            return
        if self._memo and self._memo.memo != memo:
            self._keep(self._memo)
        if memo and frame and not (self._import or self._memo):
            self._memo = scope = _Scope(self._sources.place(memo.path, memo.first_line), memo)
            frame.f_trace = _WhenFreed(partial(self._keep, scope))
            scope.outlasts_call = bool(self._node and frame.f_code is _code_of(self._node.function))
        self._note(setting)

    def _note(self, setting: Setting) -> None:
        self._changes += 1
        if setting in self._baseline.values and threading.current_thread() is not threading.main_thread():
            self._undo.setdefault(setting, self._baseline.values[setting])  # a thread may have its own value
        for saved in self._undo, *(scope.before for scope in (self._import, self._memo) if scope):
            if setting not in saved:
                try:
                    saved[setting] = setting.read()
                except Exception:
                    self._needs_reimport = True

    def _callers(self) -> tuple[bool, Memo | None, FrameType | None]:
        """Return whether a library is being imported, or else the outermost running memo and its frame."""
        memos = self._node.memos if self._node else {}
        found: tuple[Memo | None, FrameType | None] = None, None
        frame, is_innermost = sys._getframe(1), True
        while caller := frame.f_back:
            path = frame.f_code.co_filename
            if caller.f_code.co_name == _RUNS_A_MODULE and is_innermost:
                if not is_users(path):
                    return True, None, None
                is_innermost = False
            for memo in memos.get(path, ()):
                if memo.first_line <= frame.f_lineno <= memo.last_line:
                    found = memo, frame
            frame = caller
        return False, *found

    def _keep(self, scope: _Scope) -> None:
        """Make the changes of a finished import or memoised call part of the baseline."""
        if sys.path is not self._search_path:
            replacement, sys.path = sys.path, self._search_path
            self._note(SEARCH_PATH)
            SEARCH_PATH.write(replacement)
        self._import = None if self._import is scope else self._import
        self._memo = None if self._memo is scope else self._memo
        changed, scope.before = scope.before, {}
        try:
            for setting, before in changed.items():
                if setting.is_live() and (after := setting.read()) != before:
                    self._keep_value(scope, setting, before, after)
        except Exception:
            self._needs_reimport = True

    def _keep_value(self, scope: _Scope, setting: Setting, before: Any, after: Any) -> None:
        baseline, value, entries = self._baseline, after, {None: after}
        if isinstance(after, dict):  # the step's own entries are still to be undone
            entries = {key: each for key, each in after.items() if key not in before or before[key] != each}
            value = {k: v for k, v in self._undo[setting].items() if k in after or k not in before} | entries
        if setting.is_global:
            self._original.setdefault(setting, self._undo[setting])
            baseline.values[setting] = value
        self._undo[setting] = value
        baseline.advancing.pop(setting, None)
        if setting.advances(value):
            baseline.advancing[setting] = value
            baseline.seeded.update(() if scope.memo else [setting])
        baseline.requires.update(filter(None, [scope.place]))
        for key, entry in entries.items() if (memo := scope.memo) else ():
            # A later step could not tell which of its values it would get, or where its draws ended.
            differs = baseline.set_by_memos.setdefault((memo, setting, key), entry) != entry
            if memo and self._node and (differs or (scope.outlasts_call and setting.advances(value))):
                self._node.unshared.add(memo)
                self._needs_reimport = True

    def _take_snapshot(self, node: _Node) -> set[Memo]:
        """Snapshot what the node may change, and return other nodes' memos whose results it would see."""
        baseline = self._baseline
        try:
            with hooks.paused():
                found = baseline.analysis.of_step(node.function)
                snapshot = found and Snapshot(found, node.unshared, baseline.seeded, baseline.filled)
        except Exception:  # such as source that is nested too deeply, or an object that cannot be copied
            node.is_opaque = True
            return set()
        if not snapshot:
            return set()
        node.snapshots += [] if snapshot.is_empty else [snapshot]
        node.memos = {}
        for memo in snapshot.memos:
            node.memos.setdefault(memo.path, []).append(memo)
        return snapshot.foreign

    def _undo_step(self) -> None:
        with hooks.paused():
            if self._memo:
                self._keep(self._memo)
            snapshots = self._node.snapshots if self._node else []
            for snapshot in reversed(snapshots):
                try:
                    snapshot.restore()
                except CannotRestore:
                    self._needs_reimport = True
            sys.path = self._search_path
            undo, self._undo = self._undo | self._baseline.advancing, {}
            for setting, value in reversed(undo.items()):
                try:
                    setting.write(value)
                except CannotRestore:
                    self._needs_reimport = True
            while self._temporary:
                self._unload(self._temporary.pop())

    def _unload(self, name: str) -> None:
        self._baseline.modules.pop(name, None)
        self._baseline.analysis = self._new_analysis()
        package, _, member = name.rpartition(".")
        if sys.modules.pop(name, None) and package in sys.modules:
            vars(sys.modules[package]).pop(member, None)

    def _leave(self, code: Code) -> None:
        """Switch to another baseline, because this one proved unsuitable for the step about to start."""
        try:
            self._undo_step()
            self._switch(code, self._best(code))
        except Exception:
            raise NeedsFreshWorker from None

    def _best(self, code: Code) -> _Baseline | None:
        """Return the baseline that suits this code and in which most of its memoised helpers have run."""
        best = self._baseline if not self._needs_reimport and self._baseline.suits(code) else None
        for other in self._others:
            if other.suits(code) and (not best or len(other.requires) > len(best.requires)):
                best = other
        return best

    def _switch(self, code: Code, new: _Baseline | None) -> None:
        """Swap in the modules and settings of `new`, or of an empty baseline if it is None."""
        old, effects = self._baseline, code.import_effects
        if old.effects is None:
            old.effects, self._lasting = effects.files, set(effects.lasting)
            return
        for library, file in self._lasting:
            is_its_own = (library, file) in effects.lasting and bool(file or new)
            if (library == EVERY_LIBRARY or library in code.libraries) and not is_its_own:
                raise CannotRestore
        self._lasting |= effects.lasting
        new = new or self._new_baseline(effects.files)
        self._others = [each for each in self._others if each is not new][-_MAX_BASELINES:]
        self._others += [] if self._needs_reimport else [old]
        self._baseline, self._needs_reimport, self._last = new, False, None
        with hooks.paused():
            for kept in old.files:
                with suppress(OSError, ValueError):
                    kept.flush()
            names = sys.modules.keys() & [*old.modules, *self._folders]
            old.modules = {name: sys.modules.pop(name) for name in names}
            sys.modules.update(new.modules)
            old.connection = catalogs.swap_default_connection(new.connection)
            for setting, value in ({each: self._original[each] for each in old.values} | new.values).items():
                setting.write(value)

    def _new_baseline(self, effects: tuple[str, ...] | None) -> _Baseline:
        return _Baseline(effects, self._new_analysis(), self._files)

    def _new_analysis(self) -> Analysis:
        return Analysis(self._sources, self._module_names)

    def _create_module(self, loader: Any, spec: ModuleSpec) -> ModuleType | None:
        """Route the execution of the project's modules through `_execute`, and leave others alone."""
        if not (self.is_running and is_users(path := os.path.abspath(loader.path))):
            return None
        earlier = self._baseline.by_search_path.get((spec.name, path, *sys.path))
        loader.exec_module = partial(self._execute, loader, path, earlier is None)
        return earlier

    def _execute(self, loader: Any, path: str, is_new: bool, module: ModuleType) -> None:
        """Execute a project module, and decide whether to keep it or to unload it after the step."""
        del loader.exec_module
        name, node, changes = module.__name__, self._node, self._changes
        is_listed = sys.modules.get(name) is module
        was_unchanged = not node or all(each.is_unchanged() for each in node.snapshots)
        scope = self._scope_of_import(path) if is_listed and not self._import else None
        self._import, was_importing, self.is_importing = self._import or scope, self.is_importing, True
        try:
            if is_new:
                loader.exec_module(module)
        except Exception:
            self._needs_reimport |= bool(not node and self._baseline.effects)
            if path in self._executed and not node:
                raise NeedsFreshWorker from None
            raise
        finally:
            is_kept, self.is_importing = self._import, was_importing
            if scope:
                with hooks.paused():
                    self._keep(scope)
        if not is_listed:
            return
        baseline = self._baseline
        self._executed.add(path)
        baseline.modules[name] = module
        baseline.files += files_in(module)
        has_effects = path.removeprefix(f"{self._root}/") in (baseline.effects or ())
        if node or has_effects or path not in self._files or baseline.analysis.mentions(name):
            baseline.analysis = self._new_analysis()
        if not node:
            return
        changes_objects = not all(each.is_unchanged() for each in node.snapshots)
        if is_kept:
            if changes_objects if was_unchanged else has_effects:
                self._needs_reimport |= not was_unchanged  # its changes cannot be told from the step's
                node.snapshots = [] if was_unchanged and scope else node.snapshots
            if is_kept.place and (has_effects or (was_unchanged and changes_objects)):
                baseline.requires.add(is_kept.place)
        elif changes_objects or self._changes != changes:
            self._temporary.append(name)
        elif SEARCH_PATH in self._undo:
            self._temporary.append(name)
            baseline.by_search_path[name, path, *sys.path] = module
        if scope or not is_kept:
            self._take_snapshot(node)

    def _scope_of_import(self, path: str) -> _Scope | None:
        """Return the scope that keeps this import's changes, or None if the module may differ by key."""
        if not self._node:
            return _Scope(None)
        if memo := self._callers()[1]:
            return _Scope(self._sources.place(memo.path, memo.first_line))
        if path not in self._files or SEARCH_PATH in self._undo:
            return None
        frame: FrameType | None = sys._getframe(1)
        while frame and not is_users(frame.f_code.co_filename):
            frame = frame.f_back
        return _Scope(frame and self._sources.place(frame.f_code.co_filename, frame.f_lineno))


def files_in(module: ModuleType) -> list[io.IOBase]:
    """Return the open files among a module's variables, with few of the slow `issubclass` checks."""
    values = list(vars(module).values())
    kinds = (kind for kind in set(map(type, values)) if any("flush" in vars(each) for each in kind.__mro__))
    file_kinds = {kind for kind in kinds if issubclass(kind, io.IOBase)}
    return [value for value in values if type(value) in file_kinds] if file_kinds else []


def _code_of(function: Callable[..., Any]) -> object:
    return getattr(inspect.unwrap(function), "__code__", None)


def _return_to(directory: str) -> None:
    """Change to `directory` if the process has left it, as native code may do with no hook running."""
    try:
        if os.getcwd() == directory:
            return
    except FileNotFoundError:
        pass
    with hooks.paused():
        os.chdir(directory)
