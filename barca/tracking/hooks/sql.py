"""Find the files that a piece of SQL reads and writes.

Only a string in the place of a table, or the first argument of a reader function, is a path: `'emea'` and
`'*'` elsewhere mean nothing. Views, macros and prepared statements are followed through the catalog. A
path that is computed is evaluated if possible; if not, its literal parts become a glob, and every string
in the statement that looks like a path counts.
"""

import os
import re
from collections.abc import Iterator

from barca.tracking.hooks import report
from barca.tracking.hooks.sql_tokens import CLOSE, OPEN, Token, keyword, split, statements, symbol

_BEFORE_TABLE = {
    "from",
    "join",
    "using",
    "describe",
    "summarize",
    "show",
    "pivot",
    "unpivot",
    "call",
    "table",
}
_AFTER_TABLES = {"select", "where", "group", "order", "having", "qualify", "window", "limit", "set", "values"}
_CANNOT_READ = re.compile(
    r"(?is)\s*(?:begin|commit|rollback|insert\s+into\s+[\w.]+\s*(?:\([\w\s,]*\)\s*)?values[\s(),?$\d]*);?\s*"
)
_READER = re.compile(r"read_\w+|\w+_scan|(?:parquet|iceberg|delta)_\w+|st_read\w*|sniff_csv|glob")
_NO_FILES = re.compile(r"range|generate_series|unnest|values|repeat\w*|(?:duckdb|pragma|json)_\w+")
_EXTENSION = re.compile(r"\.[a-zA-Z]\w*$")
_DATA_EXTENSION = re.compile(
    r"(?i)\.(?:[ct]sv|parquet|(?:nd)?jsonl?|gz|zst|xlsx|avro|arrows?|(?:duck|d)?db)$"
)
_DEFINITION = re.compile(
    r"(?:create (?:or replace )?(?:temp(?:orary)? )?(?:recursive )?(?:view|(?P<table>table)|macro|function) "
    r"(?P<keep>if not exists )?|prepare |(?P<variable>set variable ))"
)

_tables: dict[str, dict[str, list[Token]]] = {}
"""The queries that filled tables, for all connections: a relation reads its table over another one."""


class Catalog:
    """What one connection's statements defined. A subclass can also ask the database."""

    def __init__(self) -> None:
        self.definitions: dict[str, dict[str, list[Token]]] = {}
        self.variables: dict[str, list[Token]] = {}

    def view(self, name: str, *, anywhere: bool) -> list[str]:
        return []

    def macro(self, name: str) -> list[str]:
        return []

    def variable(self, name: str) -> list[Token] | None:
        return None

    def evaluate(self, expression: str) -> object:
        return None


