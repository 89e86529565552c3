"""Which paths are tracked, what a file's name says about its type, and which files a pattern matches."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

IGNORED_FOLDERS = frozenset((".barca", ".git", "__pycache__"))
JOURNALS = ("-wal", ".wal")
"""What SQLite and DuckDB add to a database's name for the file that holds its latest commits."""
DATABASES = (".db", ".db3", ".ddb", ".duckdb", ".sqlite", ".sqlite3")
NOT_HIDDEN = "[!.]*"
"""In a pattern, the `*` of `glob.glob`, which passes over hidden files."""
_TABLE = r"(?i)\.([ct]sv|parquet|pq|arrows?|feather|ipc|orc|avro|jsonl|ndjson|xlsx?)(\.(gz|zst|bz2|xz))?$"
_LOG = r"(?i)(^|/)logs?/|(^|[/._-])logs?([._-][\d._-]*)?(\.txt)?$|(^|/)nohup\.out$"
_SYSTEM_FOLDERS = (
    "bin boot dev etc lib lib32 lib64 nix proc run/lock run/secrets run/systemd run/user sbin snap sys "
    "usr/bin usr/games usr/include usr/lib usr/lib64 usr/libexec usr/local usr/sbin usr/share "
    "var/cache var/lib/dpkg var/lib/sss var/lock var/log var/run opt/homebrew "
    "Applications Library System private/etc"
)
_LIBRARY_CACHES = ("polars-", "hsperfdata_", "joblib_memmapping_", "matplotlib-", "pymp-", "torchinductor_")
"""The name prefixes of libraries' own files in a temporary folder."""


def unwatched_prefixes(environ: Mapping[str, str]) -> list[str]:
    """Return the path prefixes of the system, of Python, and of the user's tools and their caches."""
    folders = {*(f"/{name}" for name in _SYSTEM_FOLDERS.split()), sys.prefix, sys.base_prefix}
    folders.update(filter(None, map(environ.get, ("XDG_CACHE_HOME", "XDG_RUNTIME_DIR", "CONDA_PREFIX"))))
    folders -= {"/", "/usr", home := home_of(environ)}
    folders |= set(map(os.path.realpath, folders))
    temporary = {"/tmp", "/var/tmp", environ.get("TMPDIR") or "/tmp"}
    caches = {os.path.join(folder, start) for folder in temporary for start in _LIBRARY_CACHES}
    hidden = {os.path.join(each, ".") for each in (home, os.path.realpath(home))}
    return sorted(hidden | caches | {os.path.join(folder, "") for folder in folders})


def home_of(environ: Mapping[str, str]) -> str:
    return os.path.normpath(environ.get("HOME") or os.path.expanduser("~"))


def database_of(name: str) -> str:
    """Return the database that a journal file belongs to. Any other name is returned unchanged."""
    return name[:-4] if name.endswith(JOURNALS) else name


def is_database(name: str) -> bool:
    return database_of(name).endswith(DATABASES)


def is_table(name: str) -> bool:
    return bool(re.search(_TABLE, name))


def is_log(name: str) -> bool:
    """Guess from its name and its folder's whether a file is a log. A table in `logs/` is not one."""
    return bool(re.search(_LOG, "/".join(name.split("/")[-2:]))) and not (is_table(name) or is_database(name))


def has_wildcard(text: str) -> bool:
    return "*" in text or "?" in text or "[" in text


def fixed_folder(pattern: str) -> str:
    """Return a pattern's prefix up to and including the last slash before any wildcard."""
    fixed = re.split(r"[*?[]", pattern, maxsplit=1)[0]
    return fixed[: fixed.rfind("/") + 1]


def matches(root: str, pattern: str, listed: set[str] | None = None) -> list[str]:
    """Return the sorted paths that match, hidden ones included. The folders read are added to `listed`.

    `**` matches any number of folders, except Python environments and `IGNORED_FOLDERS`.
    """
    folder = fixed_folder(pattern)
    parts = pattern.removeprefix(folder).split("/")
    return sorted(set(_matches(root, folder, parts, set() if listed is None else listed, set())))


def _matches(root: str, folder: str, parts: list[str], listed: set[str], above: set[str]) -> Iterator[str]:
    """Yield the matches below `folder`, which is empty or ends in a slash.

    `above` has the targets of the symlinks that led here, which stops a cycle.
    """
    part, *rest = parts
    path = os.path.join(root, folder)
    if not has_wildcard(part):
        if rest:
            yield from _matches(root, f"{folder}{part}/", rest, listed, above)
        elif os.path.lexists(path + part):
            yield folder + part
        return
    try:
        with os.scandir(path) as found:
            entries = [entry for entry in found if entry.name not in IGNORED_FOLDERS]
    except (OSError, ValueError):
        return
    listed.add(folder.rstrip("/") or folder or ".")
    if part == "**":
        if folder and any(entry.name in ("pyvenv.cfg", "conda-meta") for entry in entries):
            return
        yield from _matches(root, folder, rest or ["*"], listed, above)
        rest = parts
    for entry in entries:
        if not fnmatchcase(entry.name, part):
            continue
        if not rest:
            yield folder + entry.name
        elif entry.is_dir():
            target = {os.path.realpath(entry.path)} if entry.is_symlink() else set()
            if above.isdisjoint(target):
                yield from _matches(root, f"{folder}{entry.name}/", rest, listed, above | target)


def is_within(name: str, pattern: str) -> bool:
    """Return whether the pattern matches this path or one of its parent folders."""
    return pattern == "." or _starts_with(name.split("/"), pattern.split("/"))


def _starts_with(names: list[str], parts: list[str]) -> bool:
    if not parts:
        return True
    if parts[0] == "**":
        return any(_starts_with(names[skip:], parts[1:]) for skip in range(len(names) + 1))
    return bool(names) and fnmatchcase(names[0], parts[0]) and _starts_with(names[1:], parts[1:])
