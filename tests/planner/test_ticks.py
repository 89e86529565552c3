"""What one tick of a schedule runs."""

import os
from random import Random

import pytest
from msgspec import to_builtins
from support.simulation import World

from barca.commands.run_report import finished_step
from barca.planner import hashing
from barca.runtime.attempts import RunAttempt

FEED = '@sensor(freshness=Schedule("* * * * *"))\ndef feed(): pass\n'


@pytest.fixture
def world(tmp_path, monkeypatch):
    made = World(tmp_path, monkeypatch)
    yield made
    made.close()


class Returning(dict):
    """Functions that return the values given, and otherwise the text of their arguments."""

    def __init__(self, **values):
        super().__init__({name: lambda value=value, **_: value for name, value in values.items()})

    def __missing__(self, name):
        return lambda **arguments: repr(arguments)


def run_tick(world, node="feed", **values):
    return world.run(Returning(**values), tick=node).finish(Random(0))


def tick(world, node="feed", **values):
    """The steps that ran, besides the scheduled node."""
    calls = run_tick(world, node, **values).calls
    assert node in [call.node for call in calls]
    return sorted(f"{c.node}[{c.key}]" if c.key != () else c.node for c in calls if c.node != node)


def by_hand(world, target, command="get", **request):
    world.run(Returning(feed=1), target, command=command, **request).finish(Random(0))


def test_a_tick_updates_the_always_nodes_downstream_and_stops_at_another_schedule(world):
    world.write(
        FEED
        + """
@asset()
def rates(): pass
@asset()
def unrelated(): pass
@asset(inputs={"feed": feed, "rates": rates})
def orders(feed, rates): pass
@task(inputs={"orders": orders})
def send(orders): pass
@asset(inputs={"orders": orders}, freshness=Schedule("0 5 * * *"))
def daily(orders): pass
@task(inputs={"daily": daily})
def send_daily(daily): pass
"""
    )
    assert tick(world, feed=1) == ["orders", "rates", "send"]
    assert tick(world, feed=1) == []
    assert tick(world, feed=2) == ["orders", "send"]
    assert tick(world, feed=1) == ["send"]  # the asset has a result for 1, but the last thing sent was 2
    assert tick(world, "daily", feed=1) == ["feed", "send_daily"]


def test_a_failure_stops_only_downstream_steps_and_is_tried_again(world):
    world.write(
        FEED
        + """
@task(inputs={"feed": feed})
def left(feed): pass
@task(inputs={"left": left})
def after(left): pass
@task(inputs={"feed": feed})
def right(feed): pass
"""
    )
    assert tick(world, feed=1, left=None) == ["left", "right"]
    assert tick(world, feed=1) == ["after", "left"]
    assert tick(world, feed=1) == []


def test_a_conditional_task_reruns_after_an_upstream_task_and_after_an_edit(world):
    source = """
@task()
def setup(): pass
@task(inputs={"feed": feed, "_setup": setup})
def publish(feed, _setup): pass
"""
    world.write(FEED + source)
    assert tick(world, feed=1) == ["publish", "setup"]
    assert tick(world, feed=2) == ["publish"]
    by_hand(world, "setup", "run")  # it returns what it did before
    assert tick(world, feed=2) == ["publish"]
    world.write(FEED + source.replace("_setup): pass", "_setup): return 1"))
    assert tick(world, feed=2) == ["publish"]
    by_hand(world, "publish", "run")
    assert tick(world, feed=1) == []


def test_a_scheduled_task_runs_on_every_tick_of_its_own_and_on_no_other(world):
    world.write(
        FEED
        + """
@task()
def before(): pass
@task(inputs={"before": before}, freshness=Schedule("0 5 * * *"))
def nightly(before): pass
@task(inputs={"nightly": nightly, "feed": feed})
def after(nightly, feed): pass
"""
    )
    assert tick(world, feed=1) == []
    for _ in range(2):
        assert tick(world, "nightly", feed=1) == ["after", "before", "feed"]
    assert tick(world, feed=2) == ["after"]
    assert run_tick(world, "nightly", feed=2).project.cache.ledger.current_run.command == "run"


PINNED = """
@asset(inputs={"feed": feed}, freshness=Manual)
def baseline(feed): pass
@asset(inputs={"baseline": baseline, "feed": feed})
def report(baseline, feed): pass
@task(inputs={"baseline": baseline})
def publish(baseline): pass
@asset(inputs={"feed": feed})
def other(feed): pass
"""


