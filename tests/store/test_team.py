"""The team's ledger, with no HTTP and no Ray: see `teammates.py`."""

import json
import shutil
import time
from contextlib import closing
from random import Random

import msgspec
import pytest
from support.teammates import Team

from barca.cli.status import _shape_text
from barca.client import team as posting
from barca.client.http import Unreachable
from barca.commands.status import Status
from barca.commands.team import RecordRun
from barca.errors import BarcaError, Conflict, InfraError, UsageError
from barca.planner import observed
from barca.planner.records import Reads
from barca.store.ledger.ledger import Ledger
from barca.store.remote import connections, uploads
from barca.store.team import outbox
from barca.store.team import server as team_server

CHAIN = """
@asset()
def raw(): return 1

@asset(inputs={"raw": raw})
def total(raw): return raw + 1
"""
KEYED = """
@asset(partitions={"k": partitions(range(40))})
def part(k): return k

@asset(inputs={"parts": collect(part)})
def total(parts): return len(parts)
"""
PINNED = CHAIN.replace("@asset()", "@asset(freshness=Manual)")


@pytest.fixture
def team(tmp_path, monkeypatch):
    made = Team(tmp_path, monkeypatch)
    made.write(CHAIN)
    yield made
    connections.disconnect()


@pytest.fixture
def ann(team):
    return team.laptop("ann")


@pytest.fixture
def bob(team):
    return team.laptop("bob")


def everywhere(source, team, *laptops):
    team.write(source)
    for laptop in laptops:
        laptop.write(source)


def owed(machine):
    with closing(Ledger(str(machine.root), ".barca")) as ledger:
        return outbox.pending_runs(ledger)


def test_one_computes_and_the_others_reuse_the_server_too(team, ann, bob):
    report = ann.update("total")
    assert (bob.get("total"), bob.ran) == (report["final_output"], [])
    assert team.server.states() == {"raw": "cached", "total": "cached"}
    assert (team.server.get("total"), team.server.ran) == (report["final_output"], [])
    first = team.server.runs()[-1]
    assert (first["triggered_by"], first["client_run_id"]) == ("client", report["run_id"])
    assert (first["status"], first["steps_executed"]) == ("success", 2)


def test_the_servers_own_results_are_the_teams(team, ann):
    assert team.server.get("total") == ann.get("total")
    assert ann.ran == []


def test_an_edit_is_a_miss_for_its_author_alone(team, ann, bob):
    before = ann.get("total")
    ann.write(CHAIN.replace("+ 1", "+ 2"))
    assert (ann.get("total") != before, ann.ran) == (True, ["total"])
    assert bob.get("total") == team.server.get("total") == before
    assert bob.ran == team.server.ran == []


def test_observed_dependencies_are_checked_where_the_step_would_run(team, ann, bob):
    team.reads["raw"] = [(observed.FILE, "in.csv")]
    (ann.root / "in.csv").write_text("one")
    (bob.root / "in.csv").write_text("two")
    anns = ann.get("total")
    assert (bob.get("total") != anns, bob.ran) == (True, ["raw", "total"])
    (bob.root / "in.csv").write_text("one")
    assert (bob.get("total"), bob.ran) == (anns, [])


def test_a_refresh_reaches_those_who_had_the_old_result(team, ann, bob):
    everywhere(KEYED, team, ann, bob)
    old = ann.get("part")
    assert bob.get("part") == team.server.get("part") == old
    new = ann.get("part", refresh=["part"], selection={"k": ["7"]})
    assert new["k=7"] != old["k=7"]
    assert bob.get("part") == team.server.get("part") == old | new
    assert bob.ran == team.server.ran == []


def test_only_what_changed_travels_or_is_looked_at(team, ann, bob, monkeypatch):
    everywhere(KEYED, team, ann, bob)
    ann.get("part"), bob.get("part"), ann.get("part"), bob.get("part")
    ann.get("part", refresh=["part"], selection={"k": ["7"]})
    asked, candidates = set(), Ledger.candidates
    monkeypatch.setattr(Ledger, "candidates", lambda *a: asked.add(a[2]) or candidates(*a))
    bob.get("part"), ann.get("part")
    assert team.listed == [0, 40, 0, 0, 0, 1, 0]
    assert asked == {"k=7"}


