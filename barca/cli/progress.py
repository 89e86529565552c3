"""Showing a run's progress: a bar in a terminal, plain lines with `--agent`, and what steps print."""

from barca.cli.console import Console
from barca.commands.events import EventEmitter
from barca.commands.report import Document
from barca.text import terminal


class Progress(EventEmitter):
    """Prints the events of a run in this process. Those of a run elsewhere are passed to `show`."""

    def __init__(self, console: Console, agent: bool = False) -> None:
        super().__init__(self.show, console.flush, agent)
        self._console = console

    def show(self, event: Document) -> None:
        if event["type"] in ("line", "log") or (event["type"] == "bar" and not self._console.bar.is_shown):
            self._console.say(terminal.format_event(event))
        elif event["type"] == "running" and not self.agent:
            self._console.bar.update(event)
