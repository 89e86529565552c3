"""File access through Python itself: audit events where there are any, wrappers where there are none.

What the import system reads to find and load code, and what is read to show source lines, is not data and
is not reported. `pkgutil.get_data` and `linecache.getline` on a data file are.
"""

import fcntl
import glob
import os
import re
import sys
from collections.abc import Callable
from functools import partial
from types import CodeType, FrameType
from typing import Any

from barca.planner.paths import NOT_HIDDEN
from barca.tracking.hooks import databases, native, report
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


_GLOBBERS = ("glob", "pathlib", "genericpath", "posixpath")


def on_event(event: str, args: tuple[Any, ...]) -> None:
    if event in _EVENTS and not thread.pauses:
        with report.paused():
            try:
                if not (event in _ON_A_PATH and _is_about_code(sys._getframe().f_back, args[0])):
                    _EVENTS[event](*args)
                if event in _ON_A_PATH:
                    report.expect(args[0])
            except Exception:  # it would abort the user's call, which may still succeed
                report.unhooked()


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


def _is_globbing(caller: FrameType | None) -> bool:
    """Whether a listing or a probe is made for a pattern, which has been reported in its place."""
    while caller and str(_module(caller)).startswith(_GLOBBERS):
        name = caller.f_code.co_name
        if name in ("_iglob", "glob", "rglob") or name.startswith("select_"):
            return True
        caller = caller.f_back
    return False


def _resolve(path: Any, dir_fd: int | None) -> str:
    name = os.fsdecode(path)
    if dir_fd is None or dir_fd < 0 or os.path.isabs(name):
        return name
    if sys.platform == "darwin":
        folder = fcntl.fcntl(dir_fd, fcntl.F_GETPATH, bytes(1024)).partition(b"\0")[0]
        return os.path.join(os.fsdecode(folder), name)
    return os.path.join(os.readlink(f"/proc/self/fd/{dir_fd}"), name)


def _open(path: object, mode: str | None, flags: int) -> None:
    caller = sys._getframe(2)
    if _module(caller) == "logging" and not isinstance(path, int):
        report.path("logged", path)
    # The event of `os.open` lacks `dir_fd`, so its spy reports it.
    elif not isinstance(path, int) and (mode or caller.f_code.co_name != FRAME_NAME):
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
        kind = "wrote" if flags & os.O_TRUNC else "opened" if flags & os.O_RDWR else "appended"
    report.tell(kind, name)


def _probe(path: object, *_: object, dir_fd: int | None = None, **__: object) -> None:
    _status(path, dir_fd, lambda caller: "probed")


def _stat(path: object, *_: object, dir_fd: int | None = None, **__: object) -> None:
    _status(path, dir_fd, _use_of_status)


def _status(path: object, dir_fd: int | None, use: Callable[[FrameType | None], Kind]) -> None:
    caller = sys._getframe(2).f_back
    if isinstance(path, (str, bytes, os.PathLike)):
        if not (_is_about_code(caller, path) or _is_globbing(caller)):
            report.tell(use(caller), _resolve(path, dir_fd))
        report.expect(path)


def _use_of_status(caller: FrameType | None) -> Kind:
    """What a status is wanted for, going by who asks. Most ask only whether the path exists."""
    asked = ""
    while caller and caller.f_code.co_name in _STAT_WRAPPERS and not is_users(caller.f_code.co_filename):
        asked, caller = caller.f_code.co_name, caller.f_back
    if caller is None or not is_users(caller.f_code.co_filename):
        # A library that asks for the time is about to serve the content from its cache.
        return "read_natively" if asked == "getmtime" else "probed"
    fields = {name for name in caller.f_code.co_names if name.startswith("st_")}
    return "sized" if asked == "getsize" or (fields == {"st_size"} and "time" not in asked) else "dated"


def _list(path: object, kind: Kind = "listed") -> None:
    if isinstance(path, int):
        path = os.path.dirname(_resolve("", path))
    if not _is_globbing(sys._getframe(2)):
        report.path(kind, "." if path is None else path)
    report.expect("." if path is None else path)


