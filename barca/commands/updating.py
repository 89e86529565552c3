"""`get` and `run`."""

from contextlib import nullcontext

from barca.commands.base import CommandContext, ProjectCommand
from barca.commands.reports.wording import Document
from barca.commands.run import Wanted, answer
from barca.planner.scope import Request
from barca.runtime.attempts import RunAttempt, outliving_the_server


class RunCommand(ProjectCommand[Document], frozen=True, kw_only=True):
    """A run that fails or is cancelled raises an error whose `report` is set."""

    request: Request
    wanted: Wanted = Wanted()
    ticket: RunAttempt | None = None
    shared_capacity: int | None = None  # of the server that makes the call

    def execute(self, context: CommandContext) -> Document:
        with (
            outliving_the_server() if self.ticket else nullcontext(),
            context.project(self.files) as project,
        ):
            if self.shared_capacity and context.caller:
                from barca.runtime.dispatch.capacity_client import CapacityClient

                project.gate = CapacityClient(context.caller, self.shared_capacity)
            report, error = answer(
                project,
                self.request,
                self.wanted,
                context.observer,
                context.workers,
                context.started,
                self.ticket,
            )
        if error:
            error.report = report
            raise error
        return report
