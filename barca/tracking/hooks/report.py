"""The listener, the per-thread pause, and the step from a call's argument to a report.

Whatever is not a local path (a URL, a descriptor, a buffer) is dropped here. An exception from the listener
must not reach the user's call, so the listener is told that it missed something instead.
"""

import glob
import os
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Literal, Protocol, TypeGuard
from urllib.parse import unquote

Kind = Literal[
    "read",
    "listed",
    "probed",
    "sized",
    "dated",
    "matched",
    "opened",
    "wrote",
    "mentioned",
    "variable",
    "environment",
    "unpickled",
]

_URL = re.compile(r"[a-zA-Z][\w+.-]+://")
_FILE_URL = re.compile(r"file:(?://(?:localhost)?)?(?=/)")
is_glob = re.compile(r"[*?[]").search


class Listener(Protocol):
    def read(self, path: str) -> None:
        """A file's content is about to be read. It may not exist."""

    def listed(self, path: str) -> None:
        """A directory's entry names are about to be read."""

    def probed(self, path: str) -> None:
        """A path's existence or type is asked."""

    def sized(self, path: str) -> None:
        """Project code asks for a file's size."""

    def dated(self, path: str) -> None:
        """Project code asks for a file's times, or for a status of which it may use any part."""

    def matched(self, pattern: str) -> None:
        """A native reader is about to read every file that matches, hidden ones too. `**` is recursive."""

    def opened(self, path: str) -> None:
        """A database or file is opened in a way that allows both reading and writing."""

    def wrote(self, path: str) -> None:
        """A file, or a dataset's directory, is about to be created, changed or removed."""

    def mentioned(self, path: str) -> None:
        """A word of a child's command line names no file here. It may not be meant as a path."""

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


thread = _Thread()
listener: Listener | None = None
QUERIED, MODIFIED, SPAWNED = "ran SQL", "ran SQL that may write", "started a process"
activity: set[str] = set()
"""Which of these has happened since the listener last cleared it. They tell who changed a file."""


class _Pause:
    __slots__ = ()

    def __enter__(self) -> None:
        thread.pauses += 1

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        thread.pauses -= 1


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
            tell("read", name)


def pattern(argument: object) -> None:
    """Report the files, directories and globs given to a reader that expands them."""
    for name in local_paths(argument):
        if is_glob(name):
            tell("matched", name)
        # With globbing off, or when nothing matches, `k[1].csv` is a plain name.
        if not is_glob(name) or os.path.exists(name):
            source(name)


def target(argument: object) -> None:
    paths("wrote", argument)


def new_directory(name: str) -> None:
    # `makedirs("data", exist_ok=True)` must not pass for having written what is in `data`.
    if not os.path.exists(name):
        tell("wrote", name)


def by_mode(argument: object, mode: str) -> None:
    """Report a file that a library opens with one of `open`'s modes."""
    if mode.startswith(("w", "x")):
        paths("wrote", argument)
    elif "+" in mode or "w" in mode:
        paths("opened", argument)
    else:
        paths("wrote" if mode.startswith("a") else "read", argument)