def test_a_large_node_goes_in_parts_and_comes_in_pages(team, ann, bob, monkeypatch):
    everywhere(KEYED, team, ann, bob)
    monkeypatch.setattr(team_server, "PAGE", 16)
    monkeypatch.setattr(outbox, "PART", 16)
    assert ann.get("total") == bob.get("total")
    assert (len(team.posts), team.listed, bob.ran) == (3 + 1, [0, 16, 16, 9], [])
    assert [run["steps_executed"] for run in team.server.runs()] == [0, 41]


def test_a_dry_run_goes_by_the_team_and_posts_nothing(team, ann, bob):
    ann.get("total")
    assert bob.update("total", dry_run=True)["summary"] == {"will_run": 0, "cached": 2, "unknown": 0}
    assert len(team.posts) == 1


def test_a_pin_is_the_teams_whatever_the_code_until_someone_refreshes_it(team, ann, bob):
    everywhere(PINNED, team, ann, bob)
    with pytest.raises(UsageError, match="never been computed"):
        bob.get("total")
    pin = ann.get("raw", refresh=["raw"])
    bob.write(PINNED.replace("return 1", "return 2"))
    assert bob.get("raw") == pin
    moved = bob.get("raw", refresh=["raw"])
    assert ann.get("raw") == team.server.get("raw") == moved != pin


def test_a_newcomer_gets_the_kept_keys_that_older_code_computed(team, ann):
    source = """
@sensor()
def listed(): ...
@asset(partitions={"k": partitions_from(listed, keep=True)})
def part(k): return 1
"""
    everywhere(source, team, ann)
    team.values["listed"] = [1, 2]
    first = ann.get("part")
    team.values["listed"] = [2]
    (newcomer := team.laptop("newcomer")).write(source.replace("return 1", "return 2"))
    assert (newcomer.get("part")["k=1"], newcomer.ran) == (first["k=1"], ["listed", "part[k=2]"])


def test_a_branch_on_which_it_is_not_manual_does_not_move_the_pin(team, ann, bob):
    everywhere(PINNED, team, ann, bob)
    pin = bob.get("raw", refresh=["raw"])
    assert ann.get("raw") == pin
    ann.write(CHAIN.replace("return 1", "return 2"))
    hers = ann.get("raw")
    assert ann.said("keeps its pin") and not owed(ann)
    assert bob.get("raw") == team.server.get("raw") == pin != hers == ann.get("raw")
    ann.write(PINNED)
    assert ann.get("raw") == pin


def test_what_a_local_run_makes_stays_private(team, ann, bob):
    everywhere(PINNED, team, ann, bob)
    private = ann.get("total", refresh=["raw"], local=True)
    assert team.posts == team.listed == []
    with pytest.raises(UsageError, match="never been computed"):
        ann.get("total")
    shared = bob.get("total", refresh=["raw"])
    assert ann.get("total") == shared != private
    assert ann.get("total", refresh=["raw"], local=True) != shared
    assert ann.get("total") == bob.get("total") == shared


def test_tasks_and_sensors_stay_on_their_machine(team, ann, bob):
    source = CHAIN.replace("@asset()", "@sensor()") + '@task(inputs={"t": total})\ndef send(t): pass'
    everywhere(source, team, ann, bob)
    ann.update("send", command="run")
    bob.update("send", command="run")
    assert bob.ran == ["raw", "send"]
    assert [(run["command"], run["target"]) for run in team.server.runs()] == [("run", "send")] * 2
    assert '"pipeline.py:raw"' not in json.dumps([json.loads(post)["post"] for post in team.posts])


