"""Undoing what a step leaves in a shared DuckDB connection: settings, and objects that are in memory.

What is stored in a database file is the step's output, and stays. The text of a statement tells which kind
of object it changes, because listing every kind after each step would take 40 ms.
"""

import re
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

from barca.isolation.settings import CannotRestore, Option, Setting, changing
from barca.store.values.libraries import quoted
from barca.tracking.hooks.patching import Hook

_PART = r'(?:"(?:[^"]|"")+"|\w+)'
_NAME = rf"(?P<name>(?:{_PART}\.)*(?P<last>{_PART}))"
_COMMENTS = r"(?:\s|--[^\n]*|/\*.*?\*/)*+"
_STATEMENT = re.compile(
    rf"""(?:\A|;){_COMMENTS}(?:
        (?P<verb>create|drop)(?:\s+or\s+replace)?(?P<temporary>\s+temp\w*)?(?:\s+(?:unique|recursive))?
            \s+(?P<kind>\w+)(?:\s+if(?:\s+not)?\s+exists)?\s*{_NAME}?
        | (?:(?:re)?set(?:\s+(?:global|session|local))?\s+|pragma\s+(?=\w+\s*=))
            (?P<option>time\s+zone|{_PART})
        | (?P<word>use|attach|detach|begin|start|import)\b
    )""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
_CHANGES_ROWS = re.compile(
    rf"""\b(?:(?:insert(?:\s+or\s+\w+)?|merge)\s+into|update|delete\s+from|truncate(?:\s+table)?
        |alter\s+table(?:\s+if\s+exists)?|copy(?=\s+\S+\s*(?:\([^)]*\)\s*)?from))\s+{_NAME}""",
    re.IGNORECASE | re.VERBOSE,
)
_IN_MEMORY = "database_name in (select database_name from duckdb_databases() where path is null)"
_PLACE = "database_name, schema_name"
_LISTS = {
    "table": f"{_PLACE}, table_name, table_oid from duckdb_tables() where {_IN_MEMORY}",
    "view": f"{_PLACE}, view_name, view_oid from duckdb_views() where not internal and {_IN_MEMORY}",
    "index": f"{_PLACE}, index_name, index_oid from duckdb_indexes() where {_IN_MEMORY}",
    "type": f"{_PLACE}, type_name, type_oid from duckdb_types() where not internal and {_IN_MEMORY}",
    "sequence": f"{_PLACE}, sequence_name, [sequence_oid, last_value] from duckdb_sequences() "
    f"where {_IN_MEMORY}",
    "schema": f"{_PLACE}, oid from duckdb_schemas() where not internal and {_IN_MEMORY}",
    "secret": "name, secret_string from duckdb_secrets() where not persistent",
    "database": "database_name, database_oid from duckdb_databases()",
    "variable": "name, value from duckdb_variables()",
}
"""For each kind of object: the parts of its name, and something that changes when it is replaced."""
_RELATION_MAKERS = """table view values table_function from_df from_arrow read_csv from_csv_auto read_json
    read_parquet from_parquet"""
_RELATION_WRITERS = "create to_table create_view to_view query insert insert_into update"
_REMOVALS = {"database": "detach database if exists {}", "variable": "reset variable {}"}
_ALIASES = {"time zone": "timezone", "schema": "search_path"}


class _Connection:
    """The tracked state of one DuckDB connection, which is held by a weak reference."""

    def __init__(self, connection: Any) -> None:
        self.alive = ref(connection)
        self.is_closed = self.in_transaction = False
        self.versions = Counter[str]()  # by a table's name: how often its rows have been changed
        self.registered: set[str] = set()
        self._parts: dict[tuple[object, ...], Any] = {}

    def changing(self, kind: Callable[..., Setting], *arguments: object) -> Any:
        if (kind, *arguments) not in self._parts:
            self._parts[kind, *arguments] = kind(self, *arguments)
        changing(part := self._parts[kind, *arguments])
        return part

    def run(self, query: str, *values: object) -> None:
        if not self.is_closed and (connection := self.alive()):
            connection.execute(query, values).fetchall()

    def ask(self, query: str, *values: object) -> list[Any]:
        """Return a query's rows. Unlike `execute`, this keeps a result that the step has yet to fetch."""
        connection = None if self.is_closed else self.alive()
        return connection.sql(query, params=values).fetchall() if connection else []


