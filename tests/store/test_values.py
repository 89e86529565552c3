"""A value is stored in the most open format that is exact, and is the same however it arrives."""

import collections
import dataclasses
import datetime as dt
import json
import pickle
import subprocess
import sys
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from barca.store.values import EXTENSIONS, ValueFault, jsonable, library_of, load, pack, sample

READERS = ["pandas", "polars", "lazy", "arrow", "duckdb"]
BIG = 2**53 + 1
NOON = dt.datetime(2026, 1, 2, 12, 0, 0, 5)
WRITES_VIEWS = int(pa.__version__.split(".")[0]) >= 21
quick = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def shipped(packed):
    """Through an object store: out-of-band buffers that come back read-only."""
    buffers = []
    head = pickle.dumps(packed, 5, buffer_callback=buffers.append)
    return pickle.loads(head, buffers=[bytes(buffer) for buffer in buffers])


def assert_same(one, other):
    assert type(one) is type(other)
    if isinstance(one, pd.DataFrame):
        pd.testing.assert_frame_equal(one, other, check_exact=True, check_index_type=True)
        assert repr((one.attrs, one.to_numpy().tolist())) == repr((other.attrs, other.to_numpy().tolist()))
    elif isinstance(one, pl.DataFrame | pl.LazyFrame):
        one, other = one.lazy().collect(), other.lazy().collect()
        assert one.columns == other.columns
        # The comparison of polars 1 takes some names for patterns.
        one.columns = other.columns = [str(position) for position in range(one.width)]
        assert_frame_equal(one, other, check_exact=True)
    elif isinstance(one, pa.Table):
        assert (one.schema, one.schema.metadata or None) == (other.schema, other.schema.metadata or None)
        assert repr(one.to_pylist()) == repr(other.to_pylist())
    else:
        assert (one.columns, one.types) == (other.columns, other.types)
        assert repr(one.to_arrow_table().to_pylist()) == repr(other.to_arrow_table().to_pylist())


@pytest.fixture
def stored(tmp_path):
    def store(value, serializer=None):
        packed = pack(value, serializer)
        folder = tmp_path / "k=[1]*'?"
        folder.mkdir(exist_ok=True)
        path = str(folder / f"{len(list(folder.iterdir()))}{EXTENSIONS[packed.format]}")
        packed.write(path)
        return packed, path

    return store


def check_table(stored, table, reader, format):
    packed, path = stored(table)
    assert packed.format == format
    assert_same(load(path, format, reader), table)
    assert_same(shipped(packed).unpack(reader), table)
    if format == "parquet":
        assert shipped(packed).shape() == packed.shape()
        assert len(json.loads(json.dumps(sample(path, format, 1)))) == min(1, len(table))
        for other in READERS:
            loaded = load(path, format, other)
            if packed.portable:
                assert_same(packed.unpack(other), loaded)
                assert_same(shipped(packed).unpack(other), loaded)


scalars = (
    st.none() | st.booleans() | st.integers() | st.text() | st.floats(allow_nan=False, allow_infinity=False)
)
documents = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=10
)


