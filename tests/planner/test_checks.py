"""Data checks in the plan: what they stop, what they leave alone, and how they are declared."""

from random import Random

import pytest
from support.simulation import World
from support.sources import graph_of, write

from barca.errors import UsageError
from barca.planner.graph import Graph
from barca.planner.node_status import node_statuses
from barca.runtime.attempts import RunAttempt
from barca.settings.config import load_settings

KEYED = """
@sensor(freshness=Schedule("0 * * * *"))
def versions(): pass
@asset(partitions={"k": partitions_from(versions)})
def cleaned(k, versions): pass
@asset(partitions={"k": partitions_from(cleaned)})
def scored(k, cleaned): pass
@asset(inputs={"parts": collect(scored)})
def total(parts): pass
"""
CHECK = "@check(cleaned)\ndef small(value): return {}\n"


@pytest.fixture
def world(tmp_path, monkeypatch):
    made = World(tmp_path, monkeypatch)
    yield made
    made.close()


def run(world, versions, *targets, limit=10, seed=0, **request):
    functions = {
        "versions": lambda: versions,
        "cleaned": lambda k, versions: versions,
        "small": lambda value: value < limit or None,
        "scored": lambda k, cleaned: cleaned * 2,
        "total": lambda parts: sum(parts),
    }
    return world.run(functions, *targets, **request).finish(Random(seed))


def ran(done):
    return sorted(f"{call.node}{call.key or ''}" for call in done.calls if call.node != "versions")


def failed(done):
    return sorted(key for _, key in done.plan.progress.failed)


def preview(world, **request):
    looking = world.run({}, dry_run=True, **request)
    found = node_statuses(looking.plan)
    looking.close()
    return {
        node.partition(":")[2]: (each.unknown or each.action, each.will_run) for node, each in found.items()
    }


def test_a_check_added_later_stops_only_the_cached_keys_that_fail_it(world):
    versions = {"a": 1, "b": 20}
    world.write(KEYED)
    run(world, versions)
    world.write(KEYED + CHECK.format(10))
    assert preview(world)["small"] == ("run", 2) and preview(world)["total"] == ("cached", 0)

    for expected in (["smalla", "smallb"], ["smallb"]):
        done = run(world, versions, "total")
        assert (ran(done), failed(done)) == (expected, ["k=b"])
        assert (done.results["cleaned"], done.results["scored"], done.results["total"]) == (
            versions,
            {"a": 2},
            {},
        )
    after = preview(world)
    assert (after["cleaned"], after["scored"], after["total"]) == (("cached", 0), *[("check_failed", 1)] * 2)
    assert failed(run(world, versions, "scored", selection={"k": ["a"]})) == []

    world.write(KEYED + CHECK.format(30))
    done = run(world, versions, "total", limit=30)
    assert (ran(done), done.results["total"]) == (["smalla", "smallb"], {(): 42})
    assert ran(run(world, versions, "total", limit=30)) == []


def test_a_failure_overrules_an_earlier_pass_of_the_same_result(world):
    world.write(KEYED + CHECK.format("the_time_of_day"))
    run(world, {"a": 1})
    assert failed(run(world, {"a": 1}, limit=0, refresh=["small"])) == ["k=a"]
    assert failed(run(world, {"a": 1}, limit=0)) == ["k=a"]
    assert ran(run(world, {"a": 1})) == ["smalla"]
    assert ran(run(world, {"a": 1})) == []


def test_a_failure_overrules_an_earlier_pass_also_when_its_run_is_interrupted(world):
    world.write(KEYED + CHECK.format("the_time_of_day"))
    run(world, {"a": 1})
    failing = {"versions": lambda: {"a": 1}, "small": lambda value: None}
    world.run(failing, refresh=["small"]).kill_after("small", Random(0))
    assert failed(run(world, {"a": 1}, limit=0)) == ["k=a"]


