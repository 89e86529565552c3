"""Finding the statements that may cache what is being read, and give it to a later step with no new read.

Such a statement is a *holder*. A read at import is held by the top-level statement being executed. A read
is also held by any helper on the stack that memoises (through a cache decorator or a global), and by any
statement that refers to an object whose method was running (a template environment, lazy settings) or that
was filled meanwhile.
"""

import functools
import gc
import sys
import threading
import time
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath
from types import CodeType, FrameType, FunctionType, GeneratorType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from barca.planner.analysis.reach import Code, Place
from barca.planner.snapshot import Snapshot
from barca.system.process_tree import descendants
from barca.tracking.hooks import report

_HOLD_NOTHING = (str, bytes, int, float, PurePath, ModuleType, type(None))
_STEP_RUNNER = ("barca.runtime.worker.execution", "_watched")
_CONNECTIONS = ("Connection", "DuckDBPyConnection")
_NAMESPACES = (FunctionType, SimpleNamespace, threading.local)
_GENERATOR = 0x20
_MAX_DEPTH, _MAX_WIDTH, _MAX_ENTRIES = 3, 64, 24


class Holder(NamedTuple):
    """A top-level statement, or a child process, that may cache a read for later steps."""

    place: Place
    by_call: bool = False  # a function that was running, which holds only if it remembers


UNPLANNED = Holder(("", 0))
"""Stands for all code that the planner did not see being imported."""
_PROCESS = "a child process"


def process_holder(pid: int) -> Holder:
    """Return the holder for a process that outlives its step. Steps that use it inherit its reads."""
    return Holder((_PROCESS, pid))


class Global(NamedTuple):
    """A global variable that a running function names, with its state at the time of a read."""

    path: str
    name: str
    state: int


class Owner(NamedTuple):
    """A running closure, generator or method's `self`. With plain attributes, only a change counts."""

    identity: int
    plain_state: tuple[int, ...] | None


Candidate = Holder | Global | Owner
"""What may hold a read. A `Global` or an `Owner` is confirmed only when the step ends."""
_IN_A_LIBRARY_CACHE = Owner(0, None)
"""`load = functools.cache(pd.read_csv)` puts no frame of the user's on the stack, so any read may be its."""
_Cache = type(functools.cache(len))


