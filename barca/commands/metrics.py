"""What the server's metrics take from the ledger. The cost follows the nodes, not their keys or history."""

from barca.commands.base import CommandContext, ProjectCommand
from barca.commands.reports.wording import Document
from barca.store.ledger.ledger import Ledger


class MetricsQuery(ProjectCommand[Document], frozen=True, kw_only=True):
    def execute(self, context: CommandContext) -> Document:
        settings, pending = context.settings, 0
        with context.project(self.files) as project:
            graph, ledger = project.graph, project.cache.ledger
            if settings.remote:
                from barca.store.remote.uploads import Backlog

                pending = len(Backlog(settings, ledger).uploads)
            nodes = {
                node.id: {"kind": node.kind, "succeeded": _last_success(ledger, node.id)}
                for node in graph.nodes.values()
            }
        return {"nodes": nodes, "load_errors": len(graph.faults), "pending_uploads": pending}


def _last_success(ledger: Ledger, node: str) -> float:
    """An older ledger's histories lack the time, which is then that of the last record if it succeeded."""
    history = ledger.history(node)
    if history.succeeded or not history.results:
        return history.succeeded
    last = ledger.record(history.last)
    return 0 if last.outcome.failure else last.created
