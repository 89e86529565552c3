"""The dispatcher's races, replayed as lists of events against a real plan, with no Ray and no clock."""

from typing import NamedTuple

import pytest
from support.simulation import World

from barca.errors import InfraError
from barca.planner.node_state import State
from barca.planner.records import Artifact, Failure, Outcome
from barca.runtime.dispatch import events as ev
from barca.runtime.dispatch.dispatcher import Dispatcher
from barca.runtime.dispatch.events import Cause, Done, Interrupt, Kill, Note, Reply, Sync, Withdraw
from barca.runtime.messages import FanOut, Job, Result, Retiring, Serving, Shared

LOCAL = ev.Limits(pool_size=2, capacity=2, max_servers=1)
CLUSTER = ev.Limits(pool_size=2, capacity=2, loses_objects=True)
ONE = "@asset(timeout_seconds=5)\ndef a(): pass"
TIMED_OUT = (
    "TimeoutError: pipeline.py:a ran past its timeout_seconds=5 (raise it, or make it None for no limit)"
)
CHAIN = """
@asset()
def a(): pass
@asset(inputs={"x": a})
def b(x): pass
@asset(inputs={"x": b})
def c(x): pass
"""
TWO_TASKS = """
@task()
def a(): pass
@task(inputs={"x": a})
def b(x): pass
"""


class Start(NamedTuple):
    """A `Start` instruction, with its jobs by name."""

    task: int
    jobs: str


def ok():
    return Result([Outcome(artifact=Artifact("result", "json", 1, "0" * 64, 0, None))])


def failed(error="ValueError: no"):
    return Result([Outcome(failure=Failure(error))])


def large():
    return Result([Outcome()])


class Replay:
    """Sends events, answers claims, and returns the instructions other than logs, locks and waits."""

    def __init__(self, run, limits, shared_capacity):
        self.plan = run.plan
        self.dispatcher = Dispatcher(run.plan, run.project.settings, limits, shared_capacity)
        self.locked_elsewhere, self.held, self.chunks, self.wait = set(), set(), {}, None

    def send(self, event):
        kept = []
        for each in self.dispatcher.handle(event):
            match each:
                case ev.Claim(steps):
                    refused = frozenset(step for step in steps if name(step) in self.locked_elsewhere)
                    self.held |= set(map(name, set(steps) - refused))
                    kept += self.send(ev.Claimed(refused, at=event.at))
                case ev.Release(steps):
                    self.held -= set(map(name, steps))
                case ev.Start(task, _, chunk):
                    self.chunks[task] = each
                    jobs = (
                        chunk.nodes[job.node].function if type(job) is Job else type(job).__name__
                        for job in chunk.jobs
                    )
                    kept.append(Start(task, " ".join(jobs)))
                case ev.Wait(until):
                    self.wait = until
                case ev.Log():
                    pass
                case _:
                    kept.append(each)
        return kept

    def tick(self, at):
        return self.send(ev.Tick(at=at))

    def begin(self, task, worker, at):
        return self.send(ev.TaskBegan(worker, task, f"value of {task}", at=at))

    def report(self, worker, report, at):
        return self.send(ev.Reported(worker, report, at=at))

    def end(self, task, at, *error):
        return self.send(ev.TaskEnded(task, *error, at=at))

    def started(self):
        """Start task 1 on worker 7."""
        assert self.tick(0)[0].task == 1
        assert self.begin(1, 7, at=0) == []
        return self

    def time_out(self, at):
        assert self.tick(at) == [Sync(7, at)]
        self.send(ev.Synced(7, at, at=at))
        assert self.tick(at) == [Interrupt(7)]

    @property
    def recorded(self):
        """Each recorded step's error, or None."""
        return {name(s): r.outcome.failure and r.outcome.failure.error for s, r in self.plan.recorded}

    def step(self, node):
        return self.plan.states[f"pipeline.py:{node}"].steps[0]


def name(step):
    return step.node_state.node.name


@pytest.fixture
def replay(tmp_path, monkeypatch):
    world, runs = World(tmp_path, monkeypatch), []

    def make(source, *targets, limits=LOCAL, shared_capacity=0):
        world.write(source)
        runs.append(world.run({}, *targets, command="run" if targets else "get"))
        return Replay(runs[-1], limits, shared_capacity)

    yield make
    for run in runs:
        run.close()
    world.close()


def test_a_chain_shares_one_task_and_is_done_before_ray_says_so(replay):
    run = replay(CHAIN)
    assert run.tick(0) == [Start(1, "a b c")]
    run.begin(1, 7, at=0)
    for _ in range(3):
        assert run.report(7, ok(), at=0.001) == []
    assert run.tick(0.002) == [Done()]
    assert run.recorded == {"a": None, "b": None, "c": None}


