"""Runs of the real plan, dispatcher, cache and ledger in this process, with workers taking random turns.

It stands in for the driver, the pool and the workers, and keeps a clock of its own.
"""

from contextlib import ExitStack, closing
from math import inf
from typing import NamedTuple

from barca.planner.hashing import digest
from barca.planner.planning import find_lost, make_plan, output_rows
from barca.planner.records import Failure, Outcome
from barca.planner.scope import Request
from barca.runtime.attempts import resume
from barca.runtime.dispatch import events as ev
from barca.runtime.dispatch.dispatcher import Dispatcher
from barca.runtime.messages import Earlier, Result, WriteJob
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

    def run(self, functions, *targets, command="get", attempt=None, **request):
        return Run(self, functions, Request(command=command, targets=list(targets), **request), attempt)

    def close(self):
        if self._environment:
            self._environment.close()
            self._environment = None

    def _shared(self, *arguments):
        self._environment = self._environment or self._open_environment(*arguments)
        return _SharedEnvironment(self._environment)


class Run:
    def __init__(self, world, functions, request, attempt):
        self._world, self._functions, self._root = world, functions, str(world.root)
        self.project = Project(world.settings, [], ledger.Ledger(self._root, ".barca"))
        self._attempt = attempt
        so_far = attempt and resume(self.project.cache.ledger, self.project.graph, attempt)
        self.plan = self.project.plan(request, progress=so_far)
        self.calls, self.committed = [], []
        self._call_of, self._uncommitted = {}, []
        self._now, self._workers = 0.0, []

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
            run = begin_run(project, self.plan, 0, self._attempt)
            project.cache.commit()
            self.plan.progress.run = run.number
            size = random.choice((1, 2, 4, 16))
            self._dispatcher = Dispatcher(self.plan, project.settings, ev.Limits(size, size))
            while True:
                yield from self._execute(self.plan, random)
                suspects = [*output_rows(self.plan), *self.plan.suspect_inputs]
                if not (find_lost(self.plan, suspects) or self.plan.outdated):
                    break
                self.plan = make_plan(self.plan.scope, project.cache, self.plan.progress)
                self._handle(ev.Replanned(self.plan, at=self._now), random)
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

    def _execute(self, plan, random):
        while isinstance(last := self._handle(ev.Tick(at=self._now), random), ev.Wait):
            if self._workers:
                self._now += random.random() * 0.01
                worker = random.choice(self._workers)
                if event := next(worker, None):
                    self._handle(event, random)
                else:
                    self._workers.remove(worker)
            else:
                assert last.until < inf, "the dispatcher waits for nothing"
                self._now = last.until
            for step, record in plan.recorded:
                state = step.node_state
                self._uncommitted.append((self._call_of[state.rank, state.keys.values[step.row]], record))
            plan.recorded.clear()
            if random.random() < 0.1:
                self.project.cache.commit()
                self.committed += self._uncommitted
                self._uncommitted = []
            yield

    def _handle(self, event, random):
        """Return the last instruction that the event leads to, once every request is answered."""
        events, instruction = [event], None
        while events:
            for instruction in self._dispatcher.handle(events.pop(0)):
                match instruction:
                    case ev.Claim():
                        events.append(ev.Claimed(at=self._now))
                    case ev.Start():
                        self._workers.append(self._work(instruction, random))
                    case ev.Sync(worker, until):  # every report is delivered as it is made
                        self._workers.append(iter([ev.Synced(worker, until, at=self._now)]))
                    case ev.CheckInputs(rows, damaged):
                        find_lost(self.plan, rows, damaged)
        return instruction

    def _work(self, start, random):
        """Yield the events of one Ray task, whose worker goes by the task's number."""
        chunk, made, large = start.chunk, {}, []
        inputs = Inputs(self._root, made, lambda position: start.shared[position][0], None)
        deadline = self._now + chunk.time_slice
        yield ev.TaskBegan(start.task, start.task, large, at=self._now)
        for position, job in enumerate(chunk.jobs):
            if isinstance(job, WriteJob):
                result = Result([Outcome(artifact=self._write(job.folder, job.run_hash, *start.shared[0]))])
            elif any(type(each) is Earlier and each.position not in made for each in job.inputs):
                result = Result([])
            else:
                result = self._call(chunk.nodes[job.node], job, inputs, large, random)
            if result.outcomes and result.outcomes[0].artifact:
                made[position] = result.outcomes[0].artifact, None
            is_late = self._now > deadline
            yield ev.Reported(start.task, result, at=self._now)
            if large or is_late:
                break
        yield ev.TaskEnded(start.task, at=self._now)

    def _call(self, spec, job, inputs, large, random):
        function = self._functions[spec.function]
        try:
            arguments = inputs.arguments(function, spec, job, ExitStack())
        except artifacts.Damaged as damaged:
            return Result([Outcome(failure=Failure("its input is damaged"))], damaged=damaged.path)
        key, value = job.keys[0], function(**arguments)
        call = self._call_of[job.node, key] = Call(spec.function, key, arguments, value)
        self.calls.append(call)
        if value is None:
            return Result([Outcome(failure=Failure("it raised"))])
        outcome = Outcome(value=digest(repr(value)) if spec.compares_value else "")
        outcome.elapsed, packed = random.random() * 0.01, values.pack(value, None)
        if job.share and random.random() < 0.3:  # as a large result, which is read before it is written
            large += packed, value
        else:
            suffix = artifacts.key_suffix(spec.dimensions, (key,) if len(spec.dimensions) == 1 else key)
            outcome.artifact = self._write(spec.folder + suffix, job.run_hashes[0], packed, value)
        return Result([outcome])

    def _write(self, folder, run_hash, packed, value):
        artifact = artifacts.write(self._root, folder, run_hash, packed)
        self._world.stored[artifact.path] = value
        return artifact
