"""A query is streamed to its file and a large array is mapped from it, and neither value changes by that."""

import gc
import json
import os
import pickle
import tracemalloc
from itertools import count
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

from barca.planner.hashing import file_digest
from barca.planner.nodes import Sink
from barca.store import artifacts, values
from barca.store.eviction.disk_scan import DiskScan
from barca.store.sinks.rendering import RenderJob, render
from barca.store.values import large_arrays, libraries, parquet

POLARS_STREAMS = not pl.__version__.startswith("1.")
FOLDER = ".barca/artifacts"
NUMBERS = large_arrays.MAPPED // 8


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(parquet, "_ROW_GROUP", 10)
    monkeypatch.setattr(libraries, "BATCH_ROWS", 5)


@pytest.fixture
def store(tmp_path):
    """Stores a value as a worker does, and gives the packed value, the artifact and its path."""
    numbers = count()

    def store(value, streams=True):
        packed = values.pack(value, None, (lambda: str(tmp_path / "staged")) if streams else None)
        artifact = artifacts.write(str(tmp_path), f"{FOLDER}/node{next(numbers)}", "run", packed)
        path = str(tmp_path / artifact.path)
        assert file_digest(path) == artifact.digest
        return packed, artifact, path

    return store


def is_streamed(packed):
    return packed.format == "parquet" and not packed.is_table_in_memory


@pytest.mark.parametrize(
    "column",
    [
        "i",
        "'text ' || i",
        "(i / 4)::DECIMAL(9, 2)",
        "i::HUGEINT",
        "i::UHUGEINT",
        "{'list': [i, NULL], 'at': TIMESTAMP_NS '2026-01-02 03:04:05.123456789'}",
        "MAP {i: 'x'}",
        "['b', 'a'][1 + i % 2]::ENUM('b', 'a', 'c')",
        "TIME '01:02:03'",
        "INTERVAL (i) MONTH",
        "MAP {1: CASE WHEN i = 33 THEN 'nan'::DOUBLE ELSE 0 END}",
    ],
)
@pytest.mark.parametrize("rows", [0, 3, 45])
def test_a_streamed_relation_is_the_same_as_a_fetched_one(store, small_parts, column, rows):
    query = f"SELECT i AS n, {column} AS c FROM range({rows}) t(i)"
    (packed, streamed, path), (_, fetched, other) = store(duckdb.sql(query)), store(duckdb.sql(query), False)
    assert (streamed.format, streamed.shape) == (fetched.format, fetched.shape)
    assert is_streamed(packed) == (rows > 10 and fetched.format == "parquet")
    one, two = values.load(path, streamed.format, "arrow"), values.load(other, fetched.format, "arrow")
    assert (one.schema, repr(one.to_pylist())) == (two.schema, repr(two.to_pylist()))


@pytest.mark.skipif(not duckdb.__version__.startswith("1."), reason="a later relation has no fetchone")
@pytest.mark.parametrize("streams", [True, False])
def test_a_relation_keeps_the_rows_that_its_step_has_fetched(store, small_parts, streams):
    relation = duckdb.sql("FROM range(45) t(n)")
    relation.fetchone()
    assert pq.read_table(store(relation, streams)[2])["n"].to_pylist() == list(range(45))


@pytest.mark.parametrize(
    "series",
    [
        pl.Series([1.5, None, float("nan")]),
        pl.Series([[{"a": "x"}], None, []]),
        pl.Series(["b", "a", None], dtype=pl.Categorical),
        pl.Series(["b", "a", None], dtype=pl.Enum(["c", "b", "a"])),
        pl.Series([1, 2, None], dtype=pl.Duration("ms")),
        pl.Series([[1, 2], None, [3, 4]], dtype=pl.Array(pl.Int8, 2)),
        pl.Series([2**100, 1, None], dtype=pl.Int128),
    ],
    ids=lambda series: str(series.dtype),
)
@pytest.mark.parametrize("rows", [0, 3])
def test_a_streamed_lazy_frame_is_the_same_as_a_collected_one(store, series, rows):
    frame = series.head(rows).to_frame("c")
    (packed, streamed, path), (_, collected, _) = store(frame.lazy()), store(frame)
    assert (streamed.format, streamed.shape) == (collected.format, collected.shape)
    assert is_streamed(packed) == (POLARS_STREAMS and collected.format == "parquet")
    assert_frame_equal(values.load(path, streamed.format, "polars"), frame)


def test_a_lazy_frame_whose_schema_is_wrong_is_stored_with_its_real_columns(store):
    query = pl.LazyFrame({"a": [1]}).map_batches(
        lambda frame: frame.select(pl.col("a").cast(pl.Datetime), b=2.5), validate_output_schema=False
    )
    assert_frame_equal(values.load(store(query)[2], "parquet", "polars"), query.collect())