def test_the_rest_of_a_chain_waits_for_the_worker_that_has_imported_the_project(replay):
    run = replay(CHAIN).started()
    assert run.tick(1) == [Sync(7, 1)]
    run.send(ev.Synced(7, 1, at=1))
    run.tick(1)
    run.report(7, ok(), at=2)
    assert run.tick(2) == []
    run.end(1, 2.001)
    assert [start.task for start in run.tick(2.001)] == [2]
    assert run.dispatcher.most_at_once == 1


def test_a_dead_worker_fails_the_job_after_its_last_report_and_no_other(replay):
    run = replay(CHAIN).started()
    run.report(7, ok(), at=0.001)
    assert run.send(ev.WorkerDied(7, at=0.002)) == [Kill(7), ev.GetExitStatus(7)]
    run.send(ev.ExitStatus(7, -11, at=0.003))
    assert run.end(1, 0.004, Cause.CRASHED, "Ray noticed too") == []
    assert run.tick(0.005) == [Done()]
    assert run.recorded == {"a": None, "b": "worker for pipeline.py:b exited with SIGSEGV"}
    assert (run.step("c").state, run.step("c").attempts) == (State.BLOCKED, 0)


def test_a_worker_that_dies_after_its_last_report_fails_nothing(replay):
    run = replay(ONE).started()
    run.report(7, ok(), at=1)
    assert run.send(ev.WorkerDied(7, at=1)) == [Kill(7)]
    assert (run.tick(1), run.recorded) == ([Done()], {"a": None})


def test_a_large_result_whose_worker_dies_before_returning_it_is_a_crash(replay):
    run = replay(CHAIN).started()
    run.report(7, large(), at=0.001)
    run.send(ev.WorkerDied(7, at=0.002))
    run.send(ev.ExitStatus(7, 3, at=0.002))
    assert (run.tick(1), run.recorded) == ([Done()], {"a": "worker for pipeline.py:a exited with code 3"})


def test_a_large_result_is_read_while_it_is_written_and_recorded_only_afterwards(replay):
    run = replay(CHAIN).started()
    run.report(7, large(), at=0.001)
    run.end(1, 0.002)
    assert run.tick(0.002) == [Start(2, "WriteJob"), Start(3, "b c")]
    assert run.chunks[2].near == 7
    assert (run.chunks[3].shared, run.chunks[3].chunk.jobs[0].inputs) == (["value of 1"], [Shared(0)])
    run.begin(3, 8, at=0.003)
    run.report(8, ok(), at=0.003)
    assert run.recorded == {}
    run.begin(2, 7, at=0.004)
    run.send(ev.WorkerDied(7, at=0.005))
    run.send(ev.ExitStatus(7, -9, at=0.005))
    assert run.tick(0.005) == [Start(4, "WriteJob")]
    run.begin(4, 9, at=0.006)
    run.report(9, ok(), at=0.007)
    assert run.recorded == {"a": None, "b": None}


def test_a_workers_next_task_may_begin_before_ray_ends_its_last(replay):
    run = replay(CHAIN + "@asset(weight=2)\ndef d(): pass", limits=ev.Limits(2, 3))
    assert run.tick(0) == [Start(1, "a b c"), Start(2, "d")]
    run.begin(1, 7, at=0)
    run.report(7, large(), at=0.001)
    run.begin(2, 7, at=0.002)
    assert run.tick(0.002) == [Start(3, "WriteJob")]
    assert run.end(1, 0.003) == []
    run.report(7, ok(), at=0.004)
    assert run.recorded == {"d": None}


def test_jobs_behind_a_slow_step_are_taken_back_only_once_its_reports_are_in(replay):
    run = replay(
        '@asset(partitions={"k": partitions(["x", "y", "z"])})\ndef a(k): pass', limits=ev.Limits(1, 1)
    )
    assert run.tick(0) == [Start(1, "a a a")]
    run.begin(1, 7, at=0)
    assert run.tick(1) == [Sync(7, 1)]
    assert run.tick(1.5) == []
    run.report(7, ok(), at=2)  # sent within the time slice, so the second job has started
    run.send(ev.Synced(7, 1, at=2))
    run.tick(2)
    assert [step.state for step in run.plan.states["pipeline.py:a"].steps.values()] == [
        State.RUNNING,
        State.DUE,
    ]


def test_a_report_that_was_on_its_way_at_the_deadline_is_no_timeout(replay):
    run = replay(ONE).started()
    assert (run.tick(4), run.wait) == ([], 5)
    assert run.tick(6) == [Sync(7, 6)]
    run.report(7, ok(), at=6)
    run.send(ev.Synced(7, 6, at=6))
    assert (run.tick(6), run.recorded) == ([Done()], {"a": None})


