"""The versions of installed distributions, by the name that code imports.

This reads the `.dist-info` folders directly: `importlib.metadata` takes 25 ms to import and far
longer to map import names, which is more than a whole cached `get` may cost.
"""

import os
import re
import sys
from collections.abc import Iterable
from functools import cached_property, lru_cache

from barca.planner.hashing import digest
from barca.settings.config import normal_package_name

_REQUIREMENT = re.compile(r"^Requires-Dist: *([\w.-]+)(?!.*\bextra *==)", re.MULTILINE)
_OF_THIS_INSTALL = re.compile(r"^\.\./|\.dist-info/|\.pyc,")
_TOP_LEVEL_CODE = re.compile(r"^(\w+)(?:[./][^,\n]*)?\.(?:py|so),", re.MULTILINE)
_ABOUT_PACKAGES = (".pth", ".egg-link", ".egg-info", ".dist-info")
"""Suffixes of metadata. An editable install leaves `shop.pth`, and `shop` is then the user's own source."""
ABSENT = "absent"


def is_installed_path(path: str) -> bool:
    """Return whether `path` belongs to Python or an installed package, rather than to the user."""
    return "/site-packages" in path or "/dist-packages" in path or path.startswith(_installed_prefixes)


_STDLIB = (os.path.dirname(os.__file__), os.path.join(sys.base_prefix, "lib", "python"))
_installed_prefixes: tuple[str, ...] = _STDLIB


def count_as_installed(paths: Iterable[str]) -> None:
    """Treat these paths from `Packages.targeted` as installed. Only for a process with one run."""
    global _installed_prefixes
    _installed_prefixes = (*_STDLIB, *(path + end for path in paths for end in (os.sep, ".")))


class Packages:
    def __init__(self, folders: tuple[str, ...]) -> None:
        self._entries: set[str] = set()
        self._distributions: dict[str, tuple[str, str]] = {}
        self._versions: dict[tuple[str, frozenset[str]], dict[str, str]] = {}
        self.targeted: set[str] = set()  # what `pip install --target` put among other code, less suffixes
        for folder in folders:
            if not folder.endswith("-packages"):
                self._add_target(folder)
                continue
            for entry in os.listdir(folder):
                stem, suffix = os.path.splitext(entry)
                if suffix not in _ABOUT_PACKAGES:
                    self._entries.add(entry.partition(".")[0])
                if suffix in (".dist-info", ".egg-info"):
                    name, _, version = stem.partition("-")
                    self._distributions.setdefault(
                        normal_package_name(name), (version, os.path.join(folder, entry))
                    )

    def _add_target(self, folder: str) -> None:
        """Add the packages of a `pip install --target` folder. What no RECORD lists is the user's."""
        found: dict[str, list[str]] = {}
        for entry in sorted(os.listdir(folder)):
            if entry.endswith(".dist-info") and (record := _read(f"{folder}/{entry}", "RECORD")):
                found.setdefault(normal_package_name(entry.partition("-")[0]), []).append(entry)
                for name in set(_TOP_LEVEL_CODE.findall(record)):
                    self._entries.add(name)
                    self.targeted.add(os.path.join(folder, name))
        for name, entries in found.items():
            # An upgrade leaves the old .dist-info behind, so only their times tell one state from another.
            times = [str(os.stat(f"{folder}/{entry}/RECORD").st_mtime_ns) for entry in entries]
            newest = max(zip(times, entries, strict=True))[1]
            version = newest.removesuffix(".dist-info").partition("-")[2]
            version += f"@{digest(*times)[:8]}" if entries[1:] else ""
            self._distributions.setdefault(name, (version, os.path.join(folder, newest)))

    def has(self, module: str) -> bool:
        return module in self._entries

    def is_distribution(self, name: str) -> bool:
        return name in self._distributions

    def metadata_folder(self, name: str) -> str | None:
        """Return the `.dist-info` folder of a distribution, if it is installed."""
        return self._distributions[name][1] if name in self._distributions else None

    def version_of(self, name: str) -> str:
        """Return the version of one of the names that `versions` returns."""
        if name in self._distributions:
            return _exact_version(*self._distributions[name])
        return "unversioned" if self.has(name) else ABSENT

    @cached_property
    def everything(self) -> dict[str, str]:
        return {name: _exact_version(*found) for name, found in self._distributions.items()}

    def versions(self, module: str, ignored: frozenset[str] = frozenset()) -> dict[str, str]:
        """Return the versions of a module's distributions and of all they require, except `ignored`."""
        if (module, ignored) not in self._versions:
            found: dict[str, str] = {}
            waiting = self._providers(module)
            if not waiting and normal_package_name(module) not in ignored:
                found[module] = "unversioned" if self.has(module) else ABSENT
            while waiting:
                name = waiting.pop()
                if name in self._distributions and name not in found and name not in ignored:
                    version, folder = self._distributions[name]
                    found[name] = _exact_version(version, folder)
                    waiting += map(normal_package_name, _REQUIREMENT.findall(_read(folder, "METADATA")))
            self._versions[module, ignored] = found
        return self._versions[module, ignored]

    def _providers(self, module: str) -> list[str]:
        if normal_package_name(module) in self._distributions:
            return [normal_package_name(module)]
        if not self.has(module):
            return []
        starts = (f"\n{module}/", f"\n{module}.")
        return [name for name, files in self._files.items() if starts[0] in files or starts[1] in files]

    @cached_property
    def _files(self) -> dict[str, str]:
        return {
            name: "\n" + (_read(folder, "RECORD") or _read(folder, "top_level.txt").replace("\n", "/\n"))
            for name, (_, folder) in self._distributions.items()
        }


def installed(extra_folders: tuple[str, ...] = ()) -> Packages:
    """Return the installed packages. The object is cached until a package is added or removed."""
    folders = [
        f for f in (*extra_folders, *(p for p in sys.path if p.endswith("-packages"))) if os.path.isdir(f)
    ]
    return _packages(tuple(dict.fromkeys(folders)), tuple(os.stat(f).st_mtime_ns for f in folders))


@lru_cache(maxsize=4)
def _packages(folders: tuple[str, ...], _modified: tuple[int, ...]) -> Packages:
    return Packages(folders)


def _exact_version(version: str, folder: str) -> str:
    """Extend the version of a package from git, a folder or a file, whose number survives edits."""
    if not version:
        stated = re.search(r"^Version: *(\S+)", _read(folder, "PKG-INFO"), re.MULTILINE)
        version = stated[1] if stated else "unversioned"
    origin = _read(folder, "direct_url.json")
    if commit := re.search(r'"commit_id": *"(\w{8})', origin):
        return f"{version}@{commit[1]}"
    if not origin or re.search(r'"editable": *true', origin) or _read(folder, "INSTALLER").strip() == "conda":
        return version
    files = [line for line in _read(folder, "RECORD").splitlines() if not _OF_THIS_INSTALL.search(line)]
    return f"{version}@{digest(*sorted(files))[:8]}"


def _read(folder: str, name: str) -> str:
    try:
        with open(os.path.join(folder, name), encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""
