"""The figures that the server's metrics read from the ledger. The cost depends only on the node count."""

from msgspec import Struct

from barca.commands.base import CommandContext, ProjectCommand
from barca.store.ledger.ledger import Ledger


class NodeMetrics(Struct):
    kind: str
    last_success: float  # 0 for never


class ProjectMetrics(Struct):
    nodes: dict[str, NodeMetrics]
    load_errors: int
    pending_uploads: int


class MetricsQuery(ProjectCommand[ProjectMetrics], frozen=True, kw_only=True):
    def execute(self, context: CommandContext) -> ProjectMetrics:
        settings, pending = context.settings, 0
        with context.project(self.files) as project:
            graph, ledger = project.graph, project.cache.ledger
            if settings.remote:
                from barca.store.remote.uploads import Backlog

                pending = len(Backlog(settings, ledger).uploads)
            nodes = {
                node.id: NodeMetrics(node.kind, _last_success(ledger, node.id))
                for node in graph.nodes.values()
            }
        return ProjectMetrics(nodes, len(graph.faults), pending)


def _last_success(ledger: Ledger, node: str) -> float:
    """Return when the node last succeeded. An older ledger lacks that time, so the last record's is used."""
    history = ledger.history(node)
    if history.succeeded or not history.results:
        return history.succeeded
    last = ledger.record(history.last)
    return last.created if last.outcome.artifact else 0
