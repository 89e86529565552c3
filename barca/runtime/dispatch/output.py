"""Splitting a worker's stdout or stderr into lines, each with the job that printed it.

A progress bar redraws its line after each carriage return. Only what it ends up showing becomes a line.
"""

import time
from collections.abc import Callable

from barca.runtime.dispatch.events import Printed
from barca.runtime.messages import MARK, MARK_DIGITS
from barca.text.terminal import single_line

_MAX_LINE = 1 << 20
"""A longer line is passed on in pieces, so that a step cannot fill the run's memory."""
_HELD_BACK = 1 << 16
"""The end of such a line waits for what follows, in case it is the start of a secret."""
_MAX_REDRAWN = 4096
_CURSOR_UP = "\x1b[A"
"""A bar that is drawn below another goes back up with this, so the newline after it ends no line."""


class Lines:
    def __init__(self, stream: str) -> None:
        self._stream = stream
        self._rest = b""
        self._job = b""

    def feed(self, data: bytes, end: bool = False, redact: Callable[[str], str] = str) -> list[Printed]:
        """Return the lines that `data` completes. At the `end` of a job, a line needs no newline."""
        printed: list[Printed] = []
        text, *later = (self._rest + data).split(MARK)
        cut_marker = MARK + later.pop() if later and len(later[-1]) < MARK_DIGITS else b""
        for piece in later:
            if text:
                printed.append(self._printed(text, redact))
            self._job, text = piece[:MARK_DIGITS], piece[MARK_DIGITS:]
        whole = len(text) if end or cut_marker else text.rfind(b"\n") + 1
        if len(text) - whole > _MAX_LINE:
            text = redact(text.decode(errors="surrogateescape")).encode(errors="surrogateescape")
            whole = max(text.rfind(b"\n") + 1, len(text) - _HELD_BACK)
        rest = text[whole:]
        if whole or b"\r" in rest:
            printed.append(self._printed(text[:whole], redact))
        if b"\r" in rest:
            start = rest.rstrip(b"\r").rfind(b"\r")
            rest = rest[max(start, 0) :].rstrip(b"\r") + b"\r" * rest.endswith(b"\r")
            printed[-1].redrawn = rest.strip(b"\r")[:_MAX_REDRAWN].decode(errors="ignore")
        self._rest = rest + cut_marker
        return printed

    def _printed(self, text: bytes, redact: Callable[[str], str]) -> Printed:
        lines = redact(text.decode(errors="backslashreplace")).removesuffix("\n").split("\n") if text else []
        if b"\r" in text:
            ended = (line for line in lines if not (line.endswith(_CURSOR_UP) and "\r" in line))
            last_states = (line.rstrip("\r").rpartition("\r") for line in ended)
            # A bar that has erased itself leaves no line.
            lines = [last for _, redrawn, last in last_states if not redrawn or single_line(last)]
        task, position = int(self._job[:8] or b"0", 16), int(self._job[8:] or b"0", 16)
        return Printed(self._stream, task, position, lines, at=time.monotonic())
