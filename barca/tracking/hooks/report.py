"""Passing what the hooks see to the listener, and pausing that per thread.

Whatever is not a local path (a URL, a descriptor, a buffer) is dropped here. An exception from the listener
must not reach the user's call, so the listener is told that it missed something instead.
"""

import glob
import os
import re
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal, Protocol, TypeGuard
from urllib.parse import unquote

from barca.planner.paths import has_wildcard

if TYPE_CHECKING:
    from barca.tracking.kernel.notifications import Shared

Kind = Literal[
    "read",
    "read_natively",
    "listed",
    "scanned",
    "globbed",
    "probed",
    "sized",
    "dated",
    "matched",
    "may_match",
    "opened",
    "connected",
    "queried",
    "wrote",
    "filled",
    "partitioned",
    "appended",
    "logged",
    "made_folder",
    "spawned",
    "unhooked",
    "variable",
    "environment",
    "unpickled",
]

_URL = re.compile(r"[a-zA-Z][\w+.-]+://")
_FILE_URL = re.compile(r"file:(?://(?:localhost)?)?(?=/)")


class Listener(Protocol):
    def read(self, path: str) -> None:
        """A file's content is about to be read through Python's `open`. It may not exist."""

    def read_natively(self, path: str) -> None:
        """A file's content is about to be read in another way."""

    def listed(self, path: str) -> None:
        """A directory's entry names are about to be read."""

    def scanned(self, path: str) -> None:
        """Project code gets a directory's entries in a form that also gives their sizes and times."""

    def globbed(self, pattern: str) -> None:
        """The names that match are about to be listed. `**` is recursive."""

    def probed(self, path: str) -> None:
        """A path's existence or type is asked."""

    def sized(self, path: str) -> None:
        """Project code asks for a file's size."""

    def dated(self, path: str) -> None:
        """Project code asks for a file's times, or for a status of which it may use any part."""

    def matched(self, pattern: str) -> None:
        """A native reader is about to read every file that matches, hidden ones too. `**` is recursive."""

    def may_match(self, pattern: str) -> None:
        """Native code is given a text that it may take for a pattern."""

    def opened(self, path: str) -> None:
        """A file is opened in a way that allows both reading and writing."""

    def connected(self, path: str) -> None:
        """A database, which may have journals beside it, is opened for reading and writing."""

    def queried(self, path: str) -> None:
        """A database is opened for reading only."""

    def wrote(self, path: str) -> None:
        """A file is about to be created, replaced or removed."""

    def filled(self, path: str) -> None:
        """A file, or a directory with any files in it, is about to be written or moved to this path."""

    def partitioned(self, path: str) -> None:
        """A library is about to add files, which it names itself, to a dataset in this directory."""

    def appended(self, path: str) -> None:
        """A file is about to be written, and to keep what it has."""

    def logged(self, path: str) -> None:
        """The `logging` module is about to write to a file."""

    def made_folder(self, path: str) -> None:
        """A directory is about to be made. It may exist already."""

    def spawned(self) -> None:
        """A process is about to be started."""

    def unhooked(self) -> None:
        """Code is about to run in this process whose files no hook reports."""

    def variable(self, name: str) -> None:
        """One environment variable is read, set or not."""

    def environment(self) -> None:
        """The whole environment is iterated or copied."""

    def unpickled(self, name: str) -> None:
        """A pickle that is not one of Barca's names a class or function, as `module:name`."""

    def missed(self) -> None:
        """One of the calls above raised."""


class _Thread(threading.local):
    pauses = 0
    expected = 0  # stands for the path of its next system call, which has been reported

    def __init__(self) -> None:
        self.id = threading.get_native_id()


