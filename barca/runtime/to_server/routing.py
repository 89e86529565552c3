"""Putting a question to the server in a user's name, as the CLI and the Python API both do."""

from barca.config import Settings
from barca.errors import NotFound
from barca.runtime.narrating import Narrator
from barca.runtime.questions import Question
from barca.runtime.questions.inspecting import Status
from barca.runtime.reports.wording import Document
from barca.runtime.team.status import pointing_here, team_status
from barca.runtime.to_server.client import ask_server


def put_to_server(settings: Settings, question: Question, narrator: Narrator, asked_for: bool) -> Document:
    """Unless the server was `asked_for`, and not only configured, `status` adds what this machine holds."""

    def ask(each: Question) -> Document:
        return ask_server(settings, each, narrator.emit, narrator.flush, narrator.agent)

    if isinstance(question, Status) and not asked_for:
        return team_status(settings, question, ask)
    try:
        return ask(question)
    except NotFound as error:
        raise pointing_here(settings, question, error) from None
