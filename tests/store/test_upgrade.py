"""Results that were recorded before Barca watched every reader are no hits, unless they are accepted.

The archive was made by commit 56b7114, and must never be made again with a later one. It holds a project
after `barca get rate --refresh rate`, `barca run announce`, `barca get total` and `barca state backup`.

    edition (scheduled sensor) -> sales (2 keys) -> units (cutoff, checked) -> total -> announce (task)
                                                              rate (Manual) ---^
"""

import shutil
import tarfile
from pathlib import Path

import pytest
from support.harness import until

RUNS = ["9cb0c8f85eac", "288ca44d24d4", "082bcfe2374b"]


@pytest.fixture
def released(project):
    with tarfile.open(Path(__file__).with_name("made_before_closer_tracking.tar.xz")) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(project.root.parent)
    return project


def ran(report):
    return [step["id"].partition(":")[2] for step in report["steps"] if step["status"] == "ran"]


@pytest.mark.parametrize("restored", [False, True], ids=["kept", "backup"])
def test_its_pin_history_and_logs_are_whole_and_the_rest_is_computed_once(released, restored):
    if restored:
        shutil.rmtree(released.root / ".barca/ledger")
        (released.root / ".barca/metadata.db").unlink()
        released.json("state", "restore")
    released.write("rate.txt", "99")
    assert released.status()["sales"]["cache"]["changed"][0] == "Barca's version"
    done = released.json("get", "total", "-o", "value")
    assert ran(done) == ["edition", "sales", "units", "is_positive", "total"]
    assert done["final_output"] == 140
    assert [run["run_id"] for run in released.json("history")["runs"]] == [done["run_id"], *RUNS]
    assert [line["line"] for line in released.json("logs", RUNS[1])] == ["the total is 140"]
    assert ran(released.json("get", "total")) == ["edition"]


def test_accept_keeps_every_result_and_no_tick_repeats_the_task(released):
    report = released.json("accept")
    accepted = {each["id"].partition(":")[2]: each["steps"] for each in report["accepted"]}
    assert (accepted, report["stale"]) == ({"rate": 1, "sales": 2, "units": 1, "total": 1, "announce": 1}, [])
    assert released.states()["rate"] == "cached"
    assert ran(released.json("get", "total")) == ["edition", "is_positive"]
    assert released.json("accept")["accepted"] == []

    def ticks():
        return released.json("history", "--triggered-by", "schedule", "--status", "success")["runs"]

    released.serve()
    until(ticks)
    assert ticks()[-1]["steps_executed"] == 1
    released.write("price.txt", "3")
    until(lambda: any(run["steps_executed"] > 1 for run in ticks()))
    assert released.value("total") == 210
