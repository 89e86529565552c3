"""The interface through which a run reports its progress."""

from barca.planner.node_state import NodeState
from barca.planner.plan import Plan
from barca.planner.records import Record


class Observer:
    """Receives a run's progress. Each method does nothing unless a subclass overrides it."""

    def note(self, text: str) -> None:
        """Show the user a message, such as a warning."""

    def planned(self, plan: Plan) -> None:
        """Steps are about to run."""

    def recorded(self, state: NodeState, record: Record) -> None:
        """A step has succeeded, or has failed its last attempt."""

    def printed(self, step: str, stream: str, lines: list[str]) -> None:
        """A step wrote these lines to stdout or stderr."""

    def redrawn(self, bars: dict[str, str]) -> None:
        """These steps are redrawing a line, as a progress bar does. Here is what each shows now."""

    def tick(self, running: list[str]) -> None:
        """Time has passed, and these steps are running."""

    def transferred(self, direction: str, artifacts: int, size: int) -> None:
        """The run has uploaded or downloaded this many artifacts, of this total size."""

    def finished(self, plan: Plan, status: str) -> None:
        """The run has ended, with this as its last plan."""
