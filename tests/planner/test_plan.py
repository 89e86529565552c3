"""What a tick costs, and planning again after a loss."""

import shutil
from collections import Counter
from random import Random

import pytest
from support.simulation import World

from barca.errors import UsageError
from barca.planner import hashing, partition_index
from barca.store.ledger.ledger import Ledger

KEYED = """
@sensor()
def versions(): pass
@asset(partitions={"k": partitions_from(versions)})
def cleaned(k, versions): pass
@asset(partitions={"k": partitions_from(cleaned)})
def scored(k, cleaned): pass
"""


@pytest.fixture
def world(tmp_path, monkeypatch):
    made = World(tmp_path, monkeypatch)
    yield made
    made.close()


def ran(run):
    return sorted((call.node, call.key) for call in run.calls)


def tick(world, versions, **request):
    functions = {
        "versions": lambda: versions,
        "cleaned": lambda k, versions: versions,
        "scored": lambda k, cleaned: cleaned * 2,
    }
    return world.run(functions, "scored", **request).finish(Random(0))


def test_a_tick_hashes_looks_up_and_writes_only_what_changed(world, monkeypatch):
    monkeypatch.setattr(partition_index, "PAGE", 10)
    world.write(KEYED)
    versions = dict.fromkeys(range(200), 1)
    tick(world, versions)
    counts = Counter()

    def counted(owner, name, label):
        real = getattr(owner, name)

        def call(*arguments):
            counts[label(*arguments)] += 1
            return real(*arguments)

        monkeypatch.setattr(owner, name, call)

    counted(hashing, "run_hash", lambda _, key, __: None if key == "()" else "hashed")
    counted(Ledger, "candidates", lambda _, __, key: "looked up" if key else None)
    counted(Ledger, "add", lambda _, record, __: "recorded" if record.key else None)
    counted(partition_index.PartitionIndex, "page", lambda page, _: "pages" if len(page.ids) > 1 else None)

    def cost(versions):
        counts.clear()
        tick(world, versions)
        return {label: count for label, count in counts.items() if label}

    one_key = {"hashed": 2, "looked up": 2, "recorded": 2, "pages": 2}
    assert cost(versions) == {}
    assert cost(versions | {77: 2}) == one_key
    assert cost(versions) == {"hashed": 2, "looked up": 2, "pages": 2}
    assert cost(versions | {200: 1}) == one_key
    assert cost(versions) == {}


def test_a_lost_source_of_keys_is_made_again_and_its_keys_are_not(world):
    world.write(KEYED.replace("@sensor", "@asset"))
    tick(world, {"a": 1, "b": 2})
    shutil.rmtree(world.root / ".barca/artifacts/pipeline.py--versions")
    assert ran(tick(world, {"a": 1, "b": 2})) == [("versions", ())]


def test_a_loss_is_followed_up_a_deep_chain_only_as_far_as_it_goes(world):
    links = [f"@asset(inputs={{'x': n{n - 1}}})\ndef n{n}(x): pass\n" for n in range(1, 1200)]
    world.write("@asset()\ndef n0(): pass\n" + "".join(links))
    functions = {f"n{n}": lambda x=0: x + 1 for n in range(1200)}
    world.run(functions, "n1199").finish(Random(0))
    for n in (5, *range(100, 1200)):
        shutil.rmtree(world.root / f".barca/artifacts/pipeline.py--n{n}")
    run = world.run(functions, "n1199").finish(Random(0))
    assert (len(run.calls), run.results["n1199"]) == (1100, {(): 1200})


def test_a_task_is_not_repeated_by_a_second_plan_when_another_run_has_run_it_too(world):
    world.write(
        "@task()\ndef once(): pass\n@asset()\ndef data(): pass\n"
        "@task(inputs={'_once': once, 'data': data})\ndef last(_once, data): pass"
    )
    functions = {"once": lambda: 1, "data": lambda: 2, "last": lambda _once, data: data}
    world.run(functions, "data").finish(Random(0))
    run = world.run(functions, "last", command="run")
    shutil.rmtree(world.root / ".barca/artifacts/pipeline.py--data")
    turns = run.turns(Random(0))
    while not run.calls:
        next(turns)
    run.project.cache.commit()
    world.run(functions, "once", command="run").finish(Random(0))
    list(turns)
    assert ran(run) == [("data", ()), ("last", ()), ("once", ())]


def test_a_mistyped_key_is_refused_before_its_upstream_sensor_runs(world):
    world.write(
        "@sensor()\ndef poll(): pass\n"
        "@asset(partitions={'k': partitions(['a'])}, inputs={'_poll': poll})\ndef part(k, _poll): pass"
    )
    with pytest.raises(UsageError, match="unknown partition key in --partition k=b"):
        world.run({}, "part", selection={"k": ["a,b"]})
