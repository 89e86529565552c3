"""`sql_assets` makes an asset of each `.sql` file, whose inputs are the nodes that its query names."""

import duckdb
import pytest
from support.sources import graph_of, read, write

from barca.errors import UsageError

NODES = """
import duckdb
duckdb.sql("create macro tax(n) as n * <<2|2>>")
@asset
def orders(): ...
@asset
def Shops(): ...
sql_assets("models/*.sql", tags={"layer": "marts"})
--- models/v.sql
"""


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("select 'from shops', shops from ORDERS -- join shops", "orders"),
        ("with orders as (from orders), shops as (from orders) from shops", "orders"),
        ("with a as (from shops), shops as (select 1) from a", "Shops"),
        ("from (with orders as (select 1) from orders) where 1 in (from orders)", "orders"),
        ("with recursive shops as (from orders union all from shops) from shops", "orders"),
        ("from 'orders.csv', main.shops, read_csv('x')", ""),
        ("\ufeffpivot orders on shop in ('a') using sum(n);\r\n", "orders"),
    ],
)
def test_the_inputs_are_the_tables_that_the_query_does_not_define(tmp_path, query, expected):
    graph = graph_of(tmp_path, NODES + query)
    assert [graph.nodes[each].name for each in graph.inputs("v")] == expected.split()
    assert (graph.find("v").place, graph.find("v").tags) == ("models/v.sql:1", {"layer": "marts"})


@pytest.mark.parametrize(
    ("query", "place", "words"),
    [
        ("select 'ééééééééé',\n1 from\nordrs", "models/v.sql:3", "Did you mean `orders`"),
        ("select 'ééééééééé'\nfrm a b\n\n\n", "models/v.sql:2", "syntax error"),
        ("from orders; from shops", "models/v.sql:1", "not one query"),
        ("drop table orders", "models/v.sql:1", "not one query"),
        ("-- nothing", "models/v.sql:1", "not one query"),
        ("from v", "models/v.sql:1", "dependency cycle"),
        (
            "from orders\n--- other.py\nimport barca\nbarca.sql_assets('none/*')",
            "other.py:2",
            "no file matches",
        ),
        (
            "from orders\n--- other.py\nfrom barca import *\n@asset\ndef orders(): ...",
            "models/v.sql:1",
            "could be",
        ),
    ],
)
def test_a_mistake_is_reported_at_its_file_and_line(tmp_path, query, place, words):
    with pytest.raises(UsageError) as refusal:
        graph_of(tmp_path, NODES + query)
    assert refusal.value.message.startswith(place + ": ")
    assert words in refusal.value.message + refusal.value.remediation


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (NODES + "select <<1|2>>\n--- models/w.sql\nfrom orders", "v"),
        (NODES.replace("<<2|2>>", "<<2|3>>") + "select tax(1)", "v"),
        (NODES.replace("orders(): ...", "orders(): return <<1|2>>") + "from orders", "orders"),
    ],
)
def test_an_edit_changes_the_models_that_could_see_it(tmp_path, text, expected):
    definitions = []
    for edited in (False, True):
        write(tmp_path, text, edited)
        definitions.append({each.node.name: each.definition for each in read(tmp_path).wirings.values()})
    changed = {name for name, before in definitions[0].items() if definitions[1][name] != before}
    assert changed - {"orders", "Shops"} <= {expected} <= changed


def test_models_read_tables_documents_keys_outputs_and_files(project):
    project.pipeline("""
        import polars as pl
        @asset(partitions={"day": partitions([1, 2])}, outputs=["good", "bad"], cutoff=True)
        def split(day): return {"good": pl.DataFrame({"n": [day * 10]}), "bad": pl.DataFrame({"why": ["a"]})}
        @asset
        def rates(): return [{"day": 1, "rate": 2}, {"day": 2, "rate": 3}]
        @asset(inputs={"parts": collect(pick(split, "good"))})
        def days(parts: dict): return list(parts)
        sql_assets("models/**/*.sql")
    """)
    project.write("extra.csv", "add\n5\n")
    project.write("models/a/priced.sql", "select * from split_good join rates using (day) order by day")
    project.write("models/total.sql", "select (sum(n * rate) + max(add))::int as n\nfrom priced, 'extra.csv'")
    assert project.value("priced") == [{"n": 10, "day": 1, "rate": 2}, {"n": 20, "day": 2, "rate": 3}]
    assert (project.value("total"), project.value("days")) == ([{"n": 85}], [1, 2])
    assert project.executed() == 0

    project.write("extra.csv", "add\n6\n")
    assert (project.executed(), project.value("total")) == (1, [{"n": 86}])
    project.edit('["a"]', '["b"]')
    assert project.executed() == 4, "the other output is unchanged, so its readers are cached"
    project.pipeline('@asset(partitions={"k": partitions([1, 2])})\ndef tens(k): return k * 10', "more.py")
    project.write("models/sum.v2.sql", "select sum(json * k)::int as n from tens")
    project.write("models/dotted.sql", 'from "sum.v2"')
    assert project.value("dotted") == [{"n": 50}]
    project.write("models/new.sql", "select 1\nfrom total\nwhere missing")
    assert project.states()["new"] == "never_run"
    assert "models/new.sql:3: Binder Error" in project.error("get", "new")["error"]
    project.write("models/new.sql", "select 1,\nwhy::int from split_bad")
    line = "" if duckdb.__version__.startswith("1.") else ":2"  # it gives none as it writes a file
    assert f"models/new.sql{line}: Conversion Error" in project.error("get", "new")["error"]
