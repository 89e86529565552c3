"""Data checks, as a user meets them."""

import json

from support.harness import until

ORDERS = """
import pandas as pd

@sink("out/orders.csv")
@asset
def orders():
    trace("ran", "orders")
    return pd.read_csv("orders.csv")

@asset(inputs={"orders": orders})
def revenue(orders):
    trace("ran", "revenue")
    return int(orders.amount.sum())
"""
QUALITY = """
import pandas as pd
from barca import check
from pipeline import orders

@check(orders)
def no_refunds(table: pd.DataFrame):
    return (table.amount > 0).all()
"""


def steps(done):
    return {step["id"].partition(":")[2]: step for step in json.loads(done.stdout)["steps"]}


def test_bad_data_goes_no_further_until_it_is_fixed(project):
    project.pipeline(ORDERS)
    project.write("orders.csv", "amount\n5\n")
    project.json("get")
    project.write("quality.py", QUALITY)
    assert project.status()["no_refunds"]["check"]["state"] == "pending"
    assert (project.executed("revenue"), project.executed("revenue")) == (1, 0)
    assert project.lines("ran") == ["orders", "revenue"]

    project.write("orders.csv", "amount\n5\n-7\n")
    for files in ([], ["pipeline.py"]):
        error = project.error("get", "revenue", *files)
        assert (error["code"], error["error"]) == (
            1,
            "check 'no_refunds' failed on 'orders': it returned False",
        )
    assert project.lines("ran") == ["orders", "revenue", "orders"]
    assert (project.root / "out/orders.csv").read_text().split()[1:] == ["5"]
    assert project.json("sql", "select min(amount) as least from orders")["rows"] == [{"least": -7}]
    status = project.status()
    assert status["orders"]["checks"] == ["quality.py:no_refunds"]
    assert status["no_refunds"]["check"] == {
        "of": "pipeline.py:orders",
        "blocking": True,
        "state": "failed",
        "failures": 1,
        "error": "it returned False",
    }
    assert status["revenue"]["cache"]["detail"] == "it is stopped until the check 'no_refunds' passes"
    assert steps(project.cli("get", "--dry-run"))["revenue"]["reason"] == "check_failed"
    shown = project.cli("status", "--pretty").stdout
    assert "check  failed" in shown and shown.endswith("1 check failed, 1 failed, 1 blocked\n")

    project.json("accept", "revenue")
    assert project.error("get", "revenue")["code"] == 1

    project.edit("> 0", "!= 0", "quality.py")
    assert project.value("revenue") == -2
    assert project.lines("ran") == ["orders", "revenue", "orders", "revenue"]
    assert (project.root / "out/orders.csv").read_text().split()[1:] == ["5", "-7"]

    project.edit("!= 0", "> 1", "quality.py")
    project.json("accept", "revenue")
    assert steps(project.cli("get", "revenue"))["revenue"]["status"] == "skipped"


def test_each_key_is_checked_before_its_sink_and_its_readers(project):
    project.pipeline(
        """
        @sink("out/n.json")
        @asset(partitions={"k": partitions(range(6))})
        def numbers(k): return k

        @check(numbers)
        def not_three(n, k):
            assert n == k != 3, f"{n} is unlucky"

        @asset(partitions={"k": partitions_from(numbers)})
        def doubled(k, numbers):
            trace("doubled", k)

        @task(partitions={"k": partitions_from(numbers)}, batch="all")
        def publish(k, numbers):
            trace("published", k)
            return dict.fromkeys(k)
        """
    )
    error = project.error("get")
    assert error["error"] == "check 'not_three' failed on 'numbers[k=3]': AssertionError: 3 is unlucky"
    assert "assert n == k != 3" in error["traceback"]
    assert sorted(project.lines("doubled")) == list("01245")
    assert sorted(path.stem[-1] for path in (project.root / "out").iterdir()) == list("01245")
    assert project.status()["not_three"]["check"]["failed_keys"] == ["k=3"]
    assert project.error("run", "publish")["code"] == 1
    assert project.lines("published") == ["[0, 1, 2, 4, 5]"]
    assert project.executed("--partition", "k=0..2") == 0


def test_a_check_that_does_not_block_only_reports(project):
    project.pipeline(
        """
        @asset
        def rows(): return [1]

        @check(rows, blocking=False)
        def many(rows): return len(rows) > 1

        @check(rows, blocking=False)
        def vague(rows): return len(rows)

        @asset(inputs={"rows": rows})
        def size(rows): return len(rows)
        """
    )
    for _ in range(2):
        done = project.cli("get", "-o", "value", "--json")
        assert (done.returncode, json.loads(done.stdout)["final_output"]) == (0, 1)
        assert "warning: check 'many' failed on 'rows': it returned False" in done.stderr
        assert steps(done)["vague"]["check"]["error"].startswith("it returned a value of type int.")
    assert list(project.status("--problems")) == ["many", "vague"]
    assert project.json("list")["nodes"][1]["check"] == {"of": "pipeline.py:rows", "blocking": False}


def test_a_server_checks_each_tick_and_shows_the_graph(project):
    project.pipeline(
        """
        @sensor(freshness=Schedule("* * * * * *", max_failures=0))
        def level(): return int((OUT / "level").read_text())

        @check(level)
        def is_safe(level):
            trace("checked", level)
            return level < 10

        @task(inputs={"level": level})
        def pump(level): trace("pumped", level)

        plant = group("Plant", members=[level, pump], output=pump)
        """
    )
    (project.outside / "level").write_text("20")
    server = project.serve()
    until(lambda: len(project.lines("checked")) > 1)
    assert project.lines("pumped") == []
    assert "is_safe  check, failed" in project.cli("graph", "--server", server.url).stdout
    assert server.json("GET", "/groups") == project.json("list", "--groups")
    (project.outside / "level").write_text("5")
    until(lambda: project.lines("pumped") == ["5"])
