"""Backups in a directory store, and `barca state`, on ledgers with made-up runs."""

import json
import os
import pty
import shutil
import subprocess

import pytest
from support.harness import BARCA
from support.ledgers import add, begin, end, opened, query

from barca.commands.base import CommandContext
from barca.runtime.events import Observer
from barca.runtime.project import open_ledger
from barca.settings.config import load_settings
from barca.store.backups import create


class Notes(Observer, list):
    note = list.append


@pytest.fixture
def store(project, monkeypatch):
    monkeypatch.setattr(create, "_SLOW_SECONDS", 1000)
    project.env |= {"BARCA_REMOTE_URI": str(project.outside / "store"), "BARCA_ENGINE": "off"}
    return project.outside / "store/default/state/backups"


def run(project, records=1, **env):
    notes = Notes()
    context = CommandContext(load_settings(str(project.root), project.env | env), notes)
    with open_ledger(context.settings) as ledger:
        going = begin(ledger)
        for _ in range(records):
            add(ledger, "p.py:a", version=going.run_id)
        end(ledger, going)
        context.export_and_back_up(ledger)
    return " ".join(notes)


def names(folder, suffix=".db"):
    return sorted((path.stem for path in folder.glob(f"2*{suffix}")), reverse=True)


def runs(project, *flags):
    return project.json("history", *flags)["total"]


def test_each_place_keeps_the_five_newest_with_sidecars(project, store):
    for _ in range(7):
        assert "backed up" in run(project)
    (store / "mine.db").touch()
    assert run(project, records=0) == run(project, BARCA_REMOTE="off") == ""
    run(project)
    local = project.root / ".barca/backups"
    assert names(store) == names(store, ".json") == names(local) == names(local, ".json")
    assert (store / "mine.db").exists()
    listed = project.json("state", "backups")["backups"]
    assert [each["rows"] for each in listed] == [19, 14, 12, 10, 8]
    assert {(each["where"], each["agree"], each["mine"]) for each in listed} == {("both", True, True)}
    assert listed[0]["name"] in project.cli("state", "backups", "--pretty").stdout


def test_a_new_store_gets_a_backup_from_a_cached_run(project, store):
    run(project)
    assert "backed up" in run(project, records=0, BARCA_REMOTE_URI=str(project.outside / "new"))


def test_damage_in_the_export_is_repaired_and_not_backed_up(project, store):
    run(project, records=200)
    export = project.root / ".barca/metadata.db"
    data = bytearray(export.read_bytes())
    page = data.index(b"success", 40_000) // 4096 * 4096
    data[page : page + 4096] = b"\xff" * 4096
    export.write_bytes(data)
    assert "was damaged" in run(project)
    assert query(store / f"{names(store)[0]}.db", "select count(*) from materializations") == [(201,)]


def test_a_sensor_that_repeats_its_value_is_no_reason_for_a_backup(tmp_path):
    news = []
    for version in "aab":
        with opened(tmp_path) as ledger:
            going = begin(ledger)
            add(ledger, "p.py:feed", version=version, value=version)
            end(ledger, going)
            news.append(ledger.needs_backup)
    assert news == [True, False, True]


def test_slow_backups_come_at_an_interval(project, store, monkeypatch):
    monkeypatch.setattr(create, "_SLOW_SECONDS", 0)
    run(project)
    pace = project.root / ".barca/backups/pace.json"
    pace.write_text(json.dumps(json.loads(pace.read_text()) | {"seconds": 2.5}))
    assert "one every 3 minutes" in run(project)
    assert len(names(store)) == 1
    pace.write_text(json.dumps(json.loads(pace.read_text()) | {"at": 1}))
    assert "backed up" in run(project, records=0)
    assert project.json("state", "backup")["name"] == f"{names(store)[0]}.db"
    assert len(names(store)) == 3


