"""The state of one command line, and the options that several commands share."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import click
from msgspec import to_builtins

from barca.cli.console import Console
from barca.cli.progress import Progress
from barca.commands.base import Command, CommandContext, Report
from barca.commands.report import check_choices
from barca.daemon.thin_client import IDEMPOTENCY_KEY, RETRY
from barca.errors import UsageError
from barca.planner.declarations.discovery import is_path_argument
from barca.runtime.events import Observer
from barca.runtime.project import Project
from barca.runtime.run import Workers
from barca.settings.config import Settings, load_settings

F = TypeVar("F", bound=Callable[..., Any])


class Context:
    def __init__(self, cwd: str, environ: dict[str, str], console: Console, workers: Workers | None) -> None:
        self.cwd, self.environ, self.console, self.workers = cwd, environ, console, workers
        self.started = time.time()
        self.fields: list[str] = []
        self.server_flag: str | None = None  # "" for a bare --server
        self.local = False
        self.ray_flag: str | None = None
        self._settings: Settings | None = None

    def settings(self, env: str | None) -> Settings:
        if self._settings is None:
            if self.ray_flag:  # as a variable, it also reaches the runs of a server
                self.environ["BARCA_RAY_ADDRESS"] = self.ray_flag
            self._settings = load_settings(self.cwd, self.environ, env, self.server_flag, self.local)
            if self._settings.root != self.cwd:
                self.console.say(f"barca: project root: {self._settings.root}")
        return self._settings

    def execute(
        self, command: Command[Report], env: str | None, here: bool = False, progress: Progress | None = None
    ) -> Report:
        """Execute the command on the server if there is one. Otherwise, or with `here`, execute it here."""
        settings, progress = self.settings(env), progress or Progress(self.console)
        if here or not settings.server:
            return command.execute(CommandContext(settings, progress, self.workers, self.started))
        from barca.commands.remote import execute_on_server

        key, is_retry = self.environ.get(IDEMPOTENCY_KEY, ""), RETRY in self.environ
        explicit = self.server_flag is not None
        return execute_on_server(settings, command, progress, explicit, key, is_retry)

    def execute_again(self, command: Command[Report]) -> Report:
        """Execute a command where the last one ran, with no notes, waiting for a server that restarts."""
        settings = self.settings(None)
        if not settings.server:
            return command.execute(CommandContext(settings, Observer()))
        from barca.client.http import Server
        from barca.commands.remote import fetch_report

        server, note = Server(settings), Progress(self.console).note
        return server.until_reachable(lambda: fetch_report(server, command, lambda _: None), note)

    @contextmanager
    def project(self, env: str | None, files: Sequence[str]) -> Iterator[Project]:
        with CommandContext(self.settings(env), Progress(self.console)).project(files) as project:
            yield project

    def choose_output(
        self, as_json: bool, pretty: bool, fields: str | None = None, valid: Sequence[str] = ()
    ) -> None:
        """Check the output options and choose JSON or text. `valid` has the names that `--fields` may use."""
        if self.environ.get("BARCA_OUTPUT", "") not in ("", "json", "pretty"):
            raise UsageError(
                f"invalid BARCA_OUTPUT={self.environ['BARCA_OUTPUT']!r}",
                "Make it json or pretty, or unset it.",
            )
        if pretty and (as_json or fields):
            raise UsageError("--pretty cannot go with --json or --fields", "Leave one of them out.")
        self.fields = check_choices(names(fields, "--fields"), "--fields", valid)
        self.console.json = as_json or bool(fields) or (self.console.json and not pretty)

    def targets_and_files(self, arguments: Sequence[str]) -> tuple[list[str], list[str]]:
        if not arguments or is_path_argument(arguments[0], self.cwd):
            return [], list(arguments)
        return names(arguments[0], "the list of targets"), list(arguments[1:])

    def limit(self, limit: int | None, everything: bool, in_table: int) -> int | None:
        """Return how many entries to show. Text has the default limit `in_table`, and JSON has none."""
        return None if everything else limit if limit is not None or self.console.json else in_table

    def show(self, report: Report, key: str, render: Callable[[Report], str]) -> None:
        """Print a report as text or JSON. `key` names its list, to whose entries `--fields` applies."""
        if not self.console.json:
            self.console.result(render(report))
            if hint := getattr(report, "hint", None):
                self.console.say(f"[barca] {hint}")
            return
        document = to_builtins(report)
        if self.fields:
            document[key] = [{f: entry[f] for f in self.fields if f in entry} for entry in document[key]]
        self.console.result_json(document)


def names(text: str | None, what: str) -> list[str]:
    """Split a comma-separated list, dropping repeats. `what` names it in an error."""
    found = [] if text is None else [name.strip() for name in text.split(",")]
    if "" in found:
        raise UsageError(
            f"{what} has an empty name: {text!r}", "Write names with one comma between them: a,b."
        )
    return list(dict.fromkeys(found))


def options(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def _store_in_context(context: click.Context, option: click.Parameter, value: object) -> None:
    setattr(context.obj, str(option.name), value)


def with_bare_server(argv: list[str]) -> list[str]:
    """Rewrite `--server` with no URL after it as `--server=`, so that a target may follow it."""
    pairs = zip(argv, [*argv[1:], ""], strict=False)
    return ["--server=" if word == "--server" and "://" not in after else word for word, after in pairs]


format_options = options(
    click.option(
        "--json", "as_json", is_flag=True, help="Print JSON. The default when stdout is not a terminal."
    ),
    click.option("--pretty", is_flag=True, help="Print text. The default in a terminal."),
)
output_options = options(
    format_options,
    click.option("--fields", metavar="A,B", help="Keep only these keys of each entry. Implies --json."),
)
limit_options = options(
    click.option(
        "-l", "--limit", type=click.IntRange(min=0), help="Show at most this many. JSON shows all by default."
    ),
    click.option("--all", "everything", is_flag=True, help="Show all."),
)
env_option = click.option(
    "--env", metavar="NAME", help="The environment, each with its own cache and history."
)
local_option = click.option(
    "--local",
    is_flag=True,
    expose_value=False,
    callback=_store_in_context,
    help="Do not use the configured server.",
)
server_options = options(
    click.option(
        "--server",
        "server_flag",
        metavar="[URL]",
        expose_value=False,
        callback=_store_in_context,
        help="Execute on this `barca serve`, or with no URL on the configured one.",
    ),
    local_option,
)
ray_option = click.option(
    "--ray",
    "ray_flag",
    metavar="ADDRESS",
    expose_value=False,
    callback=_store_in_context,
    help="Run the steps on this Ray cluster: HOST:PORT or auto. With local, on this machine.",
)
partition_option = click.option(
    "--partition",
    multiple=True,
    metavar="NAME=KEYS",
    help="Only these partition keys: name=a,b or name=low..high, or a JSON object.",
)
