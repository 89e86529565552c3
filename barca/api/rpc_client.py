"""Sending a request to an engine's runner, and waiting for its answer.

Each call has sockets of its own and touches nothing of the process's, so any thread may make one.
With no engine up, a process's first call goes to a child with no Ray, as a command would run in its
client: a script that finds everything cached starts no engine. A second call is taken to mean more
will follow, and starts one.
"""

from __future__ import annotations

import _socket
import marshal
import os
import sys

from barca.api.arguments import check_keywords, plain
from barca.daemon import thin_client
from barca.daemon.rpc import READ_BYTES, connect
from barca.errors import BarcaError, EngineLost, InfraError, rebuilt

TYPE_CHECKING = False
if TYPE_CHECKING:
    import subprocess
    from collections.abc import Callable, Mapping
    from typing import Any

    from barca.api.showing import Display

    Document = dict[str, Any]

MARK = "\0python"
"""The first argument of a command that is a request of the Python API's."""
NEEDS_ENGINE = "needs_engine"
WHERE = ("env", "server", "local", "quiet")
_CHILD = "from barca.api.rpc_handler import answer_without_engine; answer_without_engine()"
_SIGINT = 2
_TURN_SECONDS = 0.2
_has_asked = False


def ask(
    name: str, options: Document, where: Mapping[str, object], meanwhile: Callable[[], object] | None = None
) -> Document:
    """The report. `meanwhile` is called once the request is on its way."""
    global _has_asked
    check_keywords(name, where, WHERE)
    argv = [MARK, marshal.dumps((name, plain(options), plain(where))).decode("latin-1")]
    try:
        request = argv, os.getcwd(), dict(os.environ)
    except FileNotFoundError:
        raise InfraError("the current directory no longer exists", "Change to one that does.") from None
    mode, quiet = os.environ.get("BARCA_ENGINE") or "on", bool(where.get("quiet"))
    may_use_child, _has_asked = mode == "off" or (mode == "on" and not _has_asked), True
    with _Exchange(quiet) as exchange:
        exchange.open(request, mode == "on", may_use_child)
        answer = exchange.wait(meanwhile)
    if answer["type"] == NEEDS_ENGINE:
        with _Exchange(quiet) as exchange:
            exchange.open(request, False, False)
            answer = exchange.wait(None)
    if answer["error"]:
        error = rebuilt(answer["error"], answer["class"])
        error.report = answer["report"]
        raise error from _cause(error, exchange.raised)
    report: Document = answer["report"]
    return report


def _cause(error: BarcaError, raised: Document) -> BaseException | None:
    if error.kind != "step_failed":
        return None
    from barca.api.unpickling import exception_of

    return exception_of(error, raised)


class _Exchange:
    """One request and its replies. If the wait for them is interrupted, the run is cancelled."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._replies, self._theirs = _socket.socketpair()
        self._replies.settimeout(None)
        self._theirs.settimeout(None)
        self._runner: _socket.socket | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._display: Display | None = None
        self.raised: Document = {}

    def __enter__(self) -> _Exchange:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self._theirs.close()
            if self._display:
                self._display.clear()
            if kind:
                self._cancel_and_wait()
            if self._runner:
                _received(self._runner, 1)  # until its exit code is sent, hanging up would end it
        finally:
            self._replies.close()
            if self._runner:
                self._runner.close()
            if self._child:
                self._child.kill()
                self._child.wait()

    def open(self, request: tuple[list[str], str, dict[str, str]], may_be_up: bool, in_child: bool) -> None:
        theirs = self._theirs.fileno()
        if may_be_up:
            self._runner = connect(thin_client.engine_socket(), *request, theirs)
        if not self._runner and in_child:
            import subprocess

            self._child = subprocess.Popen(
                [sys.executable, "-P", "-c", _CHILD],
                stdin=theirs,
                stdout=theirs,
                stderr=subprocess.DEVNULL,
                process_group=0,  # a terminal's Ctrl-C reaches it through this process, and so only once
            )
            self._replies.sendall(marshal.dumps(request))
        elif not self._runner:
            from barca.daemon import control

            self._runner = control.connect(lambda path: connect(path, *request, theirs))
        self._theirs.close()

    def wait(self, meanwhile: Callable[[], object] | None) -> Document:
        if meanwhile:
            meanwhile()
        while size := int.from_bytes(_received(self._replies, 8)):
            if len(data := _received(self._replies, size)) < size:
                break
            events: list[Document] = marshal.loads(data)
            last = events.pop() if events[-1]["type"] in ("answer", NEEDS_ENGINE) else None
            if events and events[-1]["type"] == "raised":
                self.raised = events.pop()
            if events and not self._quiet:
                from barca.api.showing import Display

                self._display = self._display or Display()
                self._display.show(events)
            if last:
                return last
        raise EngineLost

    def _cancel_and_wait(self) -> None:
        """As with the command, a second Ctrl-C stops the steps at once. A third stops waiting."""
        try:
            self._cancel_once()
        except KeyboardInterrupt:
            self._cancel_once()

    def _cancel_once(self) -> None:
        try:
            if self._child:
                self._child.send_signal(_SIGINT)
            elif self._runner:
                self._runner.send(b"!", _socket.MSG_NOSIGNAL)
            while _received(self._replies, READ_BYTES):  # unread: the interrupt may have cut a reply in two
                pass
        except OSError:
            pass


def _received(source: _socket.socket, size: int) -> bytearray:
    """Fewer bytes only if the other end is gone.

    It waits in turns: polars has SIGINT restart a plain `recv`, which Ctrl-C would then never end.
    """
    source.settimeout(_TURN_SECONDS)
    data = bytearray()
    while len(data) < size:
        try:
            more = source.recv(min(size - len(data), READ_BYTES))
        except TimeoutError as error:
            if error.args != ("timed out",):  # raised by a signal handler of the caller's
                raise
            continue
        except ConnectionResetError:
            break
        if not more:
            break
        data += more
    return data
