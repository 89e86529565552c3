"""The base class of every command, and the context that a command executes in.

A command is a struct of its arguments. The CLI, the Python API and the HTTP routes all build the same
commands, so they give the same reports. Being plain data, a command can execute in this process, in a
runner (`barca.daemon.rpc`) or on a server (`barca.commands.remote`).
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Generic, Self, TypeVar, get_type_hints

from msgspec import Meta, Struct, convert, field, structs

from barca.planner.selection import Selection, parse_selection
from barca.runtime.events import Observer
from barca.runtime.project import Project, check_environment, open_ledger
from barca.runtime.run import Workers
from barca.settings.config import Settings
from barca.store.backups.automatic import back_up_at_end, export_at_end
from barca.store.ledger.ledger import Ledger

if TYPE_CHECKING:
    from barca.runtime.dispatch.effects import Caller

Report = TypeVar("Report")
Count = Annotated[int, Meta(ge=0, le=2**62)]


class CommandContext(Struct):
    """What a command needs besides its arguments: the settings, where its events go, and workers."""

    settings: Settings
    observer: Observer
    workers: Workers | None = None  # None when no engine is up
    started: float = field(default_factory=time.time)
    caller: "Caller | None" = None  # the server, if it sent the command

    @contextmanager
    def ledger(self) -> Iterator[Ledger]:
        """Open the ledger for a command that records no run.

        Such a command may still change the ledger, as by following a rename. The export then catches up.
        """
        check_environment(self.settings, self.observer)
        with open_ledger(self.settings) as ledger:
            try:
                yield ledger
            finally:
                if ledger.changed:
                    export_at_end(ledger, self.observer.note)

    def export_and_back_up(self, ledger: Ledger) -> None:
        """Update the SQLite export, and take a backup if one is due. Call it after recording a run."""
        if ledger.changed:
            export_at_end(ledger, self.observer.note)
        back_up_at_end(self.settings, ledger, self.observer.note)

    @contextmanager
    def project(self, files: Sequence[str], overrides: Mapping[str, Any] | None = None) -> Iterator[Project]:
        with self.ledger() as ledger:
            yield Project(self.settings, files, ledger, overrides)


class Command(Struct, Generic[Report], frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A command's arguments. `Report` is the type of its result, which is also its JSON contract."""

    def execute(self, context: CommandContext) -> Report:
        raise NotImplementedError

    @classmethod
    def parse(cls, arguments: Mapping[str, Any], strict: bool = True) -> Self:
        """Build the command from the keywords of an API call or, if not `strict`, from a URL's query.

        Arguments that name no field are ignored. A list of names may be one string with commas.
        """
        given = {name: arguments[name] for name in _field_types(cls) if name in arguments}
        for name, value in given.items():
            if _field_types(cls)[name] == list[str] and isinstance(value, str | None):
                given[name] = [each.strip() for each in (value or "").split(",") if each.strip()]
            elif _field_types(cls)[name] == Selection:
                given[name] = parse_selection(as_list(value))
        return convert(given, cls, strict=strict)

    def parse_report(self, document: Any) -> Report:
        """Rebuild the typed report from the JSON form in which another process sent it."""
        report: Report = convert(document, get_type_hints(self.execute)["return"])
        return report


class ProjectCommand(Command[Report], frozen=True, kw_only=True):
    """A command that reads the project's source: the given `files`, or the whole project."""

    files: list[str] = []


def as_list(given: object) -> list[Any]:
    """Return an argument that may be absent, one value or a list, as a list."""
    return [] if given is None else given if isinstance(given, list) else [given]


@cache
def _field_types(kind: type[Struct]) -> dict[str, Any]:
    return {each.encode_name: each.type for each in structs.fields(kind)}
