"""Reporting a step's exception: as a traceback of the user's own frames, and pickled for a Python caller."""

import io
import marshal
import pickle
import re
import traceback
from traceback import TracebackException
from typing import Any

from barca.errors import InfraError
from barca.planner.records import Failure
from barca.store.values import Unwritable, ValueFault
from barca.tracking.importing import is_users

_MAX_TEXT = 20_000
_MAX_BYTES = 64 << 10


class Unreadable(InfraError):
    """The remote store failed while a step was reading from it."""


def failure_of(error: BaseException) -> Failure:
    """Describe an exception, without the frames of Barca or of libraries."""
    if isinstance(error, Unreadable):
        return Failure(f"cannot read its input: {error}", machine=True)
    if isinstance(error, Unwritable):
        return Failure(f"cannot write its result: {error.strerror}", machine=True)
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


class _Bounded(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MAX_BYTES:
            raise OverflowError
        return super().write(data)


def pack_exception(error: BaseException) -> bytes:
    """Pack an exception for a Python caller to rebuild. The run passes it on unread, and never stores it.

    Many exceptions do not survive pickling. So besides its name, message and pickle, this has separate
    pickles of its classes, arguments and attributes, any of which may be empty.
    """
    classes = [_pickled(each) for each in type(error).__mro__ if issubclass(each, BaseException)]
    attributes = {str(name): _pickled(value) for name, value in vars(error).items()}
    text = str(TracebackException(type(error), error, None))[:_MAX_BYTES]  # its own `__str__` may raise
    return marshal.dumps(
        (type(error).__name__, text, _pickled(error), classes, _pickled(error.args), attributes)
    )


def _pickled(value: object) -> bytes:
    try:
        pickle.dump(value, sink := _Bounded())
    except Exception:  # a value's own __reduce__ may raise anything
        return b""
    return sink.getvalue()
