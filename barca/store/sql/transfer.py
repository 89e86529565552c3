"""Write a query's rows to a file for another process to read.

DuckDB writes the usual types as parquet itself, which holds no rows in memory and spares a new
runner the import of pyarrow: that takes longer than most queries. Any other type goes as Arrow.
"""

import duckdb

from barca.errors import UsageError
from barca.store.sql.session import distinct
from barca.store.values import ValueFault
from barca.store.values.libraries import execute

_EXACT_IN_PARQUET = {
    *"tinyint smallint integer bigint utinyint usmallint uinteger ubigint hugeint".split(),
    *"boolean float double decimal varchar date timestamp".split(),
}


def write_rows(relation: duckdb.DuckDBPyRelation, path: str, limit: int | None) -> dict[str, object]:
    """Write the rows, and return the file's `format`, its `columns` and the positions of `wide` integers."""
    kinds = [kind.id for kind in relation.types]
    wide = [position for position, kind in enumerate(kinds) if kind == "hugeint"]
    columns = (f"#{at + 1}{'::DECIMAL(38, 0)' * (at in wide)} AS c{at}" for at in range(len(kinds)))
    rows = relation if limit is None else relation.limit(limit)
    if is_plain := _EXACT_IN_PARQUET.issuperset(kinds):
        rows.project(", ".join(columns)).write_parquet(path, compression="uncompressed")
    else:
        _write_arrow(rows, path)
    return {"format": "parquet" if is_plain else "arrow", "columns": distinct(relation.columns), "wide": wide}


def _write_arrow(relation: duckdb.DuckDBPyRelation, path: str) -> None:
    import pyarrow as pa

    try:
        table = execute(relation)
    except ValueFault as fault:
        raise UsageError(f"the query's result cannot be a table: {fault}", "Change the query.") from None
    with pa.OSFile(path, "wb") as file, pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)