class _Part(Setting):
    """One restorable part of a connection's state."""

    is_global = False

    def __init__(self, connection: _Connection, name: str = "") -> None:
        self._connection, self._name = connection, name

    def write(self, value: Any) -> None:
        duckdb, connection = sys.modules["duckdb"], self._connection
        if connection.in_transaction:
            connection.in_transaction = False
            with suppress(duckdb.Error):  # the step has ended it
                connection.run("rollback")
        if self.is_live():
            try:
                connection.run("select 1")  # which discards a result that the step did not fetch
                self._restore(value)
            except duckdb.Error as error:
                raise CannotRestore from error

    def is_live(self) -> bool:
        return not self._connection.is_closed and self._connection.alive() is not None

    def _restore(self, value: Any) -> None:
        """Put the value back, on a connection that is open and in no transaction."""


class _Objects(_Part):
    """A connection's objects of one kind. New ones can be dropped, but changed ones cannot be restored."""

    def read(self) -> dict[tuple[str, ...], object]:
        connection = self._connection
        return {
            tuple(name): (identity, connection.versions[name[-1].lower()])
            for *name, identity in connection.ask(f"select {_LISTS[self._name]}")
            if not (name[0] == "temp" and name[-1] in connection.registered)
        }

    def _restore(self, value: dict[tuple[str, ...], object]) -> None:
        now, kind = self.read(), self._name
        if any(now.get(name) != identity for name, identity in value.items()):
            raise CannotRestore
        removal = _REMOVALS.get(kind, f"drop {kind} if exists {{}}" + " cascade" * (kind != "secret"))
        for name in reversed([name for name in now if name not in value]):
            self._connection.run(removal.format(".".join(map(quoted, name))))


class _Option(_Part):
    def read(self) -> Any:
        with suppress(sys.modules["duckdb"].Error):  # the step's own statement will say what is wrong
            return self._connection.ask("select current_setting(?)", self._name)

    def _restore(self, value: Any) -> None:
        if value and self.read() != value:
            self._connection.run(f"reset {quoted(self._name)}")
        if value and self.read() != value:
            self._connection.run(f"set {quoted(self._name)} = ?", value[0][0])


class _Announced(_Part):
    """An object that is slow or impossible to look up, so its definitions are counted by the hooks."""

    value: object = None

    def define(self, is_defined: bool) -> None:
        self.value = object() if is_defined else None

    def read(self) -> Any:
        return self.value

    def _restore(self, value: Any) -> None:
        if value is not self.value:
            if value is not None:
                raise CannotRestore
            self._remove(self._connection.alive())
            self.value = None

    def _remove(self, connection: Any) -> None:
        raise NotImplementedError


class _Macro(_Announced):
    def _remove(self, connection: Any) -> None:
        for kind in "macro", "macro table":
            with suppress(sys.modules["duckdb"].CatalogException):  # it is of the other kind
                connection.execute(f"drop {kind} if exists {self._name}")


class _Function(_Announced):
    def _remove(self, connection: Any) -> None:
        connection.remove_function(self._name)


class _Registered(_Announced):
    """A Python object that SQL can name."""

    def _remove(self, connection: Any) -> None:
        connection.unregister(self._name)

    def _restore(self, value: Any) -> None:
        super()._restore(value)
        if value is None:
            self._connection.registered.discard(self._name)


class _Open(_Part):
    """Whether the connection is open. Writing it also ends a transaction that the step began."""

    def read(self) -> bool:
        return not self._connection.is_closed

    def is_live(self) -> bool:
        return self._connection.alive() is not None

    def _restore(self, value: Any) -> None:
        if value and not self.read():
            raise CannotRestore


_connections: WeakKeyDictionary[Any, _Connection] = WeakKeyDictionary()
_with_cursors: WeakSet[Any] = WeakSet()
_default: Any = None
"""DuckDB keeps its default connection, but would make a new Python object for it at each call."""


def _known(connection: Any) -> _Connection:
    global _default
    if connection not in _connections:
        _default = _DEFAULT.read()
        _connections[connection] = _Connection(connection)
    return _connections[connection]


def _sharing(connection: Any) -> list[_Connection]:
    """Return the connections that a statement may affect. A cursor does not say which one made it."""
    return [each for each in map(_known, {connection, *_with_cursors}) if not each.is_closed]


def _execute(connection: Any, query: Any, *_: object, **__: object) -> None:
    _known(connection)  # for `_write_relation`
    text = query if isinstance(query, str) else query.query
    for statement in _STATEMENT.finditer(text):
        kind, word = (statement["kind"] or "").lower(), (statement["word"] or "").lower()
        if option := statement["option"]:
            _set(connection, " ".join(option.strip('"').lower().split()))
        elif word in ("begin", "start"):
            _begin(connection)
        elif word == "use":
            _set(connection, "search_path")
        elif kind in ("macro", "function"):
            _define_macro(connection, statement)
        else:
            kinds = _LISTS if word == "import" else ["database" if word else kind]
            _change(connection, *(each for each in kinds if each in _LISTS))
    for statement in _CHANGES_ROWS.finditer(text):
        _change_rows(connection, statement["last"].strip('"'))
    if "nextval" in text.lower():
        _change(connection, "sequence")