def test_a_step_that_returns_after_its_interrupt_has_still_timed_out(replay):
    run = replay(ONE).started()
    run.time_out(5)
    run.report(7, ok(), at=5.1)
    assert run.end(1, 5.2) == [Kill(7)]
    assert run.recorded == {"a": TIMED_OUT}


def test_a_step_that_ignores_its_interrupt_is_killed_after_a_grace_period(replay):
    run = replay(ONE).started()
    run.time_out(5)
    assert (run.tick(6.9), run.tick(7)) == ([], [Kill(7)])
    run.send(ev.WorkerDied(7, at=7))
    assert run.recorded == {"a": TIMED_OUT}


def test_a_cancel_after_a_timeout_neither_interrupts_again_nor_delays_the_kill(replay):
    run = replay(ONE).started()
    run.time_out(5)
    assert run.send(ev.Cancel(at=6)) == []
    assert run.tick(7) == [Kill(7)]
    run.send(ev.WorkerDied(7, at=7))
    assert (run.tick(7), run.recorded, run.held) == ([Done()], {}, set())


def test_a_timeout_after_a_cancel_leaves_the_step_its_longer_grace_period(replay):
    run = replay(ONE).started()
    assert run.send(ev.Cancel(at=4)) == [Interrupt(7)]
    assert (run.tick(8), run.wait) == ([], 14)
    run.send(ev.Cancel(at_once=True, at=9))
    assert run.tick(9) == [Kill(7)]


def test_a_task_that_begins_after_a_cancel_is_interrupted(replay):
    run = replay(ONE)
    run.tick(0)
    assert run.send(ev.Cancel(at=1)) == [Withdraw(1)]
    assert run.begin(1, 7, at=2) == [Interrupt(7)]


def test_a_task_that_begins_after_it_was_given_up_is_killed(replay):
    run = replay(ONE)
    run.tick(0)
    assert run.send(ev.Cancel(at_once=True, at=1)) == [Withdraw(1)]
    assert run.tick(1) == [Done()]
    assert run.begin(1, 7, at=2) == [Kill(7)]
    run.report(7, ok(), at=2)
    assert run.recorded == {}


def test_a_cancel_lets_a_finished_steps_writer_go_on(replay):
    run = replay(CHAIN).started()
    run.report(7, large(), at=0.001)
    run.end(1, 0.002)
    run.send(ev.Cancel(at=0.002))
    assert run.tick(0.002) == [Start(2, "WriteJob")]
    run.begin(2, 7, at=1)
    assert run.send(ev.Cancel(at=1)) == []
    run.report(7, ok(), at=2)
    assert (run.tick(2), run.recorded) == ([Done()], {"a": None})


def test_an_asset_that_is_lost_with_its_node_runs_again_for_free_five_times(replay):
    run = replay(ONE, limits=CLUSTER)
    for task in range(1, 7):
        assert run.tick(task) == [Start(task, "a")]
        run.begin(task, 7, at=task)
        notes = run.end(task, task, Cause.LOST, "its node left")[1:]
        assert notes == ([Note("pipeline.py:a runs again: its node left")] if task < 6 else [])
    assert run.recorded == {"a": "worker for pipeline.py:a was lost: its node left"}


def test_a_task_that_is_lost_with_its_node_is_repeated_only_if_it_never_began(replay):
    run = replay(TWO_TASKS, "b", limits=CLUSTER)
    run.tick(0)
    run.end(1, 1, Cause.LOST, "its node left")
    assert run.tick(1) == [Start(2, "a")]
    run.begin(2, 7, at=1)
    run.end(2, 2, Cause.LOST, "its node left")
    assert (run.tick(2), run.recorded) == (
        [Done()],
        {"a": "worker for pipeline.py:a was lost: its node left"},
    )


def test_on_a_cluster_a_task_waits_until_its_input_is_written(replay):
    run = replay('@asset()\ndef a(): pass\n@task(inputs={"x": a})\ndef b(x): pass', "b", limits=CLUSTER)
    run.started().report(7, large(), at=1)
    run.end(1, 1)
    assert run.tick(1) == [Start(2, "WriteJob")]
    run.begin(2, 7, at=1)
    run.report(7, ok(), at=2)
    assert run.tick(2) == [Start(3, "b")]


def test_a_retiring_workers_jobs_are_requeued_only_once_it_has_exited(replay):
    run = replay(CHAIN).started()
    run.report(7, ok(), at=0.001)
    run.report(7, Retiring(), at=0.002)
    assert (run.tick(1), run.dispatcher.running) == ([], [])
    assert run.tick(11) == [Kill(7)]  # its exit handlers hang
    run.send(ev.WorkerDied(7, at=11))
    assert run.tick(11) == [Start(2, "b c")]
    assert (run.recorded, run.step("b").attempts) == ({"a": None}, 0)


