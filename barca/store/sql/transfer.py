"""A query's rows as a file that another process can map into memory."""

from contextlib import suppress

import duckdb
import pyarrow as pa

from barca.errors import UsageError
from barca.store.sql.session import distinct
from barca.store.values import ValueFault
from barca.store.values.libraries import execute


def write_rows(relation: duckdb.DuckDBPyRelation, path: str, limit: int | None) -> bool:
    try:
        table = execute(relation if limit is None else relation.limit(limit))
    except ValueFault as fault:
        raise UsageError(f"the query's result cannot be a table: {fault}", "Change the query.") from None
    columns = table.columns
    for position, kind in enumerate(relation.types):
        if kind.id == "hugeint":  # which `sum` gives, and which would arrive as Decimal objects
            with suppress(pa.ArrowInvalid):
                columns[position] = columns[position].cast(pa.int64())
    table = pa.table(columns, names=distinct(relation.columns)).unify_dictionaries()
    with pa.OSFile(path, "wb") as file, pa.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table)
    return True
