"""What can be asked of a project. The CLI, the Python API and HTTP all build these, and get JSON back.

A question is plain data, so it can be answered here, by an engine's runner (`barca.runtime.calls`)
or by a server (`barca.runtime.to_server.client`).
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct, field

from barca.config import Settings
from barca.runtime.events import Observer
from barca.runtime.project import Project, open_ledger
from barca.runtime.reports.wording import Document
from barca.runtime.running import Workers
from barca.store.ledger import Ledger

if TYPE_CHECKING:
    import socket

Count = Annotated[int, Meta(ge=0)]


class Occasion(Struct):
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


class Question(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    def answer(self, occasion: Occasion) -> Document:
        raise NotImplementedError


class AboutSource(Question, frozen=True, kw_only=True):
    """With no `files`, it is about the whole project."""

    files: list[str] = []
