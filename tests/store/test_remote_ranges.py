"""A table read from the store in ranges is the table that its file would give."""

import datetime
import os
import shutil
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from barca.settings.config import load_settings
from barca.store import artifacts, values
from barca.store.remote import connections, uploads
from barca.store.remote.ranges import Ranges
from barca.store.values import parquet, remote_parquet

ROWS = 40_000


def frame():
    random, n = np.random.default_rng(1), pl.col("n")
    return pl.DataFrame(
        {"n": range(ROWS), "noise": random.random(ROWS), "n.more": random.random(ROWS)}
    ).with_columns(
        nan=pl.when(n % 7 == 0).then(float("nan")).when(n % 5 > 0).then(n - 100.0),
        text=pl.when(n % 3 > 0).then(n.cast(pl.String)),
        kind=(n % 2).cast(pl.String).cast(pl.Enum(["1", "0"])),
        nested=pl.struct(a=n, b=pl.concat_list(n, n)),
        money=pl.lit(Decimal("1.10")),
        at=pl.lit(datetime.datetime(2026, 3, 1)).dt.replace_time_zone("Europe/Paris"),
    )


def indexed():
    table = frame().select("n", "noise", "n.more", "nan", "text").to_pandas()
    return table[table.n != 5].assign(kind=pd.Categorical(["a"] * (ROWS - 1)))


@pytest.fixture
def moved(tmp_path, monkeypatch):
    """Writes a value, and gives its path, a local twin's, and a function that opens it in the store."""
    monkeypatch.setattr(parquet, "_ROW_GROUP", 10_000)
    monkeypatch.setattr(remote_parquet, "files", {})
    settings = load_settings(str(tmp_path), {"BARCA_ARTIFACT_URI": "store"})

    def move(value):
        artifact = artifacts.write(
            settings.root, ".barca/artifacts/k=[1]", "0" * 32, values.pack(value, None)
        )
        assert artifact.format == "parquet" and uploads.send(settings, [artifact])
        path = f"{settings.root}/{artifact.path}"
        os.rename(path, twin := f"{tmp_path}/twin.parquet")

        def reopen():
            remote_parquet.files[path] = Ranges(settings, artifact)
            return remote_parquet.files[path]

        reopen()
        return path, twin, reopen

    yield move
    connections.disconnect()


QUERIES = [
    lambda q: q,
    lambda q: q.select(pl.len()),
    lambda q: q.select("n.more", "kind").head(15_000),
    lambda q: q.filter(pl.col("nan") > 30_000).select("text", "n"),
    lambda q: q.filter(pl.col("n") > 9_990).head(20),
    lambda q: q.head(10_020).filter(pl.col("text").is_null()),
    lambda q: q.filter(pl.col("n") < 0),
    lambda q: q.filter(pl.col("n") > 35_000).select(pl.len()),
    lambda q: q.sort("noise").head(3),
    lambda q: q.with_row_index().tail(3),
    lambda q: q.join(q.select("n", other="noise").filter(pl.col("n") < 9), on="n").sort("n"),
]


@pytest.mark.parametrize("make", [frame, indexed])
def test_every_query_gives_what_the_file_would(moved, make):
    path, twin, _ = moved(make())
    for query in QUERIES:
        far, near = (query(values.load(each, "parquet", "lazy")).collect() for each in (path, twin))
        assert_frame_equal(far, near, check_exact=True, categorical_as_str=True)
    far, near = (values.load(each, "parquet", "duckdb").filter("nan > 30000") for each in (path, twin))
    assert (far.columns, far.types) == (near.columns, near.types)
    assert_frame_equal(far.pl(), near.pl(), check_exact=True)


@pytest.mark.parametrize("reader", ["lazy", "duckdb"])
def test_parts_here_and_in_the_store_make_one_table(moved, tmp_path, reader):
    path, twin, _ = moved(frame())
    other = shutil.copy(twin, tmp_path / "other.parquet")

    def combined(first):
        table = values.combine([(first, "parquet"), (str(other), "parquet")], {"key": ["a", "b"]}, reader)
        return table.collect() if reader == "lazy" else table.pl()

    assert_frame_equal(combined(path), combined(twin), check_exact=True)


def test_a_selective_filter_leaves_the_other_row_groups_in_the_store(moved, tmp_path):
    path, twin, _ = moved(frame())
    assert values.load(path, "parquet", "lazy").filter(pl.col("n") == 5).collect().height == 1
    kept = sum(file.stat().st_size for file in tmp_path.glob(".barca/range-cache/*/*"))
    assert kept < os.path.getsize(twin) * 0.6


def test_a_damaged_cache_is_fetched_again_and_a_damaged_object_is_refused(moved, tmp_path):
    _, twin, reopen = moved(frame())
    with open(twin, "rb") as file:
        data = file.read()
    assert reopen().read([(5, 70_000), (len(data) - 3, len(data) + 9)]) == [data[5:70_000], data[-3:]]
    for file in tmp_path.glob(".barca/range-cache/*/*"):
        file.write_bytes(bytes(file.stat().st_size))
    assert reopen().read([(5, 70_000)]) == [data[5:70_000]]
    (stored,) = tmp_path.glob("store/k=*/*")
    stored.write_bytes(data[:200_000] + b"?" + data[200_000:-1])
    with pytest.raises(artifacts.Damaged):
        reopen().read([(199_000, 201_000)])
