"""Resolve imports to files, in the same way as a worker's Python will.

The search order is the importing file's own folder (unless it is inside a package), the project root,
`PYTHONPATH`, then the interpreter's path. Whatever is not part of Python or of an installed package is
first-party, wherever it lives. Each file is read once per command, and workers run those same bytes.
"""

import os
import sys
from collections.abc import Iterable, Mapping
from functools import cached_property
from importlib.machinery import EXTENSION_SUFFIXES, FrozenImporter
from itertools import takewhile

from barca.errors import UsageError
from barca.planner.analysis.packages import installed, is_installed_path
from barca.planner.analysis.source import Import, Source, parse
from barca.planner.hashing import bytes_digest


class Module:
    """A first-party module. A package has a `folder`; a namespace package has no `path`."""

    def __init__(self, modules: "Modules", name: str, path: str | None, folder: str | None) -> None:
        self._modules, self.name, self.path, self.folder = modules, name, path, folder
        self.portions = [folder] if folder else []  # a namespace package may span several folders

    @cached_property
    def source(self) -> Source | None:
        if self.path is None or not self.path.endswith(".py"):
            return None
        return self._modules.source(self.path, self.name)

    @cached_property
    def content(self) -> str:
        """A text that is equal between commands for as long as the module is unchanged."""
        if source := self.source:
            return f"{self.name} {source.path} {source.label} {source.digest}"
        return f"{self.name} {self.path} {self.path and bytes_digest(self._modules.read(self.path))}"

    @cached_property
    def packages(self) -> set[str]:
        """The installed modules that importing this one is sure to import."""
        source, modules = self.source, self._modules
        imports = [s.imports[0] for s in source.statements if s.is_import] if source else []
        return {
            ".".join(each.module)
            for each in imports
            if not each.level and each.module[0] != "barca" and modules.packages.has(each.module[0])
            if not modules.chain(source, each)
        }