@quick
@given(documents)
def test_json_values_come_back_exactly(value):
    packed = pack(json.loads(json.dumps(value)), None)
    assert packed.format == "json"
    assert repr(shipped(packed).unpack(None)) == repr(json.loads(packed.data)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        [float("nan"), 2**70, -0.0],
        {"a": float("inf")},
        {101: 9.5, "101": 1},
        [(1, 2)],
        {"a": [{"b": {1}}]},
        collections.Counter("aab"),
        [np.float64(1)],
        "\ud800",
        json.loads("[" * 150 + "]" * 150),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_what_json_would_alter_is_pickled_or_refused(value):
    packed = pack(value, None)
    assert (packed.format, repr(packed.unpack(None))) == ("pickle", repr(value))
    with pytest.raises(ValueFault, match="JSON would alter"):
        pack(value, "json")


@pytest.mark.parametrize("digits", [20, 400, 4299, 4300, 5000])
def test_integers_of_any_length_survive(digits):
    assert pack([-(10**digits)], None).unpack(None) == [-(10**digits)]


def test_sharing_and_cycles_survive():
    inner = []
    one, other = pack([inner, inner], None).unpack(None)
    assert one is other
    inner.append(inner)
    back = pack(inner, None).unpack(None)
    assert back[0] is back


def test_what_cannot_be_pickled_is_a_fault():
    with pytest.raises(ValueFault, match="top level"):
        pack(lambda: 1, None)


def frame(cells, dtype=None, **options):
    return pd.DataFrame({"a": pd.Series(cells, dtype=dtype).array}, **options).astype(dtype or {})


def with_attrs(**attrs):
    table = frame([1])
    table.attrs = attrs
    return table


PANDAS = {
    "parquet": [
        *(frame([1, 0], kind) for kind in ("int8", "uint64", "float16", "float32", "bool")),
        *(frame([1, None], kind) for kind in ("Int64", "Float64", "boolean", "float64", "int64[pyarrow]")),
        *(frame(["x", None], kind) for kind in ("str", "string", "category")),
        *(frame(["2026-01-02", None], f"datetime64[{unit}]") for unit in ("s", "ms", "ns", "us, Asia/Tokyo")),
        *(
            pd.DataFrame({"a": [cell, None]}, dtype=object)
            for cell in ("x", BIG, b"x", [1, None], {"x": BIG})
        ),
        *(pd.DataFrame({"a": [np.nan, cell]}, dtype=object) for cell in ("x", True, dt.date(2026, 1, 2))),
        frame([dt.date(2026, 1, 2)]),
        frame([Decimal("1.50")]),
        frame([dt.timedelta(1)]),
        frame([], "int64"),
        frame([1, 2], index=pd.Index(["x", "y"], name="k")),
        frame([1, 2], index=pd.RangeIndex(1, 3, name="id")),
        frame([1, 2], index=pd.Index([7, 9], name="a")),
        frame([1, 2, 3], index=[5, 3, 3]),
        frame([1, 2, 3]).iloc[1:],
        frame([1, 2], index=pd.date_range("2026", periods=2, name="day")),
        frame([1, 2], index=pd.MultiIndex.from_tuples([("x", 1), ("y", 2)], names=["k", None])),
        pd.DataFrame({2024: [1], 2025: [2]}),
        pd.DataFrame({"a": [1], "A": [2]}),
        with_attrs(unit="kg"),
    ],
    "pickle": [
        frame([{"x": 1}, {"y": 2}]),
        frame([1234, "N/A"]),
        pd.DataFrame({"a": ["x", np.nan, None]}, dtype=object),
        frame([2**70]),
        frame([(1, 2)]),
        frame([1j]),
        frame([Decimal("1.5"), Decimal("1.25")]),
        frame([1, 2], "category"),
        pd.DataFrame({"a": [1], 2024: [3]}),
        pd.DataFrame([[1, 2]], columns=["a", "a"]),
        pd.DataFrame(),
        with_attrs(size=(1, 2)),
    ],
}
POLARS = {
    "parquet": [
        *(pl.Series([1, None], dtype=kind) for kind in (pl.Int8, pl.UInt64, pl.Float32)),
        pl.Series([1, None], dtype=getattr(pl, "Float16", pl.Float64)),
        *(pl.Series(["b", None], dtype=kind) for kind in (pl.String, pl.Categorical, pl.Enum(["a", "b"]))),
        *(
            pl.Series([NOON, None], dtype=pl.Datetime(u, z))
            for u in ("ms", "us", "ns")
            for z in (None, "UTC")
        ),
        *(
            pl.Series([cell, None])
            for cell in (
                True,
                float("nan"),
                b"x",
                None,
                NOON.date(),
                NOON.time(),
                dt.timedelta(1),
            )
        ),
        pl.Series([Decimal("1.5"), None], dtype=pl.Decimal(38, 1)),
        *(pl.Series([cell, None]) for cell in ([BIG, None], ["x" * 20], {"x": BIG, "y": ["z"]}, [])),
        pl.Series([[1, 2]], dtype=pl.Array(pl.Int8, 2)),
        pl.Series([], dtype=pl.String),
    ],
    "pickle": [pl.Series([2**100], dtype=pl.Int128), pl.Series([{}])],
}
ARROW = {
    "parquet": [
        *(pa.array(["x", None], kind) for kind in (pa.string(), pa.large_string())),
        *(pa.array([cell, None]) for cell in (BIG, float("nan"), None, Decimal("1.50"), [1.5], {"x": "y"})),
        pa.array([NOON], pa.timestamp("us", "Europe/Paris")),
        pa.array(["x", "y", "x"]).dictionary_encode(),
        pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())),
    ],
    "pickle": [
        pa.array([1], pa.timestamp("s")),
        pa.array([Decimal(10**50)]),
        pa.array([1]).dictionary_encode(),
    ],
}