def test_a_manual_node_blocks_downstream_steps_until_it_is_computed_and_then_pins(world):
    world.write(FEED + PINNED)
    first = run_tick(world, feed=1)
    run = first.project.cache.ledger.current_run
    assert (run.status, run.command, run.job) == ("success", "get", "pipeline.py:feed")
    steps = {
        state.node.name: to_builtins(finished_step(first.plan, state.node.id, run))
        for state in first.plan.states.values()
    }
    assert [name for name, step in steps.items() if step.get("reason") == "blocked"] == [
        "baseline",
        "report",
        "publish",
    ]
    by_hand(world, "baseline", refresh=["baseline"])
    assert tick(world, feed=1) == ["publish", "report"]
    assert tick(world, feed=2) == ["other", "report"]


def test_a_lost_pin_and_wrong_keys_stop_only_what_depends_on_them(world):
    world.write(FEED + PINNED + '@asset(partitions={"k": partitions_from(other)})\ndef keyed(k): pass')
    by_hand(world, "baseline", refresh=["baseline"])
    os.remove(next(world.root / path for path in world.stored if "baseline" in path))
    run = run_tick(world, feed=1, other=7)
    assert sorted(call.node for call in run.calls) == ["feed", "other"]
    assert sorted(run.plan.progress.failed) == [("pipeline.py:baseline", ""), ("pipeline.py:keyed", "")]


def test_a_task_is_not_repeated_because_its_result_is_gone(world):
    world.write(
        FEED + '@task()\ndef first(): pass\n@task(inputs={"a": feed, "b": first})\ndef second(a, b): pass'
    )
    tick(world, feed=1)
    os.remove(next(world.root / path for path in world.stored if "first" in path))
    assert tick(world, feed=1) == []
    run = run_tick(world, feed=2)
    assert [call.node for call in run.calls] == ["feed"]
    assert "barca run first" in run.plan.progress.failed["pipeline.py:first", ""].outcome.failure.error
    by_hand(world, "first", "run")
    assert tick(world, feed=2) == ["second"]


def test_a_partitioned_task_runs_for_the_changed_keys_and_hashes_no_others(world, monkeypatch):
    world.write(
        FEED
        + """
@asset(partitions={"k": partitions_from(feed)})
def cleaned(k, feed): pass
@task(partitions={"k": partitions_from(cleaned)})
def push(k, cleaned): pass
@asset(partitions={"k": partitions_from(feed)}, freshness=Manual)
def costly(k, feed): pass
"""
    )
    versions = dict.fromkeys("abcdef", 1)
    assert len(tick(world, feed=versions)) == 12
    hashed, run_hash = set(), hashing.run_hash
    monkeypatch.setattr(hashing, "run_hash", lambda *a: hashed.add(a[1]) or run_hash(*a))
    assert tick(world, feed=versions | {"b": 2, "z": 1}) == ["cleaned[b]", "cleaned[z]", "push[b]", "push[z]"]
    assert hashed == {"()", "'b'", "'z'"}
    assert tick(world, feed=versions) == ["push[b]"]


def test_a_key_that_changes_before_a_tick_is_resumed_is_left_to_the_next(world):
    world.write(FEED + '@task(partitions={"k": partitions_from(feed)})\ndef push(k, feed): pass')
    world.run(Returning(feed={"a": 1}), tick="feed", attempt=RunAttempt(run_id="r")).kill_after(
        "push", Random(0)
    )
    again = world.run(Returning(feed={"a": 2}), tick="feed", attempt=RunAttempt(run_id="r", number=2))
    assert [call.node for call in again.finish(Random(0)).calls] == ["feed"]
    assert tick(world, feed={"a": 2}) == ["push[a]"]
    assert tick(world, feed={"a": 2}) == []


def test_two_ticks_at_once_run_a_task_that_they_share_once(world):
    world.write(
        FEED + FEED.replace("feed", "other") + '@task(inputs={"a": feed, "b": other})\ndef send(a, b): pass'
    )
    tick(world, feed=1, other=1)
    first, second = (world.run(Returning(feed=2, other=1), tick=node) for node in ("feed", "other"))
    turns = second.turns(Random(0))
    while not second.plan.states["pipeline.py:send"].opened or not second.plan.ready:
        next(turns)
    first.finish(Random(0))
    list(turns)
    assert [call.node for call in first.calls + second.calls].count("send") == 1


def test_a_schedule_sets_the_batch_of_its_ticks(world):
    world.write("""
@asset(partitions={"k": partitions([1, 2])}, batch=1, freshness=Schedule("* * * * *", batch="all"))
def keyed(k): pass
""")
    run = world.run({}, tick="keyed")
    run.close()
    assert run.plan.scope.batch == {"pipeline.py:keyed": "all"}
