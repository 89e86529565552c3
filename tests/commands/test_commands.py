"""`get`, `run`, `list`, `plan` and `status`: their flags, their output and their errors."""

import json
import os
import pty
import re
import subprocess

import pytest
from support.harness import BARCA

SHOP = """
@asset(description="All orders", tags={"team": "shop"})
def rows() -> list:
    trace("ran", "rows")
    return [{"n": 1}, {"n": 2}, {"n": 3}]

@asset(inputs={"rows": rows})
def total(rows: list) -> dict:
    trace("ran", "total")
    return {"sum": sum(row["n"] for row in rows)}

@asset(inputs={"rows": rows})
def count(rows): return len(rows)

@task(inputs={"total": total})
def send(total): return f"sent {total['sum']}"
"""


@pytest.fixture
def shop(project):
    project.pipeline(SHOP)
    return project


def test_a_result_is_a_file_and_a_second_get_runs_nothing(shop):
    first = shop.json("get", "total", "pipeline.py")
    artifact = first["final_output"]["_barca_artifact"]
    assert re.fullmatch(r"\.barca/artifacts/pipeline\.py--total/[0-9a-f]+\.json", artifact["path"])
    assert json.loads((shop.root / artifact["path"]).read_text()) == {"sum": 6}
    assert [(step["id"], step["status"]) for step in first["steps"]] == [
        ("pipeline.py:rows", "ran"),
        ("pipeline.py:total", "ran"),
    ]
    second = shop.json("get", "total")
    assert (second["steps_executed"], second["final_output"]) == (0, first["final_output"])
    assert shop.lines("ran") == ["rows", "total"]
    assert (shop.root / ".barca/.gitignore").read_text() == "*\n"


def test_get_without_a_target_computes_every_asset_and_no_task(shop):
    done = shop.cli("get")
    assert json.loads(done.stdout)["steps_executed"] == 3
    assert "barca run send" in done.stderr


def test_a_task_runs_every_time_on_cached_assets(shop):
    assert [shop.json("run", "send")["steps_executed"] for _ in range(2)] == [3, 1]
    assert shop.cli("run", "send", "-o", "value").stdout == '"sent 6"\n'


def test_an_ordering_only_input_runs_first_and_arrives_as_none(project):
    project.pipeline("""
        @task()
        def first():
            time.sleep(0.1)
            trace("first")
            return 5

        @task(inputs={"_first": first})
        async def second(_first): return [_first, (OUT / "first").exists()]
    """)
    assert project.json("run", "second")["final_output"] == [None, True]


def test_inspection_imports_nothing_and_writes_nothing(shop):
    shop.pipeline("trace('imported')\n" + SHOP)
    for command in (["list"], ["status"], ["plan"], ["get", "--dry-run"], ["history"]):
        shop.json(*command)
    assert shop.lines("imported") == []
    assert sorted(os.listdir(shop.root)) == ["barca.toml", "pipeline.py"]


@pytest.mark.parametrize(
    ("flags", "reasons"),
    [
        ([], {}),
        (["--refresh", "total"], {"total": "refresh"}),
        (["--refresh", "rows"], {"rows": "refresh", "total": "refresh_cascade"}),
        (["--refresh", "rows", "--no-cascade"], {"rows": "refresh"}),
        (["--refresh-all"], {"rows": "refresh_all", "total": "refresh_all"}),
    ],
)
def test_a_dry_run_predicts_the_run(shop, flags, reasons):
    shop.executed("total")
    predicted, happened = shop.json("get", "total", "--dry-run", *flags), shop.json("get", "total", *flags)
    for report in (predicted, happened):
        assert {s["id"].split(":")[1]: s["reason"] for s in report["steps"] if "reason" in s} == reasons
    assert predicted["summary"]["will_run"] == happened["steps_executed"] == len(reasons)


def test_no_cascade_lasts_one_run(project):
    project.pipeline("""
        @asset(deterministic=False)
        def draw(): return os.urandom(8).hex()
        @asset(inputs={"draw": draw})
        def echo(draw): return draw
    """)
    before = project.value("echo")
    done = project.cli("get", "echo", "--refresh", "draw", "--no-cascade", "-o", "value")
    assert json.loads(done.stdout) == before and "does not reflect the refresh" in done.stderr
    assert project.states() == {"draw": "cached", "echo": "stale"}
    assert project.value("echo") == project.value("draw") != before


