"""A pandas frame with any kind of index and column comes back exactly, also in a process that made none."""

import datetime as dt
import pickle
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
from hypothesis import example, given, settings
from hypothesis import strategies as st

from barca.store.values import canonical, jsonable, pack, sample

DAYS = pd.date_range("2026-01-01", periods=3)
MONTHS = pd.period_range("2026-01", periods=3, freq="M")
KINDS = [
    pd.RangeIndex(3),
    pd.RangeIndex(9, 0, -3),
    *(pd.Index([3, 1, 1], kind) for kind in ("int8", "uint64", "int64", "float32", "complex128", "object")),
    *(pd.Index([1, None, 0], kind) for kind in ("Int16", "Float64", "boolean", "float64", "int64[pyarrow]")),
    *(pd.Index(["b", None, "a"], kind) for kind in ("str", "string", "object", "category")),
    pd.Index([True, False, True]),
    *(DAYS.as_unit(unit) for unit in ("s", "ms", "ns")),
    *(DAYS.tz_localize(zone) for zone in ("UTC", "Europe/Paris", dt.timezone(dt.timedelta(hours=5.5)))),
    pd.bdate_range("2026-01-01", periods=3, freq="C", holidays=["2026-01-09"]),
    *(pd.timedelta_range("1D", periods=3, unit=unit) for unit in ("s", "ns")),
    *(pd.period_range("2026-01", periods=3, freq=freq) for freq in ("M", "Q-NOV", "W-TUE", "2h")),
    MONTHS.insert(1, pd.NaT)[:3],
    *(pd.interval_range(0, 3, closed=closed) for closed in ("left", "both")),
    *(
        pd.IntervalIndex.from_arrays(ends, ends)
        for ends in (DAYS, DAYS.as_unit("s"), DAYS.tz_localize("UTC"))
    ),
    pd.IntervalIndex.from_tuples([(0.5, 1), None, (1, 2)]),
    *(pd.CategoricalIndex(cells) for cells in (MONTHS, DAYS, [2, 1, 2], pd.cut([1, 5, 9], 2))),
    pd.CategoricalIndex(["b", "a", "b"], ["z", "b", "a"], ordered=True),
    pd.Index(DAYS.date),
    pd.Index(DAYS.time),
    pd.Index([Decimal("1.50"), None, Decimal("2.25")]),
    pd.Index([b"a", b"", None]),
    pd.Index([(1, "a"), (2, "b"), 3], tupleize_cols=False),
    pd.Index(list(MONTHS), object),
    pd.Index(DAYS.date, pd.ArrowDtype(pa.date32())),
]
ONLY_COLUMNS = [
    pd.arrays.SparseArray([0, 1, 0]),
    np.array([1, 2, 3], "float16"),
    pd.array([[1], [], None], pd.ArrowDtype(pa.list_(pa.int8()))),
    pd.array([{"a": 1, "b": 2}, {"b": 1, "a": 2}, None], object),
]
READER = """
import os, pickle, sys
import pandas, pyarrow.parquet
from barca.store.values import load
for line in sys.stdin:
    path, format = line.split()
    if not os.fork():
        try:
            with open(path + ".back", "wb") as file:
                pickle.dump(load(path, format, None), file)
        finally:
            os._exit(0)
    print(os.wait(), flush=True)
"""
"""Reads each file in a new fork, since reading one can register types that change how the next is read."""


@st.composite
def indexes(draw):
    levels = draw(st.lists(st.sampled_from(KINDS), min_size=1, max_size=2))
    names = [draw(st.sampled_from([None, f"level {i}"])) for i in range(len(levels))]
    return levels[0].rename(names[0]) if len(levels) == 1 else pd.MultiIndex.from_arrays(levels, names=names)


@st.composite
def frames(draw):
    cells = st.sampled_from([*(kind.array for kind in KINDS), *ONLY_COLUMNS])
    frame = pd.DataFrame({"a": draw(cells), "b": [1, 2, 3], "c": 0.5}).set_axis(draw(indexes()))
    frame.columns = draw(st.just(frame.columns) | indexes())
    return frame.iloc[: draw(st.sampled_from([3, 3, 3, 1, 0]))]


def flat(frame):
    """A MultiIndex keeps values that no row has any more, and they are not stored."""

    def rebuilt(index):
        levels = [index.get_level_values(level) for level in range(index.nlevels)]
        return pd.MultiIndex.from_arrays(levels) if index.nlevels > 1 else index

    return frame.set_axis(rebuilt(frame.index)).set_axis(rebuilt(frame.columns), axis=1)


def test_every_kind_of_index_and_column_comes_back_exactly(tmp_path):
    path, command = str(tmp_path / "frame"), [sys.executable, "-W", "ignore", "-c", READER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as reader:

        @settings(derandomize=True, database=None, deadline=None, max_examples=60)
        @given(frames())
        def check(frame):
            packed = pack(frame, None)
            packed.write(path)
            print(path, packed.format, file=reader.stdin, flush=True)
            reader.stdout.readline()
            back = pickle.loads((tmp_path / "frame.back").read_bytes())
            assert list(map(type, back.axes)) == list(map(type, frame.axes))
            pd.testing.assert_frame_equal(flat(back), flat(frame), check_exact=True)
            assert repr((list(back.index), back.to_numpy())) == repr((list(frame.index), frame.to_numpy()))

        for kind in KINDS:
            check = example(pd.DataFrame({"n": [1, 2, 3]}, kind))(check)
            check = example(pd.DataFrame({"n": kind.array}))(check)
        check()


def test_unstack_gives_the_same_columns_after_storage():
    stacked = pd.DataFrame({"z": [1, 2], "a": [3, 4], "m": [5, 6]}).stack().to_frame("v")
    for frame in (stacked, stacked.iloc[:2], stacked.iloc[::-1]):
        packed = pack(frame, None)
        assert packed.format == "parquet"
        pd.testing.assert_frame_equal(packed.unpack(None).unstack(), frame.unstack())
    assert canonical(stacked) != canonical(flat(stacked))


def test_a_period_is_text_in_a_sample_in_json_and_in_csv(tmp_path):
    frame = pd.DataFrame({"month": pd.PeriodIndex(["2026-01", None], freq="M"), "n": 1})
    pack(frame, None).write(path := str(tmp_path / "frame"))
    rows = [{"month": "2026-01", "n": 1}, {"month": None, "n": 1}]
    assert sample(path, "parquet", 2) == jsonable(frame) == rows
    assert pack(frame, "csv").data == b"month,n\n2026-01,1\n,1\n"
