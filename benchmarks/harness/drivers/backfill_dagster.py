"""Materialize every partition of the project in this folder, a run for each, and print one's value."""

import json
import os
import sys

import dagster as dg

target, target_key = sys.argv[1:]
sys.path.insert(0, "")
assets = dg.load_assets_from_modules([__import__("pipeline")])
definitions = dg.Definitions(assets=assets)
graph = definitions.resolve_asset_graph()
quiet = {"loggers": {"console": {"config": {"log_level": "ERROR"}}}}
with dg.DagsterInstance.get() as instance:
    # Assets with the same partitions share a run, as they do in a backfill.
    runs = {}
    for key in graph.toposorted_asset_keys:
        runs.setdefault(graph.get(key).partitions_def, []).append(key)
    for partitions, selection in runs.items():
        for partition in partitions.get_partition_keys():
            dg.materialize(assets, quiet, instance, selection=selection, partition_key=partition)
    value = definitions.load_asset_value(target, partition_key=target_key, instance=instance)
    os.write(1, f"\n{json.dumps(value)}\n".encode())
