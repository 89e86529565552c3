"""Whatever a process keeps between commands, its graph and its plan are those of a new process."""

import shutil
from collections import defaultdict
from contextlib import closing, suppress
from itertools import islice
from random import Random

import pytest
from support.simulation import World
from support.sources import nothing_kept

from barca.errors import UsageError
from barca.planner.scope import Request
from barca.planner.staleness import still_hits
from barca.runtime.graphs import read_graph
from barca.runtime.project import Project
from barca.settings.config import load_settings
from barca.store import known_hits
from barca.store.ledger.ledger import Ledger

DECORATORS = [
    *["asset("] * 12,
    "asset(cutoff=True, ",
    "asset(freshness=Manual, ",
    "asset(env=['SHOP'], ",
    "sensor(",
]
FILES, NODES = 4, 16


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(known_hits, "MIN_NODES", 0)
    monkeypatch.setattr(known_hits, "NODES_PER_TURN", 2)


def find_hits(settings, at_most=None):
    with closing(known_hits.find_hits(read_graph(settings, []), settings.state_path)) as finding:
        list(islice(finding, at_most))


def planned(settings, request):
    """The graph and the plan as plain values, and the nodes that did not have to be looked up."""
    with closing(Ledger(settings.root, settings.state_folder)) as ledger:
        try:
            plan = Project(settings, [], ledger).plan(request)
        except UsageError as error:
            return error.message, []
        graph = plan.scope.graph
        nodes = [(n, graph.edges[n], graph.wirings[n].parts) for n in graph.nodes]
        states = [
            (n, s.rank, s.opened, s.record, s.results, s.index.page(0), [t.state for t in s.steps.values()])
            for n, s in plan.states.items()
        ]
        hits = still_hits(plan.scope, plan.cache, plan.progress)
        return (nodes, states, plan.reasons, plan.progress.lost), [name.split(":")[1] for name in hits]


class RandomProject:
    """Nodes in several files, each of which reads some earlier ones, by import or by name."""

    def __init__(self, world, random):
        self.world, self.random = world, random
        self.nodes = [self._node(n) for n in range(NODES)]
        self.checked, self.rate = set(), 0
        self.functions = defaultdict(lambda: lambda **inputs: [random.randrange(2)])
        self.write()

    def _node(self, n):
        random = self.random
        decorator = random.choice(DECORATORS)
        inputs = random.sample(range(n), min(n, random.randrange(3))) * (decorator != "sensor(")
        body = random.choice(["1", "2", "RATE", "lambda: 0", "Shop.__doc__"])
        return decorator, [(each, random.random() < 0.1) for each in inputs], body

    def edit(self):
        random, n = self.random, self.random.randrange(NODES)
        match random.randrange(6):
            case 0:
                self.nodes[n] = self._node(n)
            case 1:
                self.checked ^= {n}
            case 2:
                self.rate = random.randrange(2)
            case _:
                self.nodes[n] = *self.nodes[n][:2], str(random.randrange(3))
        self.write()

    def write(self):
        files = defaultdict(str)
        for n, (decorator, inputs, body) in enumerate(self.nodes):
            file, given = n * FILES // NODES, []
            for each, by_name in inputs:
                other = each * FILES // NODES
                if other != file and not by_name:
                    files[file] = f"from file{other} import n{each}\n{files[file]}"
                given.append(f"'n{each}': " + (f"asset_ref('n{each}')" if by_name else f"n{each}"))
            options = f"inputs={{{', '.join(given)}}}" * bool(given)
            parameters = ", ".join(f"n{each}" for each, _ in inputs)
            files[file] += f"@{decorator}{options})\ndef n{n}({parameters}): return {n}, {body}\n"
            files[file] += f"@check(n{n})\ndef c{n}(value): return True\n" * (n in self.checked)
        for file, text in files.items():
            (self.world.root / f"file{file}.py").write_text(f"from barca import *\nfrom lib import *\n{text}")
        (self.world.root / "lib.py").write_text(f"RATE = {self.rate}\nclass Shop:\n    '{self.rate}'\n")

    def flags(self):
        names = [f"n{n}" for n in self.random.sample(range(NODES), 2)]
        return self.random.choice([{}, {}, {}, {"targets": names}, {"refresh": names[:1]}])

    def run(self):
        flags = self.flags()
        with suppress(UsageError), closing(self.world):
            self.world.run(self.functions, *flags.pop("targets", ()), **flags).finish(self.random)

    def lose_an_artifact(self):
        for path in self.random.sample(sorted(self.world.stored), bool(self.world.stored)):
            (self.world.root / path).unlink(missing_ok=True)

    def swap_the_ledger(self):
        """Put back a copy from earlier, whose later records then get the ids of others."""
        ledger, copy = self.world.root / ".barca/ledger", self.world.root / ".copy"
        if copy.exists():
            shutil.rmtree(ledger)
            copy.rename(ledger)
        elif ledger.exists():
            shutil.copytree(ledger, copy)


@pytest.mark.parametrize("seed", range(6))
def test_after_random_changes_the_plan_equals_a_fresh_one(tmp_path, monkeypatch, seed):
    random, world = Random(seed), World(tmp_path, monkeypatch)
    project, used = RandomProject(world, random), 0
    actions = [
        *[project.edit, project.run, lambda: find_hits(world.settings, random.choice([None, None, 3]))] * 3,
        project.lose_an_artifact,
        project.swap_the_ledger,
    ]
    for action in random.choices(actions, k=50):
        action()
        request = Request(command="get", dry_run=random.random() < 0.5, **project.flags())
        kept, hits = planned(world.settings, request)
        with nothing_kept():
            assert kept == planned(world.settings, request)[0]
        world.close()
        used += len(hits)
    assert used


def test_only_what_changed_is_planned_again(project):
    """rate -> total, and other. Only `rate` reads a file."""
    project.write("rate.txt", "1")
    project.write(
        "pipeline.py",
        """
        from barca import asset
        @asset()
        def rate(): return open("rate.txt").read()
        @asset(inputs={"rate": rate})
        def total(rate): return rate
        """,
    )
    project.write("other.py", "from barca import asset\n@asset()\ndef other(): return 1\n")
    project.json("get", "total,other")
    settings, request = load_settings(str(project.root), {}), Request(command="status")
    find_hits(settings)
    assert planned(settings, request)[1] == ["other", "rate", "total"]

    project.write("rate.txt", "2")
    assert planned(settings, request)[1] == ["other"]

    project.write("rate.txt", "1")
    project.json("get", "total", "--refresh", "total")
    assert planned(settings, request)[1] == ["other", "rate"]

    project.write("other.py", "from barca import asset\n@asset()\ndef other(): return 2\n")
    assert planned(settings, request)[1] == ["rate"]