def test_a_backup_that_the_store_refuses_is_sent_by_the_next_run(project, store):
    (project.outside / "store").touch()
    assert "warning: the backup did not reach the store" in run(project)
    (name,) = names(project.root / ".barca/backups", ".unsent")
    (project.outside / "store").unlink()
    run(project, records=0)
    assert (names(store), names(project.root / ".barca/backups", ".unsent")) == ([name], [])


def test_restore_does_not_choose_from_part_of_the_backups(project, store):
    run(project)
    (name,) = names(store)
    shutil.rmtree(project.outside / "store")
    (project.outside / "store").touch()
    assert project.error("state", "restore")["code"] == 3
    assert project.error("state", "restore", "--from", "1")["code"] == 3
    assert project.json("state", "restore", "--from", name)["rows"] == 2
    assert project.json("state", "restore", BARCA_REMOTE="off")["rows"] == 2


def test_runs_on_a_wiped_machine_do_not_push_out_its_last_backup(project, store):
    run(project, records=40)
    (precious,) = names(store)
    shutil.rmtree(project.root / ".barca")
    assert "barca state backups" in run(project)
    for _ in range(6):
        run(project)
    assert (len(names(store)), names(store)[-1]) == (6, precious)
    assert project.json("state", "restore", "--from", precious)["rows"] == 41


def test_a_damaged_backup_is_refused_before_anything_is_replaced(project, store):
    assert project.error("state", "restore")["code"] == 2
    assert not (project.root / ".barca").exists()
    for _ in range(3):
        run(project)
    newest, second, _ = names(store)
    local = project.root / ".barca/backups"
    for folder, name in ((local, newest), (store, newest), (local, second)):
        data = (folder / f"{name}.db").read_bytes()
        (folder / f"{name}.db").write_bytes(data.replace(b"p.py:a", b"p.py:b"))
    (project.root / "cut.db").write_bytes(data[:9000])
    before = sorted(os.listdir(project.root / ".barca"))
    assert "restore --from 2" in project.error("state", "restore")["remediation"]
    for bad in ("cut.db", "barca.toml", "9"):
        assert project.error("state", "restore", "--from", bad)["code"] == 2
    assert (runs(project), sorted(os.listdir(project.root / ".barca"))) == (3, before)

    restored = project.json("state", "restore", "--from", "2")
    assert (restored["from"], runs(project)) == ("store", 2)
    assert query(project.root / ".barca/metadata.db", "select count(*) from runs") == [(2,)]
    project.json("state", "restore", "--from", restored["pre_restore"])
    assert runs(project) == 3


def test_reset_asks_first_and_can_be_undone(project):
    project.env |= {"BARCA_ENV": "dev"}
    run(project)
    for answer, left in (("n", 1), ("y", 0)):
        ours, theirs = pty.openpty()
        os.write(ours, f"{answer}\n".encode())
        done = subprocess.run(
            [BARCA, "state", "reset"], stdin=theirs, capture_output=True, cwd=project.root, env=project.env
        )
        os.close(ours), os.close(theirs)
        assert (done.returncode, runs(project)) == (0, left)
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "cwd": project.root, "env": project.env}
    assert subprocess.run([BARCA, "state", "reset"], **options).returncode == 2
    project.json(*json.loads(done.stdout)["undo"].split()[1:])
    assert runs(project) == 1


@pytest.mark.parametrize("harm", [lambda data: data[:9000], lambda data: b"x" * len(data)])
def test_a_damaged_ledger_names_the_way_back(project, harm):
    run(project)
    data = project.root / ".barca/ledger/data.mdb"
    data.write_bytes(broken := harm(data.read_bytes()))
    project.json(*project.error("history")["remediation"].split("`")[1].split()[1:])
    assert runs(project) == 1
    assert [path.read_bytes() for path in project.root.glob(".barca/ledger.unreadable-*/data.mdb")] == [
        broken
    ]
    data.write_bytes(broken)
    project.json("state", "reset", "--yes")
    assert runs(project) == 0