class Scanner:
    """Reports the files of one script."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._followed: set[str] = set()
        self._assigned: set[str] = set()
        self._unsure = self._in_stored = False

    def scan(self, text: str, values: object = None) -> None:
        if _CANNOT_READ.fullmatch(text):
            return
        for tokens in statements(text, values):
            self._followed.clear()
            self._unsure = self._in_stored = False
            # First, so that replacing or dropping a view does not count as reading the old one's files.
            self._remember(tokens)
            self._reads(tokens)
            self._command(tokens)

    def _reads(self, tokens: list[Token]) -> None:
        in_from = [False]
        at_table = False
        for index, token in enumerate(tokens):
            word = keyword(tokens, index)
            if token.kind in ("word", "name"):
                self._follow(_last_part(token))
            if word in OPEN:
                in_from.append(at_table and word == "(")
                at_table = in_from[-1]
            elif word in CLOSE:
                in_from, at_table = in_from[:-1] or [False], False
            elif word in _BEFORE_TABLE and (word, keyword(tokens, index - 1)) != ("from", "distinct"):
                in_from[-1] = at_table = True
            elif word in _AFTER_TABLES:
                in_from[-1] = at_table = False
            elif word in (",", "lateral"):
                at_table = in_from[-1]
            elif at_table and token.kind != "other":
                # In `from t: 'x.csv'` the alias comes first.
                at_table = keyword(tokens, index + 1) == ":"
                if keyword(tokens, index + 1) == "(":
                    self._function(_last_part(token), next(split(tokens, ",", index + 2)))
                else:
                    self._table(token.value, quoted=token.text[-1] in "'\"$")
            else:
                at_table = word == "copy" or at_table and word == ":"
        if self._unsure:
            report.pattern([t.value for t in tokens if t.kind == "string" and _looks_like_path(t.value)])

    def _follow(self, name: str) -> None:
        if name in self._catalog.definitions and name not in self._followed:
            self._followed.add(name)
            for body in self._catalog.definitions[name].values():
                self._reads(body)

    def _follow_stored(self, texts: list[str]) -> None:
        for text in texts:
            if text not in self._followed:
                self._followed.add(text)
                self._in_stored = True
                for tokens in statements(text):
                    self._reads(tokens)

    def _table(self, name: str, *, quoted: bool) -> None:
        if (_EXTENSION if quoted else _DATA_EXTENSION).search(name):
            report.pattern(name)
        for table, query in _tables.get(name.rpartition(".")[2].lower(), {}).items():
            if f"table {table}" not in self._followed:
                self._followed.add(f"table {table}")
                self._reads(query)
        # A stored definition resolves names in its own schema, not in the connection's.
        self._follow_stored(self._catalog.view(name, anywhere=self._in_stored))

    def _function(self, name: str, first: list[Token]) -> None:
        if _READER.fullmatch(name):
            report.pattern(self._paths(first))
        elif name == "query":
            self._follow_stored(self._paths(first))
        elif name == "query_table":
            for table in self._paths(first):
                self._follow(table.lower())
                self._table(table, quoted=True)
        elif name not in self._catalog.definitions and not _NO_FILES.fullmatch(name):
            self._follow_stored(self._catalog.macro(name))

    def _command(self, tokens: list[Token]) -> None:
        verb = keyword(tokens, 0)
        first = next((token.value for token in tokens if token.kind == "string"), None)
        if verb == "attach" and first:
            words = " ".join(token.value for token in tokens if token.kind != "string")
            database(first, bool(re.search(r"\bread_only (?:true |1 )?[,)]", words)))
        elif verb == "import":
            report.source(first)
        elif verb == "export":
            report.target(first)
        elif verb == "copy" and keyword(tokens, 1) != "from":
            for direction, action in ("from", report.pattern), ("to", report.target):
                for rest in list(split(tokens, direction))[1:2]:
                    computed = keyword(rest, 0) == "("
                    action(
                        self._paths(next(split(rest, ",", 1))) if computed else [t.value for t in rest[:1]]
                    )

    def _remember(self, tokens: list[Token]) -> None:
        if keyword(tokens, 0) == "drop":
            for defined in self._catalog.definitions, _tables:
                defined.get(_last_part(tokens[-1]), {}).pop(tokens[-1].value, None)
        head = _DEFINITION.match("".join(keyword(tokens, index) + " " for index in range(10)))
        if not head or len(tokens) <= (start := head[0].count(" ")):
            return
        name = _last_part(tokens[start])
        if head["variable"]:
            self._catalog.variables[name] = tokens[start + 2 :]
            self._assigned.add(name)
            return
        # Schemas may each have a view of one name, and a later mention could mean any of them.
        namesakes = (_tables if head["table"] else self._catalog.definitions).setdefault(name, {})
        if not head["keep"] or tokens[start].value not in namesakes:
            namesakes[tokens[start].value] = tokens[start + 1 :]

    def _paths(self, expression: list[Token]) -> list[str]:
        tokens = list(self._with_variables(expression))
        # DuckDB takes a name for a string here: `read_csv(["a.csv", b.csv])`.
        values = [token for token in tokens if token.text not in (*OPEN, *CLOSE, ",")]
        if all(token.kind in ("string", "name") for token in values):
            return [token.value for token in values]
        # A subquery may be slow or have effects, so it is never run a second time.
        if not any(keyword(tokens, index) in ("select", "from") for index in range(len(tokens))):
            value = self._catalog.evaluate(" ".join(token.text for token in tokens))
            if isinstance(value, (str, list)):
                return [value] if isinstance(value, str) else value
        self._unsure = True
        parts = [p[0].value if len(p) == 1 and p[0].kind == "string" else "\0" for p in split(tokens, "||")]
        prefix, *rest = re.split("\0+", "".join(parts))
        if not rest or not (prefix or rest[-1]):
            return [prefix]
        # The unknown middle may hold slashes.
        return [f"{prefix}*{rest[-1]}", f"{prefix}*/**/*{os.path.basename(rest[-1])}"]

    def _with_variables(self, tokens: list[Token]) -> Iterator[Token]:
        index = 0
        while index < len(tokens):
            if keyword(tokens, index) == "getvariable" and keyword(tokens, index + 3) == ")":
                name = tokens[index + 2].value.lower()
                # The database has not yet run an assignment in this same script.
                current = None if name in self._assigned else self._catalog.variable(name)
                assigned = self._catalog.variables.get(name, [symbol("?")])
                yield from current or [symbol("("), *assigned, symbol(")")]
                index += 4
            else:
                yield tokens[index]
                index += 1


def takes_paths(text: str) -> bool:
    """Whether a parameter of this statement could be a path."""
    return bool(re.search(rf"(?i)\b(?:{_READER.pattern}|query\w*|copy)\b", text))


def database(name: str, read_only: bool) -> None:
    """Report a database file. `:memory:`, `md:x` and `postgres:x` are none."""
    name = name.removeprefix("duckdb:").removeprefix("sqlite:")
    if name.startswith("file:") or not re.match(r"\w*:", name):
        report.paths("read" if read_only else "opened", name)


def _last_part(token: Token) -> str:
    return token.value.rpartition(".")[2].lower()


def _looks_like_path(text: str) -> bool:
    if not text.strip("./*"):
        return False
    return os.path.exists(text) or bool(
        report.is_glob(text) and ("/" in text or _DATA_EXTENSION.search(text))
    )
