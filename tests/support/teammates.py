"""A server and its clients in one process, with a directory as their store and no Ray.

Everything is real but the HTTP between them and the running of a step. A step gives its node, its key,
its inputs and a number that no other execution has, so a value tells which execution made it.
"""

import itertools
from collections import defaultdict

import msgspec
from msgspec import to_builtins

from barca.client.http import Server, Unreachable
from barca.commands.base import CommandContext
from barca.commands.history import History
from barca.commands.run import Output, RunCommand
from barca.commands.status import Status
from barca.commands.team import LookUp, RecordRun
from barca.planner import observed
from barca.planner.planning import find_lost, input_rows, output_rows
from barca.planner.records import Failure, Outcome, Reads
from barca.planner.scope import Request
from barca.runtime.dispatch import driver
from barca.runtime.events import Observer
from barca.settings.config import load_settings
from barca.store import artifacts, packs, values
from barca.store.team.wire import Listing


class Team:
    def __init__(self, base, monkeypatch):
        self.base, self.store, self.source = base, base / "store", ""
        self.server = Machine(self, "server", served=True)
        self.listed, self.posts = [], []  # the records of each answer to a lookup, and each post
        self.on_post = lambda deliver: deliver()
        self.reads = {}  # by node name, its step's observed dependencies
        self.values = {}  # by node name, what it returns in place of the usual
        self.failing = set()
        self.lingers = lambda: False  # whether a run is to stay between two steps
        self.executions = itertools.count(1)
        monkeypatch.setattr(Server, "post_typed", lambda _, *arguments: self._exchange(*arguments))
        monkeypatch.setattr(driver, "Driver", _Driver)

    def write(self, source):
        self.source = source
        self.server.write(source)

    def laptop(self, name):
        machine = Machine(self, name)
        machine.write(self.source)
        return machine

    def refuse_posts(self):
        def refuse(_):
            raise Unreachable("cannot reach the server", "")

        self.on_post = refuse

    def accept_posts(self):
        self.on_post = lambda deliver: deliver()

    def _exchange(self, path, body, kind):
        data = msgspec.json.encode(body)
        if kind is Listing:
            answer = self.server.ask(msgspec.json.decode(data, type=LookUp))
            listing = msgspec.json.decode(answer, type=Listing)
            self.listed.append(len(listing.bundle.records))
            return listing
        self.posts.append(data)
        receipt = self.on_post(lambda: self.server.ask(msgspec.json.decode(data, type=RecordRun)))
        return msgspec.convert(receipt, kind)


class Machine(Observer):
    def __init__(self, team, name, served=False):
        self.team, self.root, self._served = team, team.base / name, served
        self.environ = {"BARCA_REMOTE_URI": str(team.store), "BARCA_SERVER": "http://127.0.0.1:1"}
        self.notes, self.ran = [], []
        self.root.mkdir()
        (self.root / "barca.toml").write_text("")

    def write(self, source):
        (self.root / "pipeline.py").write_text(f"from barca import *\n{source}")

    def note(self, text):
        self.notes.append(text)

    def ask(self, command, local=False):
        settings = load_settings(str(self.root), self.environ, local=local, served=self._served)
        return to_builtins(command.execute(CommandContext(settings, self, workers=self)))

    def update(self, *targets, local=False, command="get", **request):
        self.notes, self.ran = [], []
        asked = Request(command=command, targets=list(targets), **request)
        return self.ask(RunCommand(request=asked, output=Output(values=True)), local)

    def get(self, *targets, **options):
        return self.update(*targets, **options)["final_output"]

    def states(self):
        return {node["name"]: node["cache"]["state"] for node in self.ask(Status())["nodes"]}

    def runs(self):
        return self.ask(History())["runs"]

    def said(self, text):
        return any(text in note for note in self.notes)


class _Driver:
    def __init__(self, project, observer, workers, run, sinks, sync, capacity):
        self._project, self._machine, self._run, self._sync = project, workers, run, sync
        self._writers = defaultdict(packs.Writer)

    def drive(self, plan):
        self._project.cache.commit()
        plan.progress.run = self._run.number
        while plan.ready:
            plan.start(step := plan.ready.popleft())
            self._execute(plan, step)
            while self._machine.team.lingers():
                self._project.cache.commit()
                self._sync.advance()
        assert not find_lost(plan, output_rows(plan))  # which downloads them, as after a real run
        return plan

    def _execute(self, plan, step):
        cache, team, node = self._project.cache, self._machine.team, step.node_state.node
        self._machine.ran.append(f"{node.name}[{step.key}]" if step.key else node.name)
        if node.name in team.failing:
            plan.failed(step, Outcome(failure=Failure("it raised")))
            return
        inputs = [
            cache.record(t.index.ids[row]).artifact.digest
            for t, row in input_rows(step.node_state, [step.row])
        ]
        outcome = Outcome(value="0" * 32 if node.by_value else "")
        if items := team.reads.get(node.name):
            reads = Reads(tuple((kind, name, cache.fingerprints.take(kind, name)) for kind, name in items))
            outcome.reads = (observed.reads_id(reads),)
            cache.ledger.new_reads[outcome.reads[0]] = reads
        value = team.values.get(node.name, [node.name, step.key, inputs, next(team.executions)])
        packed = values.pack(value, None)
        folder = artifacts.node_folder(
            self._project.settings.state_folder, node.id, self._project.graph.nodes
        )
        folder += artifacts.key_suffix(step.node_state.keys.dimensions, step.node_state.keys.parts(step.row))
        writer = self._writers[node.id] if len(step.node_state.keys) > packs.FROM_KEYS else None
        outcome.artifact = artifacts.write(str(self._machine.root), folder, step.run_hash, packed, writer)
        self._writers[node.id].close()
        plan.computed(step, outcome)