def test_a_file_outside_the_project_counts_only_where_it_exists(team, ann, bob, tmp_path):
    (scan := tmp_path / "scans" / "a.txt").parent.mkdir()
    scan.write_text("1")
    team.reads["raw"] = [(observed.FILE, str(scan)), observed.ORIGIN]
    value = ann.get("raw")
    assert (bob.get("raw"), bob.ran) == (value, [])
    shutil.rmtree(scan.parent)
    assert (bob.get("raw"), bob.ran) == (value, [])
    scan.parent.mkdir()
    scan.write_text("2")
    assert (bob.get("raw") != value, bob.ran) == (True, ["raw"])


def test_a_failed_run_shares_the_steps_that_succeeded(team, ann, bob):
    team.failing = {"total"}
    with pytest.raises(BarcaError):
        ann.get("total")
    team.failing = set()
    bob.get("total")
    assert bob.ran == ["total"]
    assert team.server.runs()[-1]["failed_node"] == "pipeline.py:total"


def test_a_post_that_fails_is_kept_and_sent_by_the_next_command(team, ann, bob):
    team.refuse_posts()
    value = ann.get("total")
    assert ann.said("is not recorded on the server")
    assert (ann.get("total"), ann.ran, len(owed(ann))) == (value, [], 1)
    assert ann.said("is still not recorded")
    team.accept_posts()
    ann.get("raw")
    assert ann.said("recorded run") and not owed(ann)
    assert (bob.get("total"), bob.ran) == (value, [])


def test_a_post_whose_answer_is_lost_is_recorded_once(team, ann):
    def lose_the_answer(deliver):
        deliver()
        raise Unreachable("cannot reach the server", "")

    team.on_post = lose_the_answer
    ann.get("total")
    team.accept_posts()
    ann.get("total")
    assert [run["steps_executed"] for run in team.server.runs()] == [0, 2]
    with closing(Ledger(str(team.server.root), ".barca")) as ledger:
        assert (ledger.count("records"), ledger.history("pipeline.py:raw").results) == (2, 1)


def test_a_late_post_does_not_overrule_a_refresh_made_meanwhile(team, ann, bob):
    team.refuse_posts()
    ann.get("raw")
    team.accept_posts()
    newer = bob.get("raw")
    assert ann.get("raw") == bob.get("raw") == team.laptop("cy").get("raw") == newer


def test_nor_does_it_when_the_server_has_since_gone_back_to_an_older_result(team, ann, bob):
    team.server.write(CHAIN.replace("return 1", "return 2"))
    team.server.get("raw")
    team.refuse_posts()
    ann.get("raw")
    team.accept_posts()
    newer = bob.get("raw")
    team.server.get("raw")
    assert ann.get("raw") == team.laptop("cy").get("raw") == newer


def test_a_clock_that_is_a_day_ahead_outranks_nothing(team, ann, bob):
    team.refuse_posts()
    ann.get("raw")
    body = json.loads(team.posts[0])
    body["post"]["sent"] += 86400
    body["post"]["bundle"]["records"][0][8] += 86400
    team.server.ask(msgspec.convert(body, RecordRun))
    team.accept_posts()
    assert bob.get("raw", refresh=["raw"]) == team.laptop("cy").get("raw")


def test_two_who_race_to_other_bytes_hear_of_it(team, ann, bob):
    def bob_is_quicker(deliver):
        team.accept_posts()
        bob.get("raw")
        return deliver()

    team.on_post = bob_is_quicker
    assert ann.update("raw")["steps"][0]["bytes_changed"]
    assert ann.get("raw") == bob.get("raw")


def refuse_uploads(monkeypatch):
    def refuse(*_):
        raise connections.StoreError("no room")

    monkeypatch.setattr(uploads, "send", refuse)


def test_a_result_is_posted_only_once_it_is_uploaded(team, ann, bob, monkeypatch):
    with monkeypatch.context() as patch:
        refuse_uploads(patch)
        value = ann.get("total")
    assert team.posts == [] and ann.said("the store does not have 2 results of it yet")
    ann.get("total")
    assert (bob.get("total"), bob.ran) == (value, [])


