"""Values go into DuckDB and come out again unchanged."""

from decimal import Decimal

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from barca.store.sql.documents import tabulate, type_of
from barca.store.sql.rows import fetch_rows
from barca.store.sql.session import distinct, open_session

SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**130), 2**130),
    st.floats(allow_nan=False, allow_infinity=False),
    st.text(max_size=5),
)
VALUES = st.recursive(
    SCALARS, lambda v: st.lists(v, max_size=3) | st.fixed_dictionaries({"a'\"": v}), max_leaves=5
)


@pytest.fixture(scope="module")
def session():
    with open_session() as opened:
        yield opened
    duckdb.set_default_connection(duckdb.connect())  # DuckDB 1.2 keeps a closed one


def as_floats(value):
    """A JSON cell's fractions come back as the digits that were written."""
    if isinstance(value, list):
        return list(map(as_floats, value))
    if isinstance(value, dict):
        return {key: as_floats(item) for key, item in value.items()}
    return float(value) if isinstance(value, Decimal) else value


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(VALUES, min_size=1, max_size=3))
def test_any_column_comes_back_as_it_was(session, cells):
    answer = fetch_rows(session.rows({"c": type_of(cells)}, [cells]), None)
    assert as_floats([cell for (cell,) in answer.rows]) == cells


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("12345678901234567890.123", Decimal("12345678901234567890.123")),
        ("0.1::float", 0.1),
        ("repeat('9', 50)::varint", 10**50 - 1),
        ("['2026-01-02 03:04:05.123456789'::timestamp_ns]", ["2026-01-02T03:04:05.123456789"]),
        ("{t: '03:04:05+02'::timetz}", {"t": "03:04:05+02:00"}),
        ("map {1: date '2026-01-02'}", {"1": "2026-01-02"}),
        ("(1, 'a'::blob)", [1, "61"]),
        ("interval 1 month", "1 month"),
    ],
)
def test_each_type_is_shown_in_full(session, expression, value):
    assert fetch_rows(session.connection.sql(f"select {expression}"), 1).rows == [[value]]


def test_documents_become_rows():
    assert tabulate([{"a": 1}, [], [{"b": 2}, {"a": 3}]]) == (
        {"a": [1, None, 3], "b": [None, 2, None]},
        [1, 0, 2],
    )
    assert tabulate([[1, 2], 3]) == ({"json": [1, 2, 3]}, [2, 1])
    assert distinct(["a", "A", "a_1", ""]) == ["a", "A_2", "a_1", "_1"]
