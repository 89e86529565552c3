"""Splitting a worker's stdout or stderr into lines, each with the job that printed it."""

import time
from collections.abc import Callable

from barca.runtime.dispatch.events import Printed
from barca.runtime.messages import MARK, MARK_DIGITS

_MAX_LINE = 1 << 20
"""A longer line is passed on in pieces, so that a step cannot fill the run's memory."""
_HELD_BACK = 1 << 16
"""The end of such a line waits for what follows, in case it is the start of a secret."""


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
        if whole:
            printed.append(self._printed(text[:whole], redact))
        self._rest = text[whole:] + cut_marker
        return printed

    def _printed(self, text: bytes, redact: Callable[[str], str]) -> Printed:
        lines = redact(text.decode(errors="backslashreplace")).removesuffix("\n").split("\n")
        # A progress bar redraws its line after each carriage return: keep what it ended up showing.
        shown = [line.rstrip("\r").rpartition("\r")[2] for line in lines] if b"\r" in text else lines
        task, position = int(self._job[:8] or b"0", 16), int(self._job[8:] or b"0", 16)
        return Printed(self._stream, task, position, shown, at=time.monotonic())