def test_a_warning_from_before_a_restart_does_not_fail_the_resumed_run(world):
    world.write("@asset\ndef rows(): pass\n@check(rows, blocking=False)\ndef few(n): pass")
    functions = {"rows": lambda: 20, "few": lambda n: None}
    world.run(functions, attempt=RunAttempt(run_id="r")).kill_after("few", Random(0))
    done = world.run(functions, attempt=RunAttempt(run_id="r", number=2)).finish(Random(0))
    assert done.project.cache.ledger.current_run.status == "success"


def test_going_back_to_data_that_passed_runs_nothing(world):
    world.write(KEYED + CHECK.format(10))
    run(world, {"a": 1})
    assert ran(run(world, {"a": 20})) == ["cleaneda", "smalla"]
    done = run(world, {"a": 1})
    assert (ran(done), failed(done)) == ([], [])


def test_a_refresh_that_does_not_cascade_is_still_checked(world):
    world.write(
        "@asset\ndef rows(): pass\n@check(rows)\ndef few(n): pass\n"
        "@asset(inputs={'n': rows})\ndef out(n): pass"
    )
    functions = {"rows": lambda: 1, "few": lambda n: n < 10 or None, "out": lambda n: n}
    world.run(functions, "out").finish(Random(0))
    done = world.run(functions | {"rows": lambda: 20}, "out", refresh=["rows"], cascade=False).finish(
        Random(0)
    )
    assert (ran(done), failed(done), done.results["out"]) == (["few", "rows"], [""], {})


def test_a_pinned_result_is_checked_too(world):
    source = "@asset(freshness=Manual)\ndef rows(): pass\n@asset(inputs={'n': rows})\ndef out(n): pass\n"
    functions = {"rows": lambda: 20, "few": lambda n: n < 10 or None, "out": lambda n: n}
    world.write(source)
    world.run(functions, "out", refresh=["rows"]).finish(Random(0))
    world.write(source + "@check(rows)\ndef few(n): pass")
    done = world.run(functions, "out").finish(Random(0))
    assert (ran(done), failed(done), done.results["out"]) == (["few"], [""], {})


def test_a_tick_checks_what_it_updates(world):
    world.write(KEYED + CHECK.format(10))
    done = run(world, {"a": 1, "b": 20}, tick="versions")
    assert ran(done) == ["cleaneda", "cleanedb", "scoreda", "smalla", "smallb"]
    assert done.plan.scope.outputs == ["pipeline.py:total", "pipeline.py:versions"]


@pytest.mark.parametrize("seed", range(12))
def test_no_failed_value_is_ever_read_or_served(world, seed):
    random, limit, versions = Random(seed), 10, {}
    for turn in range(10):
        versions = versions | {random.choice("abcd"): random.randrange(1, 13)}
        limit = random.choice([limit, limit, 8, 10, 13])
        world.write(KEYED + CHECK.format(limit))
        if stored := sorted(path for path in world.stored if random.random() < 0.1):
            (world.root / stored[0]).unlink(missing_ok=True)
        done = run(world, versions, "total", limit=limit, seed=turn, refresh_all=random.random() < 0.1)
        good = {key: version for key, version in versions.items() if version < limit}
        assert all(call.arguments["cleaned"] < limit for call in done.calls if call.node == "scored")
        assert failed(done) == sorted(f"k={key}" for key in versions.keys() - good.keys())
        assert done.results["scored"] == {key: 2 * version for key, version in good.items()}
        assert done.results["total"] == ({(): 2 * sum(good.values())} if good == versions else {})


