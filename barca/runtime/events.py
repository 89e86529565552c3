"""What a run tells whoever is watching it. Each method does nothing until a subclass says otherwise."""

from barca.planner.node_state import NodeState
from barca.planner.plan import Plan
from barca.planner.records import Record


class Observer:
    def note(self, text: str) -> None:
        """Something the user should know, such as a warning."""

    def planned(self, plan: Plan) -> None:
        """Steps are about to run."""

    def recorded(self, state: NodeState, record: Record) -> None:
        """A step succeeded, or failed for good."""

    def printed(self, step: str, stream: str, lines: list[str]) -> None:
        """A step wrote these lines to stdout or stderr."""

    def tick(self, running: list[str]) -> None:
        """Time has passed, and these steps are running."""

    def transferred(self, direction: str, artifacts: int, size: int) -> None:
        """The run's uploads to the store, or its downloads, came to this."""

    def finished(self, plan: Plan, status: str) -> None:
        """The run has ended, with this as its last plan."""