@pytest.mark.parametrize(("limits", "stays"), [(LOCAL, True), (CLUSTER, False)])
def test_a_worker_stays_for_its_server_only_where_the_pool_allows(replay, limits, stays):
    run = replay(ONE, limits=limits).started()
    assert run.report(7, Serving(), at=1) == [Reply(7, stays)]
    assert run.tick(1) == ([Start(2, "a")] if stays else [])


def test_retries_back_off_and_count_a_crash_as_an_attempt(replay):
    run = replay("@asset(retries=3, retry_backoff=2)\ndef a(): pass").started()
    assert run.report(7, failed(), at=1) == [Note("pipeline.py:a failed attempt 1 of 3: ValueError: no")]
    run.end(1, 1)
    assert (run.tick(1), run.wait, run.held) == ([], 3, set())
    assert run.tick(3) == [Start(2, "a")]
    run.begin(2, 7, at=3)
    run.send(ev.WorkerDied(7, at=4))
    run.send(ev.ExitStatus(7, 1, at=4))
    assert (run.tick(7.9), run.tick(8)) == ([], [Start(3, "a")])
    run.begin(3, 8, at=8)
    run.report(8, failed("KeyError: last"), at=9)
    assert (run.tick(9), run.recorded) == ([Done()], {"a": "KeyError: last"})


def test_workers_that_never_start_end_the_run(replay):
    run = replay(ONE)
    with pytest.raises(InfraError, match="Ray cannot start a worker: no fork"):
        for task in range(1, 22):
            assert run.tick(task) == [Start(task, "a")]
            run.end(task, task, Cause.CRASHED, "no fork")
    assert task == 21


def test_a_step_that_another_run_holds_is_tried_again_with_the_steps_behind_it(replay):
    run = replay(CHAIN)
    run.locked_elsewhere = {"b"}
    assert run.tick(0) == [Note("waiting for pipeline.py:b, which another run is computing"), Start(1, "a")]
    assert run.held == {"a"}
    run.begin(1, 7, at=0)
    run.report(7, ok(), at=1)
    run.end(1, 1)
    assert run.tick(1) == []
    run.locked_elsewhere = set()
    assert run.tick(run.wait) == [Start(2, "b c")]


def test_branches_use_their_callers_slot_and_answer_it_in_order(replay):
    run = replay(ONE).started()
    run.report(7, FanOut([b"first", b"second"]), at=1)
    assert run.tick(1) == [Start(2, "BranchJob"), Start(3, "BranchJob")]
    first, second = (Result([Outcome()], returned=value) for value in (b"1", b"2"))
    run.begin(2, 8, at=1)
    run.begin(3, 9, at=1)
    assert run.report(9, second, at=2) == []
    assert run.report(8, first, at=3) == [Reply(7, [first, second])]


def test_a_dead_callers_branches_are_interrupted_or_dropped(replay):
    run = replay(ONE).started()
    run.report(7, FanOut([b"first", b"second", b"third"]), at=1)
    run.tick(1)
    run.begin(2, 8, at=1)
    run.send(ev.WorkerDied(7, at=2))
    assert run.send(ev.ExitStatus(7, 1, at=2)) == [Interrupt(8)]
    assert run.begin(3, 9, at=2) == [Interrupt(9)]
    for task, worker in ((2, 8), (3, 9)):
        assert run.report(worker, failed("KeyboardInterrupt"), at=3) == []
        run.end(task, 3)
    assert run.tick(3) == [Done()]


def test_a_servers_run_starts_a_step_once_its_weight_is_granted_and_gives_it_back(replay):
    run = replay(ONE, shared_capacity=4)
    assert run.tick(0) == [ev.ReportCapacity(0, 1, "pipeline.py:a")]
    assert run.tick(1) == []
    run.send(ev.CapacityGranted(at=2))
    assert run.tick(2) == [Start(1, "a")]
    run.begin(1, 7, at=2)
    run.report(7, ok(), at=3)
    assert run.tick(3) == [ev.ReportCapacity(-1), Done()]


def test_a_cluster_that_grows_takes_more_tasks(replay):
    run = replay("@task()\ndef a(): pass\n@task()\ndef b(): pass", "a", "b", limits=ev.Limits(1, 1))
    assert run.tick(0) == [Start(1, "a")]
    run.send(ev.LimitsChanged(CLUSTER, at=1))
    assert run.tick(1) == [Start(2, "b")]
