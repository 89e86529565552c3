"""Taking another environment's results. Most of these run no Ray: see `teammates.py`."""

import shutil
import subprocess
import sys

import pytest
from support.harness import until
from support.teammates import Team

from barca.errors import StepFailed, UsageError
from barca.planner import observed
from barca.store.remote import connections
from barca.store.reuse.sources import Source

CHAIN = """
@asset()
def raw(): return 1

@asset(inputs={"raw": raw})
def total(raw): return raw + 1
"""
KEYED = """
@asset()
def names(): return []

@asset(partitions={"k": partitions_from(names)})
def part(k): return k

@asset(inputs={"parts": collect(part)})
def total(parts): return len(parts)
"""


@pytest.fixture
def team(tmp_path, monkeypatch):
    made = Team(tmp_path, monkeypatch)
    made.write(CHAIN)
    made.values["names"] = list(range(40))
    yield made
    connections.disconnect()


def machine(team, name, env, *kept):
    """A machine in this environment, with only these of the variables that name the store and the server."""
    made = team.laptop(name)
    made.environ = {variable: made.environ[variable] for variable in kept} | {"BARCA_ENV": env}
    return made


@pytest.fixture
def ann(team):
    return machine(team, "ann", "prod")


def dev(laptop):
    laptop.environ["BARCA_ENV"] = "dev"
    return laptop


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "lock.mdb")
    return {path: (path.read_bytes(), path.stat().st_ctime_ns) for path in files}


def test_reused_results_outlive_the_other_environment_which_is_not_changed(ann):
    value, prod = ann.get("total"), ann.root / ".barca/envs/prod"
    before = files_in(prod)
    assert (dev(ann).get("total", reuse="prod"), ann.ran) == (value, [])
    assert ann.said("reused 2 results of env prod") and files_in(prod) == before
    shutil.rmtree(prod)
    assert (ann.get("total"), ann.ran) == (value, [])


def test_a_preview_shows_the_settings_effect_and_takes_nothing(ann):
    ann.get("total")
    (ann.root / "barca.toml").write_text('[env.dev]\nreuse = "prod"')
    assert dev(ann).states() == {"raw": "cached", "total": "cached"}
    assert {step["action"] for step in ann.update("total", dry_run=True)["steps"]} == {"cached"}
    assert not (ann.root / ".barca/envs/dev").exists()
    ann.get("total", reuse="dev")
    assert ann.ran == ["raw", "total"]


def test_a_step_whose_reads_or_parameters_differ_runs(team, ann):
    ann.write(CHAIN + "@asset(inputs={'n': param('n')})\ndef sized(n): return n")
    (ann.root / "barca.toml").write_text("[params]\nn = 1\n[env.dev.params]\nn = 2")
    team.reads["total"] = [(observed.VARIABLE, "BARCA_ENV")]
    ann.get()
    dev(ann).get(reuse="prod")
    assert sorted(ann.ran) == ["sized", "total"]


def test_own_results_come_first_and_a_refresh_computes(ann):
    theirs = ann.get("total")
    ours = dev(ann).get("total", reuse="prod", refresh=["total"])
    assert ann.ran == ["total"] and ann.get("total", reuse="prod") == ours != theirs


def test_a_damaged_artifact_is_not_taken_and_a_lost_one_is_taken_again(ann):
    value = ann.get("total")
    dev(ann).get("total", reuse="prod")
    shutil.rmtree(ann.root / ".barca/envs/dev/artifacts")
    assert (ann.get("total", reuse="prod"), ann.ran) == (value, [])
    for path in ann.root.glob(".barca/envs/*/artifacts/*total/*"):
        path.write_text("0")
    assert ann.get("total", reuse="prod") != 0 and ann.ran == ["total"]


def test_the_outputs_of_one_call_are_taken_together_or_not_at_all(ann):
    ann.write("@asset(outputs=['test', 'train'])\ndef split(): return {}")
    ann.get()
    next(ann.root.glob(".barca/envs/prod/artifacts/*train/*")).unlink()
    dev(ann).get(reuse="prod")
    assert len(ann.ran) == 2


def test_a_manual_result_is_taken_only_while_current_and_then_stays_pinned(ann):
    pinned = CHAIN.replace("@asset()", "@asset(freshness=Manual)")
    ann.write(pinned)
    value = ann.get("total", refresh=["raw"])
    ann.write(pinned.replace("return 1", "return 2"))
    with pytest.raises(UsageError, match="is Manual and has never been computed"):
        dev(ann).get("total", reuse="prod")
    ann.write(pinned)
    assert (ann.get("total", reuse="prod"), ann.ran) == (value, [])
    ann.environ["BARCA_ENV"] = "prod"
    assert ann.get("total", refresh=["raw"]) != value == dev(ann).get("total", reuse="prod")


def test_a_sensor_runs_and_what_follows_it_is_taken(ann):
    ann.write(CHAIN.replace("@asset()", "@sensor()"))
    value = ann.get("total")
    assert (dev(ann).get("total", reuse="prod"), ann.ran) == (value, ["raw"])