@pytest.mark.parametrize(("option", "warned"), [("", True), ("deterministic=False", False)])
def test_other_bytes_for_the_same_code_are_reported(project, option, warned):
    project.pipeline(f"@asset({option})\ndef draw(): return os.urandom(8).hex()")
    project.executed("draw")
    (step,) = project.json("get", "draw", "--refresh", "draw")["steps"]
    assert step.get("bytes_changed", False) is warned
    assert ("last_bytes_change" in project.status()["draw"]) is warned


def test_every_target_is_tried_when_one_fails(shop):
    shop.edit('return {"sum"', 'return 1 // 0 or {"sum"')
    done = shop.cli("get", "total,count", "-o", "value", "--json")
    targets = json.loads(done.stdout)["targets"]
    assert done.returncode == 1
    assert targets["count"] == {"status": "success", "final_output": 3}
    assert (targets["total"]["status"], targets["total"]["failed_node"]) == ("failed", "pipeline.py:total")


def test_a_failure_has_an_envelope_and_keeps_finished_work(shop):
    shop.edit('return {"sum"', 'return 1 // 0 or {"sum"')
    error = shop.error("run", "send")
    assert (error["kind"], error["code"], error["node"]) == ("step_failed", 1, "pipeline.py:total")
    assert "ZeroDivisionError" in error["error"] and "1 // 0" in error["traceback"]
    assert shop.status()["total"]["cache"]["reason"] == "failed"
    assert list(shop.status("--problems")) == ["total", "count"]
    shop.edit("1 // 0 or ", "")
    assert shop.json("run", "send")["steps_executed"] == 2


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (["get", "totl"], "Did you mean `total`"),
        (["get", "send"], "barca run send"),
        (["run", "total"], "barca get total"),
        (["run"], "needs the name of a task"),
        (["get", "total,,count"], "empty name"),
        (["get", "total", "count"], "not a .py file"),
        (["get", "total", "nowhere.py"], "no such file"),
        (["get", "total", "--refresh", "count"], "not an asset of this run"),
        (["get", "total", "--no-cascade"], "without --refresh"),
        (["get", "total", "--fields", "idd"], "Did you mean `id`"),
        (["get", "total", "--bogus"], "--bogus"),
        (["get", "total", "--env", "a/b"], "invalid environment name"),
        (["status", "--state", "broken"], "never_run"),
        (["frobnicate"], "frobnicate"),
    ],
)
def test_a_mistake_is_exit_2_with_its_fix(shop, command, said):
    error = shop.error(*command)
    assert (error["kind"], error["code"]) == ("usage", 2)
    assert said in error["error"] + error["remediation"]
    assert shop.lines("ran") == []


def test_paths_and_values_alone(shop):
    (deep := shop.root / "deep").mkdir()
    done = shop.cli("get", "total", "-o", "path", cwd=deep)
    assert "project root" in done.stderr
    assert json.loads((deep / done.stdout.strip()).read_text()) == {"sum": 6}
    assert json.loads(shop.cli("get", "total,count", "-o", "value").stdout) == {
        "total": {"sum": 6},
        "count": 3,
    }


def test_fields_and_agent_lines(shop):
    shop.executed("rows")
    done = shop.cli("get", "total", "--agent", "--fields", "id,status")
    assert json.loads(done.stdout)["steps"][1] == {"id": "pipeline.py:total", "status": "ran"}
    assert "[barca] step:pipeline.py:rows cached" in done.stderr
    assert re.search(r"\[barca\] step:pipeline.py:total completed \d+\.\ds \(1/2\)", done.stderr)


def test_an_unused_input_is_reported(shop):
    shop.edit("return len(rows)", "return 0")
    done = shop.cli("get", "count")
    assert [(w["kind"], w["param"]) for w in json.loads(done.stdout)["warnings"]] == [
        ("unused_input", "rows")
    ]
    assert done.stderr.count("never uses its input `rows`") == 1


def test_environments_keep_their_own_results(shop):
    shop.write("barca.toml", 'default_env = "toml"')
    assert "env toml (default_env in barca.toml)" in shop.cli("get", "total").stderr
    assert shop.executed("total", BARCA_ENV="var") == 2
    assert shop.executed("total", "--env", "flag", BARCA_ENV="var") == 2
    assert sorted(os.listdir(shop.root / ".barca/envs")) == ["flag", "toml", "var"]
    assert "3 environments (flag, toml, var)" in shop.cli("status").stderr
    assert "flag, toml, var" in shop.error("status", BARCA_REQUIRE_ENV="1")["error"]
    assert shop.cli("list", BARCA_REQUIRE_ENV="1").returncode == 0


