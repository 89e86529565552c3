"""The base class of every command, and the context that a command executes in.

A command is a struct of its arguments. The CLI, the Python API and the HTTP routes all build the same
commands, so they give the same reports. Being plain data, a command can execute in this process, in a
runner (`barca.daemon.rpc`) or on a server (`barca.commands.remote`).
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeVar, get_type_hints

from msgspec import Meta, Struct, convert, field

from barca.runtime.events import Observer
from barca.runtime.project import Project, open_ledger
from barca.runtime.run import Workers
from barca.settings.config import Settings
from barca.store.ledger.ledger import Ledger

if TYPE_CHECKING:
    import socket

Report = TypeVar("Report")
Count = Annotated[int, Meta(ge=0, le=2**62)]


class CommandContext(Struct):
    """What a command needs besides its arguments: the settings, where its events go, and workers."""

    settings: Settings
    observer: Observer
    workers: Workers | None = None  # None when no engine is up
    started: float = field(default_factory=time.time)
    caller: "socket.socket | None" = None  # the socket of the RPC that sent the command

    def ledger(self) -> AbstractContextManager[Ledger]:
        return open_ledger(self.settings, self.observer)

    @contextmanager
    def project(self, files: Sequence[str]) -> Iterator[Project]:
        with self.ledger() as ledger:
            yield Project(self.settings, files, ledger)


class Command(Struct, Generic[Report], frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A command's arguments. `Report` is the type of its result, which is also its JSON contract."""

    def execute(self, context: CommandContext) -> Report:
        raise NotImplementedError

    def parse_report(self, document: Any) -> Report:
        """Rebuild the typed report from the JSON form in which another process sent it."""
        report: Report = convert(document, get_type_hints(self.execute)["return"])
        return report


class ProjectCommand(Command[Report], frozen=True, kw_only=True):
    """A command that reads the project's source: the given `files`, or the whole project."""

    files: list[str] = []
