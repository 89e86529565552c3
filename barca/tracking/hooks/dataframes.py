"""The readers and writers of polars, which open files in native code.

A lazy scan is reported when it is made, the only moment at which its path is in sight. numpy and pandas
need no entry: they go through Python's `open`, through pyarrow, or through a library of their own.
"""

import re
from typing import Any

from barca.tracking.hooks import report
from barca.tracking.hooks.patching import Hook, argument


def _sink(target: Any) -> None:
    if partitioned := getattr(target, "_pl_partition_by", None):
        report.paths("partitioned", partitioned.base_path)
    elif hasattr(target, "_base_path"):  # the partitioning classes of polars 1
        report.paths("partitioned", target._base_path)
    elif type(target).__module__.startswith("polars."):
        _unknown()
    else:
        report.target(target)


def _query(context: object, query: str, *_: object, **__: object) -> None:
    if re.search(r"(?i)\bread_\w+\s*\(", query):
        report.unhooked(report.IN_A_PACKAGE)


def _unknown(*_: object, **__: object) -> None:
    report.unhooked(report.IN_A_PACKAGE)


HOOKS = [
    Hook(
        "polars",
        """read_avro read_csv read_delta read_excel read_ipc read_ipc_schema read_ipc_stream read_json
        read_lines? read_ndjson read_ods read_parquet read_parquet_metadata? read_parquet_schema
        read_csv_batched? scan_csv scan_delta scan_iceberg scan_ipc scan_lance? scan_lines? scan_ndjson
        scan_parquet""",
        argument(report.pattern, 0, "source"),
    ),
    Hook("polars", "scan_external_reader?", argument(report.pattern, 1, "sources")),
    Hook(
        "polars",
        "DataFrame.deserialize LazyFrame.deserialize Expr.deserialize",
        argument(report.source, 1, "source"),
    ),
    Hook(
        "polars",
        """DataFrame.serialize DataFrame.write_avro DataFrame.write_csv DataFrame.write_delta
        DataFrame.write_ipc DataFrame.write_ipc_stream DataFrame.write_json DataFrame.write_ndjson
        DataFrame.write_parquet LazyFrame.serialize LazyFrame.sink_csv LazyFrame.sink_delta?
        LazyFrame.sink_ipc LazyFrame.sink_ndjson LazyFrame.sink_parquet""",
        argument(_sink, 1, "file", "path", "target"),
    ),
    # These open their files, if any, through another library.
    Hook(
        "polars",
        """read_clipboard? read_database? read_database_uri? scan_arrow_c_stream? scan_database?
        scan_pyarrow_dataset? DataFrame.write_clipboard? DataFrame.write_database? DataFrame.write_excel?
        DataFrame.write_iceberg? LazyFrame.sink_batches? LazyFrame.sink_iceberg?""",
        None,
    ),
    # Whatever a later polars adds is left to the kernel watch.
    Hook("polars", "read_* scan_* DataFrame.write_* LazyFrame.sink_*", _unknown),
    Hook("polars", "SQLContext.execute", _query),
    Hook("polars.plugins", "register_plugin_function", _unknown),
]
