"""Comparing a column whose type has changed."""

import duckdb
import pytest

from barca.store.sql.compare import compare_rows


@pytest.mark.parametrize("key", [[], ["id"]])
@pytest.mark.parametrize(
    ("before", "after", "differs"),
    [
        ("7::BIGINT", "7::DOUBLE", False),
        ("7::BIGINT", "7.5::DOUBLE", True),
        (f"{2**53}::BIGINT", f"{2**53}::DOUBLE", False),
        (f"{2**53 + 1}::BIGINT", f"{2**53}::DOUBLE", True),
        (f"{2**24 + 1}::INTEGER", f"{2**24}::FLOAT", True),
        ("7::INTEGER", "'7'", False),
    ],
)
def test_numbers_are_equal_only_if_they_are_the_same_number(before, after, differs, key):
    with duckdb.connect() as connection:
        tables = [connection.sql(f"SELECT 1 AS id, {value} AS n") for value in (before, after)]
        counts, _ = compare_rows(connection, *tables, key, 1)
    assert counts.changed + counts.added == differs
