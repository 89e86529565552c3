"""A step's exception, packed for a Python caller to rebuild. The run passes it on unread, and stores none.

Many exceptions do not survive pickling, so it also goes in pieces, each of which may be left out.
"""

import io
import marshal
import pickle
from traceback import TracebackException
from typing import Any

_MAX_BYTES = 64 << 10


class _Bounded(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MAX_BYTES:
            raise OverflowError
        return super().write(data)


def packed(error: BaseException) -> bytes:
    """Its name and message, then the pickles of itself, its classes, its arguments and its attributes."""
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