@pytest.mark.parametrize("columns", [["b", "a"], ["a", "b", pl.lit(2.5).alias("c")], ["a", pl.col("b") / 2]])
def test_groups_that_a_function_maps_are_stored_with_their_real_columns(store, columns):
    groups = pl.LazyFrame({"a": [1, 1], "b": [7, 9]}).group_by("a")
    query = groups.map_groups(lambda frame: frame.select(columns), schema=None)
    assert_frame_equal(values.load(store(query)[2], "parquet", "polars"), query.collect())


def test_a_lazy_frame_of_objects_is_refused(store):
    with pytest.raises(values.ValueFault, match="cannot be stored"):
        store(pl.LazyFrame({"a": pl.Series([object()], dtype=pl.Object)}))


@pytest.mark.parametrize(
    ("last", "error", "said"),
    [("error('no good')", duckdb.Error, "no good"), (str(2**127 - 1), values.ValueFault, "38 digits")],
)
def test_a_relation_that_fails_after_many_rows_is_not_stored_in_part(store, last, error, said):
    query = f"SELECT CASE WHEN i = 899999 THEN {last} ELSE i::HUGEINT END FROM range(900000) t(i)"
    with pytest.raises(error, match=said):
        store(duckdb.sql(query))


@pytest.mark.parametrize("library", ["polars", "duckdb"])
def test_text_is_found_in_a_streamed_table_after_its_file_has_gone(store, small_parts, library):
    table = pa.table({"n": range(45), "^.*$": [[{"0": n, "*": f"/data/{n}/"}] for n in range(45)]})
    packed, _, path = store(pl.from_arrow(table).lazy() if library == "polars" else duckdb.from_arrow(table))
    os.unlink(path)
    assert (packed.has_text("/data/44/"), packed.has_text("/data/45/")) == (True, False)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_not_taken_for_an_error_of_the_query():
    queries = [duckdb.sql("FROM range(600000)"), *[pl.LazyFrame({"n": range(9999)})] * POLARS_STREAMS]
    for query in queries:
        with pytest.raises(values.Unwritable, match="No space left"):
            values.pack(query, None, lambda: "/dev/full")
        assert duckdb.sql("SELECT 1").fetchall() == [(1,)]


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("out.csv", {"format": "csv"}),
        ("out.json", {"format": "json"}),
        ("out/", {"format": "json"}),
        ("out/", {"format": "csv", "rows_per_file": 15}),
        ("out/", {"format": None, "rows_per_file": 7, "partition_by": ("shop", "odd")}),
    ],
)
@pytest.mark.parametrize("rows", [0, 45])
def test_a_sink_has_the_same_files_however_many_parts_its_table_has(
    store, tmp_path, monkeypatch, path, options, rows
):
    def files_from_parts_of(size):
        monkeypatch.setattr(parquet, "_ROW_GROUP", size)
        shops = (["a"] * 12 + ["b", None] * 12 + ["A"] * 9)[:rows]
        table = pl.DataFrame({"n": range(rows), "shop": pl.Series(shops, dtype=pl.String)})
        artifact = store(table.with_columns(odd=pl.col("n") % 2))[1]
        job = RenderJob(Sink(path, place="", **options), (), artifact, f"{tmp_path}/staged{size}")
        staged = render(str(tmp_path), job)
        assert all(file_digest(file) == digest for _, file, digest in staged)
        read = Path.read_text if options["format"] else lambda file: pq.read_table(file).to_pylist()
        return {name: read(Path(file)) for name, file, _ in staged}

    files = files_from_parts_of(10)
    assert files == files_from_parts_of(100)
    if path == "out.json":
        assert [row["n"] for row in json.loads(files[""])] == list(range(rows))
    elif "partition_by" in options and rows:
        assert [row["n"] for row in files["shop=b/odd=0/part-1.parquet"]] == [26, 28, 30, 32, 34]
        assert len(files["shop=%41/odd=0/part-0.parquet"]) == 5
    elif options.get("rows_per_file") == 15:
        assert [text.count("\n") for text in files.values()] == ([16] * 3 if rows else [1])


def read_only(array):
    array.flags.writeable = False
    return array


def matrix():
    return np.arange(2 * NUMBERS).reshape(-1, 4)


