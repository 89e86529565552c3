"""Reading a runner's reply, however the socket splits it."""

import pytest

from barca.daemon import rpc
from barca.errors import EngineLost, NotFound

EVENTS = [{"type": "line", "line": "a lone surrogate: \udc80"}, {"type": "running", "done": float("inf")}]


def answer(report=None, error=None):
    return {
        "type": "answer",
        "report": report,
        "error": error and error.envelope(),
        "class": type(error).__name__,
    }


@pytest.fixture
def call():
    with rpc.Call(rpc.COMMAND, None, "/", {}) as call:
        yield call


@pytest.mark.parametrize("size", [1, 7, 8, 9, 1000])
def test_events_and_the_report_arrive_whole(call, size):
    data = rpc.encode_events(EVENTS[:1]) + rpc.encode_events([EVENTS[1], answer({"n": 1})])
    events = [event for at in range(0, len(data), size) for event in call.parse(data[at : at + size])]
    assert (events, call.result()) == (EVENTS, {"n": 1})


def test_an_error_keeps_its_class_and_its_report(call):
    call.parse(rpc.encode_events([answer({"n": 1}, NotFound("no such run", "List them."))]))
    with pytest.raises(NotFound, match="no such run") as raised:
        call.result()
    assert raised.value.report == {"n": 1}


def test_a_reply_that_is_cut_off_means_that_the_engine_was_lost(call):
    assert call.parse(rpc.encode_events([answer({})])[:-1]) == []
    with pytest.raises(EngineLost):
        call.result()