thread = _Thread()
os.register_at_fork(after_in_child=lambda: setattr(thread, "id", threading.get_native_id()))
listener: Listener | None = None
shared: "Shared | None" = None
"""Once the kernel watch is on, where a thread tells the monitor which of its calls to pass over."""
IN_A_PACKAGE, ELSEWHERE = "in a package", "elsewhere"
unhooked_code: set[str] = set()
"""Where this process has loaded code whose files no hook reports, even before there was a listener."""
QUERIED, MODIFIED, SPAWNED = "ran SQL", "ran SQL that may write", "started a process"
activity: set[str] = set()
"""Which of these has happened since the listener last cleared it. They tell who changed a file."""


class _Pause:
    __slots__ = ()

    def __enter__(self) -> None:
        thread.pauses += 1
        if shared:
            shared.mark(thread.id, shared.PAUSED)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        thread.pauses -= 1
        if shared and not thread.pauses:
            shared.mark(thread.id, thread.expected)
            thread.expected = 0


_PAUSE = _Pause()


def paused() -> _Pause:
    """A reusable, nestable context in which this thread reports nothing."""
    return _PAUSE


def tell(kind: Kind, *subject: str) -> None:
    if listener is not None:
        try:
            getattr(listener, kind)(*subject)
        except Exception:
            listener.missed()


def expect(argument: object) -> None:
    """Tell the monitor that this thread's next system call, on this path, has already been reported."""
    if shared and isinstance(argument, (str, bytes, os.PathLike)):
        thread.expected = shared.path_mark(os.fsencode(argument))


def unhooked(where: str = ELSEWHERE) -> None:
    """The kernel watch has to take over from the hooks, in this step and all later ones."""
    unhooked_code.add(where)
    tell("unhooked")


def path(kind: Kind, argument: object) -> None:
    """Report a path that goes to the operating system as it is."""
    if isinstance(argument, str):
        tell(kind, argument)
    elif isinstance(argument, (bytes, os.PathLike)):
        tell(kind, os.fsdecode(argument))


def is_list(argument: object) -> TypeGuard[Sequence[object]]:
    """Whether native code would take it for a list that may hold strings, as it does a numpy array."""
    if type(argument).__name__ == "ndarray":
        return bool(argument.ndim and argument.dtype.kind in "UOT")  # type: ignore[attr-defined]
    return isinstance(argument, Sequence) and not isinstance(argument, (str, bytes, bytearray, memoryview))


def local_paths(argument: object) -> Iterator[str]:
    """The local paths in a library's argument, where `~` and file: URLs count and bytes are data."""
    if isinstance(argument, (str, os.PathLike)):
        text = str.__str__(os.fsdecode(argument))  # of a subclass, such as numpy's, the plain string
        if url := _FILE_URL.match(text):
            # Some libraries decode percent escapes and some do not.
            yield from dict.fromkeys([unquote(text[url.end() :]), text[url.end() :]])
        elif text and not _URL.match(text):
            yield os.path.expanduser(text)
    elif is_list(argument):
        for item in argument:
            yield from local_paths(item)


def paths(kind: Kind, argument: object) -> None:
    for name in local_paths(argument):
        tell(kind, name)


def tree(directory: str) -> None:
    tell("matched", os.path.join(glob.escape(directory), "**"))


def source(argument: object) -> None:
    """Report the files and directories given to a reader that takes names literally."""
    for name in local_paths(argument):
        if os.path.isdir(name):
            tree(name)
        else:
            tell("read_natively", name)


def pattern(argument: object) -> None:
    """Report the files, directories and globs given to a reader that expands them."""
    for name in local_paths(argument):
        if has_wildcard(name):
            tell("matched", name)
        # With globbing off, or when nothing matches, `k[1].csv` is a plain name.
        if not has_wildcard(name) or os.path.exists(name):
            source(name)


def target(argument: object) -> None:
    paths("filled", argument)


def by_mode(argument: object, mode: str) -> None:
    """Report a file that a library opens with one of `open`'s modes."""
    if mode.startswith(("w", "x")):
        paths("wrote", argument)
    elif "+" in mode or "w" in mode:
        paths("opened", argument)
    else:
        paths("appended" if mode.startswith("a") else "read_natively", argument)
