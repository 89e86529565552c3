"""`get` and `run`."""

from contextlib import nullcontext

from barca.planner.scope import Request
from barca.runtime.answering import Wanted, answer
from barca.runtime.questions import AboutSource, Occasion
from barca.runtime.reports.wording import Document
from barca.runtime.tickets import Ticket, outliving_the_server


class Update(AboutSource, frozen=True, kw_only=True):
    """A run that fails or is cancelled raises an error whose `report` is set."""

    request: Request
    wanted: Wanted = Wanted()
    ticket: Ticket | None = None
    shared_capacity: int | None = None  # of the server that makes the call

    def answer(self, occasion: Occasion) -> Document:
        with (
            outliving_the_server() if self.ticket else nullcontext(),
            occasion.project(self.files) as project,
        ):
            if self.shared_capacity and occasion.caller:
                from barca.runtime.dispatch.gate import Gate

                project.gate = Gate(occasion.caller, self.shared_capacity)
            report, error = answer(
                project,
                self.request,
                self.wanted,
                occasion.observer,
                occasion.workers,
                occasion.started,
                self.ticket,
            )
        if error:
            error.report = report
            raise error
        return report
