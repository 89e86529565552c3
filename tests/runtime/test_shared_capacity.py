"""The server's capacity and its runs' gates, joined by real sockets."""

import json
import socket
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest

from barca.runtime.dispatch.capacity_client import CapacityClient
from barca.runtime.dispatch.running_task import RunningTask
from barca.server.capacity import Capacity


class Runs:
    def __init__(self, total, stack):
        self.capacity, self._stack = Capacity(total, "--capacity"), stack
        self._gates, self._sockets, self.flights = {}, {}, {}

    def starts(self, run, weight):
        """Whether the run's next step, of this weight, can start."""
        if run not in self._gates:
            self._sockets[run], theirs = map(self._stack.enter_context, socket.socketpair())
            self._gates[run], self.flights[run] = CapacityClient(theirs, self.capacity.total), []
        call = [SimpleNamespace(id=run, table=SimpleNamespace(node=SimpleNamespace(weight=weight, needs=())))]
        if admitted := self._turn(run, call) or self._turn(run, call):
            self.flights[run].append(RunningTask([call], weight, 0, 0))
        return admitted

    def finishes(self, run):
        self.flights[run].pop(0)
        self._turn(run, None)

    def dies(self, run):
        self._grant(self.capacity.leave(run))

    def _turn(self, run, head):
        admitted = self._gates[run].admits(self.flights[run], head)
        with suppress(BlockingIOError):
            for (event,) in map(json.loads, self._sockets[run].recv(4096, socket.MSG_DONTWAIT).splitlines()):
                self._grant(self.capacity.hear(run, event, 0))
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
    assert runs.starts("fan", 4)
    runs.flights["fan"][0].waiting = True
    assert runs.starts("fan", 4)
    assert runs.capacity.in_use == 4


def test_weight_that_comes_when_it_is_no_longer_wanted_goes_back(runs):
    assert runs.starts("first", 2) and runs.starts("second", 1)
    assert not runs.starts("second", 2)
    runs.finishes("first")
    runs.finishes("second")
    assert runs.capacity.in_use == 0
