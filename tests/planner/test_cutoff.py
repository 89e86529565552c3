"""Adding or removing `cutoff=True` reruns nothing, and hides no change."""

from random import Random

import pytest
from support.simulation import World

SOURCE = """
@asset()
def raw(): return {raw}
@asset(inputs={{"raw": raw}}, partitions={{"k": partitions([1, 2])}}, cutoff={cutoff})
def parity(raw, k): return {edit}
@asset(inputs={{"parity": parity}}, partitions={{"k": partitions_from(parity)}})
def label(parity, k): pass
@asset(inputs={{"labels": collect(label)}})
def total(labels): pass
"""


@pytest.fixture
def world(tmp_path, monkeypatch):
    made = World(tmp_path, monkeypatch)
    yield made
    made.close()


def get(world, raw=1, cutoff=False, edit=0, seed=0, **request):
    """The nodes that ran."""
    world.write(SOURCE.format(raw=raw, cutoff=cutoff, edit=edit))
    functions = {
        "raw": lambda: raw,
        "parity": lambda raw, k: raw * k % 2,
        "label": lambda parity, k: f"{k}:{parity}",
        "total": lambda labels: list(labels),
    }
    run = world.run(functions, "total", **request).finish(Random(seed))
    assert run.results["total"] == {(): [f"1:{raw % 2}", "2:0"]}
    return sorted(call.node for call in run.calls)


def test_adding_it_reruns_nothing_then_or_at_the_next_edit(world):
    get(world)
    assert get(world, cutoff=True) == []
    assert get(world, cutoff=True, edit=1) == ["parity"] * 2
    assert get(world, cutoff=True, raw=3) == ["parity", "parity", "raw"]
    assert get(world, cutoff=True, raw=4) == ["label", "parity", "parity", "raw", "total"]


def test_removing_it_reruns_nothing_also_when_an_input_is_made_again(world):
    get(world, cutoff=True)
    assert get(world) == []
    for folder in ("raw", "total"):
        next((world.root / f".barca/artifacts/pipeline.py--{folder}").iterdir()).unlink()
    world.write(SOURCE.format(raw=1, cutoff=False, edit=0))
    functions = {"raw": lambda: 1, "total": lambda labels: list(labels)}
    assert sorted(call.node for call in world.run(functions, "total", "raw").finish(Random(0)).calls) == [
        "raw",
        "total",
    ]
    assert get(world, edit=1) == ["label", "label", "parity", "parity", "total"]


@pytest.mark.parametrize("seed", range(3))
def test_in_any_order_of_edits_the_result_is_right_and_the_switch_alone_runs_nothing(world, seed):
    draw = Random(seed)
    for _ in range(15):
        state = {"raw": draw.randrange(4), "edit": draw.randrange(2), "seed": draw.randrange(99)}
        get(world, cutoff=(cutoff := draw.random() < 0.5), **state)
        assert get(world, cutoff=not cutoff, **state) == []
