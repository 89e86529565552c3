"""An exception as the user should see it: their own frames, and none of Barca's or a library's."""

import traceback

from barca.errors import InfraError
from barca.planner.records import Failure
from barca.store.values import ValueFault
from barca.tracking.importing import is_users

_MAX_TEXT = 20_000


class Unreadable(InfraError):
    """The remote store failed while a step was reading from it."""


def failure_of(error: BaseException) -> Failure:
    if isinstance(error, Unreadable):
        return Failure(f"cannot read its input: {error}", machine=True)
    summary = traceback.TracebackException.from_exception(error)
    waiting = [summary]
    while waiting:
        each = waiting.pop()
        each.stack[:] = [frame for frame in each.stack if is_users(frame.filename)]
        waiting += filter(None, (each.__cause__, each.__context__, *(each.exceptions or ())))
    text = (
        str(error)
        if isinstance(error, ValueFault)
        else f"{type(error).__name__}: {summary}".removesuffix(": ")
    )
    frames = "".join(summary.format()).rstrip() if summary.stack or isinstance(error, SyntaxError) else None
    return Failure(_printable(text[:_MAX_TEXT]), frames and _printable(frames[-_MAX_TEXT:]))


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