class Modules:
    def __init__(
        self, root: str, cwd: str, environ: Mapping[str, str], ignored_packages: frozenset[str] = frozenset()
    ) -> None:
        self.root, self.environ, self.ignored_packages = root, environ, ignored_packages
        entries = [entry for entry in environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
        self.python_path = [os.path.normpath(os.path.join(cwd, entry)) for entry in entries]
        self.packages = installed(tuple(self.python_path))
        self.by_name: dict[str, Module] = {}
        self._by_folder: dict[str, Module] = {}
        self._of_file: dict[Source, Module] = {}
        self._data: dict[str, bytes] = {}
        self._sources: dict[str, Source] = {}
        self._listings: dict[str, frozenset[str]] = {}
        self._found: dict[tuple[str | None, str], Module | None] = {}
        self._chains: dict[tuple[Source | None, int, tuple[str, ...]], list[Module]] = {}
        self._imported: dict[Source, list[Module]] = {}

    @property
    def paths_read(self) -> list[str]:
        return list(self._data)

    def hides_a_library(self) -> bool:
        """Return whether a first-party module has a library's name, so that packages import it instead."""
        names = self.by_name
        return not sys.stdlib_module_names.isdisjoint(names) or any(map(self.packages.has, names))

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
        """Return the module under which a worker imports a pipeline file."""
        if source not in self._of_file:
            self._of_file[source] = self._name_file(source)
        return self._of_file[source]

    def _name_file(self, source: Source) -> Module:
        """Name a file by its dotted path from the root or, in a `src/` layout, as other files import it."""
        parts = source.label.removesuffix(".py").removesuffix("/__init__").split("/")
        roots = {*self.python_path, *self._interpreter_folders}
        starts = [n for n in range(1, len(parts)) if os.path.join(self.root, *parts[:n]) in roots]
        for start in (*starts, *range(len(parts) if self.packages.has(parts[0]) else 1)):
            name = tuple(parts[start:])
            if name[0] not in sys.stdlib_module_names and not any("." in part for part in name):
                chain = self.chain(None, Import("", 0, name, ()))
                if chain and chain[-1].path == source.path:
                    return chain[-1]
        return self._register("_pipeline_" + "_".join(parts).replace(".", "_"), source.path, None)

    def chain(self, importer: Source | None, imported: Import) -> list[Module]:
        """Return the first-party modules that an import loads, outermost first, or else []."""
        key = (importer, imported.level, imported.module)
        if chain := self._chains.get(key):
            return chain
        if imported.level and importer:
            folder = importer.path
            for _ in range(imported.level):
                folder = os.path.dirname(folder)
            first, rest = self._by_folder.get(folder), imported.module
        else:
            first, rest = (
                self._top_level(self.sibling_folder(importer), imported.module[0]),
                imported.module[1:],
            )
        chain = self._descend(first, rest) if first else []
        if len(chain) > len(rest):  # every name is looked up through each star import, so this is hot
            self._chains[key] = chain
        return chain

    def _descend(self, module: Module, names: Iterable[str]) -> list[Module]:
        chain = [module]
        for name in names:
            if not (inner := self.submodule(chain[-1], name)):
                break
            chain.append(inner)
        return chain

    def sibling_folder(self, importer: Source | None) -> str | None:
        """Return the folder that is searched first for this file's imports, as it would be for a script."""
        if importer is None or not importer.path.startswith(self.root + os.sep):
            return None
        folder = os.path.dirname(importer.path)
        return None if folder == self.root or "__init__.py" in self._listing(folder) else folder

    def submodule(self, package: Module, name: str) -> Module | None:
        where = (package.portions, name, f"{package.name}.{name}")
        return self._regular(*where) or self._namespace(*where)

    def loaded_by(self, source: Source, imported: Import) -> list[Module]:
        """Return the first-party modules that one import runs, in order."""
        chain = self.chain(source, imported).copy()
        if chain and len(imported.target) > len(imported.module):
            chain += filter(None, [self.submodule(chain[-1], imported.target[-1])])
        elif chain and imported.name == "*" and chain[-1].folder:
            chain += self.children(chain[-1])
        return chain

    def imported_by(self, source: Source) -> list[Module]:
        """Return the modules that the file's imports load, and the submodules that it uses as attributes."""
        if source not in self._imported:
            found: list[Module] = []
            packages: dict[tuple[Module, str], None] = {}  # each with its name in the file
            for imported in source.imports:
                chain = self.loaded_by(source, imported)
                found += chain
                bound = chain[0] if chain and len(imported.target) < len(imported.module) else None
                if (package := bound or (chain and chain[-1])) and package.folder:
                    packages[package, imported.name] = None
            for package, name in packages:
                for path in source.attributes_of(name):
                    found += self._descend(package, path)[1:]
            self._imported[source] = list(dict.fromkeys(found))
        return self._imported[source]

    def children(self, package: Module) -> list[Module]:
        names = [n[:-3] for n in sorted(self._listing(package.folder or "")) if n.endswith(".py")]
        return [child for name in names if name != "__init__" and (child := self.submodule(package, name))]

    def packages_and(self, module: Module) -> list[Module]:
        parts = module.name.split(".")
        return [self.by_name[".".join(parts[: n + 1])] for n in range(len(parts))]

    def loaded_with(self, *modules: Module) -> list[Module]:
        """Return the modules, their packages, and every first-party module that importing them may load."""
        found = list(dict.fromkeys(each for module in modules for each in self.packages_and(module)))
        seen = set(found)
        for each in found:
            if source := each.source:
                fresh = [other for other in self.imported_by(source) if other not in seen]
                seen.update(fresh)
                found += fresh
        return found

    @cached_property
    def _interpreter_folders(self) -> list[str]:
        """The source folders that editable installs have put on the interpreter's path."""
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
        leading = list(takewhile(lambda f: os.path.join(f, name) not in self.packages.targeted, leading))
        elsewhere = name in sys.stdlib_module_names or self.packages.has(name)
        folders = leading if elsewhere else leading + self._interpreter_folders
        module = self._regular(folders, name, name)
        if module or elsewhere:
            return module
        return self._from_editable_finder(name) or self._namespace(folders, name, name)

    def _from_editable_finder(self, name: str) -> Module | None:
        for finder in sys.meta_path:
            if "editable" in finder.__module__ and (spec := finder.find_spec(name, None)) and spec.origin:
                folders = spec.submodule_search_locations
                return self._register(name, spec.origin, folders[0] if folders else None)
        return None

    def _regular(self, folders: list[str], name: str, full_name: str) -> Module | None:
        for folder in folders:
            listing, inner = self._listing(folder), os.path.join(folder, name)
            if name in listing and "__init__.py" in self._listing(inner):
                return self._register(full_name, os.path.join(inner, "__init__.py"), inner)
            for suffix in (*EXTENSION_SUFFIXES, ".py"):
                if name + suffix in listing:
                    return self._register(full_name, inner + suffix, None)
        return None

    def _namespace(self, folders: list[str], name: str, full_name: str) -> Module | None:
        module = None
        for folder in folders:
            if name in self._listing(folder) and os.path.isdir(inner := os.path.join(folder, name)):
                module = self._register(full_name, None, inner)
                if inner not in module.portions:
                    module.portions.append(inner)
        return module

    def _register(self, name: str, path: str | None, folder: str | None) -> Module:
        module = self.by_name.setdefault(name, Module(self, name, path, folder))
        if folder:
            self._by_folder.setdefault(folder, module)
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
