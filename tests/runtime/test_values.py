"""A value is the same fresh and cached, in the library that its annotation names."""

import pytest

VALUES = {
    "[2**70, -0.0, 'é', {'a': None}]": "json",
    "[float('nan')]": "pickle",
    "{101: 9.5, '101': 1}": "pickle",
    "[(1, 2), {1}, datetime.date(2026, 1, 2)]": "pickle",
    "collections.Counter('aab')": "pickle",
    "Point(1, 2)": "pickle",
    "pd.DataFrame({'a': [1, 2]}, index=pd.Index(['x', 'y'], name='k'))": "parquet",
    "pd.DataFrame({'a': [1234, 'N/A']})": "pickle",
    "pd.DataFrame({'a': pd.Categorical([1, 2]), 2024: [3, 4]})": "pickle",
}
READERS = {
    "": "pandas DataFrame",
    ": pl.DataFrame": "polars DataFrame",
    ": 'Optional[Frame]'": "polars DataFrame",
    ": pl.LazyFrame | None": "polars LazyFrame",
    ": pyarrow.Table": "pyarrow Table",
    ": duckdb.DuckDBPyRelation": "duckdb DuckDBPyRelation",
}


def values_of(project, names, *flags):
    targets = project.json("get", ",".join(names), "-o", "value", *flags)["targets"]
    return [targets[name]["final_output"] for name in names]


def test_values_keep_their_type_in_the_format_that_fits(project):
    source = """
import collections, dataclasses, datetime
import pandas as pd

@dataclasses.dataclass
class Point:
    x: int
    y: int

def described(value):
    return repr((value, getattr(value, "dtypes", None)))
"""
    for n, value in enumerate(VALUES):
        source += f"@asset()\ndef made{n}(): return {value}\n"
        source += (
            f"@asset(inputs={{'x': made{n}}})\ndef same{n}(x): return described(x) == described({value})\n"
        )
    project.pipeline(source)
    names = [f"same{n}" for n in range(len(VALUES))]
    assert values_of(project, names) == [True] * len(VALUES)
    assert values_of(project, names, "--refresh", ",".join(names)) == [True] * len(VALUES)
    status = project.status()
    formats = [status[f"made{n}"]["last_materialization"]["format"] for n in range(len(VALUES))]
    assert formats == list(VALUES.values())
    assert project.value("made5") == {"x": 1, "y": 2}


@pytest.mark.parametrize("rows", [2, 1_000_000], ids=["from disk", "from the object store"])
def test_the_annotation_picks_the_reader_and_no_digit_is_lost(project, rows):
    source = f"""
from typing import Optional
import duckdb, pyarrow, polars as pl
from polars import DataFrame as Frame

@asset()
def made(): return pl.DataFrame({{"n": [9007199254740993, None] * {rows // 2}}})

def seen(table):
    kind = type(table).__module__.split(".")[0].lstrip("_") + " " + type(table).__name__
    return [kind, duckdb.sql("select max(n), count(n) from \\"table\\"").fetchall()[0]]
"""
    for n, annotation in enumerate(READERS):
        source += f"@asset(inputs={{'x': made}})\ndef read{n}(x{annotation}): return seen(x)\n"
    project.pipeline(source)
    names = [f"read{n}" for n in range(len(READERS))]
    expected = [[kind, [9007199254740993, rows // 2]] for kind in READERS.values()]
    assert values_of(project, names) == expected
    assert values_of(project, names, "--refresh", ",".join(names)) == expected


def test_inputs_are_writable_and_private(project):
    project.pipeline("""
        import numpy as np
        @asset()
        def big(): return np.zeros(1_000_000)
        @asset()
        def small(): return [0]

        @asset(inputs={"big": big, "small": small})
        def writes(big, small):
            big += 1
            small.append(1)
            return float(big.sum())

        @asset(inputs={"big": big, "small": small, "writes": writes})
        def reads(big, small, writes): return [writes, float(big.sum()), small]
    """)
    assert project.value("reads") == [1_000_000, 0, [0]]


def test_csv_on_request_and_a_refusal_to_alter(project):
    project.pipeline("""
        import polars as pl
        @asset(serializer="csv")
        def table(): return pl.DataFrame({"id": [1, 2]})
        @asset(serializer="json")
        def pair(): return (1, 2)
    """)
    path = project.cli("get", "table", "-o", "path").stdout.strip()
    assert path.endswith(".csv") and (project.root / path).read_text().split()[1:] == ["1", "2"]
    assert project.value("table") == [{"id": 1}, {"id": 2}]
    assert "JSON would alter" in project.error("get", "pair")["error"]


def test_an_arrow_stream_stands_for_its_table(project):
    project.pipeline("""
        import duckdb
        @asset(cutoff=True)
        def stream(): return duckdb.sql("select 1 as n").arrow()
        @asset(inputs={"stream": stream})
        def total(stream): return int(stream["n"].sum())
    """)
    assert project.value("total") == 1
    project.edit("select 1", "select 2")
    assert project.value("total") == 2


def test_a_duckdb_input_is_a_view_for_helpers_unless_the_step_assigns_to_it(project):
    project.pipeline("""
        import duckdb
        from duckdb import DuckDBPyRelation as Relation
        def rows(): return duckdb.sql("select count(*) from orders").fetchall()[0][0]
        @asset
        def orders(): return duckdb.sql("from range(5) as t(n)")
        @asset(inputs={"orders": orders})
        def by_helper(orders: Relation): return rows()
        @asset(inputs={"orders": orders, "_after": by_helper})
        def narrowed(orders: Relation, _after):
            orders = orders.filter("n > 2")
            return duckdb.sql("select count(*) from orders").fetchall()[0][0]
    """)
    project.env["BARCA_POOL_SIZE"] = "1"  # the second step would meet a view that the first had left
    assert values_of(project, ["by_helper", "narrowed"]) == [5, 2]


def test_status_samples_the_result_that_is_served_after_a_revert(project):
    project.pipeline("""
        @asset(partitions={"k": partitions(["a", "b"])})
        def rows(k): return [Path("n.txt").read_text()]
    """)
    for text in ("good", "junk", "good"):
        project.write("n.txt", text)
        project.executed("rows")
        assert project.status("--sample", "1")["rows"]["shape"]["sample"] == [text]


def test_the_order_of_a_dict_reaches_readers_below_a_sensor_and_a_version(project):
    project.pipeline("""
        @sensor
        def ranking(): return dict.fromkeys(os.environ["ORDER"], dict.fromkeys(os.environ["ORDER"]))
        @asset(partitions={"k": partitions_from(ranking)}, inputs={"version": ranking})
        def inner(k, version): return "".join(version)
        @asset(inputs={"r": ranking, "parts": collect(inner)})
        def first(r, parts): return ["".join(r), *parts]
    """)
    assert project.value("first", ORDER="ab") == ["ab"] * 3
    assert project.value("first", ORDER="ba") == ["ba"] * 3
