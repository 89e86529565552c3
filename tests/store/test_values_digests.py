"""Equal values have one digest, and different values never share one."""

import collections
import copy
import dataclasses
import datetime as dt
import enum
import os
import re
import subprocess
import sys
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from barca.store.values import ValueFault, canonical, versions


@dataclasses.dataclass
class Point:
    x: object


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


COLUMNS = [
    *([1, 2], [2, 1], [1, None], [None, 1], [1.0, 2.0], [1.0, float("nan")], [1.0, None], [None, None]),
    *(["ab", "c"], ["a", "bc"], ["", None], ["", ""], [True, False], [True, None], [Decimal("1.5"), None]),
    *([[1], [2]], [[1, 2], []], [[1, 2], None], [{"a": 1}, None], [{"a": 1}, {"a": None}]),
]
DIFFERENT = [
    *(1, 1.0, True, "1", b"1", None, "None", 0.0, -0.0, 10**70, 10**5000, "x" * 100, "\ud800", 1j),
    *([1], (1,), {1}, frozenset({1}), {1: 1}, {"1": 1}, ["a,b"], ["a", "b"], [], {}, (), set()),
    *([1] * 99, [1.0] * 99, (1,) * 99, [None] * 99, [float("nan")] * 99, ["\ud800"] * 99),
    *(dict.fromkeys(map(kind, range(99))) for kind in (int, str, float)),
    *(collections.Counter(a=1), collections.OrderedDict(a=1, b=2), collections.OrderedDict(b=2, a=1)),
    *(dt.date(2026, 1, 2), dt.datetime(2026, 1, 2), dt.datetime(2026, 1, 2, tzinfo=ZoneInfo("Asia/Tokyo"))),
    *(Decimal(1), Path("1"), re.compile("1"), Point(1), Point(True), Colour.RED, Colour.BLUE, Point, len),
    *(
        np.int64(1),
        np.array(1),
        np.zeros(2),
        np.zeros((2, 1)),
        np.zeros(2, int),
        np.zeros(0),
        np.array(["a"]),
    ),
    *(make({"a": cells}) for make in (pl.DataFrame, pa.table) for cells in COLUMNS),
    *(pd.DataFrame({"a": ["x", None]}, dtype=kind) for kind in ("string", "object", "category")),
    *(pd.DataFrame({"a": [1]}, index=[i], dtype=kind) for i in (0, 1) for kind in ("int64", "Int64")),
    pd.DataFrame(
        {"a": pd.date_range("2026", periods=1, tz="UTC"), "p": pd.period_range("2026", periods=1, freq="D")}
    ),
    *(pl.Series([cell], dtype=kind) for cell in "ab" for kind in (pl.Categorical, pl.Enum(["a", "b"]))),
    pl.Series([1], dtype=pl.Int128),
]


def test_different_values_differ_and_copies_do_not():
    texts = versions(DIFFERENT)
    assert len(set(texts)) == len(DIFFERENT)
    assert max(map(len, texts)) <= 64
    assert [canonical(copy.deepcopy(value))[0].decode() for value in DIFFERENT] == texts


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=80)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(scalars | st.lists(scalars, max_size=2)))
def test_a_version_depends_on_its_value_alone(values):
    texts = versions(values)
    assert texts == [versions([value])[0] for value in values] == [canonical(v)[0].decode() for v in values]
    assert len(set(texts)) == len(set(map(repr, values)))


@pytest.mark.parametrize("size", [3, 300])
@pytest.mark.parametrize("key", [int, str, float])
@pytest.mark.parametrize(
    "make",
    [dict, lambda items: collections.defaultdict(int, items), lambda items: [Point(dict(items))]],
    ids=["dict", "subclass", "nested"],
)
def test_the_order_of_a_dict_counts(size, key, make):
    items = [(key(i), i) for i in range(size)]
    one, same, other = versions([make(items), make(items), make(items[::-1])])
    assert one == same != other


@pytest.mark.parametrize("cells", COLUMNS, ids=repr)
def test_the_layout_of_a_table_does_not_count(cells):
    table = pa.table({"a": cells})
    pieces = pa.concat_tables([table.slice(0, 1), pa.concat_tables([table, table]).combine_chunks().slice(3)])
    assert canonical(pieces) == canonical(table)
    assert canonical(pl.from_arrow(pieces, rechunk=False).lazy()) == canonical(pl.from_arrow(table))


def test_the_layout_of_an_array_does_not_count():
    array = np.array([[1, np.nan], [3, 4]])
    assert canonical(np.asfortranarray(np.where(np.isnan(array), -array, array))) == canonical(array)
    assert canonical(pd.DataFrame(array)) == canonical(
        pd.DataFrame({0: [1.0, 3], 1: [np.nan, 4]}, index=[0, 1])
    )


def test_classes_from_elsewhere_are_reported():
    assert [canonical([value])[1] for value in (Point(1), Colour.RED, pd.Series([Point(1)]))] == [True] * 3
    assert not canonical([Path("a"), Decimal(1), np.zeros(1), pd.DataFrame({"a": ["x"]}), pd.NA])[1]


def test_cycles_are_compared_and_lambdas_refused():
    loop = [1]
    loop.append(loop)
    assert canonical(loop) == canonical(copy.deepcopy(loop)) != canonical([1, [1]])
    with pytest.raises(ValueFault):
        canonical(lambda: 1)


@pytest.mark.parametrize("seed", ["1", "2"])
def test_the_spelling_is_pinned(seed):
    script = "from barca.store.values import *; print(*versions([{'b': {'x', 'y', 'z'}, 'a': (1, 2.0)}]))"
    output = subprocess.check_output(
        [sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": seed}
    )
    assert output == b"{'b':set('x','y','z'),'a':(1,2.0)}\n"
