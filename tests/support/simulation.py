"""Runs of the real plan, cache and ledger in this process, with steps ending in any order.

It stands in for the driver and the workers. Inputs still travel as they would to a worker.
"""

from contextlib import ExitStack, closing
from typing import NamedTuple

import msgspec

from barca.planner.hashing import digest
from barca.planner.node_state import State
from barca.planner.planning import find_lost, input_rows, make_plan, output_rows
from barca.planner.records import Failure, Outcome
from barca.planner.scope import Request
from barca.runtime.attempts import resume
from barca.runtime.dispatch.jobs import Jobs
from barca.runtime.project import Project
from barca.runtime.run import begin_run, end_run
from barca.runtime.worker.inputs import Inputs
from barca.settings.config import load_settings
from barca.store import artifacts, values
from barca.store.ledger import ledger


class Call(NamedTuple):
    node: str
    key: object
    arguments: dict
    value: object  # None when it raised


class _SharedEnvironment:
    """LMDB lets a process open a folder only once, and here several runs are one process."""

    def __init__(self, environment):
        self.begin, self.open_db = environment.begin, environment.open_db

    def close(self):
        pass


class World:
    """A project folder. Its source gives the graph and the hashes; a run's `functions` give the values."""

    def __init__(self, root, monkeypatch):
        self.root, self._environment = root, None
        self.stored = {}  # every value by its artifact's path, which outlives the file
        (root / "barca.toml").write_text("")
        self.settings = load_settings(str(root), {})
        self._open_environment = ledger.open_environment
        monkeypatch.setattr(ledger, "open_environment", self._shared)

    def write(self, source):
        (self.root / "pipeline.py").write_text(f"from barca import *\n{source}")

    def run(self, functions, *targets, command="get", ticket=None, **request):
        return Run(self, functions, Request(command=command, targets=list(targets), **request), ticket)

    def close(self):
        if self._environment:
            self._environment.close()

    def _shared(self, *arguments):
        self._environment = self._environment or self._open_environment(*arguments)
        return _SharedEnvironment(self._environment)


class Run:
    def __init__(self, world, functions, request, ticket):
        self._world, self._functions, self._root = world, functions, str(world.root)
        self.project = Project(world.settings, [], ledger.Ledger(self._root, ".barca"))
        self._ticket = ticket
        so_far = ticket and resume(self.project.cache.ledger, self.project.graph, ticket)
        self.plan = self.project.plan(request, progress=so_far)
        self.calls, self.committed = [], []
        self._call_of, self._uncommitted = {}, []

    def finish(self, random):
        for _ in self.turns(random):
            pass
        return self

    def kill_after(self, node, random):
        """Once a step of `node` has been committed."""
        with closing(self.turns(random)) as turns:
            while not self.plan.progress.has_run(f"pipeline.py:{node}"):
                next(turns)
            self.project.cache.commit()

    def close(self):
        self.project.cache.ledger.close()

    def turns(self, random):
        """Yields between events. Closing it early is `kill -9`: what was not committed is gone."""
        project = self.project
        try:
            run = begin_run(project, self.plan, 0, self._ticket)
            project.cache.commit()
            self.plan.progress.run = run.number
            while True:
                yield from self._carry_out(self.plan, random)
                if not (find_lost(self.plan, output_rows(self.plan)) or self.plan.outdated):
                    break
                self.plan = make_plan(self.plan.scope, project.cache, self.plan.progress)
            end_run(project, self.plan, run, whole=True)
            self.committed += self._uncommitted
            self.results = {state.node.name: self._results(state) for state in self.plan.states.values()}
            self.outputs = [
                project.cache.record(state.index.ids[row]).artifact
                for state, row in output_rows(self.plan)
                if row not in state.steps
            ]
        finally:
            self.close()

    def _results(self, state):
        rows = [row for row in state.rows if row not in state.steps] if state.opened else []
        record = self.project.cache.record
        return {
            state.keys.values[i]: self._world.stored[record(state.index.ids[i]).artifact.path] for i in rows
        }

    def _carry_out(self, plan, random):
        jobs, waiting = Jobs(plan, ".barca", may_share=True), []
        while plan.ready or waiting:
            waiting += [self._step(plan, jobs, step, random) for step in plan.ready]
            plan.ready.clear()
            place = random.randrange(len(waiting))
            if not next(waiting[place], False):
                del waiting[place]
            self._uncommitted += [(self._call_of[step], record) for step, record in plan.recorded]
            plan.recorded.clear()
            if random.random() < 0.1:
                self.project.cache.commit()
                self.committed += self._uncommitted
                self._uncommitted = []
            yield

    def _step(self, plan, jobs, step, random):
        if step.state is not State.DUE or plan.reuse(step):
            return
        plan.start(step)
        state, shared = step.node_state, []
        spec, job = jobs.spec(state), jobs.job([step], {}, shared)
        yield True
        function, inputs = self._functions[spec.function], Inputs(self._root, {}, shared.__getitem__, None)
        try:
            arguments = inputs.arguments(function, spec, job, ExitStack())
        except artifacts.Damaged as damaged:
            find_lost(plan, input_rows(state, [step.row]), damaged.path)
            plan.defer(step)
            return
        value = function(**arguments)
        call = self._call_of[step] = Call(spec.function, job.keys[0], arguments, value)
        self.calls.append(call)
        if value is None:
            plan.failed(step, Outcome(failure=Failure("it raised")))
            return
        outcome = Outcome(value=digest(repr(value)) if spec.compares_value else "")
        packed = values.pack(value, None)
        if job.share and random.random() < 0.3:  # as a large result: read before it is written
            jobs.in_store[state, step.row] = (packed, step)
            plan.computed(step, outcome)
            yield True
        folder = spec.folder + artifacts.key_suffix(spec.dimensions, state.keys.parts(step.row))
        artifact = artifacts.write(self._root, folder, step.run_hash, packed)
        self._world.stored[artifact.path] = value
        plan.computed(step, msgspec.structs.replace(outcome, artifact=artifact))