def _set(connection: Any, option: str) -> None:
    if option == "variable":
        _change(connection, "variable")
        return
    for each in _sharing(connection):
        each.changing(_Option, _ALIASES.get(option, option))


def _change(connection: Any, *kinds: str) -> None:
    for each in _sharing(connection):
        for kind in kinds:
            each.changing(_Objects, kind)


def _change_rows(connection: Any, table_name: str, *_: object, **__: object) -> None:
    _change(connection, "table")
    for each in _sharing(connection):
        each.versions[table_name.lower()] += 1


def _define_macro(connection: Any, statement: re.Match[str]) -> None:
    in_memory = "select 1 from duckdb_databases() where database_name = current_database() and path is null"
    for each in _sharing(connection):
        if statement["temporary"] or each.ask(in_memory):
            each.changing(_Macro, statement["name"].lower()).define(statement["verb"].lower() == "create")


def _begin(connection: Any) -> None:
    _known(connection).changing(_Open)
    _known(connection).in_transaction = True


def _close(connection: Any, *_: object) -> None:
    _known(connection).changing(_Open)
    _known(connection).is_closed = True


def _register(connection: Any, view_name: str, python_object: object = None) -> None:
    known = _known(connection)
    known.changing(_Registered, view_name).define(python_object is not None)
    known.registered.add(view_name)


def _create_function(connection: Any, name: str, function: object = None, *_: object, **__: object) -> None:
    _known(connection).changing(_Function, name).define(function is not None)


def _make_relation(connection: Any, *_: object, **__: object) -> None:
    _known(connection)


def _write_relation(relation: Any, name: object = "", *_: object, **keywords: object) -> None:
    """Report a relation's new table, view or rows on every connection, where it does not name its own.

    DuckDB 2 passes these through `_submit` and `_create_view` of the relation's connection.
    """
    if hasattr(sys.modules["duckdb"].DuckDBPyConnection, "_submit"):
        return
    name = keywords.get("table_name", name)
    # `insert` and `update` are given no name, and change the table that the relation stands for.
    table = (name if isinstance(name, str) and name else relation.alias).rpartition(".")[2].strip('"')
    for connection in [each for each, known in _connections.items() if not known.is_closed]:
        _change(connection, "view")
        _change_rows(connection, table)


def _both(names: str, spy: Callable[..., object], reads_variables: bool = False) -> list[Hook]:
    """Hook these methods, and the module's functions that call them on the default connection."""

    def by_default(*arguments: object, connection: Any = None, **keywords: object) -> None:
        spy(connection or sys.modules["duckdb"].default_connection(), *arguments, **keywords)

    methods = " ".join(f"DuckDBPyConnection.{name}" for name in names.split())
    functions = " ".join(name.removesuffix("?") + "?" for name in names.split())
    return [
        Hook("duckdb", methods, spy, reads_variables),
        Hook("duckdb", functions, by_default, reads_variables),
    ]


_DEFAULT = Option("duckdb", lambda m: m.default_connection(), lambda m, v: m.set_default_connection(v))
_DEFAULT.is_global = False  # each baseline has its own


def swap_default_connection(connection: Any) -> Any:
    """Set DuckDB's default connection, to a new one if given None, and return the previous one."""
    if not (duckdb := sys.modules.get("duckdb")):
        return None
    last = duckdb.default_connection()
    duckdb.set_default_connection(connection or duckdb.connect())
    return last


HOOKS = [
    *_both("execute executemany sql query from_query _submit?", _execute, reads_variables=True),
    *_both("append appender?", _change_rows),
    *_both(_RELATION_MAKERS, _make_relation, reads_variables=True),
    Hook(
        "duckdb",
        " ".join(f"DuckDBPyRelation.{name}" for name in _RELATION_WRITERS.split()),
        _write_relation,
        reads_variables=True,
    ),
    *_both("_create_view?", lambda connection, *_, **__: _change(connection, "view")),
    *_both("register unregister", _register),
    *_both("create_function remove_function", _create_function),
    *_both("cursor duplicate", _with_cursors.add),
    *_both("begin", _begin),
    *_both("close __exit__", _close),
    _DEFAULT.hook("set_default_connection"),
]
