"""A worker's line to its run: reports and output go up it, and the worker ends when it does."""

import atexit
import ctypes
import io
import os
import pickle
import signal
import socket
import sys
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from msgspec import msgpack

from barca.runtime.messages import FanOut, Report, Result, frame, mark

FINISH = "finish"
_encode = msgpack.Encoder().encode
_flush_c_streams = ctypes.CDLL(None).fflush


class _Interruptible:
    """Inside it SIGUSR1 raises KeyboardInterrupt, which wakes a sleep and runs `finally` blocks."""

    active = False

    def __enter__(self) -> None:
        self.active = True

    def __exit__(self, *_: object) -> None:
        self.active = False


class _BetweenTasks(io.TextIOBase):
    """Ray announces each task on `sys.stdout` and `sys.stderr`.

    Only what the user's threads print gets through.
    """

    def __init__(self, stream: io.TextIOWrapper) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return len(text) if text.startswith((":task_name:", ":job_id:")) else self._stream.write(text)


class Channel:
    def __init__(self, address: str) -> None:
        self.interrupted = False
        self.project_modules: list[str] = []
        self.interruptible = _Interruptible()
        self.received: SimpleQueue[Any] = SimpleQueue()
        self._asking = threading.Lock()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(address)
        # The run holds the reading ends, so a step's last words survive its crash.
        pipes = [os.pipe(), os.pipe()]
        socket.send_fds(self._socket, [os.getpid().to_bytes(8)], [reading for reading, _ in pipes])
        self._outputs = [writing for _, writing in pipes]
        for number, (reading, writing) in enumerate(pipes, start=1):
            os.close(reading)
            os.dup2(writing, number)
        self._streams = [open(n, "w", 1, "utf-8", "backslashreplace", closefd=False) for n in (1, 2)]  # noqa: SIM115
        self._between_tasks = [_BetweenTasks(stream) for stream in self._streams]
        self.end_output()
        atexit._clear()  # Ray's and the engine's. From here on they are the user's.
        signal.signal(signal.SIGUSR1, self._interrupt)
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, report: Report) -> None:
        self._socket.sendall(frame(_encode(report)))

    def ask(self, fan_out: FanOut) -> list[Result]:
        with self._asking:
            self.send(fan_out)
            results: list[Result] = self.received.get()
            return results

    def start_output(self, task: int, position: int) -> None:
        sys.stdout, sys.stderr = self._streams
        marker = mark(task, position)
        for descriptor in self._outputs:
            os.write(descriptor, marker)

    def end_output(self) -> None:
        for stream in self._streams:
            if not stream.closed:
                stream.flush()
        sys.stdout, sys.stderr = self._between_tasks
        _flush_c_streams(None)

    def _interrupt(self, *_: object) -> None:
        self.interrupted = True
        if self.interruptible.active:
            raise KeyboardInterrupt

    def _listen(self) -> None:
        with suppress(OSError), self._socket.makefile("rb") as incoming:
            while size := int.from_bytes(incoming.read(8)):
                message = pickle.loads(incoming.read(size))
                if message == FINISH:
                    self._finish()
                else:
                    self.received.put(message)
        os.killpg(0, signal.SIGKILL)

    def _finish(self) -> None:
        """What the user's code would get from a normal exit: its exit handlers, and its files flushed."""
        atexit._run_exitfuncs()
        for module in filter(None, map(sys.modules.get, self.project_modules)):
            for value in list(vars(module).values()):
                if issubclass(type(value), io.IOBase):
                    with suppress(OSError, ValueError):
                        value.flush()
        self.end_output()
        self._socket.shutdown(socket.SHUT_WR)
        os.setpriority(os.PRIO_PGRP, 0, 19)  # its end must not slow the next command
