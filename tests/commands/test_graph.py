"""`barca graph` and `barca list --groups`."""

from barca.cli import render_graph
from barca.commands.graph import GraphNode, GraphReport
from barca.planner.declarations.groups import Group

SHOP = """
@asset
def orders(): return [1]
@check(orders)
def unique_ids(orders): return True
@asset(inputs={"orders": orders})
def revenue(orders): return sum(orders)
@asset(inputs={"orders": orders}, partitions={"k": partitions([1, 2, 3])})
def customers(k, orders): return len(orders)
@asset(inputs={"a": revenue, "b": collect(customers)})
def report(a, b): return [a, b]
@task
def apart(): raise ValueError("no")
sales = group("Sales", members=[orders, revenue], output=revenue)
finance = group("Finance", members=[sales, apart], output=sales)
"""


def report_of(inputs, group=None):
    nodes = [GraphNode(name, name, "asset", each, "cached", "", group=group) for name, each in inputs.items()]
    return GraphReport([], nodes, [])


def test_the_graph_shows_states_checks_and_groups(project):
    project.pipeline(SHOP)
    project.json("get")
    project.error("run", "apart")
    project.edit("sum(orders)", "max(orders)")
    assert project.cli("graph").stdout.splitlines() == [
        "report  stale: its input 'revenue' will run",
        "├─ revenue  [Sales]  stale: changed: code",
        "│  └─ orders  [Sales]  cached",
        "│     └─ unique_ids  check, passed",
        "└─ customers  3 keys, cached",
        "   └─ orders  (see above)",
        "apart  [Finance]  task, failed: ValueError: no",
    ]
    assert project.cli("graph", "orders", "--format", "mermaid").stdout.splitlines()[:8] == [
        "flowchart LR",
        '  n1{{"unique_ids<br>check, passed"}}:::passed',
        '  subgraph g1["Finance"]',
        '  subgraph g2["Sales"]',
        '  n0["orders<br>cached"]:::cached',
        "  end",
        "  end",
        "  n0 -.-> n1",
    ]
    assert "  n0 -> n2\n" in project.cli("graph", "revenue", "--format", "dot").stdout
    assert [group["members"] for group in project.json("graph", "customers")["groups"]] == [
        ["pipeline.py:orders"],
        ["group:pipeline.py:sales"],
    ]
    assert project.cli("list", "--groups", "--pretty").stdout.splitlines() == [
        "Finance [group:pipeline.py:finance] → group:pipeline.py:sales",
        "  Sales [group:pipeline.py:sales] → pipeline.py:revenue",
        "    pipeline.py:orders",
        "    pipeline.py:revenue",
        "  pipeline.py:apart",
    ]
    assert project.error("graph", "--format", "dot")["code"] == 2
    assert project.error("list", "--groups", "--limit", "1")["code"] == 2


def test_the_tree_grows_only_as_the_graph_does():
    chain = {f"n{i}": [f"n{i - 1}"] * bool(i) for i in range(2000)}
    diamonds = {f"{side}{i}": [f"a{i - 1}", f"b{i - 1}"] * bool(i) for i in range(500) for side in "ab"}
    for inputs in (chain, diamonds):
        lines = render_graph.tree(report_of(inputs)).splitlines()
        assert sorted(line.split()[-2] for line in lines if line.endswith("cached")) == sorted(inputs)
        assert len(lines) < 3 * len(inputs) and max(map(len, lines)) < 60


def test_names_stay_text():
    name = 'a"] --> <b>&lt; `x` \\N\x1b\n}'
    report = report_of({name: []}, group="g")
    report.groups = [Group("g", name, "", [name], name)]
    assert render_graph.tree(report).count('a"] --> <b>&lt; `x` \\N\\x1b }') == 2
    assert render_graph.dot(report).count(r'="a\"] --> <b>&amp;lt; `x` \\N\\x1b }') == 2
    escaped = '["a#34;#93; --#62; #60;b#62;#38;lt#59; #96;x#96; #92;N#92;x1b #125;'
    assert render_graph.mermaid(report).count(escaped) == 2
