"""Five queries of TPC-H as assets, over an asset per table. These are not audited TPC-H results."""

import functools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.dialects import EDIT, Step, in_every_dialect
from harness.projects import Workload

TABLES = ("customer", "lineitem", "nation", "orders", "region", "supplier")
_NET = "l_extendedprice * (1 - l_discount)"
QUERIES = {
    "q1": f"""
        select l_returnflag, l_linestatus, sum(l_quantity), sum(l_extendedprice), sum({_NET}),
            sum({_NET} * (1 + l_tax)), round(avg(l_quantity), 4), round(avg(l_extendedprice), 4),
            round(avg(l_discount), 4), count(*)
        from lineitem where l_shipdate <= date '1998-12-01' - 90
        group by all order by 1, 2""",
    "q3": f"""
        select l_orderkey, sum({_NET}) as revenue, o_orderdate, o_shippriority
        from customer join orders on o_custkey = c_custkey join lineitem on l_orderkey = o_orderkey
        where c_mktsegment = 'BUILDING' and o_orderdate < date '1995-03-15' and l_shipdate > date '1995-03-15'
        group by all order by revenue desc, o_orderdate limit 10""",
    "q5": f"""
        select n_name, sum({_NET}) as revenue
        from customer join orders on o_custkey = c_custkey join lineitem on l_orderkey = o_orderkey
            join supplier on s_suppkey = l_suppkey and s_nationkey = c_nationkey
            join nation on n_nationkey = s_nationkey join region on r_regionkey = n_regionkey
        where r_name = 'ASIA' and o_orderdate between date '1994-01-01' and date '1994-12-31'
        group by all order by revenue desc""",
    "q6": f"""
        select sum(l_extendedprice * l_discount) from lineitem
        where l_shipdate between date '1994-01-01' and date '1994-12-31'
            and l_discount between 0.05 and 0.07 and l_quantity < 24 + {EDIT}""",
    "q10": f"""
        select c_custkey, c_name, sum({_NET}) as revenue, c_acctbal, n_name, c_address, c_phone, c_comment
        from customer join orders on o_custkey = c_custkey join lineitem on l_orderkey = o_orderkey
            join nation on n_nationkey = c_nationkey
        where l_returnflag = 'R' and o_orderdate between date '1993-10-01' and date '1993-12-31'
        group by all order by revenue desc, c_custkey limit 20""",
}


def _rows(query):
    """An expression for its rows. They are text, so that decimals and dates compare exactly."""
    return f"[list(map(str, row)) for row in duckdb.sql({' '.join(query.split())!r}).fetchall()]"


def tpch(size=1.0):
    """TPC-H at that scale, checked against plain DuckDB on the same files. The edit is to one query."""
    data = tempfile.TemporaryDirectory(prefix="bench-")  # lives as long as `expected`
    generate = [Path(sys.executable).with_name("tpchgen-cli"), "parquet", f"--scale-factor={size}"]
    subprocess.run(
        [*generate, f"--tables={','.join(TABLES)}"], cwd=data.name, check=True, capture_output=True
    )
    paths = {name: f"{data.name}/{name}.parquet" for name in TABLES}
    tables = [
        Step(name, f"return pyarrow.parquet.read_table({path!r})", returns="pyarrow.Table")
        for name, path in paths.items()
    ]
    queries = tuple(
        Step(
            name,
            f"return {_rows(query)}",
            tuple(t for t in tables if re.search(rf"\b{t.name}\b", query)),
            "list",
        )
        for name, query in QUERIES.items()
    )
    report = Step("report", f"return [{', '.join(QUERIES)}]", queries, "list")
    views = "".join(f"duckdb.read_parquet({path!r}).create_view({name!r})\n" for name, path in paths.items())
    script = f"import duckdb, json\n{views}print(json.dumps([{', '.join(map(_rows, QUERIES.values()))}]))\n"

    @functools.cache
    def expected(n):
        command = [sys.executable, "-c", script.replace(EDIT, str(n))]
        return json.loads(subprocess.run(command, cwd=data.name, check=True, capture_output=True).stdout)

    files = in_every_dialect([*tables, *queries, report]) | {"duckdb": {"main.py": script}}
    return Workload("report", files, expected)
