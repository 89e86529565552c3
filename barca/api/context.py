"""A request where it is answered: its settings, and putting its question here or to the server."""

import os
import shutil
from typing import Any
from urllib.parse import urlencode

from msgspec import Struct, to_builtins

from barca.api.naming import Named
from barca.commands.base import Command, CommandContext
from barca.commands.events import EventEmitter
from barca.commands.reports.wording import Document
from barca.commands.results import ResultsOfRun
from barca.daemon.calls import Replies
from barca.errors import UsageError
from barca.planner.graph import Graph
from barca.planner.scope import Request
from barca.planner.snapshot import module_places
from barca.runtime.run import Workers
from barca.settings.config import load_settings
from barca.tracking.finding import Places


class Where(Struct, kw_only=True):
    env: str | None = None
    server: bool | str | None = None
    local: bool = False


class ApiContext:
    def __init__(
        self,
        function: str,
        named: Named,
        where: Where,
        agent: bool,
        environ: dict[str, str],
        workers: Workers | None,
        replies: Replies,
    ) -> None:
        self.function, self.named, self.on_server = function, named, bool(where.server)
        flag = (where.server if isinstance(where.server, str) else "") if where.server else None
        self.settings = load_settings(named.cwd, environ, where.env, flag, where.local)
        self.files = named.files if self.on_server else [*named.holding, *named.files]
        self.narrator = EventEmitter(replies.add, replies.send, agent)
        self.context = CommandContext(self.settings, self.narrator, workers)

    def ask(self, question: Command[Any], here: bool = False) -> Document:
        """A configured server answers unless the question is one for `here`. One asked for always does."""
        if not (self.on_server or (self.settings.server and not here)):
            report: Document = to_builtins(question.execute(self.context))
            return report
        from barca.client.routing import put_to_server

        return put_to_server(self.settings, question, self.narrator, self.on_server)

    def modules(self) -> Places:
        """Where the project's classes are. The caller of a server may not have the project."""
        try:
            return module_places(Graph(self.settings, [*self.named.holding, *self.named.files]))
        except UsageError:
            return {}

    def download(self, run_id: str, request: Request, folder: str) -> Document:
        """The results of a server's run, with their files in `folder`. The caller verifies them."""
        from barca.client.http import Server, from_the_root

        server = Server(self.settings)
        question = ResultsOfRun(
            files=from_the_root(self.settings, self.files),
            run_id=run_id,
            command=request.command,
            targets=request.targets,
            selection=request.selection,
        )
        results = server.ask(question, lambda _: None)
        for number, result in enumerate(results.values()):
            for position, (key, (fields, _)) in enumerate(result["files"].items()):
                query = urlencode({"node": result["node"], "key": key, "path": fields[0]})
                fields[0] = f"{number}-{position}"
                with (
                    open(os.path.join(folder, fields[0]), "wb") as file,
                    server.open("GET", f"/artifact?{query}") as response,
                ):
                    shutil.copyfileobj(response, file)
        return results