ROWS = "@asset\ndef rows(): return 1\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("@check\ndef c(v): pass", "pipeline.py:4: @check takes the one asset"),
        ("@check(rows, rows)\ndef c(v): pass", "@check takes the one asset"),
        ("@check('rows')\ndef c(v): pass", "'rows' is not an asset"),
        ("@check(later)\ndef c(v): pass", "name 'later' is not defined"),
        ("@check(rows, blocking=0)\ndef c(v): pass", "Make it True or False"),
        ("@check(rows, freshness=Manual)\ndef c(v): pass", "`freshness` is not an argument of @check"),
        ("@check(rows)\ndef c(): pass", "has no parameter for the value of rows"),
        ("@check(rows)\ndef c(_v): pass", "has no parameter for the value of rows"),
        ("@check(rows)\ndef c(v, w): pass", "nothing fills the parameter `w`"),
        ("@sink('a.json')\n@check(rows)\ndef c(v): pass", "the check c has a @sink"),
        ("@task\ndef t(): pass\n@check(t)\ndef c(v): pass", "c checks the task t"),
        ("@check(rows)\ndef c(v): pass\n@check(c)\ndef d(v): pass", "d checks the check c"),
        ("@check(rows)\ndef c(v): pass\n@task(inputs={'_c': c})\ndef d(_c): pass", "d reads the check c"),
        ("for n in (1, 2):\n    @check(rows)\n    def c(v): pass", "more than one node here is called 'c'"),
    ],
)
def test_a_wrong_check_is_refused(tmp_path, text, message):
    with pytest.raises(UsageError) as raised:
        graph_of(tmp_path, ROWS + text)
    assert message in str(raised.value)


ELSEWHERE = f"""{ROWS}@asset(inputs={{"n": rows}})
def out(n): return n
@asset
def apart(): return 2
--- quality.py
from barca import check
from pipeline import rows as table
@check(table)
def few(n): <<return n < 10|return n <>>
"""


def test_a_check_applies_whichever_files_are_named(tmp_path):
    graph = graph_of(tmp_path, ELSEWHERE, "pipeline.py")
    assert graph.with_upstream(["pipeline.py:out"]) == [
        "pipeline.py:rows",
        "quality.py:few",
        "pipeline.py:out",
    ]


@pytest.mark.parametrize("files", [[], ["pipeline.py"]])
def test_a_server_does_not_run_a_node_whose_check_is_broken(tmp_path, files):
    write(tmp_path, ELSEWHERE, edited=True)
    graph = Graph(load_settings(str(tmp_path), {}), files, tolerant=True)
    assert list(graph.nodes) == ["pipeline.py:apart"]
    with pytest.raises(UsageError, match="'out' is not loaded: quality.py:4: SyntaxError"):
        graph.find("out")


@pytest.mark.parametrize(
    ("text", "guards"),
    [
        ("@check(rows)  # ids are unique\ndef c(n): return n <", True),
        ("@check(rows)  # once, blocking=False\ndef c(n): return n <", True),
        ("@check(  # ids, mostly\n    rows,\n)\ndef c(n): return n <", True),
        ("@check(rows, description='not blocking=False')\ndef c(n): return n <", True),
        ("@check(rows)\n@unsafe\ndef c(n): return n <", True),
        ("@check(rows)\ndf c(n): pass", True),
        ("@check(rows\ndef c(n): pass", True),
        ("@check(apart, blocking=False)\ndf b(n): pass\n@check(rows)\ndef c(n): pass", True),
        ("  @check(rows)\n  def c(n): pass", True),
        ("@check(asset_ref('pipeline.py:rows'))\ndef c(n): return n <", True),
        ("@check(pipeline.rows)\ndef c(n): return n <", True),
        ("from barca import check as verify\n@verify(rows)\ndef c(n): return n <", True),
        ("table = rows\n@check(table)\ndef c(n): return n <", True),
        ("@check(rows, blocking=False)\ndef c(n): return n <", False),
        ("# @check(rows)\ndef c(n): return n <", False),
    ],
)
def test_a_broken_check_blocks_its_node_however_it_is_written(tmp_path, text, guards):
    imports = "from barca import *\nfrom pipeline import apart, rows"
    write(tmp_path, f"{ROWS}@asset\ndef apart(): return 2\n--- quality.py\n{imports}\n{text}\n")
    graph = Graph(load_settings(str(tmp_path), {}), [], tolerant=True)
    assert list(graph.nodes) == ["pipeline.py:rows"] * (not guards) + ["pipeline.py:apart"]


