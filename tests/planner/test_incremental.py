"""Any history of changes, failures and losses gives what plain Python gives, and runs only what changed.

    versions -> cleaned[k] -> parity[k] (cutoff) -> billed[k] -> total
                    |                        rate -^    |         ^
                    +-> grid[k, side] ------------------|---------+
                                                        +-> send[k] (task)

`running[k]` reads `billed[k]` and its own previous key. `report[k]` picks one side of `grid[k]`, and reads a
window of `parity` and one of `running`.

A value spells out the code and the inputs that made it, so a stale one cannot pass for a fresh one.
`cleaned` and `rate` also hold the `weather`, which Barca cannot see: only a refresh brings it in.
"""

import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from random import Random

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from support.simulation import World

from barca.planner import partition_index
from barca.planner.node_status import node_statuses

SOURCE = """
@sensor()
def versions(): return {versions}
@asset()
def rate(): return {rate}
@asset(partitions={{"k": partitions_from(versions)}})
def cleaned(k, versions): return {cleaned}
@asset(partitions={{"k": partitions_from(cleaned)}}, cutoff=True)
def parity(k, cleaned): return {parity}
@asset(partitions={{"k": partitions_from(parity)}}, inputs={{"rate": rate}})
def billed(k, parity, rate): return {billed}
@asset(partitions={{"side": partitions(["l", "r"]), "k": partitions_from(cleaned)}})
def grid(k, side, cleaned): return {grid}
@asset(inputs={{"billed": collect(billed), "grid": collect(grid)}})
def total(billed: dict, grid): return {total}
@task(partitions={{"k": partitions_from(billed)}})
def send(k, billed): return {send}
@asset(partitions={{"k": partitions_from(billed)}}, inputs={{"before": previous(default="none")}})
def running(k, billed, before): return {running}
@asset(
    partitions={{"k": partitions_from(running)}},
    inputs={{"left": pick(grid, side="l"), "near": window(parity, -1, 1), "runs": window(running, -2, -1)}},
)
def report(k, left, near: dict, runs: dict): return {report}
"""
ABOVE = {
    "versions": [],
    "rate": [],
    "cleaned": ["versions"],
    "parity": ["cleaned"],
    "billed": ["parity", "rate"],
    "grid": ["cleaned"],
    "total": ["billed", "grid"],
    "send": ["billed"],
    "running": ["billed"],
    "report": ["grid", "parity", "running"],
}
CASCADE = {
    "rate": {"billed", "total", "running", "report"},
    "cleaned": {"parity", "grid", "total", "report"},
    "parity": set(),
    "billed": {"total", "running", "report"},
    "grid": {"total", "report"},
    "running": {"report"},
}
KEYS = ["a", "A", "b/c", "", 1, "2", 2.5]
keys, nodes = st.sampled_from(KEYS), st.sampled_from(list(ABOVE))
targets = st.sampled_from(
    ["total", "total", "send", "billed", "grid", "cleaned", "running", "report", "report"]
)
randoms = st.integers(0, 999).map(Random)


def cone(node):
    return {node}.union(*map(cone, ABOVE[node]))


