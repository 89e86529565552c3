"""`barca get --at` and `barca.load`: a result that exists already. No step runs."""

import time

from barca.commands.base import CommandContext, ProjectCommand
from barca.commands.open_results import open_results
from barca.commands.past import EVERY, PREVIOUS
from barca.commands.report import Document
from barca.commands.results import fields_of
from barca.commands.run import Output, RunCommand
from barca.commands.run_report import RunReport, load_values, values_or_references
from barca.commands.sql_results import ViewSource, fetch_absent
from barca.errors import UsageError
from barca.planner.scope import Request
from barca.planner.selection import Selection
from barca.settings.config import Settings
from barca.store.ledger.usage import Usage
from barca.text.formats import zulu


class Load(ProjectCommand[RunReport], frozen=True, kw_only=True):
    """Report a node's latest result, or that of a run, a time or a tag, as `get` reports a cached one.

    It executes on the caller's machine. With a server, the results are the team's.
    """

    target: str
    at: str | None = None
    selection: Selection = {}
    output: Output = Output()
    loads: bool = False  # also give the result in the form that the Python API loads

    @classmethod
    def instead_of(cls, command: RunCommand, at: str | None) -> "Load":
        """Take the arguments of a `get`, which may have none that only a run could use."""
        request = command.request
        kept = {name: getattr(request, name) for name in ("command", "targets", "selection", "loads")}
        if len(request.targets) != 1 or request != Request(**kept) or at in ("", PREVIOUS, EVERY):
            raise UsageError(
                "a past result is of one node, at a run, a date or a tag, and nothing runs for it",
                "Name one target, and leave out options such as --refresh, --set and --dry-run.",
            )
        (target,), output = request.targets, command.output
        return cls(
            files=command.files,
            target=target,
            at=at,
            selection=request.selection,
            output=output,
            loads=request.loads,
        )

    def execute(self, context: CommandContext) -> RunReport:
        with context.ledger() as ledger:
            results = open_results(context.settings, self.files, ledger, context.observer)
            source = results.past(self.target, self.at, self.selection)
            fetch_absent(results, self.target, source, context.observer)
            loaded = (
                load_values(results.project, source.artifacts, context.observer) if self.output.values else {}
            )
            if ledger.exists:
                (usage := Usage(ledger)).note_read([(source.node, "")])
                usage.save()
        found = dict(zip(source.labels or [""], source.artifacts, strict=True))
        # The Python API reads `results`, and so needs no file written for it.
        outputs = (
            dict.fromkeys(found) if self.loads else values_or_references(context.settings.root, found, loaded)
        )
        if self.output.links:
            self._add_links(context.settings, source, outputs)
        return RunReport(
            status="success",
            run_id=max(source.origins, key=lambda each: each.created).run_id or "",
            elapsed_seconds=time.time() - context.started,
            steps_executed=0,
            phases=0,
            steps=[],
            warnings=[],
            final_output=outputs if source.labels else outputs[""],
            results={self.target: _for_python(source)} if self.loads else None,
        )

    def _add_links(self, settings: Settings, source: ViewSource, outputs: Document) -> None:
        from barca.store.remote.links import lifetime, link

        seconds = lifetime(settings, self.output.expires)
        for (label, output), artifact in zip(outputs.items(), source.artifacts, strict=True):
            url = link(settings, artifact, f"{self.target}_{label}".rstrip("_"), seconds)
            output["_barca_artifact"] |= {"url": url, "url_expires_at": zulu(time.time() + seconds)}


def _for_python(source: ViewSource) -> Document:
    """See `barca.commands.results`."""
    labels = source.labels or [""]
    files = {
        label: (fields_of(each), origin.reader)
        for label, each, origin in zip(labels, source.artifacts, source.origins, strict=True)
    }
    return {
        "node": source.node,
        "partitioned": bool(source.labels),
        "values": dict.fromkeys(labels),
        "files": files,
    }