def _scan(path: object) -> None:
    caller = sys._getframe(2)
    if _module(caller) == "shutil" and "rmtree" in caller.f_code.co_name:
        report.expect(path)  # what a folder holds makes no difference to removing it
    elif not _is_globbing(caller):
        wants_status = is_users(caller.f_code.co_filename) and _names_stat(caller.f_code)
        _list(path, "scanned" if wants_status else "listed")


def _names_stat(code: CodeType) -> bool:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return "stat" in code.co_names or any(map(_names_stat, inner))


def _glob(pattern: Any, recursive: bool, root_dir: Any, dir_fd: int | None) -> None:
    text = os.fsdecode(pattern) if recursive else re.sub(r"\*+", "*", os.fsdecode(pattern))
    if not sys._getframe(2).f_locals.get("include_hidden"):
        text = re.sub(r"(^|/)\*(?=$|[/.])", rf"\1{NOT_HIDDEN}", text)
    report.tell("globbed", os.path.join(glob.escape(_resolve(root_dir or "", dir_fd)), text))


def _path_glob(folder: Any, pattern: Any, start: str = "") -> None:
    ignores_case = sys._getframe(2).f_locals.get("case_sensitive") is False
    text = "**" if ignores_case else start + os.fsdecode(pattern)
    report.tell("globbed", os.path.join(glob.escape(os.fsdecode(folder)), text))


def _remove(path: object, dir_fd: int) -> None:
    report.tell("wrote", _resolve(path, dir_fd))


def _rename(old: object, new: object, old_dir_fd: int, new_dir_fd: int) -> None:
    # The content lives on under a name that counts as written, so this is the last chance to see it.
    report.source(_resolve(old, old_dir_fd))
    _remove(old, old_dir_fd)
    report.tell("filled", _resolve(new, new_dir_fd))


def _cached_lines(filename: object = None, *_: object, **__: object) -> None:
    """Report the project's own use of `linecache`, which opens a file only for the first step to ask."""
    if is_users(sys._getframe(2).f_code.co_filename):
        report.path("read", filename)


def _link(old: object, new: object, old_dir_fd: int, new_dir_fd: int) -> None:
    report.source(_resolve(old, old_dir_fd))
    _remove(new, new_dir_fd)


def _symlink(old: Any, new: object, dir_fd: int) -> None:
    link = _resolve(new, dir_fd)
    _link(os.path.join(os.path.dirname(link), os.fsdecode(old)), link, -1, -1)


def _find_class(module: str, name: str) -> None:
    if not str(_module(sys._getframe(2))).startswith(("barca.", "ray.")):
        report.tell("unpickled", f"{module}:{name}")


_ON_A_PATH: dict[str, Callable[..., None]] = {
    "open": _open,
    "os.listdir": _list,
    "os.scandir": _scan,
    "os.mkdir": lambda path, mode, dir_fd: report.tell("made_folder", _resolve(path, dir_fd)),
    "os.remove": _remove,
    "os.rmdir": _remove,
    "os.rename": _rename,
    "os.link": _link,
    "os.truncate": lambda path, length: report.path("appended", path),
}
"""The events whose first argument is the path of the system call that follows."""
_EVENTS: dict[str, Callable[..., object]] = {
    **_ON_A_PATH,
    **native.EVENTS,
    "os.symlink": _symlink,
    "glob.glob/2": _glob,
    "pathlib.Path.glob": _path_glob,
    "pathlib.Path.rglob": partial(_path_glob, start="**/"),
    "pickle.find_class": _find_class,
    "sqlite3.connect": databases.sqlite_file,
}

HOOKS = [
    Hook("os", "stat lstat", _stat),
    Hook("os", "access readlink", _probe),
    Hook("os", "open", _os_open),
    Hook("linecache", "getline getlines", _cached_lines),
]
