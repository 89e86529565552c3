"""Materialize the stale and missing assets of the project in this folder, and all below them."""

import importlib
import json
import os
import sys
from pathlib import Path

import dagster as dg

# What "Materialize unsynced" and `RunRequest(stale_assets_only=True)` use. Both need a running service.
from dagster._core.definitions.data_version import CachingStaleStatusResolver, StaleStatus
from dagster._core.loader import LoadingContextForTest

target = sys.argv[1]
sys.path.insert(0, "")
assets = dg.load_assets_from_modules([importlib.import_module(path.stem) for path in Path().glob("*.py")])
definitions = dg.Definitions(assets=assets)
graph = definitions.resolve_asset_graph()
with dg.DagsterInstance.get() as instance:
    resolver = CachingStaleStatusResolver(instance, graph, LoadingContextForTest(instance))
    stale = {}
    for key in graph.toposorted_asset_keys:
        node = graph.get(key)
        is_below_stale = any(parent in stale for parent in node.parent_keys)
        for partition in node.partitions_def.get_partition_keys() if node.is_partitioned else [None]:
            if is_below_stale or resolver.get_status(key, partition) != StaleStatus.FRESH:
                stale.setdefault(key, []).append(partition)
    whole = [key for key, partitions in stale.items() if partitions == [None]]
    runs = [([key], each) for key, partitions in stale.items() for each in partitions if each]
    quiet = {"loggers": {"console": {"config": {"log_level": "ERROR"}}}}
    for selection, partition in runs + [(whole, None)] * bool(whole):
        dg.materialize(assets, quiet, instance, selection=selection, partition_key=partition)
    # In one write and on a line of its own, since another process may still be passing on the steps' output.
    os.write(1, f"\n{json.dumps(definitions.load_asset_value(target, instance=instance))}\n".encode())
