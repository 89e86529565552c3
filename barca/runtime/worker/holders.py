"""Which top-level statements may keep what is being read, and hand it to a later step unseen.

A read at import belongs to the statement being executed. A read during a step also belongs to any
helper on the stack that remembers (a cache decorator, a global), and to any module-level object
whose method is running, such as a template environment or a lazy settings object.
"""

import sys
import threading
from bisect import bisect_right
from pathlib import PurePath
from types import FrameType, ModuleType

from barca.planner.reach import Place
from barca.runtime.messages import Snapshot

UNPLANNED: Place = ("", 0)
"""Stands for all code that the planner did not see being imported."""
_HOLD_NOTHING = (str, bytes, int, float, PurePath, ModuleType, type(None))


class Holders:
    def __init__(self, snapshot: Snapshot) -> None:
        self._files = snapshot.files
        self._starts: dict[str, list[int]] = {}
        self._namespaces: dict[str, dict[str, object]] = {}
        self._objects: dict[int, Place] = {}
        self._sizes: list[int] = []
        self.unplanned: set[str] = set()

    def on_stack(self, remembering: frozenset[Place]) -> tuple[list[Place], bool]:
        """The holders of a read made now, and whether it is made by an import."""
        frames = _stack(sys._getframe(1))
        if threading.current_thread() is not threading.main_thread():
            frames += _stack(sys._current_frames().get(threading.main_thread().ident or 0))
        holders: list[Place] = []
        for frame in frames:
            path = frame.f_code.co_filename
            if path in self._files:
                self._namespaces[path] = frame.f_globals
                place = self._place(path, frame.f_lineno)
                if frame.f_code.co_name == "<module>":
                    return [*holders, place], True
                if place in remembering:
                    holders.append(place)
            elif path in self.unplanned:
                holders.append(UNPLANNED)
        return holders + self._objects_on(frames), False

    def _objects_on(self, frames: list[FrameType]) -> list[Place]:
        sizes = [len(namespace) for namespace in self._namespaces.values()]
        if sizes != self._sizes:
            self._sizes = sizes
            self._objects = {
                id(namespace[name]): (path, line)
                for path, namespace in self._namespaces.items()
                for line, names in self._files[path].statements
                for name in names
                if not issubclass(type(namespace.get(name)), _HOLD_NOTHING)
            }
        methods = [
            frame for frame in frames if frame.f_code.co_argcount and frame.f_code.co_varnames[0] == "self"
        ]
        selves = [id(frame.f_locals.get("self")) for frame in methods]
        return [self._objects[each] for each in selves if each in self._objects]

    def _place(self, path: str, line: int) -> Place:
        if path not in self._starts:
            self._starts[path] = [start for start, _ in self._files[path].statements] or [0]
        starts = self._starts[path]
        return path, starts[max(bisect_right(starts, line) - 1, 0)]


def _stack(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames
