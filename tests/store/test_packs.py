"""The small results of a node with many keys, which are stored in packs."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from contextlib import closing

import pytest
from msgspec import structs
from support.teammates import Team

from barca.commands.gc import Gc
from barca.errors import UsageError
from barca.planner.hashing import digest
from barca.store import artifacts, packs, values
from barca.store.ledger.ledger import Ledger
from barca.store.remote import connections
from barca.store.team.bundles import check_artifacts

KEYED = """
@asset(partitions={"k": partitions(range(40))})
def part(k): return k

@asset(inputs={"parts": collect(part)})
def total(parts): return len(parts)
"""


def write(root, value, writer, key="a"):
    with closing(writer):
        return artifacts.write(
            str(root), f".barca/artifacts/n_k_{key}", digest(key), values.pack(value, None), writer
        )


def files_in(root, folder=".barca"):
    return sorted(path for path in (root / folder / "artifacts").rglob("*") if path.is_file())


def packed_bytes(root):
    return sum(path.stat().st_size for path in root.glob(".barca/artifacts/.packs/*"))


def test_small_values_share_files_and_large_ones_do_not(tmp_path):
    writer, given = packs.Writer(), [*(["x" * 1000, n] for n in range(100)), {1, 2}, "x" * 5000]
    stored = [write(tmp_path, value, writer, str(n)) for n, value in enumerate(given)]
    assert len(files_in(tmp_path)) == 4 + 1 and not stored[-1].pack
    assert [values.load(artifacts.source(str(tmp_path), each), each.format, None) for each in stored] == given


def test_damage_costs_only_the_member_that_it_touches(tmp_path):
    root, writer = str(tmp_path), packs.Writer()
    first, second = write(tmp_path, "first", writer), write(tmp_path, "second", writer, "b")
    (pack,) = files_in(tmp_path)
    pack.write_bytes(pack.read_bytes().replace(b"first", b"fir5t")[:-2])  # as a killed writer leaves it
    third = write(tmp_path, "third", writer, "c")
    assert [artifacts.intact(root, each) for each in (first, second, third)] == [False, False, True]
    with pytest.raises(artifacts.Damaged):
        artifacts.read_bytes(root, first)
    artifacts.put(root, first, b'"first"')
    assert artifacts.read_bytes(root, first) == b'"first"'


def test_a_file_is_written_out_once_and_again_if_it_was_changed(tmp_path):
    root, artifact = str(tmp_path), write(tmp_path, [1], packs.Writer())
    file = tmp_path / artifact.path
    assert not file.exists() and artifacts.exists(root, artifact)
    assert [artifacts.write_out(root, artifact) for _ in range(2)] == [True, False]
    file.write_text("[2]")
    assert artifacts.read_bytes(root, artifact) == b"[1]"
    assert artifacts.write_out(root, artifact) and file.read_text() == "[1]"
    (tmp_path / packs.path_of(artifact)).unlink()
    assert artifacts.read_bytes(root, artifact) == b"[1]"


def test_another_machine_cannot_name_a_pack_outside_the_folder(tmp_path):
    artifact = write(tmp_path, [1], packs.Writer())
    check_artifacts([artifact], [""], ".barca")
    with pytest.raises(UsageError, match="names a pack"):
        check_artifacts([structs.replace(artifact, pack="../../x")], [""], ".barca")


@pytest.fixture
def team(tmp_path, monkeypatch):
    monkeypatch.setattr(packs, "FROM_KEYS", 10)
    made = Team(tmp_path, monkeypatch)
    made.write(KEYED)
    made.values["part"] = "x" * 700
    yield made
    connections.disconnect()


@pytest.fixture
def ann(team):
    """A machine with no server and no store, which has computed everything."""
    made = team.laptop("ann")
    made.environ = {}
    made.get("total")
    return made


def refresh(machine, keys):
    machine.update("part", refresh=["part"], selection={"k": list(map(str, keys))})


def current(machine):
    with closing(Ledger(str(machine.root), ".barca")) as ledger:
        ids = [ledger.candidates("pipeline.py:part", f"k={key}")[0][1] for key in range(40)]
        return [ledger.record(each).artifact for each in ids]


def test_gc_gives_back_the_space_of_superseded_members_and_keeps_the_others(team, ann):
    team.values["part"] = 0
    refresh(ann, range(0, 40, 2))
    before, predicted = packed_bytes(ann.root), ann.ask(Gc(max_size="off", dry_run=True))
    report = ann.ask(Gc(max_size="off"))
    assert report["evicted_files"] == predicted["evicted_files"] == 20
    assert packed_bytes(ann.root) == before - 20 * 710
    assert report["after_bytes"] == ann.ask(Gc(max_size="off"))["size_bytes"] < report["size_bytes"]
    assert all(artifacts.intact(str(ann.root), each) for each in current(ann))
    assert ann.ask(Gc(max_size="off"))["evicted_files"] == 0


def test_a_file_that_was_written_out_is_evicted_before_any_member(ann):
    artifacts.write_out(str(ann.root), last := current(ann)[-1])
    size = ann.ask(Gc(max_size="off"))["size_bytes"]
    assert len(ann.ask(Gc(max_size=str((size - 100) * 5 // 4)))["evicted"]) == 1
    assert not (ann.root / last.path).exists()
    assert all(artifacts.intact(str(ann.root), each) for each in current(ann))


def test_evicted_members_are_computed_again(ann):
    assert ann.ask(Gc(max_size="1"))["evicted_files"] == 41 and not files_in(ann.root)
    ann.get("total")
    assert len(ann.ran) == 41


def test_bytes_that_no_record_names_are_spared_for_a_minute_and_then_removed(team, ann):
    pack, size = ann.root / packs.path_of(current(ann)[0]), packed_bytes(ann.root)
    with pack.open("ab") as file:
        file.write(b"of a killed run")
    team.values["part"] = 0
    refresh(ann, [0])
    assert ann.ask(Gc(max_size="off"))["evicted_files"] == 0
    os.utime(pack, (0, 0))
    assert [each["tier"] for each in ann.ask(Gc(max_size="off"))["evicted"]] == ["leftovers", "superseded"]
    assert pack.stat().st_size == size - 710


def test_gc_leaves_a_pack_alone_while_a_worker_has_it_open(team, ann):
    root, first = str(ann.root), current(ann)[0]
    data = artifacts.read_bytes(root, first)
    late = structs.replace(first, path=first.path + "2")
    team.values["part"] = 0
    refresh(ann, [0])
    (ann.root / packs.path_of(first)).write_bytes(b"")
    with closing(packs.Writer()) as writer:
        writer.append(root, first, data)
        assert ann.ask(Gc(max_size="off"))["evicted_files"] == 0
        writer.append(root, late, data)
    assert artifacts.read_bytes(root, late) == data


def test_a_member_is_not_added_to_a_pack_that_eviction_has_just_replaced(tmp_path, monkeypatch):
    root, writer, lock = str(tmp_path), packs.Writer(), fcntl.flock
    first = write(tmp_path, "first", writer)

    def lock_after_eviction(*arguments):
        monkeypatch.undo()
        packs.keep_only(f"{root}/{packs.path_of(first)}", [first])
        lock(*arguments)

    monkeypatch.setattr(fcntl, "flock", lock_after_eviction)
    second = write(tmp_path, "second", writer, "b")
    assert fcntl.flock is lock and artifacts.intact(root, first) and artifacts.intact(root, second)


def test_a_teammate_downloads_members_into_a_pack(team):
    ann, bob = team.laptop("ann"), team.laptop("bob")
    ann.get("total")
    bob.write(KEYED.replace("len(parts)", "len(parts) + 1"))
    bob.get("total")
    assert bob.ran == ["total"] and len(files_in(bob.root)) <= 2 + 1
    assert all(artifacts.intact(str(bob.root), each) for each in current(bob))


def test_reused_members_outlive_the_other_environment(ann):
    ann.environ = {"BARCA_ENV": "dev"}
    ann.get("total", reuse="default")
    assert ann.ran == [] and len(files_in(ann.root, ".barca/envs/dev")) == 2
    shutil.rmtree(ann.root / ".barca/artifacts")
    ann.write(KEYED.replace("len(parts)", "len(parts) + 1"))
    ann.get("total")
    assert ann.ran == ["total"]


MANY = """
    import polars as pl
    KEYS = partitions(range(1001))

    @asset(partitions={"k": KEYS})
    def part(k): return {"n": k}

    @asset(partitions={"k": KEYS}, inputs={"part": part})
    def pair(k, part): return (part["n"], 1)

    @asset(inputs={"parts": collect(part), "pairs": collect(pair)})
    def total(parts: pl.DataFrame, pairs): return [parts["n"].sum(), sum(one for _, one in pairs)]
