"""Putting a question to the server in a user's name, as the CLI and the Python API both do."""

from typing import Any

from barca.client.http import ask_server
from barca.client.team.status import pointing_here, team_status
from barca.commands.base import Command
from barca.commands.events import EventEmitter
from barca.commands.reports.wording import Document
from barca.commands.status import Status
from barca.errors import NotFound
from barca.settings.config import Settings


def put_to_server(
    settings: Settings, question: Command[Any], narrator: EventEmitter, asked_for: bool
) -> Document:
    """Unless the server was `asked_for`, and not only configured, `status` adds what this machine holds."""

    def ask(each: Command[Any]) -> Document:
        return ask_server(settings, each, narrator.emit, narrator.flush, narrator.agent)

    if isinstance(question, Status) and not asked_for:
        return team_status(settings, question, ask)
    try:
        return ask(question)
    except NotFound as error:
        raise pointing_here(settings, question, error) from None
