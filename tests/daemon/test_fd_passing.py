import socket
from multiprocessing.connection import Pipe

from barca.daemon import fd_passing


def test_a_client_is_handed_over_past_a_message_that_the_engine_has_yet_to_read():
    engine, runner = Pipe()
    near, far = socket.socketpair()
    runner.send(("job", "01"))
    with near, far:
        fd_passing.give(engine, far)
        with fd_passing.take(runner) as taken:
            taken.sendall(b"A")
        assert (near.recv(1), engine.recv()) == (b"A", ("job", "01"))
