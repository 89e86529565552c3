"""An exception as the user should see it: their own frames, and none of Barca's or a library's."""

import re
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
    # Texts are cut between words, since half of a secret would not be recognised and redacted.
    if len(text) > _MAX_TEXT:
        text = re.sub(r"\s\S{1,4096}$", "", text[:_MAX_TEXT])
    if frames and len(frames) > _MAX_TEXT:
        frames = re.sub(r"^\S{1,4096}\s", "", frames[-_MAX_TEXT:])
    return Failure(_printable(text), frames and _printable(frames))


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