def compute(node, code, weather, arguments):
    if node == "parity":
        return [code // 2, arguments["cleaned"]["version"] % 2]
    value = {"made": f"{node} {code} {sorted(arguments.items())}"}
    if node in ("cleaned", "rate"):
        value |= {"weather": weather, "version": arguments.get("versions")}
    return value


def around(versions, key, start, end):
    position = list(versions).index(key)
    return list(versions)[max(0, position + start) : max(0, position + end + 1)]


def needed(target, versions, chosen, selects):
    """The keys of `k` that each node has to have, for the chosen keys of the target."""
    found = dict.fromkeys(ABOVE, set(chosen))
    if selects and target in ("running", "report"):
        last = 0 if target == "running" else -1
        found["running"] = found["billed"] = {e for k in chosen for e in around(versions, k, -99, last)}
        near = {e for k in chosen for e in around(versions, k, -1, 1) if target == "report"}
        found["parity"] = found["cleaned"] = found["billed"] | near
    return found


def chain(versions, billed, running):
    """The arguments of each key of `running` whose inputs have results."""
    before = [("none",), *[(running[k],) if k in running else () for k in versions]]
    return {
        k: {"k": k, "billed": billed[k], "before": earlier[0]}
        for k, earlier in zip(versions, before, strict=False)
        if k in billed and earlier
    }


def reports(versions, grid, parity, running):
    found = {}
    for k in versions:
        with suppress(KeyError):
            near = {each: parity[each] for each in around(versions, k, -1, 1)}
            runs = {each: running[each] for each in around(versions, k, -2, -1)}
            found[k] = {"k": k, "left": grid[k, "l"], "near": near, "runs": runs}
    return found


def wiring(node, versions, results):
    """The arguments of each key that can run, given the results above it."""
    cleaned, parity, billed, grid, rate = (
        results.get(name, {}) for name in ("cleaned", "parity", "billed", "grid", "rate")
    )
    if node == "rate":
        return {(): {}}
    if node == "total":
        whole = len(billed) == len(versions) and len(grid) == 2 * len(versions)
        parts = whole and {
            "billed": {k: billed[k] for k in versions},
            "grid": [grid[k, side] for side in "lr" for k in versions],
        }
        return {(): parts} if whole else {}
    return {
        "cleaned": lambda: {k: {"k": k, "versions": versions[k]} for k in versions},
        "parity": lambda: {k: {"k": k, "cleaned": cleaned[k]} for k in cleaned},
        "billed": lambda: {k: {"k": k, "parity": parity[k], "rate": rate[()]} for k in parity if rate},
        "grid": lambda: {(k, s): {"k": k, "side": s, "cleaned": cleaned[k]} for k in cleaned for s in "lr"},
        "send": lambda: {k: {"k": k, "billed": billed[k]} for k in billed},
        "running": lambda: chain(versions, billed, results["running"]),
        "report": lambda: reports(versions, grid, parity, results["running"]),
    }[node]()


class Command:
    """One run, with the world as it was when the run began."""

    def __init__(self, model, target, chosen=None, failing=(), **request):
        self.model, self.target, self.failing = model, target, failing
        self.versions, self.code, self.weather = dict(model.versions), dict(model.code), model.weather
        self.chosen = [k for k in self.versions if chosen is None or k in chosen]
        self.needed = needed(target, self.versions, self.chosen, bool(chosen))
        self.seen = {cause for cause, paths in model.cached.items() if model.lost.isdisjoint(paths)}
        self.request = request | {"selection": {"k": list(map(str, chosen))} if chosen else {}}
        self.named = set(request.get("refresh", ()))
        self.below = set().union(*[CASCADE[name] for name in self.named]) - self.named
        self.behind = set()
        if not request.get("cascade", True):
            self.behind = {node for node in ABOVE if cone(node) & self.named} - self.named
        self.forced = self.named | (self.below - self.behind)
        self.run = self.start()

    def start(self, **more):
        functions = {node: partial(self.call, node) for node in ABOVE}
        command = "run" if self.target == "send" else "get"
        return self.model.world.run(functions, self.target, command=command, **self.request, **more)

    def call(self, node, /, **arguments):
        if node == "versions":
            return self.versions
        failed = (node, arguments.get("k")) in self.failing
        return None if failed else compute(node, self.code[node], self.weather, arguments)

    def cause(self, node, arguments):
        return node, self.code[node], repr(sorted(arguments.items()))

    def remember(self, alone=True):
        for call, record in self.run.committed:
            if call.value is not None:
                cause = self.cause(call.node, call.arguments)
                others = set() if alone else self.model.cached.get(cause, set())
                self.model.cached[cause] = others | {record.artifact.path}
                self.model.lost.discard(record.artifact.path)

    def check(self):
        run, model = self.run, self.model
        ran = Counter((call.node, call.key) for call in run.calls)
        for call in run.calls:
            if call.node in ("versions", "send"):
                assert ran[call.node, call.key] == 1
            elif call.node not in self.forced:
                assert self.cause(call.node, call.arguments) not in self.seen, "it ran although cached"
        failed = {(call.node, call.key) for call in run.calls if call.value is None}
        # A task is not repeated when an input that it has read is then made again, for another key's sake.
        overtaken = {"send"} if run.plan.progress.lost else set()
        for node in cone(self.target) - {"versions"} - self.behind - overtaken:
            wanted = wiring(node, self.versions, run.results)
            wanted = {key: given for key, given in wanted.items() if self.is_needed(node, given)}
            assert run.results[node].keys() == {key for key in wanted if (node, key) not in failed}
            for key, value in run.results[node].items():
                assert value == compute(node, self.code[node], weather_of(value), wanted[key])
                cause = self.cause(node, wanted[key])
                assert value in map(model.world.stored.get, model.cached[cause]), "an older result came back"
                is_named = "k" not in wanted[key] or wanted[key]["k"] in self.chosen
                assert ran[node, key] or not is_named or node not in {*self.forced, "send"}
        assert all(map(run.project.cache.intact, run.outputs))

    def is_needed(self, node, arguments):
        is_unpicked = self.target == "report" and arguments.get("side") == "r"
        return "k" not in arguments or (arguments["k"] in self.needed[node] and not is_unpicked)


def weather_of(value):
    return value.get("weather") if isinstance(value, dict) else None


class Ticks(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.patches = pytest.MonkeyPatch()
        self.patches.setattr(partition_index, "PAGE", 2)
        self.world = World(Path(tempfile.mkdtemp()), self.patches)
        self.versions, self.earlier, self.weather = {}, [{}], 0
        self.code = dict.fromkeys(ABOVE, 0)
        self.cached = {}  # by node, code and arguments: the artifacts that may be served for them
        self.lost = set()
        self.world.write(SOURCE.format(**self.code))

    def teardown(self):
        self.world.close()
        self.patches.undo()
        shutil.rmtree(self.world.root)

    def tick(self, target, random, **options):
        command = Command(self, target, **options)
        command.run.finish(random)
        command.remember()
        command.check()
        if target in ("running", "report") and not command.run.plan.progress.failed:
            again = Command(self, target, options.get("chosen")).run.finish(random)
            assert [call.node for call in again.calls] == ["versions"]
            assert again.results == command.run.results
        return command

    def become(self, versions):
        self.earlier.append(self.versions)
        self.versions = versions

    @initialize(versions=st.dictionaries(keys, st.integers(0, 3), min_size=3), random=randoms)
    def begin(self, versions, random):
        self.become(versions)
        self.tick("total", random)

    @rule(key=keys, version=st.integers(0, 3), target_node=targets, random=randoms)
    def add_or_change_a_key(self, key, version, target_node, random):
        self.become(self.versions | {key: version})
        self.tick(target_node, random)

    @rule(gone=st.sets(keys, min_size=1) | st.just(KEYS), target_node=targets, random=randoms)
    def remove_keys(self, gone, target_node, random):
        self.become({k: v for k, v in self.versions.items() if k not in gone})
        self.tick(target_node, random)

    @rule(random=randoms)
    def reorder_keys(self, random):
        self.become(dict(random.sample(list(self.versions.items()), len(self.versions))))

    @rule(changes=st.dictionaries(keys, st.integers(0, 3), min_size=1))
    def change_keys_unseen(self, changes):
        self.become(self.versions | changes)

    @rule(target_node=targets, random=randoms)
    def revert_keys(self, target_node, random):
        self.become(random.choice(self.earlier[-4:]))
        self.tick(target_node, random)

    @rule(node=nodes, code=st.integers(0, 2))
    def edit_or_revert_code(self, node, code):
        self.code[node] = code
        self.world.write(SOURCE.format(**self.code))

    @rule(
        chosen=st.lists(keys, min_size=1),
        target_node=st.sampled_from(["send", "grid", "running", "report"]),
        random=randoms,
    )
    def select(self, chosen, target_node, random):
        self.weather += 1
        self.tick(target_node, random, chosen=chosen, refresh=random.choice([[], ["cleaned"]]))

    @rule(node=st.sampled_from(list(CASCADE)), cascade=st.booleans(), random=randoms)
    def refresh(self, node, cascade, random):
        self.weather += 1
        target = random.choice([each for each in ("total", "report") if node in cone(each)])
        self.predict(target, random, refresh=[node], cascade=cascade)

    @rule(node=nodes, key=keys, refresh=st.booleans(), target_node=targets, random=randoms)
    def fail_a_key(self, node, key, refresh, target_node, random):
        self.become(self.versions | {key: random.randrange(9)})
        failing = {(node, key), (node, None)}
        self.tick(target_node, random, failing=failing, refresh=["cleaned"] * refresh)

    @rule(share=st.sampled_from([0.1, 0.5, 1]), garble=st.booleans(), random=randoms)
    def lose_artifacts(self, share, garble, random):
        self.weather += 1
        for name in self.world.stored:
            if random.random() < share:
                path = self.world.root / name
                path.write_text("0") if garble else path.unlink(missing_ok=True)
                self.lost.add(name)

    @rule(turns=st.integers(1, 40), refresh=st.booleans(), random=randoms)
    def abandon_a_run(self, turns, refresh, random):
        self.weather += 1
        command = Command(self, random.choice(["total", "report"]), refresh=["cleaned"] * refresh)
        events = command.run.turns(random)
        list(islice(events, turns))
        events.close()
        command.remember()

    @rule(key=keys, version=st.integers(0, 9), one=targets, other=targets, random=randoms)
    def two_runs_at_once(self, key, version, one, other, random):
        commands = [Command(self, one)]
        self.become(self.versions | {key: version})
        commands.append(Command(self, other))
        going = [command.run.turns(random) for command in commands]
        while going:
            if next(events := random.choice(going), "ended") == "ended":
                going.remove(events)
        for command in commands:
            command.remember(alone=False)
        for command in commands:
            command.check()

    @rule(target_node=targets, random=randoms)
    def a_dry_run_predicts_the_run(self, target_node, random):
        self.predict(target_node, random)

    def predict(self, target, random, **options):
        self.tick("versions", random)  # a preview assumes the sensor's last value
        command = Command(self, target, **options)
        preview = command.start(dry_run=True)
        found = {node.partition(":")[2]: verdict for node, verdict in node_statuses(preview.plan).items()}
        preview.close()
        command.run.finish(random)
        command.remember()
        command.check()
        ran = Counter(call.node for call in command.run.calls)
        if not command.run.plan.progress.lost:  # a result that is made again may give the same bytes
            known = {node: verdict.will_run for node, verdict in found.items() if not verdict.unknown}
            assert known == {node: ran[node] for node in known}


TestTicks = Ticks.TestCase
TestTicks.settings = settings(
    derandomize=True,
    phases=[Phase.generate],
    database=None,
    deadline=None,
    max_examples=100,
    stateful_step_count=25,
    suppress_health_check=list(HealthCheck),
)