def test_unsafe_changes_no_hash(tmp_path):
    text = "{0}def helper(): return 1\n{0}@asset\ndef v(): return helper()\n@asset\n{0}def w(): return 1"
    plain, marked = (graph_of(tmp_path, text.format(mark)).wirings for mark in ("", "@unsafe\n"))
    assert [each.definition for each in plain.values()] == [each.definition for each in marked.values()]


ACROSS = """
@asset()
def orders(): pass
@asset(inputs={"n": orders})
def report(n): pass
@asset(partitions={"k": partitions(["a", "b"])})
def shops(k): return LIMIT
@check(orders, inputs={"limits": collect(shops)})
def within(limits, n): pass
@check(shops, inputs={"n": orders})
def the_other_way(n, limit): pass
"""


def compare(world, limit, *targets, seed=0, **request):
    world.write(f"LIMIT = {limit}" + ACROSS)
    functions = {
        "orders": lambda: 5,
        "report": lambda n: n,
        "shops": lambda k: limit,
        "within": lambda limits, n: n <= min(limits) or None,
        "the_other_way": lambda n, limit: True,
    }
    return world.run(functions, *targets, **request).finish(Random(seed))


@pytest.mark.parametrize("seed", range(4))
def test_a_check_reruns_when_another_of_its_inputs_changes(world, seed):
    assert compare(world, 9, "report", seed=seed).results["report"] == {(): 5}
    assert ran(compare(world, 9, "report")) == []

    world.write("LIMIT = 1" + ACROSS)
    assert (preview(world)["within"], preview(world)["report"]) == (("run", 1), ("cached", 0))
    done = compare(world, 1, "report", seed=seed)
    assert ran(done) == ["shopsa", "shopsb", "the_other_waya", "the_other_wayb", "within"]
    assert (failed(done), done.results["report"]) == ([""], {})
    assert preview(world)["report"][0] == "check_failed"

    done = compare(world, 9, "report", seed=seed)
    assert (ran(done), done.results["report"]) == ([], {(): 5})


def test_a_blocking_check_is_not_skipped_for_partition(world):
    with pytest.raises(UsageError, match="the check 'within' depends on every key"):
        compare(world, 9, "report", selection={"k": ["a"]})


def test_only_a_check_that_does_not_block_may_read_downstream_of_its_asset(tmp_path):
    source = f'{ROWS}@asset(inputs={{"n": rows}})\ndef out(n): pass\n@asset()\ndef other(): pass\n'
    source += '@check(rows, inputs={"o": out}, blocking=BLOCKS)\ndef c(v, o): pass'
    graph = graph_of(tmp_path, "BLOCKS = False\n" + source)
    assert [node.name for node in graph.nodes.values()] == ["rows", "out", "c", "other"]
    with pytest.raises(UsageError, match="dependency cycle: the check c"):
        graph_of(tmp_path, "BLOCKS = True\n" + source)
    assert list(Graph(load_settings(str(tmp_path), {}), [], tolerant=True).nodes) == ["pipeline.py:other"]


def test_a_server_leaves_out_an_asset_whose_check_lacks_an_input(tmp_path):
    write(
        tmp_path,
        f'{ROWS}@check(rows, inputs={{"o": asset_ref("lib.py:o")}})\ndef c(v, o): pass\n'
        "@asset()\ndef fine(): pass\n"
        '--- lib.py\nfrom barca import *\n@asset(inputs={"p": param("missing")})\ndef o(p): pass',
    )
    assert list(Graph(load_settings(str(tmp_path), {}), [], tolerant=True).nodes) == ["pipeline.py:fine"]
