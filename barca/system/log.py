"""The debug log, which `barca -v` or `BARCA_LOG_LEVEL=debug` prints on the command's stderr.

Add a line with `log.debug("planned %d steps", count)`. Log names, ids, counts and paths, and never a
command line, a URL or the value of a variable, since those may hold secrets.

Records go straight to a handler of Barca's own and through no logger. So a step's `basicConfig`,
`dictConfig` or `logging.disable` neither receives nor silences them. While the log is off, this module
does not import `logging`, and a call costs one test.
"""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

VARIABLE = "BARCA_LOG_LEVEL"
_FORMAT = "%(asctime)s.%(msecs)03d %(levelname)s %(name)s[%(process)d] %(message)s"
_emit: Callable[[str, int, float, str, tuple[object, ...]], None] | None = None
_process = ""


def is_requested(environ: Mapping[str, str]) -> bool:
    return environ.get(VARIABLE, "").lower() == "debug"


def is_on() -> bool:
    return _emit is not None


def debug(message: str, *arguments: object) -> None:
    """Log a line of this process. `message` is formatted with `%`, and only if the log is on."""
    if _emit:
        _emit(_process, os.getpid(), time.time(), message, arguments)


def relay(process: str, pid: int, created: float, message: str) -> None:
    """Log a line that another process has sent to this one."""
    if _emit:
        _emit(process, pid, created, message, ())


def forward_to(send: Callable[[float, str], None]) -> None:
    """Turn the log on in a worker, which passes each line and its time to `send` for the runner to relay."""
    global _emit

    def emit(process: str, pid: int, created: float, message: str, arguments: tuple[object, ...]) -> None:
        send(created, message % arguments if arguments else message)

    _emit = emit


@contextmanager
def to_stderr(process: str, environ: Mapping[str, str]) -> Iterator[None]:
    """Print the log on `sys.stderr` during one command, if its environment asks for that."""
    global _emit, _process
    if not is_requested(environ):
        yield
        return
    import logging

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(_FORMAT, "%H:%M:%S"))

    def emit(process: str, pid: int, created: float, message: str, arguments: tuple[object, ...]) -> None:
        record = logging.LogRecord(f"barca.{process}", logging.DEBUG, "", 0, message, arguments, None)
        record.process, record.created, record.msecs = pid, created, created % 1 * 1000
        with suppress(OSError, ValueError):  # a closed stderr is no reason to stop a run
            handler.handle(record)

    _emit, _process = emit, process
    try:
        yield
    finally:
        _emit = None
