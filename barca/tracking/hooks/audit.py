"""File access through Python itself: audit events where there are any, spies where there are none.

What the import system reads to find and load code, and what is read to show source lines, is not data and
is not reported. `pkgutil.get_data` and `linecache.getline` on a data file are.
"""

import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from barca.tracking.hooks import commands, databases, report
from barca.tracking.hooks.patching import FRAME_NAME, Hook
from barca.tracking.hooks.report import Kind, thread
from barca.tracking.importing import is_users

_IMPORTERS = {
    "importlib._bootstrap",
    "importlib._bootstrap_external",
    "_frozen_importlib",
    "_frozen_importlib_external",
    "importlib.metadata",
    "zipimport",
}
_LINE_READERS = {"linecache", "tokenize"}
_LINE_SHOWERS = {"traceback", "warnings", "inspect", "bdb", "pdb"}
_STAT_WRAPPERS = {"stat", "lstat", "getsize", "getmtime", "getctime", "getatime"}
_MACHINERY = _IMPORTERS | _LINE_READERS


def on_event(event: str, args: tuple[Any, ...]) -> None:
    if event in _EVENTS and not thread.pauses:
        try:
            thread.pauses = 1
            if not _is_about_code(sys._getframe().f_back, args[0]):
                _EVENTS[event](*args)
        except Exception:
            # An exception from an audit hook would abort the user's call.
            pass
        finally:
            thread.pauses = 0


def _module(frame: FrameType | None) -> object:
    return frame and frame.f_globals.get("__name__")


def _is_about_code(caller: FrameType | None, path: object) -> bool:
    if caller is None or _module(caller) not in _MACHINERY:
        return False
    if _module(caller) in _IMPORTERS:
        return caller.f_code.co_name != "get_data" or _module(caller.f_back) in _IMPORTERS
    cached = False
    while caller and _module(caller) in _LINE_READERS:
        cached = cached or _module(caller) == "linecache"
        caller = caller.f_back
    return cached and (_module(caller) in _LINE_SHOWERS or str(path).endswith(".py"))


def _resolve(path: Any, dir_fd: int | None) -> str:
    """Raises if a directory descriptor cannot be traced to its path, which skips the report."""
    name = os.fsdecode(path)
    if dir_fd is None or dir_fd < 0 or os.path.isabs(name):
        return name
    return os.path.join(os.readlink(f"/proc/self/fd/{dir_fd}"), name)


def _open(path: object, mode: str | None, flags: int) -> None:
    # The event of `os.open` lacks `dir_fd`, so its spy speaks for it.
    if not isinstance(path, int) and (mode or sys._getframe(2).f_code.co_name != FRAME_NAME):
        _os_open(path, flags)


def _os_open(path: object, flags: int, mode: int = 0, *, dir_fd: int | None = None) -> None:
    name = _resolve(path, dir_fd)
    kind: Kind
    if not flags & (os.O_WRONLY | os.O_RDWR):
        kind = "probed" if flags & os.O_DIRECTORY else "read"
    elif os.path.isdir(name):
        # This is how `tempfile` opens a file *in* a directory.
        return
    elif flags & os.O_EXCL:
        kind = "probed" if os.path.lexists(name) else "wrote"
    else:
        kind = "opened" if flags & os.O_RDWR and not flags & os.O_TRUNC else "wrote"
    report.tell(kind, name)


def _probe(path: object, *_: object, dir_fd: int | None = None, **__: object) -> None:
    if not isinstance(path, int) and not _is_about_code(sys._getframe(1).f_back, path):
        report.tell("probed", _resolve(path, dir_fd))


def _stat(path: object, *_: object, dir_fd: int | None = None, **__: object) -> None:
    caller = sys._getframe(1).f_back
    if not isinstance(path, int) and not _is_about_code(caller, path):
        report.tell(_use_of_status(caller), _resolve(path, dir_fd))


def _use_of_status(caller: FrameType | None) -> Kind:
    """What a status is wanted for, going by who asks. Most ask only whether the path exists."""
    asked = ""
    while caller and caller.f_code.co_name in _STAT_WRAPPERS and not is_users(caller.f_code.co_filename):
        asked, caller = caller.f_code.co_name, caller.f_back
    if caller is None or not is_users(caller.f_code.co_filename):
        # A library that asks for the time is about to serve the content from its cache.
        return "read" if asked == "getmtime" else "probed"
    fields = {name for name in caller.f_code.co_names if name.startswith("st_")}
    return "sized" if asked == "getsize" or (fields == {"st_size"} and "time" not in asked) else "dated"


def _list(path: object) -> None:
    if isinstance(path, int):
        path = os.path.dirname(_resolve("", path))
    report.path("listed", "." if path is None else path)


def _remove(path: object, dir_fd: int) -> None:
    report.tell("wrote", _resolve(path, dir_fd))


def _rename(old: object, new: object, old_dir_fd: int, new_dir_fd: int) -> None:
    # The content lives on under a name that counts as written, so this is the last chance to see it.
    report.source(_resolve(old, old_dir_fd))
    _remove(old, old_dir_fd)
    _remove(new, new_dir_fd)


def _link(old: object, new: object, old_dir_fd: int, new_dir_fd: int) -> None:
    report.source(_resolve(old, old_dir_fd))
    _remove(new, new_dir_fd)


def _symlink(old: Any, new: object, dir_fd: int) -> None:
    link = _resolve(new, dir_fd)
    _link(os.path.join(os.path.dirname(link), os.fsdecode(old)), link, -1, -1)


def _find_class(module: str, name: str) -> None:
    if not str(_module(sys._getframe(2))).startswith(("barca.", "ray.")):
        report.tell("unpickled", f"{module}:{name}")


_EVENTS: dict[str, Callable[..., None]] = {
    "open": _open,
    "os.listdir": _list,
    "os.scandir": _list,
    "os.mkdir": lambda path, mode, dir_fd: report.new_directory(_resolve(path, dir_fd)),
    "os.remove": _remove,
    "os.rmdir": _remove,
    "os.rename": _rename,
    "os.link": _link,
    "os.symlink": _symlink,
    "os.truncate": lambda path, length: report.path("wrote", path),
    "pickle.find_class": _find_class,
    "sqlite3.connect": databases.sqlite_file,
    "subprocess.Popen": lambda program, argv, cwd, env: commands.arguments(argv, cwd),
    "os.posix_spawn": lambda program, argv, env: commands.arguments(argv),
    "os.exec": lambda program, argv, env: commands.arguments(argv),
    "os.system": lambda line: commands.shell(os.fsdecode(line)),
}

HOOKS = [
    Hook("os", "stat lstat", _stat),
    Hook("os", "access readlink", _probe),
    Hook("os", "open", _os_open),
    # From Python 3.13, `Path.glob` holds on to the `os.lstat` of the time of its import.
    Hook("glob", "_Globber.lstat _StringGlobber.lstat", _probe),
]
