"""The source of the project's functions, found from their code and parsed a statement at a time."""

import ast
import linecache
import warnings
from bisect import bisect_right
from types import CodeType

from barca.planner.analysis.reach import Place
from barca.planner.analysis.source import source_text
from barca.planner.snapshot import SourceFile

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Sources:
    def __init__(self, files: dict[str, SourceFile]) -> None:
        self._files = files
        self._starts: dict[str, list[int]] = {}
        self._lines: dict[str, list[str]] = {}
        self._definitions: dict[Place, dict[tuple[int, str], Definition]] = {}

    def place(self, path: str, line: int) -> Place:
        """Return the top-level statement at this line. A file that the planner did not see counts as one."""
        starts = self._starts_of(path)
        return path, starts[max(bisect_right(starts, line) - 1, 0)]

    def text(self, place: Place) -> str:
        path, line = place
        if path not in self._lines:
            file = self._files.get(path)
            text = source_text(file.data) if file else "".join(linecache.getlines(path))
            self._lines[path] = text.split("\n")
        starts = self._starts_of(path)
        following = bisect_right(starts, line)
        end = starts[following] - 1 if following < len(starts) else None
        return "\n".join(self._lines[path][line - 1 : end])

    def definition(self, code: CodeType) -> Definition | None:
        place = self.place(code.co_filename, code.co_firstlineno)
        if place not in self._definitions:
            self._definitions[place] = {
                (_first_line(node), getattr(node, "name", "<lambda>")): node
                for node in ast.walk(self._parse(place))
                if isinstance(node, Definition)
            }
        return self._definitions[place].get((code.co_firstlineno, code.co_name))

    def _parse(self, place: Place) -> ast.AST:
        with warnings.catch_warnings(action="ignore"):  # the import has shown them
            try:
                return ast.parse("\n" * (place[1] - 1) + self.text(place))
            except SyntaxError:  # it shares a line with another statement
                return ast.parse("\n".join(self._lines[place[0]]))

    def _starts_of(self, path: str) -> list[int]:
        if path not in self._starts:
            file = self._files.get(path)
            self._starts[path] = sorted({line for line, _ in file.statements}) or [1] if file else [1]
        return self._starts[path]


def _first_line(node: Definition) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
