"""Steps with lazy tables that are streamed, and with arrays that are mapped."""

import os

import polars as pl
import pytest

ROWS = 600_000


@pytest.mark.parametrize("query", ["pl.scan_parquet('in.parquet')", "duckdb.sql(\"FROM 'in.parquet'\")"])
def test_a_streamed_table_depends_on_the_files_that_it_reads(project, query):
    project.pipeline(f"""
import duckdb, polars as pl

@sink("out/", partition_by=["shop"])
@asset()
def rows(): return {query}

@asset(inputs={{"rows": rows}})
def total(rows: pl.LazyFrame): return rows.select(pl.col("n").sum()).collect().item()
""")
    for n in (1, 2):
        frame = pl.select(n=pl.repeat(n, ROWS), shop=pl.format("s{}", pl.int_range(ROWS) % 2))
        frame.write_parquet(project.root / "in.parquet")
        assert project.value("total") == n * ROWS
        assert pl.read_parquet(project.root / "out/shop=s1/part-0.parquet")["n"].sum() == n * ROWS / 2
        assert not project.executed("total")
    assert not [path for path in (project.root / ".barca/staging").rglob("*") if path.is_file()]


def test_a_reader_that_writes_to_a_mapped_array_changes_only_its_own(project):
    project.pipeline("""
import numpy as np

@asset()
def ones(): return np.ones(3_000_000, np.int64)

@asset(inputs={"ones": ones})
def doubled(ones):
    ones *= 2
    return ones

@asset(inputs={"ones": ones, "doubled": doubled})
def sums(ones, doubled): return [int(ones.sum()), int(doubled.sum()), ones.flags.owndata]
""")
    assert project.value("sums") == [3_000_000, 6_000_000, False]


def test_a_result_is_not_kept_if_its_mapped_input_was_overwritten_meanwhile(project):
    project.pipeline("""
import glob, os, numpy as np

@asset()
def ones(): return np.ones(3_000_000, np.int64)

@asset(inputs={"ones": ones})
def total(ones):
    if not os.path.exists(".barca/overwritten"):
        open(".barca/overwritten", "w").close()
        with open(glob.glob(".barca/artifacts/*ones/*.pkl")[0], "r+b") as file:
            file.seek(1_000_000)
            file.write(bytes(800))
    return int(ones.sum())
""")
    assert project.value("total") == 3_000_000


def test_the_space_of_equal_arrays_is_freed_with_the_last_of_them(project):
    project.pipeline("""
import numpy as np

@asset()
def ones(): return np.ones(3_000_000, np.int64)
""")
    project.json("get", "ones")
    project.edit("np.int64", "'int64'")
    project.json("get", "ones")
    links = list(project.root.glob(".barca/artifacts/*/*.pkl"))
    assert [each.stat().st_nlink for each in links] == [2, 2]
    os.link(links[0], project.root / "kept.pkl")
    for limit, left in (("off", 24_000_000), ("1", 0)):
        for flags in (["--dry-run"], []):
            report = project.json("gc", "--max-size", limit, *flags)
            assert report["size_bytes"] == pytest.approx(24_000_000, abs=2_000_000)
            assert report["after_bytes"] == pytest.approx(left, abs=2_000_000)
