"""Turn reached statements into the parts of a definition: a digest for each, and one of their order."""

import ast
from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from barca.planner.analysis.effects import Effects
from barca.planner.analysis.import_order import LAST, ImportOrder, Rank
from barca.planner.analysis.introspection import Visibility
from barca.planner.analysis.modules import Modules
from barca.planner.analysis.names import Links
from barca.planner.analysis.source import Function, Source, Statement
from barca.planner.hashing import ALIAS, IMPORTS, MODULE_NAMES, bytes_digest, digest

_Position = tuple[Rank, str, int]


class FileAliases:
    """The names under which a step's files are hashed, so that moving a file changes no hash.

    The step's own file is `.`. A file that it gets names from with `from ... import` is numbered in the
    order in which those imports lead to it. Any other kind of import puts a module's name in the code that
    uses it, so then the other files keep their paths. They also do in a step `with_blocks`, since a block
    is hashed once for all steps.
    """

    def __init__(
        self, modules: Modules, own: Source | None, reached: Collection[Statement], with_blocks: bool
    ) -> None:
        self._aliases = {own: "."} if own else {}
        self.imports: dict[Statement, str] = {}  # the digests of imports, without the path of their module
        self.parts: dict[str, str] = {}  # for the step's definition
        if len(reached) == 1 and not with_blocks:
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
        if own and origins and not (names_a_module or with_blocks):
            self._number(own, origins)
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
    """For `from module import name`, return the project file that binds the name, unless it is a package."""
    if not statement.is_import or statement.rebinds:
        return None
    imported = statement.imports[0]
    chain = modules.chain(statement.source, imported)
    is_found = len(chain) == len(imported.module) + bool(imported.level)
    if not (chain and is_found and len(imported.target) > len(imported.module)) or chain[-1].folder:
        return None
    source = chain[-1].source
    return source if source and imported.target[-1] in source.bindings else None


class BlockOrder(NamedTuple):
    """The order of the statements in a step's blocks that change or read something at import."""

    positions: Sequence[_Position] = ()
    digest: str = ""


class Digests:
    """Hashes statements of one step. `step` is the step's own statement, if it is among them."""

    def __init__(self, links: Links, effects: Effects, files: FileAliases, step: Statement | None) -> None:
        self._links, self._names, self._effects = links, links.names, effects
        self._files, self._step = files, step

    def of_statements(self, reached: Iterable[Statement]) -> dict[str, str]:
        named: dict[str, list[str]] = {}
        for statement in reached:
            facts, file = self._names.facts(statement), statement.source.label
            name = f"helper {file}:{statement.label}" if statement.label else f"module-level code in {file}"
            digests = named.setdefault("code" if statement is self._step else name, [])
            own = self._digest(statement)
            if facts.shape != "import" or own not in digests:  # `import a.b` and `import a.c` bind one `a`
                digests.append(own)
            for module in self._links.of(statement).modules:
                if module.path and not module.source:
                    named[f"helper {module.name}"] = [bytes_digest(self._names.modules.read(module.path))]
        parts = {name: digest(*sorted(each)) if each[1:] else each[0] for name, each in sorted(named.items())}
        return parts | self._files.parts

    def of_file_names(self, seen: Visibility) -> dict[str, str]:
        names = sorted(f"{self._files.alias(source)} {place}" for source, place in seen.places)
        return {MODULE_NAMES: digest(*names)} if names else {}

    def of_docstrings(self, seen: Visibility) -> list[str]:
        alias, facts = self._files.alias, self._names.facts
        return [alias(each.source) + facts(each).documented.digest for each in seen.docstrings]

    def of_order(self, reached: Iterable[Statement], order: ImportOrder, blocks: BlockOrder) -> str:
        """Hash the order of statements, but only relative to those that change or rebind something."""
        found: list[str] = []
        between: set[str] = set()
        for position, statement in self._ordered(reached, order):
            own = position[1] + self._digest(statement)
            if blocks.digest:
                own += f" after {bisect_left(blocks.positions, position)}"
            if self.mutates(statement):
                found += [*sorted(between), ("?" if position[0] == LAST else "!") + own]
                between.clear()
            else:
                between.add(own)
        return digest(*found, *sorted(between), blocks.digest) if blocks.digest else digest(*found)

    def of_block_order(self, statements: Iterable[Statement], order: ImportOrder) -> BlockOrder:
        """Hash their exact order, since a step's other statements may come anywhere between them."""
        ordered = self._ordered(statements, order)
        found = (("?" if at[0] == LAST else "!") + at[1] + self._digest(each) for at, each in ordered)
        return BlockOrder([position for position, _ in ordered], digest(*found))

    def mutates(self, statement: Statement) -> bool:
        return self._effects.is_active(statement) or statement.rebinds

    def _ordered(self, reached: Iterable[Statement], order: ImportOrder) -> list[tuple[_Position, Statement]]:
        found = (each for each in reached if self.mutates(each) or self._reads_at_import(each))
        placed = [((order.rank(s), self._files.alias(s.source), s.position), s) for s in found]
        return sorted(placed, key=lambda each: (each[0], self._digest(each[1])))

    def _digest(self, statement: Statement) -> str:
        facts = self._names.facts(statement)
        is_step = statement is self._step
        return facts.nameless_digest if is_step else self._files.imports.get(statement, facts.digest)

    def _reads_at_import(self, statement: Statement) -> bool:
        facts, tree = self._names.facts(statement), statement.tree
        if "*" in statement.source.bindings:
            return True
        if isinstance(tree, Function) and facts.shape == "function":
            defaults = (*tree.args.defaults, *filter(None, tree.args.kw_defaults))
            return not all(isinstance(default, ast.Constant) for default in defaults)
        return facts.shape == "import" or bool(facts.uses)
