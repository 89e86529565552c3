"""Putting a question to an engine's runner, from any process or thread.

The caller opens no ledger, imports neither Ray nor the project, and unpickles nothing: the runner
replies with the events of `narrating.py` and then one `answer`, as a JSON list per line. They travel
on a socket pair, so the caller can write back. If the caller dies, so does its run.
"""

import json
import pickle
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import to_builtins

from barca.commands.base import Command, CommandContext
from barca.commands.events import EventEmitter
from barca.commands.reports.wording import Document
from barca.daemon import control
from barca.daemon.rpc import READ_BYTES, connect
from barca.errors import BarcaError, Cancelled, EngineLost, rebuilt, unexpected
from barca.runtime.run import NeedsEngine, Workers, disconnect_remote
from barca.settings.config import load_settings

MARK = "\0call"
"""The first argument of a command that is a call. No shell can pass it."""


class Call:
    """A question that a runner has accepted. `flags` are those of `load_settings`.

    `agent` and `steps` ask for the events that there is one of per step.
    """

    def __init__(
        self,
        question: Command[Any],
        cwd: str,
        environ: dict[str, str],
        flags: dict[str, Any],
        agent: bool = False,
        steps: bool = False,
    ) -> None:
        argv = [MARK, pickle.dumps((question, flags, agent, steps)).decode("latin-1")]
        self.socket, theirs = socket.socketpair()
        self._unparsed = bytearray()
        self._answer: Document | None = None
        with theirs:
            try:
                accepted = control.connect(lambda path: connect(path, argv, cwd, environ, theirs.fileno()))
                self._connection = socket.socket(fileno=accepted.detach())
            except BaseException:
                self.socket.close()
                raise

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()
        self._connection.close()

    def cancel(self) -> None:
        """As Ctrl-C does: a second time stops the steps at once."""
        with suppress(OSError):
            self._connection.send(b"!")

    def hang_up(self) -> None:
        """End the runner, and the wait for its answer."""
        for each in (self._connection, self.socket):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def parse(self, data: bytes) -> list[Document]:
        """The events that are whole once `data`, from `socket`, is added to what came before."""
        self._unparsed += data
        if b"\n" not in data:
            return []
        whole, _, self._unparsed = self._unparsed.rpartition(b"\n")
        events: list[Document] = [event for line in whole.split(b"\n") for event in json.loads(line)]
        if events[-1]["type"] == "answer":
            self._answer = events.pop()
        return events

    def result(self) -> Document:
        """Once `socket` has ended."""
        if self._answer is None:
            raise EngineLost
        with suppress(OSError):
            self._connection.recv(1)  # until the runner has sent its exit code, hanging up would end it
        if self._answer["error"]:
            error = rebuilt(self._answer["error"], self._answer["class"])
            error.report = self._answer["report"]
            raise error
        report: Document = self._answer["report"]
        return report

    def wait(self, hear: Callable[[Document], None]) -> Document:
        """It may be called again after a KeyboardInterrupt."""
        with suppress(ConnectionResetError):
            while data := self.socket.recv(READ_BYTES):
                for event in self.parse(data):
                    hear(event)
        return self.result()


def answer_call(argv: list[str], cwd: str, environ: dict[str, str], workers: Workers | None) -> int:
    """The runner's side."""
    question, flags, agent, steps = pickle.loads(argv[1].encode("latin-1"))

    def work(replies: Replies) -> Document:
        observer = EventEmitter(replies.add, replies.send, agent, steps)
        settings = load_settings(cwd, environ, **flags)
        report: Document = to_builtins(
            question.execute(CommandContext(settings, observer, workers, caller=replies.caller))
        )
        return report

    return reply(work, _json_line)


def reply(work: Callable[["Replies"], Document], encode: Callable[[list[Document]], bytes]) -> int:
    """Do the work, and end its events with its answer. This process's stdout is the call's socket."""
    with socket.fromfd(sys.stdout.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as caller:
        replies = Replies(caller, encode)
        error: BarcaError | None = None
        try:
            report: Document | None = work(replies)
        except BarcaError as raised:
            error, report = raised, to_builtins(raised.report)
        except KeyboardInterrupt:
            error, report = Cancelled(), None
        except NeedsEngine:
            raise
        except Exception:
            error, report = unexpected(), None
        finally:
            disconnect_remote()
        envelope = error and error.envelope()
        replies.add({"type": "answer", "report": report, "error": envelope, "class": type(error).__name__})
        replies.send()
    return error.code if error else 0


class Replies:
    def __init__(self, caller: socket.socket, encode: Callable[[list[Document]], bytes]) -> None:
        self.caller, self._encode = caller, encode
        self._held: list[Document] = []
        self.add = self._held.append

    def send(self) -> None:
        if self._held:
            data = self._encode(self._held)
            self._held.clear()
            with suppress(OSError):
                self.caller.sendall(data)


def _json_line(events: list[Document]) -> bytes:
    return f"{json.dumps(events, separators=(',', ':'))}\n".encode()  # it keeps NaN and lone surrogates
