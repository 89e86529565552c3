"""The dbt project in dbt/ as one asset, which exists only where dbt is installed."""

import os
import shutil
import subprocess
import tempfile

import duckdb
import polars as pl

from barca import asset, asset_ref, collect

if shutil.which("dbt"):

    @asset(inputs={"days": collect(asset_ref("by_day"))})
    def by_weekday(days: pl.DataFrame) -> pl.DataFrame:
        with tempfile.TemporaryDirectory() as scratch:
            days.write_parquet(f"{scratch}/by_day.parquet")
            command = ["dbt", "build", "--quiet", "--target-path", scratch, "--log-path", scratch]
            subprocess.run(command, cwd="dbt", env=os.environ | {"SCRATCH": scratch}, check=True)
            with duckdb.connect(f"{scratch}/marts.duckdb") as database:
                return database.table("by_weekday").pl()
