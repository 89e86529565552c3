"""The timetable, with time passed in. Second 0 is midnight in UTC."""

from datetime import UTC

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from barca.commands.schedules import Job, ScheduleStatus
from barca.errors import UsageError
from barca.server.scheduler.timetable import Fire, Skip, Timetable, zone_named
from barca.store.schedules import JobState

JOB = Job("sync", "sync", "asset", "* * * * *", max_failures=2)
IDLE = ScheduleStatus()


def started(now, before=None, job=JOB):
    """A new server, with what the one `before` had stored."""
    stored = msgspec.json.encode(before.states if before else {})
    timetable = Timetable(UTC, msgspec.json.decode(stored, type=dict[str, JobState]))
    timetable.load([job], now)
    return timetable


def advance(timetable, now, status=IDLE):
    return timetable.advance(now, {"sync": status})


def test_a_new_job_waits_for_its_first_tick_which_fires_once():
    timetable = started(130)
    assert (timetable.next_due, timetable.due(179), timetable.due(180)) == (180, [], ["sync"])
    assert advance(timetable, 180.25) == [Fire(JOB, 180)]
    assert advance(timetable, 181) == advance(started(181, timetable), 181) == []
    assert timetable.states["sync"].lag == 0.25


def test_downtime_is_caught_up_once_unless_the_expression_changed():
    before = started(10)
    timetable = started(1000, before)
    assert advance(timetable, 1000) == [Fire(JOB, 960)]
    assert timetable.next_due == 1020
    assert advance(started(1000, before, Job("sync", "sync", "asset", "*/2 * * * *")), 1000) == []


def test_a_tick_is_skipped_and_not_kept_while_its_node_is_in_flight_or_broken():
    timetable = started(0)
    assert advance(timetable, 60, ScheduleStatus(in_flight="abc")) == [Skip(JOB, "in_flight", "abc")]
    assert advance(timetable, 61) == []
    assert advance(timetable, 120, None) == [Skip(JOB, "not_loaded")]
    assert advance(timetable, 180) == [Fire(JOB, 180)]


def test_only_consecutive_failures_stop_a_job_until_it_recovers():
    timetable = started(0)
    for minute, status in enumerate(["failed", "success", "failed", "cancelled", "error"], 1):
        assert advance(timetable, minute * 60) == [Fire(JOB, minute * 60)]
        timetable.ended("sync", status, minute * 60 + 1)
    timetable = started(360, timetable)
    assert advance(timetable, 360) == [Skip(JOB, "failing")]
    advance(
        timetable, 370, ScheduleStatus(recovered=True, in_flight="abc")
    )  # that may be the tick's own doing
    assert timetable.states["sync"].failures == 2
    assert advance(timetable, 420, ScheduleStatus(recovered=True)) == [Fire(JOB, 420)]
    assert not JobState(failures=99).is_failing(max_failures=0)


@pytest.mark.parametrize("task_failed, failures", [(False, 0), (True, 1)])
def test_a_tick_that_computed_something_new_starts_the_count_again(task_failed, failures):
    timetable = started(0)
    timetable.ended("sync", "failed", 61)
    timetable.ended("sync", "failed", 121, error="corrupt")
    timetable.progressed("sync", task_failed)
    state = timetable.states["sync"]
    assert (state.failures, state.last_status, state.last_error) == (failures, "failed", "corrupt")


def test_a_pause_outlives_a_restart_and_the_job_and_its_ticks_are_not_caught_up():
    timetable = started(0)
    timetable.pause("sync", None)
    timetable.load([], 10)
    timetable = started(70, timetable)
    assert advance(timetable, 70) == [Skip(JOB, "paused")]
    timetable.resume("sync", 200)
    assert advance(timetable, 200) == []
    timetable.pause("sync", until=310)
    assert advance(started(330, timetable), 330) == [Skip(JOB, "paused")]
    assert advance(started(370, timetable), 370) == [Fire(JOB, 360)]


def test_a_clock_set_back_repeats_no_tick_and_a_wrong_one_is_not_waited_for():
    timetable = started(99_950)
    assert advance(timetable, 99_960) == [Fire(JOB, 99_960)]
    assert timetable.due(99_000) == timetable.due(99_960) == []
    assert timetable.due(30) == [] and timetable.due(60) == ["sync"]


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 200), st.booleans()), max_size=20))
def test_whatever_the_restarts_each_check_fires_the_latest_tick_if_it_is_new(looks):
    timetable, now = started(0), 0
    for wait, restart in looks:
        before, now = now, now + wait
        timetable = started(now, timetable) if restart else timetable
        assert advance(timetable, now) == ([Fire(JOB, now // 60 * 60)] if now // 60 > before // 60 else [])


def test_zones_are_local_utc_or_iana_names():
    assert (zone_named("Local"), zone_named("uTc"), zone_named("Asia/Tokyo").key) == (None, UTC, "Asia/Tokyo")
    for name in ("Mars/Olympus", "", "America", "../etc/passwd", "zone.tab"):
        with pytest.raises(UsageError, match="is not a time zone"):
            zone_named(name)


def test_a_paused_job_stays_paused_under_another_id_and_another_job_does_not():
    def job(name, identity):
        return Job(name, name, "task", "* * * * *", identity=identity)

    timetable = started(10, job=job("old", "code"))
    timetable.pause("old", None)
    timetable.load([job("other", "other code"), job("new", "code")], 20)
    assert {name: state.paused for name, state in timetable.states.items()} == {"new": True, "other": False}