class Holders:
    """Finds the holders of each read, and tells which steps inherit from each holder."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._files = snapshot.files
        self._modules = {path: name for name, (path, _) in snapshot.modules.items()}
        self._module_names = frozenset(snapshot.modules)
        self._statements: dict[str, tuple[list[int], dict[int, list[str]]]] = {}
        self._library_caches: dict[Place, Any] = {}
        self._misses: dict[Place, tuple[int, int]] = {}
        self._scanned: dict[str, tuple[int, int]] = {}
        self._memories: dict[Place, object] = {}
        self._cpu_times: dict[int, list[int] | None] = {}  # of processes that hold reads, as the step began
        self.unplanned: set[str] = set()

    def serves(self, holder: Holder, code: Code) -> bool:
        """Return whether a step with this code may get data from the holder."""
        path, number = holder.place
        if path == _PROCESS:
            return number in self._cpu_times and _cpu_time(number) != self._cpu_times[number]
        if holder.place not in code.places:
            return code.loads_code
        return not holder.by_call or holder.place in code.memoizing

    def note_processes(self) -> None:
        """Note the CPU time of lasting child processes as a step begins, to tell which ones it uses."""
        if self._cpu_times:
            times = {pid: _cpu_time(pid) for pid in self._cpu_times}
            self._cpu_times = {pid: used for pid, used in times.items() if used is not None}

    def filled(self, code: Code) -> Iterator[Holder]:
        """Yield the step's memoised helpers that may have stored something since the last call."""
        # Another thread may be inside a helper that has yet to store what it has read.
        in_threads = any(
            frame.f_code.co_filename in self._files
            for thread, top in sys._current_frames().items()
            if thread != threading.get_ident()
            for frame in _stack(top)
        )
        for place in code.memoizing:
            before, now = self._memories.get(place), [self._memory(each) for each in self._bound_by(place)]
            self._memories[place] = now
            if now != before or None in now or in_threads:
                yield Holder(place, by_call=True)

    def _memory(self, value: Any) -> object:
        """Return a value that changes when the helper stores more, or None if that cannot be told."""
        if type(value) is _Cache:
            _, misses, limit, size = value.cache_info()
            return misses if size == limit else size
        if (
            type(value) is not FunctionType
            or value.__closure__
            or value.__code__.co_filename not in self._files
        ):
            return None
        named = (value.__globals__.get(name) for name in value.__code__.co_names)
        return [self._state(each) for each in (value, *(value.__defaults__ or ()), *named)]

    def on_stack(self, code: Code) -> tuple[list[Candidate], bool]:
        """Return the candidates for holding a read made now, and whether an import is making it."""
        frames = list(_stack(sys._getframe(1)))
        if threading.current_thread() is not threading.main_thread():
            frames += _stack(sys._current_frames().get(threading.main_thread().ident or 0))
        found: list[Candidate] = [_IN_A_LIBRARY_CACHE]
        for frame in frames:
            function = frame.f_code
            path = function.co_filename
            if path in self._files:
                place = self._place(path, frame.f_lineno)
                if function.co_name == "<module>" and frame.f_lineno in self._files[path].key_lines:
                    return found, True  # a list of keys is no input of any one key
                if function.co_name == "<module>":
                    return [*found, Holder(place)], True
                found += self._in_function(frame, place, code)
            elif path in self.unplanned:
                found.append(UNPLANNED)
            if function.co_argcount and function.co_varnames[0] == "self" and _may_keep(frame):
                owner = frame.f_locals.get("self")
                if not issubclass(type(owner), _HOLD_NOTHING):
                    found.append(Owner(id(owner), _plain_state(owner) if path in self._files else None))
        return found, False

    def confirmed(self, candidates: list[Candidate], code: Code) -> Iterator[tuple[Candidate, Holder]]:
        """Yield each candidate that did keep something, with its holder. Call it when the step has ended."""
        objects: dict[int, list[Candidate]] = {}
        for candidate in candidates:
            if isinstance(candidate, Holder):
                path, pid = candidate.place
                if path == _PROCESS and (used := _cpu_time(pid)) is not None:
                    self._cpu_times.setdefault(pid, used)
                if path != _PROCESS or pid in self._cpu_times:
                    yield candidate, candidate
            elif candidate == _IN_A_LIBRARY_CACHE:
                yield from ((candidate, Holder(place)) for place in self._filled_library_caches())
            elif isinstance(candidate, Owner):
                objects.setdefault(candidate.identity, []).append(candidate)
            elif self._state(value := self._namespace(candidate.path).get(candidate.name)) != candidate.state:
                objects.setdefault(id(value), []).append(candidate)
        for place in code.places if objects else ():
            for value in _within(self._bound_by(place)):
                for candidate in objects.get(id(value), ()):
                    before = candidate.plain_state if isinstance(candidate, Owner) else None
                    if before is None or before != _plain_state(value):
                        yield candidate, Holder(place)

    def is_connection(self, holder: Holder) -> bool:
        """Return whether the holder keeps a database connection, which always gives current rows."""
        values = self._bound_by(holder.place)
        kept = _within(values) if all(map(callable, values)) else values
        return any(type(value).__name__ in _CONNECTIONS for value in kept)

    def _filled_library_caches(self) -> Iterator[Place]:
        """Yield the caches around a library's function that have had a miss since the last call."""
        for path in self._files:
            namespace = self._namespace(path)
            if namespace and (size := (id(namespace), len(namespace))) != self._scanned.get(path):
                self._scanned[path] = size
                for line in self._lines(path)[0]:
                    for value in self._bound_by((path, line)):
                        if type(value) is _Cache and value.__module__ not in self._module_names:
                            self._library_caches[path, line] = value
        for place, cache in self._library_caches.items():
            if (misses := (id(cache), cache.cache_info().misses)) != self._misses.get(place, (id(cache), 0)):
                self._misses[place] = misses
                yield place

    def _in_function(self, frame: FrameType, place: Place, code: Code) -> Iterator[Candidate]:
        function, names = frame.f_code, frame.f_globals
        if "globals" in function.co_names:
            yield Holder(place)
        elif place in code.memoizing or place not in code.places:
            yield Holder(place, by_call=True)
        if function.co_freevars or function.co_name == "<lambda>":
            yield Owner(id(function), None)
        if function.co_flags & _GENERATOR:
            yield Owner(id(frame), None)
        for name in function.co_names:
            if name in names:
                yield Global(place[0], name, self._state(names[name]))

    def _state(self, value: Any, depth: int = 2) -> int:
        """Return a hash that changes when something is put into the value. Libraries' objects are ignored."""
        kind = type(value)
        maker = value if kind is type else kind
        if kind in _NAMESPACES or maker.__module__ in self._module_names:
            contents = value if issubclass(kind, (dict, list, set)) else _attributes(value)
        else:
            contents = value
        if not issubclass(type(contents), (dict, list, set)):
            return id(value)
        inner = contents.values() if isinstance(contents, dict) else contents
        looked_at = list(inner) if depth and len(contents) <= _MAX_ENTRIES else ()
        return hash((id(value), len(contents), *[self._state(each, depth - 1) for each in looked_at]))

    def _bound_by(self, place: Place) -> list[Any]:
        path, line = place
        namespace = self._namespace(path)
        names = self._lines(path)[1].get(line, ()) if path in self._files else ()
        return [namespace[name] for name in names if name in namespace]

    def _namespace(self, path: str) -> dict[str, Any]:
        return getattr(sys.modules.get(self._modules.get(path, "")), "__dict__", {})

    def _lines(self, path: str) -> tuple[list[int], dict[int, list[str]]]:
        if path not in self._statements:
            bound: dict[int, list[str]] = {}
            for line, names in self._files[path].statements:
                bound.setdefault(line, []).extend(names)
            self._statements[path] = (list(bound) or [0], bound)
        return self._statements[path]

    def _place(self, path: str, line: int) -> Place:
        starts = self._lines(path)[0]
        return path, starts[max(bisect_right(starts, line) - 1, 0)]


