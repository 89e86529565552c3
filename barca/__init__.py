"""Barca: mark functions with `@asset`, `@task` and `@sensor`, and run only what is stale.

The `barca` command imports this package on every call, so it loads nothing that Python has not
loaded already.
"""

from barca.branches import ParallelError, parallel, parallel_map
from barca.decorators import asset, check, duckdb_connection, sensor, sink, task, unsafe
from barca.errors import BarcaError, BranchResultError
from barca.markers import (
    Always,
    Failed,
    Manual,
    Schedule,
    asset_ref,
    batches,
    batches_by,
    collect,
    daily,
    group,
    hourly,
    monthly,
    partitions,
    partitions_from,
    weekly,
)
from barca.sensors import file_versions

__version__ = "0.1.0"

__all__ = [
    "Always",
    "BarcaError",
    "BranchResultError",
    "Failed",
    "Manual",
    "ParallelError",
    "Schedule",
    "asset",
    "asset_ref",
    "batches",
    "batches_by",
    "check",
    "collect",
    "daily",
    "duckdb_connection",
    "file_versions",
    "group",
    "hourly",
    "monthly",
    "parallel",
    "parallel_map",
    "partitions",
    "partitions_from",
    "sensor",
    "sink",
    "task",
    "unsafe",
    "weekly",
]
