"""The runner's side of the local RPC (`rpc.py`): executing a call, and sending its events and answer."""

import json
import pickle
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

from msgspec import to_builtins

from barca.commands.base import CommandContext
from barca.commands.events import EventEmitter
from barca.commands.report import Document
from barca.daemon import rpc
from barca.errors import BarcaError, Cancelled, unexpected
from barca.runtime.run import Workers, disconnect_remote
from barca.settings.config import load_settings


class Reply:
    """The reply to one call. Events are buffered by `add` until `flush`."""

    def __init__(self, caller: socket.socket) -> None:
        self.socket = caller
        self._buffered: list[Document] = []
        self.add = self._buffered.append

    def flush(self) -> None:
        if events := self._buffered.copy():
            self._buffered.clear()
            self.send(events)

    def send(self, events: list[Document]) -> None:
        try:
            data = rpc.encode_events(events)
        except ValueError:  # marshal refuses subclasses of the built-in types
            data = rpc.encode_events(json.loads(json.dumps(events)))
        with suppress(OSError):
            self.socket.sendall(data)


def respond(work: Callable[[Reply], Document]) -> int:
    """Call `work`, and send the caller its report or error. Returns the exit code."""
    with socket.fromfd(sys.stdout.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as caller:
        reply = Reply(caller)
        error: BarcaError | None = None
        try:
            report: Document | None = work(reply)
        except BarcaError as raised:
            error, report = raised, to_builtins(raised.report)
        except KeyboardInterrupt:
            error, report = Cancelled(), None
        except Exception:
            error, report = unexpected(), None
        finally:
            disconnect_remote()
        envelope = error and error.envelope()
        reply.add({"type": "answer", "report": report, "error": envelope, "class": type(error).__name__})
        reply.flush()
    return error.code if error else 0


def handle_command(argv: list[str], cwd: str, environ: dict[str, str], workers: Workers | None) -> int:
    """Handle `rpc.COMMAND`, by which a server has a command executed in its environment `env`."""
    pickled, env, agent, steps = rpc.decode_arguments(argv)

    def work(reply: Reply) -> Document:
        settings = load_settings(cwd, environ, env, served=True)
        observer = EventEmitter(reply.add, reply.flush, agent, steps)
        context = CommandContext(settings, observer, workers, caller=reply)
        report: Document = to_builtins(pickle.loads(pickled).execute(context))
        return report

    return respond(work)