def _cpu_time(pid: int) -> list[int] | None:
    """Return the CPU nanoseconds of a process and of each descendant, or None if it has ended."""
    times = []
    for each in (pid, *descendants(pid)):
        with suppress(OSError):
            times.append(time.clock_gettime_ns(~each << 3 | 2))  # what `clock_getcpuclockid` gives
    return times or None


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) != _STEP_RUNNER:
        yield frame
        frame = frame.f_back


def _may_keep(frame: FrameType) -> bool:
    """Return whether this method's object may cache a read. DuckDB does only by writing a table."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return report.MODIFIED in report.activity if package == "duckdb" else package != "barca"


def _plain_state(owner: Any) -> tuple[int, ...] | None:
    if type(owner).__base__ is not object or hasattr(type(owner), "__slots__"):
        return None
    values = list(_attributes(owner).values())
    return tuple(map(id, values)) if all(issubclass(type(each), _HOLD_NOTHING) for each in values) else None


def _attributes(value: Any) -> dict[str, Any]:
    """Return an object's attributes without running any of its code."""
    try:
        return dict(
            vars(value)
            if type(value) in (type, threading.local)
            else object.__getattribute__(value, "__dict__")
        )
    except AttributeError:
        return {}


def _within(values: list[Any]) -> Iterator[Any]:
    """Yield these values and the objects that are a few references away from them."""
    yield from values
    for _ in range(_MAX_DEPTH):
        values = [inner for value in values for inner in _parts(value)][: _MAX_WIDTH**2]
        yield from values


def _parts(value: Any) -> list[Any]:
    kind = type(value)
    if kind is FunctionType:  # not its globals, which lead everywhere
        return [
            value.__code__,
            *(value.__closure__ or ()),
            *(value.__defaults__ or ()),
            *vars(value).values(),
        ]
    if kind is GeneratorType:
        return [value.gi_frame]
    if issubclass(kind, (*_HOLD_NOTHING, type, CodeType, FrameType)) or (
        kind is dict and "__builtins__" in value
    ):
        return []
    if issubclass(kind, (dict, list, set, tuple, frozenset)) and len(value) > _MAX_WIDTH:
        return []
    return gc.get_referents(value)[:_MAX_WIDTH]