def test_status_names_what_changed_and_shows_shapes(shop):
    shop.executed()
    rows = shop.status("--sample", "2")["rows"]
    assert rows["shape"] == {
        "type": "list",
        "rows": 3,
        "columns": [{"name": "n", "type": "int"}],
        "sample": [{"n": 1}, {"n": 2}],
    }
    shop.edit('{"n": 3}', '{"n": 4}')
    caches = {name: node["cache"] for name, node in shop.status().items()}
    assert (caches["rows"]["state"], caches["rows"]["changed"]) == ("stale", ["code"])
    assert (caches["total"]["state"], caches["total"]["reason"]) == ("stale", "upstream_stale")
    assert caches["send"]["state"] == "always_runs"
    assert list(shop.status("count")) == ["rows", "count"]


def test_list_and_plan(shop):
    listed = shop.json("list", "--limit", "2")
    assert (listed["total"], listed["truncated"]) == (4, True)
    assert listed["nodes"][0]["tags"] == {"team": "shop"}
    assert listed["nodes"][1]["inputs"] == ["pipeline.py:rows"]
    plan = shop.json("plan", BARCA_CAPACITY="1")
    assert (plan["total_steps"], plan["capacity"], plan["capacity_source"]) == (4, 1, "BARCA_CAPACITY")


def test_output_is_utf8_in_any_locale_also_with_no_engine(project):
    project.pipeline("@asset(description='café')\ndef menu(): ...")
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert project.json("list", BARCA_ENGINE="off", **ascii_locale)["nodes"][0]["description"] == "café"


def test_version(shop):
    assert re.fullmatch(r"barca \d+\.\d+\.\d+\n", shop.cli("version").stdout)
    assert shop.cli("--version").stdout == shop.cli("version").stdout


def in_terminal(project, *args):
    ours, theirs = pty.openpty()
    env = project.env | {"TERM": "xterm"}
    with subprocess.Popen([BARCA, *args], cwd=project.root, env=env, stdout=theirs, stderr=theirs):
        os.close(theirs)
        seen = b""
        try:
            while data := os.read(ours, 4096):
                seen += data
                if b"steps  " in seen:
                    (project.outside / "go").touch()
        except OSError:  # the other end has closed
            os.close(ours)
    return seen.decode()


def test_a_terminal_gets_a_live_bar_and_tables(shop):
    shop.edit('trace("ran", "total")', "gate()")
    seen = in_terminal(shop, "get", "total")
    assert re.search(r"\[[#.]{20}\] \d/2 steps", seen)
    assert "got 'total'" in seen and '"sum": 6' in seen
    assert re.search(r"total +asset +cached .* dict \(1 key\) +rows", in_terminal(shop, "status"))
    assert "\x1b" not in shop.cli("get", "total", "--refresh-all", "--pretty").stderr
    assert shop.cli("list", BARCA_OUTPUT="pretty").stdout.startswith("NAME")


def test_stdout_holds_only_the_result_when_a_worker_dies(project):
    project.pipeline("""
        @asset()
        def crash(): os._exit(3)
        @asset()
        def slow(): time.sleep(1.5)
    """)
    done = project.cli("get")
    assert json.loads(done.stdout)["failed_node"] == "pipeline.py:crash"
    assert "raylet" not in done.stderr


def test_a_src_layout_that_is_not_installed_says_what_to_do(project):
    project.write("src/shop/__init__.py", "N = 1")
    project.pipeline("""
        import shop
        @asset()
        def n(): return shop.N
        @task(partitions={"k": partitions([1, 2])})
        def push(k): pass
    """)
    assert "PYTHONPATH=src" in project.error("get", "n")["remediation"]
    status = project.status()
    assert status["n"]["last_materialization"]["artifact"] is None
    assert project.json("status", "--state", "never_run")["filter"] == {"states": ["never_run"]}
    assert project.json("status", "--problems")["filter"] == {"problems": True}
    assert status["push"]["partitions"]["total"] == 2
    assert project.value("n", PYTHONPATH="src") == 1