def test_a_check_that_has_failed_since_it_passed_runs_again(team, ann):
    ann.write(CHAIN + "@check(raw)\ndef positive(raw): pass")
    ann.get("total")
    dev(ann).get("total", reuse="prod")
    assert ann.ran == []
    ann.environ["BARCA_ENV"], team.failing = "prod", {"positive"}
    with pytest.raises(StepFailed):
        ann.get("total", refresh=["positive"])
    ann.environ["BARCA_ENV"] = "third"
    with pytest.raises(StepFailed):
        ann.get("total", reuse="prod")
    assert ann.ran == ["positive"]


def test_only_new_keys_are_looked_up(team, ann, monkeypatch):
    ann.write(KEYED)
    ann.get("total")
    dev(ann).get("total", reuse="prod")
    assert ann.said("reused 42 results")
    ann.environ["BARCA_ENV"], team.values["names"] = "prod", list(range(41))
    ann.write(KEYED.replace("[]", "[1]"))
    value, asked, find = ann.get("total"), set(), Source.find
    monkeypatch.setattr(Source, "find", lambda *given: asked.add(given[2]) or find(*given))
    assert (dev(ann).get("total", reuse="prod"), ann.ran, asked) == (value, [], {"", "k=40"})


def test_a_node_renamed_since_the_other_environment_ran_is_found(ann):
    value = ann.get("total")
    ann.write(CHAIN.replace("def total", "def amount"))
    assert (dev(ann).get("amount", reuse="prod"), ann.ran) == (value, [])


def test_a_name_that_is_invalid_or_has_no_results_is_reported(ann):
    with pytest.raises(UsageError, match="invalid environment name"):
        ann.get("total", reuse="../x")
    ann.get("total", reuse="stagign")
    assert ann.said("env stagign has nothing to reuse") and ann.ran == ["raw", "total"]


def test_another_machines_results_come_through_the_store_and_go_to_this_environments(team):
    team.write(KEYED)
    value = machine(team, "ann", "prod", "BARCA_REMOTE_URI").get("total")
    bob, before = machine(team, "bob", "dev", "BARCA_REMOTE_URI"), files_in(team.store / "prod")
    assert {s["action"] for s in bob.update("total", reuse="prod", dry_run=True)["steps"]} == {"cached"}
    assert (bob.get("total", reuse="prod"), bob.ran) == (value, [])
    assert files_in(team.store / "prod") == before and not (bob.root / ".barca/envs/prod").exists()
    shutil.rmtree(team.store / "prod")
    shutil.rmtree(bob.root / ".barca/envs/dev/artifacts")
    assert (bob.get("total"), bob.ran) == (value, [])


def test_the_servers_environment_is_read_and_nothing_is_posted_to_it(team):
    value, bob = team.laptop("ann").get("total"), dev(team.laptop("bob"))
    team.posts.clear()
    assert (bob.get("total", reuse="default"), bob.ran, team.posts) == (value, [], [])


def test_what_a_client_reuses_reaches_its_team(team):
    ann, bob = dev(team.laptop("ann")), team.laptop("bob")
    value = ann.get("total", local=True)
    del ann.environ["BARCA_ENV"]
    assert (ann.get("total", reuse="dev"), ann.ran) == (value, [])
    assert (bob.get("total"), bob.ran) == (value, [])


def test_sinks_are_each_environments_own_from_the_command_line_python_and_http(project):
    project.pipeline("""
        @asset()
        @sink("out/{env}.json")
        def raw():
            trace("ran")
            return 2
        @asset(inputs={"raw": raw})
        def named(raw): return os.environ["BARCA_ENV"] * raw
    """)
    assert project.value("named", "--env", "a") == "aa"
    assert project.value("named", "--env", "b", "--reuse", "a") == "bb"
    script = "import barca; print(barca.get('named', env='c', reuse='a', quiet=True))"
    options = {"cwd": project.root, "env": project.env, "text": True, "timeout": 60}
    assert subprocess.check_output([sys.executable, "-c", script], **options) == "cc\n"
    server = project.serve("--env", "d")
    assert project.value("named", "--env", "d", "--reuse", "a", "--server", server.url) == "dd"
    assert project.lines("ran") == ["x"]
    assert [(project.root / f"out/{env}.json").read_text().strip() for env in "abcd"] == ["2"] * 4


def test_a_schedule_reuses_and_so_does_a_client_of_its_server(project):
    project.write("barca.toml", f'[remote]\nuri = "{project.outside}/store"\n[env.prod]\nreuse = "staging"')
    project.pipeline("""
        @asset(freshness=Schedule("* * * * * *"))
        def raw():
            trace("ran")
            return 2
    """)
    assert project.executed("raw", "--env", "staging") == 1
    server = project.serve("--env", "prod")
    until(lambda: list(project.outside.glob("store/prod/artifacts/*/*")))
    client = project.outside / "client"
    shutil.copytree(project.root, client, ignore=shutil.ignore_patterns(".barca"))
    for env, other in (("dev", "prod"), ("prod", "staging")):
        done = project.cli("get", "raw", "--env", env, "--reuse", other, cwd=client, BARCA_SERVER=server.url)
        assert done.returncode == 0, done.stderr
    assert project.lines("ran") == ["x"]
