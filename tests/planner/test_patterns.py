"""Targets and `--refresh` by lineage, tag and wildcard."""

import pytest
from support.sources import graph_of

from barca.errors import UsageError
from barca.planner.scope import Request, Scope

PIPELINE = """
@asset(tags={"layer": "raw"}, partitions={"k": partitions([1, 2])})
def raw_a(k): pass
@asset(tags={"layer": "raw", "team": "finance"})
def raw_b(): pass
@check(raw_b)
def raw_b_is_fine(raw_b): pass
@asset(inputs={"_a": collect(raw_a)})
def mid(_a): pass
@asset(inputs={"_m": mid, "_b": raw_b}, tags={"layer": "mart"})
def top(_m, _b): pass
@task(inputs={"_t": top})
def publish(_t): pass
@asset(name="c++")
def cpp(): pass
--- marts/[x].py
from barca import asset
@asset()
def top(): pass
"""


def scope(root, *targets, command="get", **request):
    return Scope(
        graph_of(root, PIPELINE), Request(command=command, targets=list(targets), **request), lambda _: False
    )


@pytest.mark.parametrize(
    ("command", "pattern", "wanted"),
    [
        ("get", "raw_*", ["raw_a", "raw_b"]),
        ("get", "raw_a+", ["raw_a", "mid", "pipeline.py:top"]),
        ("get", "m?d", ["mid"]),
        ("get", "tag:team", ["raw_b"]),
        ("get", "tag:layer=m*", ["pipeline.py:top"]),
        ("get", "tag:team=finance+", ["raw_b", "pipeline.py:top"]),
        ("get", "marts/[x].py:*", ["marts/[x].py:top"]),
        ("run", "raw_a+", ["publish"]),
        ("status", "p*", ["publish"]),
    ],
)
def test_a_pattern_matches_the_nodes_that_the_command_can_take(tmp_path, command, pattern, wanted):
    found = scope(tmp_path, pattern, command=command)
    assert (list(found.targets), found.lists_targets) == (wanted, True)


def test_an_exact_name_is_no_pattern_and_a_node_is_matched_once(tmp_path):
    found = scope(tmp_path, "c++")
    assert (list(found.targets), found.lists_targets) == (["c++"], False)
    assert list(scope(tmp_path, "pipeline.py:raw_a", "raw_*").targets) == ["pipeline.py:raw_a", "raw_b"]


@pytest.mark.parametrize(
    ("pattern", "said"),
    [
        ("nothing*", "matches no asset or sensor"),
        ("tag:team=financ", "Did you mean `tag:team=finance`"),
        ("pub*", "only the task publish"),
        ("raw_c+", "'raw_c' not found"),
        ("+", "not found"),
    ],
)
def test_a_pattern_that_matches_nothing_is_refused(tmp_path, pattern, said):
    with pytest.raises(UsageError, match=said):
        scope(tmp_path, pattern)


def test_refresh_takes_the_matches_that_are_in_the_run(tmp_path):
    assert scope(tmp_path, "mid", refresh=["raw_*"]).forced == {
        "pipeline.py:raw_a": ("refresh", "pipeline.py:raw_a"),
        "pipeline.py:mid": ("refresh_cascade", "pipeline.py:raw_a"),
    }
    with pytest.raises(UsageError, match="not an asset of this run"):
        scope(tmp_path, "mid", refresh=["tag:team"])


def test_partition_drops_the_matches_that_need_every_key(tmp_path):
    found = scope(tmp_path, "raw_a+", selection={"k": ["1"]})
    assert (list(found.targets), found.outputs) == (["raw_a"], ["pipeline.py:raw_a"])
    with pytest.raises(UsageError, match="depends on every key"):
        scope(tmp_path, "mid+", selection={"k": ["1"]})
