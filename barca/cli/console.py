"""A command's two streams: results go to stdout, and everything else to stderr."""

import json
import re
from collections.abc import Mapping
from typing import TextIO

from barca.errors import BarcaError, InfraError
from barca.text.terminal import ProgressBar


class Console:
    """Buffers notes until `flush`, so that a command which restarts on the engine prints them once."""

    def __init__(self, argv: list[str], environ: Mapping[str, str], out: TextIO, err: TextIO) -> None:
        self._out, self._err = out, err
        self._held: list[str] = []
        self.bar = ProgressBar(err, environ)
        # A first guess, so that an error in the command's options is printed in the right format.
        chosen = (
            "json" if "--json" in argv else "pretty" if "--pretty" in argv else environ.get("BARCA_OUTPUT")
        )
        self.json = chosen == "json" if chosen in ("json", "pretty") else not out.isatty()

    def say(self, text: str) -> None:
        self._held.append(text + "\n")

    def result(self, text: str) -> None:
        self.flush()
        self._write(self._out, text + "\n")

    def result_json(self, document: object, indent: int | None = None) -> None:
        self.result(
            json.dumps(document, indent=indent, ensure_ascii=False, separators=None if indent else (",", ":"))
        )

    def result_records(self, report: object) -> None:
        """Print as JSON a long report that holds only what the ledger stores.

        This is faster than `result_json`, but cannot write the NaNs and surrogates that a value may hold.
        """
        import msgspec

        self.result(msgspec.json.encode(report).decode())

    def error(self, error: BarcaError) -> None:
        if self.json:
            self.say(json.dumps(error.envelope(), separators=(",", ":")))
        else:
            frames, notes = _around_message(error.traceback or "", error.message)
            self.say("\n".join(filter(None, (frames, f"error: {error.message}", notes, error.remediation))))

    def flush(self) -> None:
        if text := self.bar.redraw("".join(self._held)):
            self._write(self._err, text)
            self._held.clear()

    def _write(self, stream: TextIO, text: str) -> None:
        try:
            stream.write(text)
            stream.flush()
        except OSError as error:
            # A closed pipe, or a note that cannot be written, must not stop a run.
            if stream is self._out and not isinstance(error, BrokenPipeError):
                raise InfraError(f"cannot write to stdout: {error.strerror}", "Send it elsewhere.") from None


def _around_message(traceback: str, message: str) -> tuple[str, str]:
    """Split a traceback at its `Type: text`, which `message` ends with, into the frames and any notes."""
    for line in reversed(list(re.finditer(r"(?m)^(?:[\w.<>]+\.)?(\w+)(?=: |$)", traceback))):
        _, found, text = message.partition(f": {line[1]}")
        if found and traceback.startswith(text, line.end()):
            return traceback[: line.start()].rstrip("\n"), traceback[line.end() + len(text) :].lstrip("\n")
    return traceback, ""