def cases(tables):
    return [pytest.param(t, f, id=f"{f}{i}") for f, group in tables.items() for i, t in enumerate(group)]


@pytest.mark.parametrize(("table", "format"), cases(PANDAS))
def test_pandas_frames_come_back_exactly(stored, table, format):
    check_table(stored, table, None, format)


@pytest.mark.parametrize(("column", "format"), cases(POLARS))
def test_polars_frames_come_back_exactly(stored, column, format):
    check_table(stored, column.to_frame("a"), "polars", format)


@pytest.mark.parametrize(("column", "format"), cases(ARROW))
def test_arrow_tables_come_back_exactly(stored, column, format):
    check_table(stored, pa.table({"a": column}, metadata={"by": "us"}), "arrow", format)


def test_a_view_of_text_comes_back_exactly(stored):
    table = pa.table({"a": pa.array(["x", None], pa.string_view())})
    check_table(stored, table, "arrow", "parquet" if WRITES_VIEWS else "pickle")


@pytest.mark.parametrize("name", ["", "*", "^a.*$", 'a"b', "a.b", "__index_level_0__"])
def test_any_text_is_a_column_name(stored, name):
    check_table(stored, pl.DataFrame({name: [1], "z": [[1]]}), "polars", "parquet")


@settings(quick, max_examples=40)
@given(st.lists(st.none() | scalars | st.dates() | st.lists(st.integers(0, 9), max_size=2), max_size=3))
def test_object_cells_come_back_exactly(cells):
    table = pd.DataFrame({"a": pd.Series(cells, dtype=object)})
    assert_same(shipped(pack(table, None)).unpack(None), table)


@pytest.mark.parametrize(
    "cell",
    ["1.50", "[1, NULL]", "{'a': 'b'}", "interval 1 month", "map {1: 2}", "[{'m': map {1: 2}}]", "NULL"],
)
def test_relations_come_back_with_their_values(stored, cell):
    relation = duckdb.sql(f"select {cell} as a")
    packed, path = stored(relation)
    assert load(path, packed.format, "duckdb").fetchall() == relation.fetchall()


@pytest.mark.parametrize("cell", [f"{2**127 - 1}::hugeint", "['1:00:00+02'::timetz]"])
def test_a_relation_that_arrow_would_garble_is_refused(cell):
    with pytest.raises(ValueFault, match="VARCHAR"):
        pack(duckdb.sql(f"select {cell} as a"), None)


def test_no_reader_loses_a_digit(stored):
    _, ids = stored(pl.LazyFrame({"n": [BIG, None], "s": [{"n": BIG}, {"n": None}]}))
    _, total = stored(duckdb.sql(f"select sum(n) as n, 7::uhugeint as u from (values ({BIG}), ({BIG})) t(n)"))
    assert jsonable(load(ids, "parquet", None)) == [
        {"n": BIG, "s": {"n": BIG}},
        {"n": None, "s": {"n": None}},
    ]
    for reader in READERS:
        assert jsonable(load(total, "parquet", reader)) == [{"n": 2 * BIG, "u": 7}]


def test_duckdb_filters_memory_as_it_filters_the_file(stored):
    packed, path = stored(pl.DataFrame({"x": [float("nan"), 0.0, 2.0]}))
    for relation in (packed.unpack("duckdb"), load(path, "parquet", "duckdb")):
        assert len(relation.filter("x > 1").fetchall()) == 2
        assert duckdb.sql("select count(*) from relation a, relation b").fetchall() == [(9,)]


@pytest.mark.parametrize("reader", READERS[1:])
def test_only_a_named_index_is_a_column(stored, reader):
    _, named = stored(pd.DataFrame({"id": [1, 2], "v": [4, 5]}).set_index("id"))
    _, unnamed = stored(frame([1, 2, 3], index=[9, 2, 4]))
    assert jsonable(load(named, "parquet", reader))[0] == {"id": 1, "v": 4}
    assert jsonable(load(unnamed, "parquet", reader))[0] == {"a": 1}


def test_a_pickled_table_is_converted_only_without_loss(capsys):
    packed = pack(pd.DataFrame({"a": pd.Categorical([1, 2]), 2024: [3, 4]}), "parquet")
    assert (packed.format, capsys.readouterr().err.count("\n")) == ("pickle", 1)
    assert packed.unpack("polars").to_dict(as_series=False) == {"a": [1, 2], "2024": [3, 4]}
    for cells in ([1234, "N/A"], [{"x": 1}, {"y": 2}]):
        with pytest.raises(ValueFault, match="pandas"):
            pack(frame(cells), None).unpack("polars")


