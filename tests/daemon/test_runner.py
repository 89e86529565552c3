import socket
from multiprocessing.connection import Pipe

from barca.daemon.runner import receive_client, send_client


def test_a_client_is_handed_over_past_a_message_that_the_engine_has_yet_to_read():
    engine, runner = Pipe()
    near, far = socket.socketpair()
    runner.send(("job", "01"))
    with near, far:
        send_client(engine, far)
        assert runner.recv() == ("command",)
        with receive_client(runner) as taken:
            taken.sendall(b"A")
        assert (near.recv(1), engine.recv()) == (b"A", ("job", "01"))
