"""Many partitions read as one table, and one table split into partitions."""

import datetime as dt
import os
import resource
import shutil
from decimal import Decimal

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from barca.store.values import ValueFault, combine, jsonable, library_of, pack, split

BIG = 2**53 + 1
every_reader = pytest.mark.parametrize("reader", ["pandas", "polars", "lazy", "arrow", "duckdb"])


@pytest.fixture
def parts(tmp_path):
    def store(*values, serializer=None):
        stored = []
        for value in values:
            packed = pack(value, serializer)
            path = str(tmp_path / f"k=[{len(os.listdir(tmp_path))}]'*")
            packed.write(path)
            stored.append((path, packed.format))
        return stored

    return store


@every_reader
@pytest.mark.parametrize("other", [pl.DataFrame({"n": [3]}), {"n": 3}], ids=["scanned", "streamed"])
def test_keys_become_columns_of_their_type(parts, reader, other):
    keys = {
        "s": ["it's, é", ""],
        "i": [BIG, -1],
        "x": [0.1, 1e300],
        "b": [True, False],
        "day": [dt.date(2026, 1, 2), dt.date(2026, 1, 1)],
        "at": [dt.datetime(2026, 1, 2, 3, 4, 5, 6), dt.datetime(2026, 1, 1)],
    }
    table = combine(parts(pl.DataFrame({"n": [1, 2]}), other), {**keys, "n": [8, 9]}, reader)
    expected = [{"n": n, **{name: keys[name][i] for name in keys}} for n, i in [(1, 0), (2, 0), (3, 1)]]
    assert repr(jsonable(table)) == repr(jsonable(expected))


@pytest.mark.parametrize("names", [["file_index"], ["filename"], ["File_Index", "filename"]])
def test_a_column_named_like_one_of_duckdbs_own_keeps_its_values(parts, names):
    stored = parts(*(pl.DataFrame(dict.fromkeys(names, [n])) for n in (1, 0)))
    rows = combine(stored, {"k": ["a. ", "b"]}, "duckdb").fetchall()
    assert rows == [(*[1] * len(names), "a. "), (*[0] * len(names), "b")]


@every_reader
def test_parts_are_united_by_name(parts, reader):
    stored = parts(
        pl.DataFrame({"n": [None], "k": ["own"]}),
        pd.DataFrame({"n": [BIG]}, index=[7]),
        pd.DataFrame({"n": pd.Series([], dtype="str")}),
        pd.DataFrame(),
        [],
        [{"m": 2**70}, {"n": 1, "m": 1}],
    ) + parts(pa.table({"n": [2], "m": [3]}), serializer="csv")
    assert jsonable(combine(stored, {"k": list("abcdefg")}, reader)) == [
        {"n": None, "k": "own", "m": None},
        {"n": BIG, "k": "b", "m": None},
        {"n": None, "k": "f", "m": 2**70},
        {"n": 1, "k": "f", "m": 1},
        {"n": 2, "k": "g", "m": 3},
    ]


@every_reader
def test_no_parts_make_an_empty_table(reader):
    table = combine([], {"k": []}, reader)
    if reader == "pandas":  # An empty column of pandas 2 cannot say that it is text.
        table = table.astype("string")
    assert pack(table, None).shape() == {
        "type": "table",
        "rows": 0,
        "columns": [{"name": "k", "type": "string"}],
    }


@pytest.mark.parametrize(
    "values",
    [
        [1, 2],
        [{"n": 1}, {"n": "x"}],
        [{"n": BIG}, {"n": 0.5}],
        [pa.table({"n": [Decimal("0.1")]}), {"n": 0.5}],
        [{1}, {2}],
    ],
)
def test_what_is_not_one_table_points_to_list_and_dict(parts, values):
    with pytest.raises(ValueFault, match="`list` or `dict`"):
        combine(parts(*values), {"k": [1, 2]}, "arrow")


@pytest.mark.parametrize("reader", ["lazy", "duckdb"])
@pytest.mark.parametrize("extra", [{}, {"m": [1]}], ids=["scanned", "streamed"])
def test_lazy_tables_read_rows_when_queried(parts, reader, extra):
    stored = parts(pl.DataFrame({"n": [1], **extra}), pl.DataFrame({"n": [2]}))
    table = combine(stored, {"k": ["a", "b"]}, reader)
    pack(pl.DataFrame({"n": [3]}), None).write(stored[1][0])
    if reader == "duckdb" and extra and duckdb.__version__.startswith("1."):
        pytest.skip("DuckDB 1 cannot scan a stream twice, so it is given the rows at once")
    if reader == "lazy":
        assert table.filter(pl.col("k") == "b").select("n").collect().rows() == [(3,)]
        assert table.head(1).select("k").collect().rows() == [("a",)]
    else:
        assert table.filter("k = 'b'").select("n").fetchall() == [(3,)]
        assert table.limit(1).select("k").fetchall() == [("a",)]


