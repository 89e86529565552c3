"""The `.sql` files that `sql_assets` turns into assets: which tables a query names, and running it.

A worker reads every file when it imports the pipeline, so DuckDB is imported only to parse or run a query.
"""

import glob
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from barca.errors import UsageError
from barca.markers import table_ref
from barca.store import values
from barca.store.values.libraries import batches_of

_ONE_QUERY = "Write one SELECT. A PIVOT must list its values, as in ON shop IN ('north', 'south')."


class KeyedValues(NamedTuple):
    """The results of a partitioned input that are no tables, with their keys in each dimension."""

    values: list[Any]
    keys: dict[str, list[Any]]


class SqlModel:
    """The function of an asset that is written in SQL. Each input arrives as a view with its table's name."""

    def __init__(self, path: str) -> None:
        self.path, self.__name__ = os.path.relpath(path), Path(path).stem
        try:
            self.query = Path(path).read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise UsageError(f"{self.path}:1: this file is not UTF-8", "Save it as UTF-8.") from None

    def __call__(self, /, **tables: Any) -> Any:
        """Start the query, and return its rows as an Arrow stream."""
        import pyarrow as pa

        parts = self._run(tables)
        return pa.RecordBatchReader.from_batches(
            next(parts).schema, (batch for part in parts for batch in part.to_batches())
        )

    def _run(self, tables: dict[str, Any]) -> Iterator[Any]:
        import duckdb

        from barca.store.sql.results import of_documents
        from barca.store.sql.session import Session

        connection = duckdb.default_connection()
        plain = {name: value for name, value in tables.items() if not values.library_of(value)}
        with tempfile.TemporaryDirectory() as folder:
            session = Session(connection, folder)
            try:
                for name, value in plain.items():
                    keyed = value if isinstance(value, KeyedValues) else KeyedValues([value], {})
                    labels = [""] * len(keyed.values)
                    connection.register(name, of_documents(session, keyed.values, labels, keyed.keys))
                connection.execute(f"EXPLAIN {self.query}")  # only this call says where a name is unknown
                yield from batches_of(connection.sql(self.query))
            except duckdb.Error as error:
                cause, *line = re.split(r"\s*\nLINE (\d+):.*", str(error), flags=re.DOTALL)
                raise values.ValueFault(f"{':'.join([self.path, *line[:1]])}: {cause}") from None
            finally:
                for name in plain:
                    connection.unregister(name)

    def tables(self) -> dict[str, table_ref]:
        """Parse the query, and return the tables that it names and does not define, by lower-case name.

        A name with a schema is left to DuckDB.
        """
        parsed = _parsed(self.query)
        if parsed.get("error_type") == "parser":
            # Some versions of DuckDB count characters and others bytes, which in ASCII are the same.
            position = int(_parsed(re.sub(r"[^\0-\x7f]", "x", self.query)).get("position", 0))
            line = self.query.count("\n", 0, position) + 1
            raise UsageError(f"{self.path}:{line}: {parsed['error_message']}", "Fix the query.")
        if len(parsed.get("statements", ())) != 1:
            raise UsageError(f"{self.path}:1: this is not one query", _ONE_QUERY)
        found: dict[str, table_ref] = {}
        data = self.query.encode()
        for name, offset in _tables_in(parsed["statements"], frozenset()):
            line = data.count(b"\n", 0, offset) + 1 if offset <= len(data) else 1
            found.setdefault(name.lower(), table_ref(name, f"{self.path}:{line}"))
        return found


def find_models(pattern: str) -> list[SqlModel]:
    """Read the files that match a pattern."""
    return [SqlModel(path) for path in sorted(glob.glob(pattern, recursive=True)) if os.path.isfile(path)]


def _parsed(query: str) -> Any:
    import duckdb

    return json.loads(duckdb.execute("SELECT json_serialize_sql(?::VARCHAR)", [query]).fetchall()[0][0])


def _tables_in(tree: Any, defined: frozenset[str]) -> Iterator[tuple[str, int]]:
    """Yield the name and the byte offset of each table in a parse tree, apart from those of `WITH`."""
    if isinstance(tree, dict):
        is_table = tree.get("type") == "BASE_TABLE" and not tree["schema_name"]
        if is_table and tree["table_name"].lower() not in defined:
            yield tree["table_name"], tree["query_location"]
        if tree.get("type") == "RECURSIVE_CTE_NODE":  # its first half cannot refer to itself
            yield from _tables_in(tree["left"], defined)
            defined |= {tree["cte_name"].lower()}
        for each in tree.get("cte_map", {}).get("map", ()):  # each sees only those before it
            yield from _tables_in(each["value"], defined)
            defined |= {each["key"].lower()}
        tree = [value for key, value in tree.items() if key != "cte_map"]
    for each in tree if isinstance(tree, list) else ():
        yield from _tables_in(each, defined)
