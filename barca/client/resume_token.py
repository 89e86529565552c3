"""How far a command has followed its run on a server.

A runner follows the run, since it has Barca imported. But a server's restart may take this machine's
engine with it. The client then does the command again itself, and goes on from the runner's bookmark.
"""

import json
import os
from contextlib import suppress

_SIZE = 256
"""Each write covers the last, so that no kill can come between emptying the file and filling it."""


class ResumeToken:
    """With no `path`, nobody will take over, and nothing is written."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.key = os.path.basename(path) or os.urandom(16).hex()
        """The run is asked for with this, so that asking again starts no second one."""
        self.run_id, self.last_event, self.ended = "", "", False
        self.key_is_heeded = False  # an older server ignores it
        self.is_taken_over = False
        with suppress(OSError, ValueError), open(path) as file:
            self.run_id, self.last_event, self.ended, self.key_is_heeded = json.load(file)
            self.is_taken_over = True

    def save(self) -> None:
        """Without it, whoever takes over still finds the run by its key, and shows it from the start."""
        text = json.dumps([self.run_id, self.last_event, self.ended, self.key_is_heeded])
        with suppress(OSError):
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                os.write(descriptor, text.ljust(_SIZE).encode())
            finally:
                os.close(descriptor)
