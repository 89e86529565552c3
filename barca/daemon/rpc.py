"""The local RPC by which the Python API and the server have a runner execute a command.

A call is handed to the engine like a command line, with one end of a socket pair as its stdout. The
runner (`rpc_handler.py`) sends back batches of events (`barca.commands.events`) and then one `answer`.
So the caller opens no ledger and imports neither Ray nor the project. If the caller dies, its run ends.

Most of a cached `barca.get()` in a script is imports, so this module imports only built-in modules, and
messages are in `marshal` format. A call touches no state of the process, so any thread may make one.
"""

from __future__ import annotations

import _socket
import marshal
import os
import sys

from barca.daemon import thin_client
from barca.errors import EngineLost, rebuilt
from barca.system.permissions import umask

TYPE_CHECKING = False
if TYPE_CHECKING:
    import subprocess
    from collections.abc import Callable
    from typing import Any

    Document = dict[str, Any]

# A method's name takes the place of a command line's first argument. No shell can pass a NUL.
COMMAND = "\0command"
PYTHON_API = "\0python"
READ_BYTES = 1 << 16
_HEADER_BYTES = 8
_POLL_SECONDS = 0.2
_SIGINT = 2


def encode_events(events: list[Document]) -> bytes:
    """Return one message of a runner's reply: its length, and then the events."""
    data = marshal.dumps(events)
    return len(data).to_bytes(_HEADER_BYTES) + data


def decode_arguments(argv: list[str]) -> Any:
    """Return the `arguments` that the caller gave to `Call`."""
    return marshal.loads(argv[1].encode("latin-1"))


class Call:
    """One request to a runner, and its reply. Send it with one of the `send_` methods, and `wait`."""

    def __init__(self, method: str, arguments: Any, cwd: str, environ: dict[str, str]) -> None:
        self._request = [method, marshal.dumps(arguments).decode("latin-1")], cwd, environ
        self.socket, self._theirs = _socket.socketpair()
        self.socket.settimeout(None)  # the caller's program may have set a default
        self._theirs.settimeout(None)
        self._runner: _socket.socket | None = None  # carries Ctrl-C to the runner, and its exit code back
        self._child: subprocess.Popen[bytes] | None = None
        self._unparsed = bytearray()
        self._answer: Document | None = None

    def __enter__(self) -> Call:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send_if_engine_is_up(self) -> bool:
        """Send the call to an engine that is already running, and return whether one took it."""
        return self._hand_over(thin_client.engine_socket()) is not None

    def send_to_engine(self, eager: bool = False) -> None:
        """Send the call to the engine, starting one if need be. An `eager` one starts Ray at once."""
        from barca.daemon import control

        control.connect(self._hand_over, eager=eager)

    def send_to_child(self, code: str) -> None:
        """Send the call to a new Python process that runs `code`, with the socket as stdin and stdout."""
        import subprocess

        self._child = subprocess.Popen(
            [sys.executable, "-P", "-c", code],
            stdin=self._theirs.fileno(),
            stdout=self._theirs.fileno(),
            stderr=subprocess.DEVNULL,
            process_group=0,  # a terminal's Ctrl-C reaches it through this process, and so only once
        )
        self._theirs.close()
        self.socket.sendall(marshal.dumps(self._request))

    def wait(self, on_events: Callable[[list[Document]], None]) -> None:
        """Block until the answer has come or the runner is gone, passing on the events before it."""
        while self._answer is None and (data := _receive(self.socket)):
            on_events(self.parse(data))

    def parse(self, data: bytes) -> list[Document]:
        """Take bytes that were read from `socket`, and return the events that are now complete."""
        unparsed, events = self._unparsed, []
        unparsed += data
        while len(unparsed) >= (end := _HEADER_BYTES + int.from_bytes(unparsed[:_HEADER_BYTES])):
            events += marshal.loads(unparsed[_HEADER_BYTES:end])
            del unparsed[:end]
        if events and events[-1]["type"] == "answer":
            self._answer = events.pop()
        return events

    def result(self) -> Document:
        """Return the report, or raise the command's error. Call it once the reply has been read."""
        if self._answer is None:
            raise EngineLost
        self._wait_for_exit_code()
        if self._answer["error"]:
            error = rebuilt(self._answer["error"], self._answer["class"])
            error.report = self._answer["report"]
            raise error
        report: Document = self._answer["report"]
        return report

    def cancel(self) -> None:
        """Interrupt the command as Ctrl-C does. A second time stops its steps at once."""
        try:
            if self._child:
                self._child.send_signal(_SIGINT)
            elif self._runner:
                self._runner.send(b"!", getattr(_socket, "MSG_NOSIGNAL", 0))
        except OSError:
            pass

    def cancel_and_wait(self) -> None:
        """Cancel the command and wait for it to end, discarding the rest of its reply."""
        self.cancel()
        while _receive(self.socket):  # not parsed, since an interrupt may have lost a part of a message
            pass
        self._wait_for_exit_code()

    def hang_up(self) -> None:
        """End the runner, and with it any wait for its answer."""
        for each in filter(None, (self._runner, self.socket)):
            try:
                each.shutdown(_socket.SHUT_RDWR)
            except OSError:
                continue

    def close(self) -> None:
        for each in filter(None, (self._theirs, self.socket, self._runner)):
            each.close()
        if self._child:
            self._child.kill()
            self._child.wait()

    def _hand_over(self, path: str) -> _socket.socket | None:
        """Return the connection once a runner of the engine at `path` has accepted the call."""
        # A call's stderr carries nothing but the debug log.
        may_log = self._request[2].get("BARCA_LOG_LEVEL") and sys.__stderr__
        stderr = os.dup(2) if may_log else os.open(os.devnull, os.O_WRONLY)
        try:
            runner = thin_client.hand_over(path, (*self._request, umask()), (self._theirs.fileno(), stderr))
        finally:
            os.close(stderr)
        try:
            if runner and _receive(runner, 1):
                self._runner = runner
                self._theirs.close()
        finally:
            if runner and not self._runner:
                runner.close()
        return self._runner

    def _wait_for_exit_code(self) -> None:
        """Let the runner finish. Hanging up before it has sent its exit code would end it."""
        if self._runner:
            _receive(self._runner, 1)


def _receive(source: _socket.socket, size: int = READ_BYTES) -> bytes:
    """Wait for up to `size` bytes. Returns none if the other end is gone.

    It polls, because polars makes SIGINT restart a plain `recv`, which Ctrl-C would then never end.
    """
    source.settimeout(_POLL_SECONDS)
    while True:
        try:
            return source.recv(size)
        except TimeoutError as error:
            if error.args != ("timed out",):  # raised by a signal handler of the caller's
                raise
        except ConnectionError:
            return b""
