from pytest import approx

from barca.runtime.dispatch.costs import Costs


def after(*steps):
    costs = Costs(dispatch_seconds=0.002)
    for seconds in steps:
        costs.measured(0, seconds)
    return costs


def test_one_cheap_step_that_was_held_up_hardly_changes_the_cost():
    assert after(*[0.0001] * 500, 0.004).of(0) == approx(0.00012, rel=0.1)


def test_the_cost_follows_keys_that_turn_slow_and_then_cheap_again():
    cheap, slow = [0.0001] * 5000, [0.5] * 12
    assert after(*cheap, *slow).of(0) > 0.25
    assert after(*cheap, *slow, *cheap).of(0) < 0.0002


def test_a_node_that_has_not_run_is_taken_to_be_like_the_last_steps():
    costs = after(*[0.05] * 10)
    assert not costs.is_measured(1)
    assert costs.of(1) == approx(0.05, rel=0.01)


def test_a_time_slice_grows_with_the_work_that_waits_and_shrinks_as_it_runs_out():
    """So that the workers end together."""
    costs = after(0.05)
    slices = [costs.time_slice(0, waiting, workers=2) for waiting in (500, 30, 4)]
    assert slices == approx([1, 0.5, 0.1], rel=0.01)
    assert costs.time_slice(0, 60, workers=32) == approx(0.1)