@pytest.mark.parametrize("reader", ["lazy", "duckdb", "arrow"])
def test_more_parts_than_open_files(parts, tmp_path, reader):
    [(path, format)] = parts(pl.DataFrame({"n": [1]}))
    stored = [(shutil.copy(path, str(tmp_path / f"{i}.parquet")), format) for i in range(400)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        rows = jsonable(combine(stored, {"k": list(range(400))}, reader))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert rows == [{"n": 1, "k": k} for k in range(400)]


@pytest.mark.parametrize(
    ("make", "library"),
    [
        (pd.DataFrame, "pandas"),
        (lambda columns: pd.DataFrame(columns).set_index("k"), "pandas"),
        (pl.DataFrame, "polars"),
        (pl.LazyFrame, "polars"),
        (pa.table, "pyarrow"),
        (lambda columns: duckdb.from_arrow(pa.table(columns)), "pyarrow"),
    ],
)
def test_a_batch_is_split_in_key_order(make, library):
    table = make({"k": [1, 2, 1], "r": [7, 7, 7], "n": [10, 20, 30]})
    pieces = split(table, ["k", "r"], [(2, 7), ("3", 7), ("1", 7)])
    assert [[row["n"] for row in jsonable(piece)] for piece in pieces] == [[20], [], [10, 30]]
    assert {library_of(piece) for piece in pieces} == {library}
    assert pack(pieces[1], None).shape()["columns"] == pack(pieces[0], None).shape()["columns"]
    with pytest.raises(ValueFault, match="k=2"):
        split(table, ["k"], [(1,)])
    with pytest.raises(ValueFault, match="no column `day`"):
        split(table, ["day"], [(1,)])


def test_a_pandas_part_does_not_depend_on_its_batch():
    [_, together] = split(pd.DataFrame({"k": [1, 2]}), ["k"], [(1,), (2,)])
    pd.testing.assert_frame_equal(together, pd.DataFrame({"k": [2]}))


@pytest.mark.parametrize(
    ("key", "cell", "other"),
    [
        ("2026-01-30", pd.Timestamp("2026-01-30"), pd.Timestamp("2026-01-30 08:00")),
        (dt.date(2026, 1, 30), pd.Timestamp("2026-01-30"), pd.NaT),
        ("2026-01", dt.date(2026, 1, 1), dt.date(2026, 1, 2)),
        ("2026-01-30T09:00", pd.Timestamp("2026-01-30 09:00Z"), pd.Timestamp("2026-01-30 09:00+01:00")),
        (7, 7.0, 7.5),
        (7, Decimal("7.00"), pd.NA),
    ],
)
def test_a_key_is_recognised_in_the_type_that_a_library_gave_it(key, cell, other):
    [part] = split(pd.DataFrame({"k": [cell, cell]}), ["k"], [(key,)])
    assert len(part) == 2
    with pytest.raises(ValueFault, match="not a key of this batch"):
        split(pd.DataFrame({"k": [other]}), ["k"], [(key,)])


@pytest.mark.parametrize("serializer", [None, "pickle"])
@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2026", periods=4, unit="s", tz="Asia/Tokyo"),
        pd.period_range("2026-01", periods=4, freq="M"),
        pd.interval_range(0, 4),
        pd.Index(list("abca")),
        pd.Index([7, 3, 0, 1]),
        pd.RangeIndex(2020, 2024),
        pd.MultiIndex.from_product([pd.period_range("2026", periods=2, freq="Y"), ["x", "y"]]),
    ],
    ids=lambda index: f"{type(index).__name__}-{index.dtype}",
)
def test_a_pandas_reader_keeps_an_unnamed_index(parts, index, serializer):
    whole = pd.DataFrame({"n": range(4)}, index)
    stored = parts(whole.iloc[:2], pd.DataFrame({"n": []}), whole.iloc[2:], serializer=serializer)
    found = combine(stored, {"k": ["a", "b", "c"]}, "pandas")
    pd.testing.assert_frame_equal(found, whole.assign(k=list("aacc")), check_freq=False)


@pytest.mark.parametrize("serializer", [None, "pickle"])
def test_row_numbers_run_on_and_a_named_level_is_a_column(parts, serializer):
    numbered = pd.DataFrame({"n": [1, 2]})
    stored = parts(numbered, numbered.set_axis([0, 1]), numbered.set_index("n"), serializer=serializer)
    assert combine(stored, {}, "pandas").index.identical(pd.RangeIndex(6))
    mixed = numbered.set_axis(pd.MultiIndex.from_arrays([["x", "y"], [5, 9]], names=["shop", None]))
    found = combine(parts(mixed, serializer=serializer), {}, "pandas")
    assert found.to_dict("index") == {5: {"shop": "x", "n": 1}, 9: {"shop": "y", "n": 2}}
