"""What the engine and its runners prepare between commands."""

import os
from unittest.mock import Mock

import pytest
from support.sources import read, step, write

from barca.daemon import prewarm, runners
from barca.daemon.prewarm import PrewarmHint
from barca.planner.analysis import source
from barca.runtime.messages import Warm
from barca.settings.config import load_settings

PROJECT = "N = <<1|2>>" + step("N") + "--- other.py\nfrom barca import asset\n@asset()\ndef w(): ..."


def test_reading_ahead_keeps_nothing_that_an_edit_outdates(tmp_path):
    write(tmp_path, PROJECT)
    files = [str(tmp_path / name) for name in ("pipeline.py", "other.py")]
    PrewarmHint(load_settings(str(tmp_path), {}), files, Warm(str(tmp_path), 1, {}, []), 1).read_project()
    assert all(file in source._parsed for file in files)
    before = read(tmp_path).find("v").code.parts
    write(tmp_path, PROJECT, edited=True)
    assert read(tmp_path).find("v").code.parts != before


def test_workers_that_never_finish_warming_are_replaced(monkeypatch, tmp_path):
    monkeypatch.setattr(prewarm, "_WARM_SECONDS", 0.05)
    workers = prewarm.PrewarmedJob(Mock(folder=str(tmp_path)), Mock(), 0)
    workers._pool = Mock(warming={1})
    pool = workers.pool(Warm(str(tmp_path), 1, {}, []), False)
    pool.discard_workers.assert_called_once()


@pytest.mark.parametrize(("late", "threads", "jobs"), [(True, "2", 1), (True, "1", 0), (False, "2", 0)])
def test_a_run_leaves_a_job_whose_unsuitable_workers_are_late(monkeypatch, tmp_path, late, threads, jobs):
    monkeypatch.setattr(prewarm, "ray_compat", ray := Mock())
    (address := tmp_path / "address").write_text("127.0.0.1:1")
    with open(os.devnull) as ready:
        job = prewarm.PrewarmedJob(Mock(address_file=address), Mock(), ready.fileno())
        job._warm = Warm(str(tmp_path), 1, {"OMP_NUM_THREADS": "1"}, ["numpy"])
        job._settings_files = prewarm._settings_files(job._warm)
        job._pool = Mock(warming=set(), has_late_workers=late)
        job.pool(Warm(str(tmp_path), 1, {"OMP_NUM_THREADS": threads}, ["numpy"]), False)
    assert [name for name, _, _ in ray.mock_calls] == ["detach", "attach_to_own"] * jobs


@pytest.mark.parametrize(
    ("preparing", "followers", "expected"),
    [
        ([], [False, False, False], ["spare", "standby", "new"]),
        ([], [True, False], ["standby", "spare"]),
        (["standby"], [True, False], ["new", "spare"]),
        (["spare"], [True, False], ["standby", "new"]),
    ],
)
def test_a_command_takes_a_ready_runner_and_a_follower_leaves_the_spare(
    monkeypatch, preparing, followers, expected
):
    monkeypatch.setattr(runners, "send_client", Mock())
    named = {name: runners.RunnerState(pid, Mock()) for pid, name in enumerate(["spare", "standby", "new"])}
    for name in ("spare", "standby"):
        runner = named[name]
        runner.warmed = Warm("/project", 1, {}, [])
        runner.is_spare, runner.is_preparing = name == "spare", name in preparing
    pool = runners.Runners(Mock(), 0)
    pool.all = [named["spare"], named["standby"]]
    monkeypatch.setattr(pool, "_fork", lambda: named["new"])
    assert [pool.give(Mock(), follows) for follows in followers] == [named[name] for name in expected]
