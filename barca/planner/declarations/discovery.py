"""Find the files that may declare nodes, and scan the text of unparsed files for checks.

The files are those named on the command line, or else those of the project that `[discovery]` allows.
"""

import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from barca.errors import UsageError
from barca.settings.config import Settings

_SKIPPED_FOLDERS = {"__pycache__", "venv", "node_modules", "site-packages", "build", "dist", "tests", "test"}
DATASET_MARKER = "_barca_sink.json"
_HOLD_NO_SOURCE = ("pyvenv.cfg", "conda-meta", DATASET_MARKER)
"""Files that mark a Python environment or a dataset, either of which may have thousands of folders."""
_SKIPPED_FILES = re.compile(r"test_.*|.*_test\.py|conftest\.py|setup\.py|\..*")
_MAY_CHECK = re.compile(rb"@(?:\w+\.)*check\b|\bcheck[ \t]+as\b")
_STRING = r"""'[^'\n]*'|"[^"\n]*\""""


def is_path_argument(argument: str, cwd: str) -> bool:
    """Return whether a command's first argument is a file or a folder, rather than a target."""
    if argument.endswith((".py", "/")) or argument in (".", ".."):
        return True
    return "/" in argument and os.path.isdir(os.path.join(cwd, argument))


def find_files(settings: Settings, arguments: Sequence[str]) -> dict[str, bool]:
    """Return absolute paths in a stable order, each with whether the user named it."""
    found: dict[str, bool] = {}
    for argument in arguments or [settings.root]:
        folder, name = os.path.split(os.path.normpath(os.path.join(settings.cwd, argument)))
        path = os.path.join(folder, name)
        if not (path + "/").startswith(settings.root + "/"):
            path = os.path.join(os.path.realpath(folder), name)
        if os.path.isdir(path):
            for file in _walk(settings, path, set()):
                found.setdefault(file, False)
        elif not path.endswith(".py"):
            raise UsageError(
                f"'{argument}' is not a .py file or a folder",
                "Give any target first, then files; `list` and `plan` take none. "
                "Several names are one list: `a,b`, with no space.",
            )
        elif not os.path.isfile(path):
            raise UsageError(
                f"{argument}: no such file", "Check the path, or leave it out to read the project."
            )
        else:
            found[path] = True
    return found


def _walk(settings: Settings, folder: str, links_followed: set[str]) -> Iterator[str]:
    endings = (".py", *_HOLD_NO_SOURCE)
    try:
        with os.scandir(folder) as entries:
            listed = [(e.name, e) for e in entries if e.name.endswith(endings) or _is_folder(e)]
    except (PermissionError, FileNotFoundError):
        return  # a container's volume, say: its files could not be imported either
    if folder != settings.root and any(name in _HOLD_NO_SOURCE for name, _ in listed):
        return
    shaped = settings.exclude or settings.include is not None
    for name, entry in sorted(listed, key=lambda item: item[0]):
        parts = os.path.relpath(entry.path, settings.root).split(os.sep) if shaped else []
        if is_excluded(settings.exclude, os.sep.join(parts)):
            continue
        is_folder = _is_folder(entry)
        if settings.include is not None:
            wanted = name != ".barca" and any(
                _matches(_with_contents(_segments(p)), parts, is_folder) for p in settings.include
            )
        elif is_folder:
            wanted = not name.startswith(".") and name not in _SKIPPED_FOLDERS
        else:
            wanted = not _SKIPPED_FILES.fullmatch(name)
        if not wanted:
            continue
        if not is_folder:
            if name.endswith(".py") and os.path.isfile(entry.path):
                yield entry.path
        elif not entry.is_symlink() or _may_follow(settings.root, entry.path, links_followed):
            yield from _walk(settings, entry.path, links_followed)


def is_excluded(patterns: list[str], name: str) -> bool:
    """Return whether one of the patterns matches this path, which is relative to the root."""
    return any(_matches(_segments(pattern), name.split(os.sep)) for pattern in patterns)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()  # `is_dir` raises on a loop


def _may_follow(root: str, link: str, followed: set[str]) -> bool:
    target = os.path.realpath(link) + "/"
    loops = (os.path.realpath(os.path.dirname(link)) + "/").startswith(target)
    if loops or target in followed or not target.startswith(root + "/"):
        return False
    followed.add(target)
    return True


def _segments(pattern: str) -> list[str]:
    return [segment for segment in pattern.replace("\\", "/").split("/") if segment not in ("", ".")]


def _with_contents(pattern: list[str]) -> list[str]:
    """Extend a pattern that ends in a folder's name to match everything in that folder."""
    return pattern if pattern and re.search(r"[*?[]", pattern[-1]) else [*pattern, "**"]


def _matches(pattern: list[str], parts: list[str], or_below: bool = False) -> bool:
    """Return whether the path matches or, with `or_below`, whether something inside it could."""
    if not parts:
        return or_below or all(segment == "**" for segment in pattern)
    if not pattern:
        return False
    if pattern[0] == "**":
        return _matches(pattern[1:], parts, or_below) or _matches(pattern, parts[1:], or_below)
    return fnmatchcase(parts[0], pattern[0]) and _matches(pattern[1:], parts[1:], or_below)


def may_have_checks(data: bytes) -> bool:
    return b"check" in data and bool(_MAY_CHECK.search(data))


def blocking_checks(data: bytes) -> Iterator[tuple[str, set[str]]]:
    """Yield each blocking check's function and the names that its node may have, erring towards more.

    This reads only the text, so that it works on a file with a syntax error.
    """
    text = re.sub(rf"({_STRING})|#.*", r"\1", data.decode(errors="replace"))
    decorators = "|".join(["check", *re.findall(r"\bcheck\s+as\s+(\w+)", text)])
    for below in re.split(rf"(?m)^[ \t]*@ *(?:\w+\.)*(?:{decorators})\b", text)[1:]:
        arguments, function, *_ = *re.split(r"(?m)^[ \t]*(?:async +)?def +(\w+)", below, maxsplit=1), ""
        if not re.search(r"\bblocking *= *False\b", re.sub(_STRING, "", arguments)):
            first = re.split(r"[,)]", arguments, maxsplit=1)[0]
            names = {*re.findall(r"\w+\b(?![./])", first)}
            renamed = {original for name in names for original in _bound_to(name, text)}
            yield function, names | renamed | {each[1:-1] for each in re.findall(_STRING, first)}


def _bound_to(name: str, text: str) -> list[str]:
    assigned = " ".join(re.findall(rf"(?m)^{name} *=(.*)", text))
    return re.findall(rf"(\w+) +as +{name}\b", text) + re.findall(r"\w+", assigned)