def test_the_server_lists_its_own_result_only_once_it_is_uploaded(team, ann, monkeypatch):
    old = team.server.get("raw")
    with monkeypatch.context() as patch:
        refuse_uploads(patch)
        new = team.server.get("raw", refresh=["raw"])
    assert ann.get("raw") == old
    team.server.get("raw")
    assert ann.get("raw") == new


def test_an_object_that_the_store_lost_before_the_post_is_uploaded_again(team, ann, bob):
    def lose_everything(deliver):
        shutil.rmtree(team.store / "default/artifacts/pipeline.py--raw")
        return deliver()

    team.on_post = lose_everything
    value = ann.get("raw")
    assert ann.said("the server's store lacks 1 result") and team.server.runs() == []
    team.accept_posts()
    ann.get("raw")
    assert (bob.get("raw"), bob.ran) == (value, [])


def test_an_object_that_the_store_lost_later_is_computed_for_everyone(team, ann, bob):
    ann.get("raw")
    shutil.rmtree(team.store / "default/artifacts/pipeline.py--raw")
    value = bob.get("raw")
    assert bob.ran == ["raw"]
    assert team.laptop("cy").get("raw") == ann.get("raw") == value


def test_a_long_run_shares_its_results_before_it_ends(team, ann, bob, monkeypatch):
    everywhere(KEYED, team, ann, bob)
    monkeypatch.setattr(posting, "PROGRESS_SECONDS", 0)
    monkeypatch.setattr(uploads, "_SAVE_SECONDS", 0)
    team.refuse_posts()
    team.lingers = lambda: not (team.posts or time.sleep(0.01))
    ann.get("total")
    early = msgspec.json.decode(team.posts[0], type=RecordRun)
    team.server.ask(early)
    assert [run["status"] for run in team.server.runs()] == ["interrupted"]
    assert bob.update("part", dry_run=True)["summary"]["cached"] == len(early.post.bundle.records) > 0
    team.accept_posts()
    ann.get("total")
    assert [(run["status"], run["steps_executed"]) for run in team.server.runs()][1:] == [("success", 41)]
    assert (bob.get("total"), bob.ran) == (ann.get("total"), [])


def test_a_server_with_another_ledger_is_not_taken_to_have_the_old_results(team, ann, bob):
    everywhere(KEYED, team, ann, bob)
    ann.get("total"), bob.get("total")
    shutil.rmtree(team.server.root / ".barca")
    value = bob.get("total")
    assert len(bob.ran) == 41
    assert (ann.get("total"), ann.ran) == (value, [])


def test_another_store_or_environment_is_refused_with_both_names(team, ann):
    ann.environ["BARCA_ENV"] = "dev"
    with pytest.raises(UsageError, match="environment is default, and this command's is dev"):
        ann.get("raw")
    ann.environ |= {"BARCA_ENV": "", "BARCA_REMOTE_URI": f"{team.base}/other"}
    with pytest.raises(UsageError, match=r"store/default/artifacts, and this project's is .*other/default"):
        ann.get("raw")
    ann.environ["BARCA_REMOTE_URI"] = ""
    with pytest.raises(UsageError, match=r"no \[remote\]"):
        ann.get("raw")
    assert ann.ran == [] and not (ann.root / ".barca").exists()


def test_a_client_takes_no_backups(team, ann):
    ann.get("raw"), ann.get("total", local=True)
    assert not (team.store / "default/state").exists()


def _with_reads(name):
    def spoil(post):
        reads = Reads(((observed.FILE, name, "0"),))
        post.bundle.reads[observed.reads_id(reads)] = reads

    return spoil


def _with_artifact(**changes):
    def spoil(post):
        outcome = post.bundle.records[0].outcome
        given = {k: v(getattr(outcome.artifact, k)) for k, v in changes.items()}
        outcome.artifact = msgspec.structs.replace(outcome.artifact, **given)

    return spoil


