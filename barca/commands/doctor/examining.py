"""Running checks so that none can stop the others.

Each gets a process of its own and a deadline: a damaged ledger may kill whoever reads it, and a
stopped command or a silent store may keep it waiting for ever.
"""

import signal
import time
from collections.abc import Callable
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from barca.errors import BarcaError, InfraError
from barca.text.redaction import redact


class Check(NamedTuple):
    name: str
    ok: bool
    detail: str  # if it failed, the last line is the fix
    data: dict[str, Any] = {}

    @classmethod
    def failed(cls, name: str, error: BarcaError, data: dict[str, Any] | None = None) -> "Check":
        return cls(name, False, redact(str(error)), data or {})


class Exam(NamedTuple):
    name: str
    run: Callable[[], Check | list[Check]]
    seconds: float
    fix: str  # for when it hangs, crashes or raises an error that has no fix of its own


def examine(exams: list[Exam]) -> list[Check]:
    """All at once. The checks keep their order."""
    context, started, running = get_context("fork"), time.monotonic(), []
    try:
        for exam in exams:
            answers, sending = context.Pipe(duplex=False)
            process = context.Process(target=_answer, args=(exam, sending), daemon=True)
            process.start()
            sending.close()
            running.append((exam, answers, process))
        return [check for exam, answers, _ in running for check in _await(exam, answers, started)]
    finally:
        for _, answers, process in running:
            answers.close()
            process.kill()
            process.join(1)


def _answer(exam: Exam, sending: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        found = exam.run()
    except BarcaError as error:
        found = Check.failed(exam.name, error)
    except Exception as error:
        found = Check.failed(exam.name, InfraError(f"{type(error).__name__}: {error}", exam.fix))
    sending.send(found if isinstance(found, list) else [found])


def _await(exam: Exam, answers: Connection, started: float) -> list[Check]:
    try:
        if answers.poll(max(0, started + exam.seconds - time.monotonic())):
            return list(answers.recv())
        problem = f"no answer within {exam.seconds:g} s"
    except EOFError:
        problem = "the process that was checking it crashed"
    return [Check.failed(exam.name, InfraError(problem, exam.fix))]
