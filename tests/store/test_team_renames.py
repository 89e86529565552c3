"""Renames and the team's ledger, with no HTTP and no Ray: see `teammates.py`."""

import pytest
from support.teammates import Team

from barca.store.remote import connections

PINNED = """
@asset(freshness=Manual)
def raw(): return 1

@asset(freshness=Manual, inputs={"n": raw})
def total(n): return n + 1
"""
KEYED = """
@asset(partitions={"k": partitions(range(40))})
def part(k): return k

@asset(inputs={"parts": collect(part)})
def total(parts): return len(parts)
"""


@pytest.fixture
def team(tmp_path, monkeypatch):
    yield Team(tmp_path, monkeypatch)
    connections.disconnect()


def test_a_rename_on_some_machines_keeps_one_history_and_one_pin(team):
    team.write(PINNED)
    ann = team.laptop("ann")
    ann.get("raw", refresh=["raw"])
    pinned = ann.get("total", refresh=["total"])
    renamed = team.source.replace("raw", "source").replace("total", "sum")
    (fresh := team.laptop("fresh")).write(renamed)
    assert (fresh.get("sum"), fresh.ran) == (pinned, [])

    refreshed = fresh.get("sum", refresh=["sum"])
    assert ann.get("total") == refreshed != pinned
    team.server.write(renamed)
    assert team.server.states() == {"source": "cached", "sum": "cached"}
    assert team.laptop("behind").get("total") == refreshed
    ann.write(renamed)
    assert (ann.get("sum"), ann.ran) == (refreshed, [])


def test_results_that_are_yet_to_be_posted_follow_a_rename(team):
    team.write(KEYED)
    ann = team.laptop("ann")
    team.refuse_posts()
    made = ann.get("total")
    team.accept_posts()
    team.write(KEYED.replace("part(", "piece(").replace("(part)", "(piece)"))
    ann.write(team.source)
    for machine in (ann, team.laptop("fresh")):
        assert (machine.get("total"), machine.ran) == (made, [])