SPOILED = [
    _with_artifact(path=lambda path: path.replace("pipeline.py--raw", "..")),
    _with_artifact(path=lambda path: path.replace("pipeline.py--raw", "a/../../b")),
    _with_artifact(path=lambda path: path.replace(".barca/artifacts", "src")),
    _with_artifact(path=lambda path: f"/{path}"),
    _with_artifact(format=lambda _: "pickle"),
    _with_artifact(digest=lambda _: "0" * 64),
    _with_artifact(size=lambda _: 2**64),
    _with_reads("../other/file"),
    _with_reads("a\0b"),
    lambda post: post.bundle.packs.__setitem__(0, "../state/x.zip"),
    lambda post: post.bundle.packs.clear(),
    lambda post: post.bundle.definitions.clear(),
    lambda post: post.bundle.reads.update(x=Reads((), "x")),
    lambda post: setattr(post.bundle.records[0], "created", 1e300),
    lambda post: setattr(post.bundle.records[0], "run_hash", "short"),
    lambda post: setattr(post.bundle.records[0], "node", "\0a"),
    lambda post: setattr(post.bundle.records[0].outcome, "artifact", None),
    lambda post: setattr(post.bundle.records[0].outcome, "reads", ("0" * 32,)),
]


def test_the_server_records_nothing_of_a_post_that_is_malformed_or_not_in_its_store(team, ann):
    team.refuse_posts()
    ann.get("raw")
    for spoil in (*SPOILED, _with_artifact(size=lambda size: size + 1)):
        asked = msgspec.json.decode(team.posts[0], type=RecordRun)
        spoil(asked.post)
        with pytest.raises(UsageError, match="malformed" if spoil in SPOILED else "lacks") as refusal:
            team.server.ask(asked)
        assert isinstance(refusal.value, Conflict) == (spoil not in SPOILED)
    assert team.server.runs() == []


@pytest.mark.parametrize(
    "shape", [{"type": "table"}, {"type": "list", "rows": 2**70}, {"type": "files", "files": "many"}, {}]
)
def test_a_shape_that_status_could_not_show_is_left_out(team, ann, shape):
    team.refuse_posts()
    ann.get("raw")
    asked = msgspec.json.decode(team.posts[0], type=RecordRun)
    _with_artifact(shape=lambda _: shape)(asked.post)
    team.server.ask(asked)
    assert team.server.ask(Status())["nodes"][0]["shape"] == {"type": "json"}


def test_status_shows_a_result_of_files_whose_shape_was_left_out():
    assert _shape_text({"type": "files"}) == "files"
    assert _shape_text({"type": "files", "files": 2}) == "2 files"


def test_a_store_that_is_gone_is_an_error_and_not_a_reason_to_compute(team, ann, bob):
    ann.get("total")
    bob.update("total", dry_run=True)
    team.store.rename(team.base / "unmounted")
    with pytest.raises(InfraError, match="could not fetch"):
        bob.get("total")


@pytest.mark.parametrize("seed", range(4))
def test_after_any_history_two_with_the_same_code_agree(team, ann, bob, seed):
    random, source = Random(seed), KEYED.replace("40", "3")
    machines = [ann, bob, team.server]
    versions = [source, source.replace("return k", "return -k"), source.replace("len(", "sum(")]
    for _ in range(12):
        one, code = random.choice(machines), random.choice(versions)
        one.write(code)
        (team.refuse_posts if random.random() < 0.3 else team.accept_posts)()
        refresh = {"refresh": ["part"]} if random.random() < 0.5 else {}
        one.get("part", local=random.random() < 0.2, selection={"k": [str(random.randrange(3))]}, **refresh)
        team.accept_posts()
        if random.random() < 0.5:
            one, other = random.sample(machines, 2)
            one.write(code), other.write(code)
            other.get("part")  # which sends what it owed
            assert (one.get("total"), []) == (other.get("total"), other.ran)


def test_an_override_is_shared_only_with_those_who_give_it_too(team):
    team.write('@asset(inputs={"rate": param("rate", default=1)})\ndef model(rate): pass')
    ann, bob = team.laptop("ann"), team.laptop("bob")
    tuned = ann.get("model", params={"rate": "2"})
    assert team.server.runs()[0]["params"] == {"rate": 2}
    assert bob.get("model") != tuned
    assert (bob.get("model", params={"rate": 2}), bob.ran) == (tuned, [])
