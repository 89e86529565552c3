"""The other side of `asking`: a request becomes the question that the same command would ask."""

import json
import marshal
import os
import signal
import sys

import msgspec

from barca.api.context import ApiContext, Where
from barca.api.naming import Named
from barca.api.requests import ARGUMENTS
from barca.api.rpc_client import NEEDS_ENGINE
from barca.commands.reports.wording import Document
from barca.daemon.calls import Replies, reply
from barca.errors import UsageError
from barca.runtime.run import NeedsEngine, Workers


def answer(argv: list[str], cwd: str, environ: dict[str, str], workers: Workers | None) -> int:
    name, options, where = marshal.loads(argv[1].encode("latin-1"))

    def work(replies: Replies) -> Document:
        named = Named(cwd, options.get("targets"), options.get("files", []), options.get("refresh"))
        try:
            arguments = msgspec.convert(options, ARGUMENTS[name])
            place = msgspec.convert(where, Where)
        except msgspec.ValidationError as error:
            cause, _, keyword = str(error).partition(" - at `$.")
            raise UsageError(
                f"invalid {keyword.rstrip('`')}= for barca.{name}(): {cause}", f"See help(barca.{name})."
            ) from None
        return arguments.answer(
            ApiContext(name, named, place, bool(options.get("agent")), environ, workers, replies)
        )

    return reply(work, _framed)


def answer_without_engine() -> None:
    """In a child of the caller's, whose stdin and stdout are the one socket."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    argv, cwd, environ = marshal.load(sys.stdin.buffer)
    try:
        answer(argv, cwd, environ, None)
    except NeedsEngine:
        os.write(1, _framed([{"type": NEEDS_ENGINE}]))
    os._exit(0)


def _framed(events: list[Document]) -> bytes:
    """Marshal, since importing `json` would take the caller longer than all the rest."""
    try:
        data = marshal.dumps(events)
    except ValueError:  # a subclass of a plain type
        data = marshal.dumps(json.loads(json.dumps(events)))
    return len(data).to_bytes(8) + data
