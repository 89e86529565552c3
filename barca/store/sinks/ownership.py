"""A sink's file in `.barca/sinks/`, which all environments share: it names the owner, and is the lock."""

import os
from contextlib import AbstractContextManager

from barca.planner.declarations.sinks import folded, is_url
from barca.planner.hashing import digest
from barca.store.sinks.places import Pause, locked_path


class OwnerFile:
    def __init__(self, root: str, location: str) -> None:
        if not is_url(location):  # one name for every spelling of it, which outlasts a move of the project
            location = os.path.realpath(location).removeprefix(os.path.realpath(root) + "/")
        self._path = f"{root}/.barca/sinks/{digest(folded(location))}"

    def owner(self) -> str:
        """The environment that the sink belongs to, or "" if none has written it from here."""
        try:
            with open(self._path, "rb") as file:
                return file.readline().decode().strip()
        except FileNotFoundError:
            return ""

    def set_owner(self, env: str) -> None:
        """Call it with the lock. The file is never emptied, since others read it without."""
        with open(self._path, "r+b") as file:
            file.write(f"{env}\n".encode())

    def locked(self, pause: Pause) -> AbstractContextManager[None]:
        return locked_path(self._path, pause)

    def holder(self) -> str:
        """A name for whoever has the lock, which no other machine or copy of the project uses."""
        status = os.stat(self._path)
        return digest(os.uname().nodename, self._path, f"{status.st_dev}:{status.st_ino}")
