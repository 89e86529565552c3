"""What can be asked of a project. The CLI, the Python API and HTTP all build these, and get JSON back.

A question is plain data, so it can be answered here, by an engine's runner (`barca.daemon.calls`)
or by a server (`barca.client.http`).
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct, field

from barca.commands.reports.wording import Document
from barca.runtime.events import Observer
from barca.runtime.project import Project, open_ledger
from barca.runtime.run import Workers
from barca.settings.config import Settings
from barca.store.ledger.ledger import Ledger

if TYPE_CHECKING:
    import socket

Count = Annotated[int, Meta(ge=0)]


class CommandContext(Struct):
    """What a question is answered with. `caller` is the socket of a call, on which its maker may write."""

    settings: Settings
    observer: Observer
    workers: Workers | None = None
    started: float = field(default_factory=time.time)
    caller: "socket.socket | None" = None

    def ledger(self) -> AbstractContextManager[Ledger]:
        return open_ledger(self.settings, self.observer)

    @contextmanager
    def project(self, files: Sequence[str]) -> Iterator[Project]:
        with self.ledger() as ledger:
            yield Project(self.settings, files, ledger)


class Command(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    def answer(self, occasion: CommandContext) -> Document:
        raise NotImplementedError


class ProjectCommand(Command, frozen=True, kw_only=True):
    """With no `files`, it is about the whole project."""

    files: list[str] = []
