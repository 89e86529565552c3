"""What running tasks hold: resources on one machine, and a server's capacity over real sockets."""

import socket
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from barca.runtime.dispatch.effects import CapacityClient
from barca.runtime.dispatch.events import Limits
from barca.runtime.dispatch.resources import CapacityShare, Resources
from barca.runtime.dispatch.running_task import RunningTask
from barca.server.capacity import Capacity


class Runs:
    def __init__(self, total, stack):
        self.capacity, self._stack = Capacity(total, "--capacity"), stack
        self._clients, self._sockets, self.tasks, self._reports = {}, {}, {}, []

    def starts(self, run, weight):
        """Return whether the run's next step, of this weight, can start."""
        if run not in self._clients:
            self._connect(run)
        node = SimpleNamespace(weight=weight, needs=())
        call = [SimpleNamespace(id=run, node_state=SimpleNamespace(node=node))]
        if admitted := self._turn(run, call) or self._turn(run, call):
            self.tasks[run].append(RunningTask([call], weight))
        return admitted

    def finishes(self, run):
        self.tasks[run].pop(0)
        self._turn(run, None)

    def dies(self, run):
        self._grant(self.capacity.leave(run))

    def _connect(self, run):
        def send(events):
            self._grant(self.capacity.update(run, *events, 0))

        self._sockets[run], theirs = map(self._stack.enter_context, socket.socketpair())
        client = CapacityClient(SimpleNamespace(socket=theirs, send=send), self.capacity.total)
        self._clients[run], self.tasks[run] = (client, CapacityShare(client.total, self._reports)), []

    def _turn(self, run, head):
        client, share = self._clients[run]
        if client.take_grant():
            share.grant()
        admitted = share.admits(self.tasks[run], head)
        while self._reports:
            client.report(self._reports.pop(0))
        return admitted

    def _grant(self, runs):
        for run in runs:
            self._sockets[run].send(b"+")


@pytest.fixture
def runs():
    with ExitStack() as stack:
        yield Runs(4, stack)


def test_a_heavy_step_is_not_overtaken_by_light_ones(runs):
    assert runs.starts("light", 1) and runs.starts("light", 1)
    assert not runs.starts("heavy", 3)
    assert not runs.starts("light", 1) and not runs.starts("other", 1)  # though they would fit
    runs.finishes("light")
    assert not runs.starts("light", 1)
    assert runs.starts("heavy", 3)
    report = runs.capacity.report(2, with_runs=True)
    assert (report["in_use"], [each["run_id"] for each in report["waiting"]]) == (4, ["light", "other"])


def test_a_step_over_the_capacity_runs_alone_and_a_dead_run_frees_its_weight_and_its_place(runs):
    assert runs.starts("huge", 9)
    assert not runs.starts("second", 4) and not runs.starts("third", 1)
    runs.dies("second")
    runs.dies("huge")
    assert runs.starts("third", 1)
    assert runs.capacity.in_use == 1


def test_a_step_that_waits_for_its_branches_lends_them_its_weight(runs):
    assert runs.starts("caller", 4)
    runs.tasks["caller"][0].waiting = True
    assert runs.starts("caller", 4)
    assert runs.capacity.in_use == 4


def test_weight_that_comes_when_it_is_no_longer_wanted_goes_back(runs):
    assert runs.starts("first", 2) and runs.starts("second", 1)
    assert not runs.starts("second", 2)
    runs.finishes("first")
    runs.finishes("second")
    assert runs.capacity.in_use == 0


def test_on_one_machine_steps_take_turns_at_what_they_need():
    resources, half, huge = Resources(Limits(2, 2, {"memory": 1e10})), (("GPU", 0.5),), (("memory", 1e18),)
    resources.hold(half)
    assert resources.fits(half) and resources.fits(huge) and not resources.fits((("GPU", 4),))
    resources.hold(huge)
    assert not resources.fits((("memory", 1e6),))
    resources.free(half)
    assert resources.fits((("GPU", 4),))
