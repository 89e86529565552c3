"""Which file an import means, found the way a worker's Python will find it.

The search order is the importing file's own folder (unless it is inside a package), the project
root, `PYTHONPATH`, then the interpreter's path. Whatever is not part of Python or of an installed
package is first-party, wherever it lives. Each file is read once per command, and workers run
those same bytes.
"""

import os
import sys
from collections.abc import Mapping
from functools import cached_property
from importlib.machinery import EXTENSION_SUFFIXES, FrozenImporter

from barca.errors import UsageError
from barca.planner.packages import installed, is_installed_path
from barca.planner.source import Import, Source, parse


class Module:
    """A first-party module. A package has a `folder`; a namespace package has no `path`."""

    def __init__(self, modules: "Modules", name: str, path: str | None, folder: str | None) -> None:
        self._modules, self.name, self.path, self.folder = modules, name, path, folder

    @property
    def source(self) -> Source | None:
        if self.path is None or not self.path.endswith(".py"):
            return None
        return self._modules.source(self.path, self.name)


class Modules:
    def __init__(self, root: str, cwd: str, environ: Mapping[str, str]) -> None:
        self.root, self.environ = root, environ
        entries = [entry for entry in environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
        self.python_path = [os.path.normpath(os.path.join(cwd, entry)) for entry in entries]
        self.packages = installed(tuple(self.python_path))
        self.by_name: dict[str, Module] = {}
        self._data: dict[str, bytes] = {}
        self._sources: dict[str, Source] = {}
        self._listings: dict[str, frozenset[str]] = {}
        self._found: dict[tuple[str | None, str], Module | None] = {}
        self._imported: dict[Source, list[Module]] = {}

    def read(self, path: str) -> bytes:
        if path not in self._data:
            try:
                with open(path, "rb", buffering=0) as file:
                    self._data[path] = file.read()
            except OSError as error:
                raise UsageError(f"{path}: {error.strerror}", "Make the file readable.") from None
        return self._data[path]

    def source(self, path: str, name: str = "") -> Source:
        if path not in self._sources:
            if path.startswith(self.root + os.sep):
                label = path[len(self.root) + 1 :]
            else:  # named from its import root, since no absolute path may enter a hash
                depth = name.count(".") + 1 + path.endswith("__init__.py")
                label = "/".join(path.split(os.sep)[-depth:]) if name else os.path.relpath(path, self.root)
            self._sources[path] = parse(path, label, self.read(path))
        return self._sources[path]

    def of_file(self, source: Source) -> Module:
        """The module under which a worker imports a pipeline file: its dotted path from the root."""
        parts = source.label.removesuffix(".py").removesuffix("/__init__").split("/")
        plain = parts[0] not in sys.stdlib_module_names and parts[0] != "barca"
        if plain and not any("." in part for part in parts):
            for start in range(len(parts) if self.packages.has(parts[0]) else 1):
                chain = self.chain(None, Import("", 0, tuple(parts[start:]), ()))
                if chain and chain[-1].path == source.path:
                    return chain[-1]
        return self._register("_pipeline_" + "_".join(parts).replace(".", "_"), source.path, None)

    def chain(self, importer: Source | None, imported: Import) -> list[Module]:
        """The first-party modules that an import loads, outermost first. Empty for any other import."""
        if imported.level and importer:
            folder = importer.path
            for _ in range(imported.level):
                folder = os.path.dirname(folder)
            packages = (m for m in list(self.by_name.values()) if m.folder == folder)
            first, rest = next(packages, None), imported.module
        else:
            first, rest = (
                self._top_level(self.sibling_folder(importer), imported.module[0]),
                imported.module[1:],
            )
        chain = []
        for name in (*rest, None):
            if first is None:
                break
            chain.append(first)
            first = self.submodule(first, name) if name else None
        return chain

    def sibling_folder(self, importer: Source | None) -> str | None:
        """The folder that comes first for this file's imports, as it would for a script."""
        if importer is None or not importer.path.startswith(self.root + os.sep):
            return None
        folder = os.path.dirname(importer.path)
        return None if folder == self.root or "__init__.py" in self._listing(folder) else folder

    def submodule(self, package: Module, name: str) -> Module | None:
        return (
            self._in_folder(package.folder, name, f"{package.name}.{name}", True) if package.folder else None
        )

    def imported_by(self, source: Source) -> list[Module]:
        if source not in self._imported:
            found: list[Module] = []
            for imported in source.imports:
                chain = self.chain(source, imported)
                found += chain
                if chain and len(imported.target) > len(imported.module):
                    found += filter(None, [self.submodule(chain[-1], imported.target[-1])])
                elif chain and imported.name == "*" and chain[-1].folder:
                    found += self.children(chain[-1])
            self._imported[source] = list(dict.fromkeys(found))
        return self._imported[source]

    def children(self, package: Module) -> list[Module]:
        names = [n[:-3] for n in sorted(self._listing(package.folder or "")) if n.endswith(".py")]
        return [child for name in names if name != "__init__" and (child := self.submodule(package, name))]

    def loaded_with(self, module: Module) -> list[Module]:
        """The module, its packages, and every first-party module that importing it may load."""
        parts = module.name.split(".")
        found = [self.by_name[".".join(parts[: n + 1])] for n in range(len(parts))]
        seen = set(found)
        for each in found:
            if source := each.source:
                fresh = [other for other in self.imported_by(source) if other not in seen]
                seen.update(fresh)
                found += fresh
        return found

    @cached_property
    def _interpreter_folders(self) -> list[str]:
        """Editable installs, which put their source folder on the interpreter's path."""
        entries = sys.path if sys.flags.safe_path else sys.path[1:]
        return [entry for entry in entries if entry and not is_installed_path(entry)]

    def _top_level(self, sibling: str | None, name: str) -> Module | None:
        if (sibling, name) not in self._found:
            self._found[sibling, name] = self._search(sibling, name)
        return self._found[sibling, name]

    def _search(self, sibling: str | None, name: str) -> Module | None:
        if name == "barca" or name in sys.builtin_module_names or FrozenImporter.find_spec(name):
            return None
        leading = [f for f in (sibling, self.root, *self.python_path) if f and not f.endswith("-packages")]
        elsewhere = name in sys.stdlib_module_names or self.packages.has(name)
        folders = leading if elsewhere else leading + self._interpreter_folders
        for folder in folders:
            if module := self._in_folder(folder, name, name, False):
                return module
        if elsewhere:
            return None
        if module := self._from_editable_finder(name):
            return module
        return next(filter(None, (self._in_folder(folder, name, name, True) for folder in folders)), None)

    def _from_editable_finder(self, name: str) -> Module | None:
        for finder in sys.meta_path:
            if "editable" in finder.__module__ and (spec := finder.find_spec(name, None)) and spec.origin:
                folders = spec.submodule_search_locations
                return self._register(name, spec.origin, folders[0] if folders else None)
        return None

    def _in_folder(self, folder: str, name: str, full_name: str, namespace: bool) -> Module | None:
        listing, inner = self._listing(folder), os.path.join(folder, name)
        if name in listing and "__init__.py" in self._listing(inner):
            return self._register(full_name, os.path.join(inner, "__init__.py"), inner)
        for suffix in (*EXTENSION_SUFFIXES, ".py"):
            if name + suffix in listing:
                return self._register(full_name, inner + suffix, None)
        if namespace and name in listing and os.path.isdir(inner):
            return self._register(full_name, None, inner)
        return None

    def _register(self, name: str, path: str | None, folder: str | None) -> Module:
        module = self.by_name.setdefault(name, Module(self, name, path, folder))
        if module.path != path:
            first, second = (
                os.path.relpath(p or "", self.root) for p in (module.path or module.folder, path or folder)
            )
            raise UsageError(
                f"`import {name}` means {first} in one file and {second} in another, and a "
                "worker can hold only one",
                "Import each by its path from the project root, such as `from folder.module import name`.",
            )
        return module

    def _listing(self, folder: str) -> frozenset[str]:
        if folder not in self._listings:
            try:
                self._listings[folder] = frozenset(os.listdir(folder))
            except OSError:
                self._listings[folder] = frozenset()
        return self._listings[folder]