ARRAYS = {
    "plain": matrix,
    "fortran": lambda: matrix().T,
    "slice": lambda: matrix()[:, :3],
    "read-only": lambda: read_only(matrix()),
    "read-only slice": lambda: read_only(matrix().T[:3]),
    "axes swapped": lambda: matrix().reshape(-1, 8, 4).transpose(1, 0, 2),
    "big-endian": lambda: matrix().astype(">f8"),
    "records": lambda: matrix().view([("a", "i4"), ("b", "S4")]),
    "dates": lambda: matrix().view("M8[s]"),
    "records with dates": lambda: matrix().view([("a", "M8[s]")]),
}


@pytest.mark.parametrize("kind", ARRAYS)
def test_a_large_array_comes_back_as_it_does_from_a_plain_pickle(store, kind):
    array = ARRAYS[kind]()
    wanted = pickle.loads(values.pickles.encode(array))
    path = store(array)[2]
    for found in (values.load(path, "pickle", None), pickle.loads(Path(path).read_bytes())):
        assert (found.dtype, found.strides) == (wanted.dtype, wanted.strides)
        assert found.flags.writeable and found.flags.aligned
        assert np.array_equal(found, wanted)


def test_arrays_are_mapped_wherever_they_are_in_a_value_and_each_reader_writes_to_its_own(store):
    weights, text = np.arange(NUMBERS), np.frombuffer(b"/some/path".ljust(2**20 + 1), np.uint8)
    value = {"text": text, "raw": bytearray(64 << 10), "twice": [weights, weights], "small": np.ones(3)}
    value |= {"frame": pd.DataFrame({"n": weights, 0: weights}), "long": "x" * 2**17}
    packed, artifact, path = store(value)
    assert (packed.has_path("/some/path"), packed.has_path("/other/path")) == (True, False)
    one, other = values.load(path, "pickle", None), values.load(path, "pickle", None)
    assert one["twice"][0] is one["twice"][1] and one["twice"][0].ctypes.data % 64 == 0
    assert type(one["raw"]) is bytearray and (one["raw"], one["long"]) == (value["raw"], value["long"])
    assert one["frame"].equals(value["frame"]) and np.array_equal(one["text"], text)
    one["twice"][0][:] = -1
    assert file_digest(path) == artifact.digest
    os.unlink(path)
    kept = other.pop("twice")[0][5:]
    del other
    gc.collect()
    assert np.array_equal(values.load(store(kept)[2], "pickle", None), weights[5:])


def test_a_large_array_is_copied_neither_to_store_nor_to_load_it(store):
    array = read_only(np.arange(NUMBERS))
    store(array)  # for the imports
    tracemalloc.start()
    total = values.load(store(array)[2], "pickle", None).sum()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == array.sum() and peak < array.nbytes / 10


def overwrite_the_middle(path):
    with open(path, "r+b") as file:
        file.seek(NUMBERS)
        file.write(b"damage")


def test_a_damaged_array_is_not_mapped(store, tmp_path):
    _, artifact, path = store(np.arange(NUMBERS))
    assert artifacts.map_arrays(str(tmp_path), artifact)[0]
    overwrite_the_middle(path)
    with pytest.raises(artifacts.Damaged):
        artifacts.map_arrays(str(tmp_path), artifact)


def test_equal_arrays_are_stored_once_unless_the_first_is_damaged(store, tmp_path):
    stored = [store(np.arange(NUMBERS)) for _ in range(3)]
    assert os.stat(stored[0][2]).st_nlink == 3
    assert all(artifacts.intact(str(tmp_path), artifact) for _, artifact, _ in stored)
    assert 8 * NUMBERS < DiskScan(str(tmp_path)).size < 9 * NUMBERS
    overwrite_the_middle(stored[0][2])
    assert os.stat(store(np.arange(NUMBERS))[2]).st_nlink == 1


@pytest.mark.parametrize(("noise", "compression"), [(True, "UNCOMPRESSED"), (False, "LZ4")])
def test_a_large_frame_is_compressed_only_where_that_saves_space(store, monkeypatch, noise, compression):
    monkeypatch.setattr(parquet, "_WORTH_A_TRIAL", 1 << 20)
    numbers = pl.int_range(600_000)
    frame = pl.select(n=numbers.hash() if noise else numbers)
    path = store(frame)[2]
    assert pq.read_metadata(path).row_group(0).column(0).compression.startswith(compression)
    assert_frame_equal(values.load(path, "parquet", "polars"), frame)


@pytest.mark.parametrize("text", ["twelve bytes", "thirteen more"])
def test_text_is_found_wherever_a_view_column_keeps_it(text):
    table = pa.table({"text": pa.array(["twelve bytes", "thirteen more"], pa.string_view())})
    assert (values.tables.has_text(table, text), values.tables.has_text(table, text + "!")) == (True, False)