def test_a_type_polars_lacks_is_a_fault(stored):
    packed, path = stored(frame(pd.to_datetime(["2026-01-02T00:00+05:30"])))
    with pytest.raises(ValueFault, match="polars"):
        packed.unpack("polars")
    with pytest.raises(ValueFault, match="polars"):
        load(path, packed.format, "polars")


def test_a_decimal_of_no_given_precision_is_the_same_from_memory_and_from_its_file(stored):
    packed, path = stored(pl.DataFrame({"a": [Decimal("1.5"), None]}))
    loaded = load(path, "parquet", "polars")
    assert loaded.rows() == [(Decimal("1.5"),), (None,)]
    assert not packed.portable or packed.unpack("polars").schema == loaded.schema


def test_inputs_are_writable_and_private():
    table = pd.DataFrame(
        {"n": [1, 2], "c": pd.Categorical(["x", "y"]), "t": pd.date_range("2026", periods=2, tz="UTC")}
    )
    original, packed = table.copy(), pack(table, None)
    for mine in (table, packed.unpack(None), shipped(packed).unpack(None)):
        mine.iloc[0] = mine.iloc[1]
    assert_same(packed.unpack(None), original)

    packed = shipped(pack(pl.DataFrame({"n": [1]}), None))
    packed.unpack("polars")[0, "n"] = 5
    assert packed.unpack("polars").item() == 1

    array = shipped(pack(np.frombuffer(bytes(8)), None)).unpack(None)
    array += 1
    assert array.tolist() == [1]


@pytest.mark.parametrize("make", [lambda t: t, pl.DataFrame.to_arrow])
def test_a_table_travels_out_of_band_and_a_slice_alone(make):
    n = pl.int_range(50_000, eager=True)
    text = n.cast(pl.String).str.zfill(30)
    table = make(pl.DataFrame({"n": n, "s": text}).with_columns(l=pl.concat_list("s")))
    assert len(pickle.dumps(pack(table, None), 5, buffer_callback=[].append)) < 5000
    for piece, serializer in [(table.slice(7, 10), None), (table.slice(7, 10).select(["n", "s"]), "pickle")]:
        packed = pack(piece, serializer)
        assert len(pickle.dumps(packed, 5)) < 5000
        assert jsonable(shipped(packed).unpack("arrow")) == jsonable(piece)


def test_chunking_does_not_change_the_file(stored):
    whole = pl.DataFrame({"n": range(1000)})
    pieces = pl.concat([whole[:300], whole[300:]], rechunk=False)
    with open(stored(whole)[1], "rb") as one, open(stored(pieces)[1], "rb") as other:
        assert one.read() == other.read()


def test_csv_keeps_every_digit(stored):
    table = pl.DataFrame(
        {
            "zip": ["007", "1"],
            "s": ["", None],
            "q": ['a,"b"\n', "é"],
            "n": [BIG, None],
            "x": [1.0, 1e-9],
            "d": pl.Series([Decimal("12345678901234567890.10"), None], dtype=pl.Decimal(38, 2)),
            "b": [True, None],
            "day": [NOON.date(), None],
            "at": [NOON, None],
            "utc": [NOON.replace(tzinfo=dt.UTC), None],
        }
    )
    for value in (table, table.select("n")):
        packed, path = stored(value, "csv")
        assert_same(load(path, "csv", "polars"), value)
    for reader in READERS:
        assert_same(packed.unpack(reader), load(path, "csv", reader))
    for value in ([1], pl.DataFrame({"a": [[1]]})):
        with pytest.raises(ValueFault, match="CSV"):
            pack(value, "csv")


def test_shapes():
    columns = [{"name": "n", "type": "int64"}, {"name": "s", "type": "string"}]
    for make in (pd.DataFrame, pl.DataFrame, pa.table):
        shape = pack(make({"n": [1], "s": ["x"]}), None).shape()
        assert shape == {"type": "table", "rows": 1, "columns": columns}
    assert pack([{"a": None}, {"a": "x"}], None).shape()["columns"] == [{"name": "a", "type": "str | null"}]
    wide = pack({str(i): i for i in range(1000)}, None).shape()
    assert (len(wide["keys"]), wide["key_count"]) == (100, 1000)
    assert [pack(v, None).shape()["type"] for v in (1, None, NOON)] == ["int", "null", "datetime.datetime"]


