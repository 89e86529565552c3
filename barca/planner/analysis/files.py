"""The names under which a step's files are hashed, so that moving one changes no hash.

The step's own file is `.`. A file that it gets names from with `from ... import` is numbered in the
order in which those imports lead to it. Any other kind of import puts a module's name in the code that
uses it, so then the other files keep their paths.
"""

from collections.abc import Collection

from barca.planner.analysis.modules import Modules
from barca.planner.analysis.source import Source, Statement
from barca.planner.causes import IMPORTS
from barca.planner.hashing import ALIAS, digest


class Files:
    def __init__(self, modules: Modules, step: Statement, reached: Collection[Statement]) -> None:
        self._aliases = {step.source: "."}
        self.imports: dict[Statement, str] = {}  # the digests of imports, without the path of their module
        self.parts: dict[str, str] = {}  # for the step's definition
        if len(reached) == 1:
            return
        origins: dict[Statement, Source] = {}
        names_a_module = False
        for statement in reached:
            if origin := _origin(modules, statement):
                origins[statement] = origin
                self.imports[statement] = digest(statement.label, statement.imports[0].target[-1])
            elif statement.imports or statement.local_imports:
                imports = (*statement.imports, *statement.local_imports)
                names_a_module |= any(modules.chain(statement.source, each) for each in imports)
        if origins and not names_a_module:
            self._number(step.source, origins)
        self.parts = {ALIAS + source.label: alias for source, alias in self._aliases.items()}
        if origins:
            routes = (
                f"{self.alias(s.source)} {s.label} {self.alias(origin)}" for s, origin in origins.items()
            )
            self.parts[IMPORTS] = digest(*sorted(set(routes)))

    def alias(self, source: Source) -> str:
        return self._aliases.get(source, source.label)

    def _number(self, own: Source, origins: dict[Statement, Source]) -> None:
        imported: dict[Source, list[Source]] = {}
        for statement in sorted(origins, key=lambda each: each.label):
            imported.setdefault(statement.source, []).append(origins[statement])
        found = [own]
        for source in found:
            for origin in imported.get(source, ()):
                if origin not in self._aliases:
                    self._aliases[origin] = str(len(found))
                    found.append(origin)


def _origin(modules: Modules, statement: Statement) -> Source | None:
    """For `from module import name`, the project's file that binds the name, if it is no package."""
    if not statement.is_import or statement.rebinds:
        return None
    imported = statement.imports[0]
    chain = modules.chain(statement.source, imported)
    is_found = len(chain) == len(imported.module) + bool(imported.level)
    if not (chain and is_found and len(imported.target) > len(imported.module)) or chain[-1].folder:
        return None
    source = chain[-1].source
    return source if source and imported.target[-1] in source.bindings else None
