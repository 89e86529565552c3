"""Barca: mark functions with `@asset`, `@task` and `@sensor`, and run only what is stale.

The `barca` command imports this package on every call, so each name is loaded only when it is
first used.
"""

TYPE_CHECKING = False
# Not in `__all__`, so that `from barca import *` shadows nobody's own `run` or `sql`.
_API = (
    "diff",
    "get",
    "graph",
    "history",
    "load",
    "plan",
    "run",
    "signed_url",
    "sql",
    "stats",
    "status",
    "tag",
)
_FOLDERS = ("output_dir", "scratch_dir")
_MODULES = ("decorators", "markers", "branches", "errors", "sensors", "folders", "api")
if TYPE_CHECKING:
    from barca.api import diff as diff
    from barca.api import get as get
    from barca.api import graph as graph
    from barca.api import history as history
    from barca.api import load as load
    from barca.api import plan as plan
    from barca.api import run as run
    from barca.api import signed_url as signed_url
    from barca.api import sql as sql
    from barca.api import stats as stats
    from barca.api import status as status
    from barca.api import tag as tag
    from barca.branches import ParallelError, parallel, parallel_map
    from barca.decorators import (
        asset,
        check,
        duckdb_connection,
        on_failure,
        sensor,
        sink,
        sql_assets,
        task,
        unsafe,
    )
    from barca.errors import BarcaError, BranchResultError, NotReady
    from barca.folders import output_dir as output_dir
    from barca.folders import scratch_dir as scratch_dir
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
        param,
        partitions,
        partitions_from,
        pick,
        previous,
        weekly,
        window,
    )
    from barca.sensors import file_versions
else:

    def __getattr__(name):
        if name in _MODULES:
            return __import__(f"barca.{name}", fromlist=["*"])
        if name not in (*__all__, *_API, *_FOLDERS):
            raise AttributeError(f"module 'barca' has no attribute {name!r}")
        homes = map(__getattr__, ["api"] if name in _API else _MODULES)
        globals()[name] = value = next(vars(home)[name] for home in homes if name in vars(home))
        return value

    def __dir__():
        return list({*globals(), *__all__, *_API, *_FOLDERS})


__version__ = "0.1.0"

__all__ = [
    "Always",
    "BarcaError",
    "BranchResultError",
    "Failed",
    "Manual",
    "NotReady",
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
    "on_failure",
    "parallel",
    "parallel_map",
    "param",
    "partitions",
    "partitions_from",
    "pick",
    "previous",
    "sensor",
    "sink",
    "sql_assets",
    "task",
    "unsafe",
    "weekly",
    "window",
]