def test_samples(stored):
    assert sample(stored(frame([1, 2, 3], index=[4, 9, 5]))[1], "parquet", 2) == [{"a": 1}, {"a": 2}]
    assert sample(stored(frame([1, 2]), "csv")[1], "csv", 1) == [{"a": 1}]
    assert [sample(stored(v)[1], "json", 1) for v in ([1, 2], {"a": 1, "b": 2}, "xy")] == [
        [1],
        {"a": 1},
        "xy",
    ]
    with pytest.raises(ValueFault):
        sample(stored({1})[1], "pickle", 1)


def test_anything_can_be_printed():
    point = dataclasses.make_dataclass("Point", ["x"])
    loop = []
    loop.append(loop)
    value = [
        NOON.date(),
        Decimal("0.10"),
        {10, 9},
        np.arange(2),
        point(np.float64("nan")),
        {1: 2, "1": 3},
        loop,
        1j,
    ]
    assert json.dumps(jsonable(value)) == (
        '["2026-01-02", "0.10", [9, 10], [0, 1], {"x": null}, {"1 (int)": 2, "1": 3}, ["..."], "1j"]'
    )


def test_what_is_printed_is_strict_json_and_keeps_its_labels():
    order = pydantic.create_model("Order", id=int, day=dt.date)(id=1, day=NOON.date())
    assert jsonable(order) == {"id": 1, "day": "2026-01-02"}
    assert jsonable(pl.DataFrame({"x": [np.inf, -np.inf, np.nan]})) == [
        {"x": "Infinity"},
        {"x": "-Infinity"},
        {"x": None},
    ]
    assert jsonable(pd.Series([5, 7, 5], name="n").value_counts()) == {"5": 2, "7": 1}
    assert jsonable(pd.Series([5, 7])) == [5, 7]
    assert jsonable(10**5000) == "1" + "0" * 5000
    assert pack({1}, None).shape() == {"type": "set"}


def test_library_of():
    values = [frame([1]), pl.LazyFrame(), pa.table({}), duckdb.sql("select 1"), pd.Series([1])]
    assert list(map(library_of, values)) == ["pandas", "polars", "pyarrow", "duckdb", None]


def test_a_project_imports_only_the_libraries_it_uses(tmp_path):
    script = """if True:
        import pickle, sys
        from barca.store.values import *
        def loaded(): return {"pandas", "polars", "pyarrow", "duckdb", "numpy"} & set(sys.modules)
        pack({1}, None), canonical({1}), jsonable({1})
        assert not loaded()
        warm(["polars", "requests"], ".")
        assert loaded() == {"polars"}
        import polars as pl
        table = pl.DataFrame({"k": ["a" * 20, None] * 500, "l": [[1]] * 1000})
        pickle.loads(pickle.dumps(pack(table.head(5), None), 5)).write("a.parquet")
        canonical(table), split(table.head(1), ["k"], [("a" * 20,)]), sample("a.parquet", "parquet", 1)
        combine([("a.parquet", "parquet")], {"day": [1]}, "polars")
        assert "pandas" not in loaded()
        warm(["pandas", "pyarrow", "duckdb"], ".")
        assert sys.modules["duckdb"].sql("show tables").fetchall() == []
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_views_and_decimals_are_shared_from_memory_and_stored_exactly(tmp_path):
    texts = [None, "", "short", "longer than a view's twelve bytes"]
    columns = {"text": pa.array(texts, pa.string_view()), "data": pa.array(texts, pa.binary_view())}
    columns = columns if WRITES_VIEWS else {}
    for digits, scale in ((1, 0), (9, 9), (10, 0), (18, 3), (19, 3), (38, 10)):
        most = f"{'9' * digits}e-{scale}"
        extremes = [Decimal(0), Decimal(most), Decimal(f"-{most}"), None]
        columns[f"d{digits}"] = pa.array(extremes, pa.decimal128(digits, scale))
    table, path = pa.table(columns).slice(1), str(tmp_path / "t.parquet")
    packed = pack(table, None)
    packed.write(path)
    assert packed.portable and load(path, "parquet", "arrow").equals(table)
    assert load(path, "parquet", "polars").rows() == packed.unpack("polars").rows()
    assert load(path, "parquet", "duckdb").fetchall() == packed.unpack("duckdb").fetchall()
    assert load(path, "parquet", "pandas").equals(packed.unpack("pandas"))
