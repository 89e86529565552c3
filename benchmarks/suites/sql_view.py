"""`barca sql` over a partitioned view: of a JSON row per key, and of a ten-row parquet table per key."""

from harness.dialects import Step
from harness.projects import Project, from_steps
from harness.scratch import expect, folder
from harness.tables import Comparison

VIEWS = {
    "JSON": ('{"n": int(k), "shop": "s" + k, "price": 0.5}', "dict", 1),
    "parquet": ('pl.DataFrame({"n": [int(k)] * 10, "shop": "s" + k, "price": 0.5})', "pl.DataFrame", 10),
}
QUERY = "select count(*) as lines, count(distinct partition) as keys, sum(n) as n from sales"


def _measure(bench, table, view, keys):
    (result, returns, rows), last = VIEWS[view], keys - 1
    sales = Step("sales", f"return {result}", returns=returns, keys=tuple(map(str, range(keys))))
    queries = {
        "every key": (QUERY, {"lines": rows * keys, "keys": keys, "n": rows * keys * last // 2}),
        "one key": (f"{QUERY} where partition = 'k={last}'", {"lines": rows, "keys": 1, "n": rows * last}),
    }
    with folder() as base:
        for each in bench.barcas:
            project = Project(base / each.name, from_steps([sales], None), each.dialect)
            bench.after_pause(each, each.ask, project.root, "get", "sales")
        for name, (query, right) in queries.items():
            row = f"{keys:,} {view} keys", name
            for _ in range(bench.options.repeats):
                for each in bench.barcas:
                    with table.attempt(row, each):
                        seconds, answer = bench.after_pause(each, each.ask, base / each.name, "sql", query)
                        expect(answer["rows"], [right])
                        table.add(row, each, seconds)
            table.print(row, bench.options.repeats)


def sql(bench):
    caption = f"Medians of {bench.options.repeats}. Barca keeps nothing from one query for the next."
    with Comparison(bench, "SQL over many keys", caption, ("View", "Aggregating"), bench.barcas) as table:
        for keys in bench.sizes(10_000):
            for view in VIEWS:
                _measure(bench, table, view, keys)