"""


def test_every_command_reads_packed_results_and_only_a_path_makes_a_file(project):
    project.pipeline(MANY)
    assert project.value("total") == [500500, 1001]
    few = len(files_in(project.root))
    assert few < 20
    assert project.value("pair", "--partition", "k=7") == {"k=7": [7, 1]}
    assert project.json("sql", "select sum(n) as n from part")["rows"] == [{"n": 500500}]
    assert project.status("--sample", "1")["part"]["shape"]["sample"].keys() == {"n"}
    script = "import barca; print(barca.get('pair')['k=7'], barca.load('part')['k=8'])"
    options = {"cwd": project.root, "env": project.env, "text": True}
    assert subprocess.check_output([sys.executable, "-c", script], **options) == "(7, 1) {'n': 8}\n"
    assert project.cli("tag", "part", "first").returncode == 0
    assert len(files_in(project.root)) == few

    for key, past in ((5, ()), (6, ("--at", "first"))):
        path = project.cli("get", "part", "--partition", f"k={key}", "-o", "path", *past).stdout.strip()
        assert json.loads((project.root / path).read_text()) == {"n": key}

    project.json("gc", "--max-size", "1")
    assert project.executed("total") == 1001 + 1  # the tag kept `part`


def test_a_changed_member_is_computed_again_and_sinks_are_written_from_packs(project):
    project.pipeline(
        """
        @sink("out/part.txt")
        @asset(partitions={"k": partitions(range(1001))})
        def part(k): return f"value {k}."

        @asset(inputs={"parts": collect(part)})
        def total(parts): return parts[1000]
        """
    )
    assert project.value("total") == (project.root / "out/part_k_1000.txt").read_text() == "value 1000."
    for pack in project.root.glob(".barca/artifacts/.packs/*"):
        pack.write_bytes(pack.read_bytes().replace(b"value 1000.", b"value 9999."))
    project.edit("parts[1000]", "parts[-1]")
    report = project.json("get", "total", "-o", "value")
    assert (report["final_output"], report["steps_executed"]) == ("value 1000.", 2)


def test_packed_results_go_to_and_from_the_nodes_of_a_cluster(cluster_project):
    cluster_project.pipeline(MANY)
    assert cluster_project.value("total") == [500500, 1001]
    assert len(files_in(cluster_project.root)) < 40
