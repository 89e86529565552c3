"""A worker's stdout and stderr: pipes to the run, with a marker where each job's output starts."""

import ctypes
import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from barca.runtime.messages import MARK, mark

_LINE_BUFFERED = 1
_C_STDOUT = "__stdoutp" if sys.platform == "darwin" else "stdout"
_libc = ctypes.CDLL(None)


class _BetweenTasks:
    """A stream that drops the lines with which Ray announces each task."""

    def __init__(self, stream: io.TextIOWrapper) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return (
            len(text)
            if text.startswith((":task_name:", ":actor_name:", ":job_id:"))
            else self._stream.write(text)
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class Streams:
    def __init__(self, pipes: Sequence[int]) -> None:
        self._pipes, self.mark = pipes, MARK
        self._inherited = sys.stdout, sys.stderr  # freeing them could close descriptors 1 and 2
        self._open()
        sys.stdout, sys.stderr = self._between_tasks
        with suppress(ValueError):  # C holds back what it prints to a pipe, and a crash would lose that
            _libc.setvbuf(ctypes.c_void_p.in_dll(_libc, _C_STDOUT), None, _LINE_BUFFERED, ctypes.c_size_t(0))

    def start(self, task: int, position: int) -> None:
        sys.stdout, sys.stderr = self._streams
        marker = mark(task, position, self.mark)
        for pipe in self._pipes:
            os.write(pipe, marker)

    def end(self) -> None:
        """Flush the streams, and reopen them if the step replaced, closed or detached them."""
        try:
            intact = sys.stdout is self._streams[0] and sys.stderr is self._streams[1]
            for stream in self._streams if intact else (sys.stdout, sys.stderr, *self._streams):
                stream.flush()
        except Exception:
            intact = False
        if not intact:
            sys.stdout, sys.stderr = self._between_tasks  # freeing a replacement may close its descriptor
            self._open()
        sys.stdout, sys.stderr = self._between_tasks
        _libc.fflush(None)

    def _open(self) -> None:
        for number, pipe in enumerate(self._pipes, start=1):
            os.dup2(pipe, number)
        self._streams = [open(n, "w", 1, "utf-8", "backslashreplace", closefd=False) for n in (1, 2)]  # noqa: SIM115
        self._between_tasks: list[Any] = [_BetweenTasks(stream) for stream in self._streams]
        vars(sys).update(__stdout__=self._streams[0], __stderr__=self._streams[1])
