"""A server's answers, with what this machine holds laid over them."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import structs, to_builtins

from barca.commands.base import Command
from barca.commands.history import RunDetail
from barca.commands.logs import Logs
from barca.commands.report import check_choices
from barca.commands.reports.wording import Document
from barca.commands.status import STATES, Status, StatusEntry
from barca.errors import NotFound, UsageError
from barca.runtime.project import bare_ledger
from barca.settings.config import Settings
from barca.store.ledger.history import find_run
from barca.store.ledger.ledger import Ledger
from barca.store.team import outbox

UNSENT = "not in ledger: computed on this machine, and sent by the next `get` or `run`"


def team_status(settings: Settings, question: Status, ask: Callable[[Status], Document]) -> Document:
    """The filters apply here, since the states are not final until then."""
    check_choices(question.state, "--state", STATES)
    report = question.parse_report(ask(structs.replace(question, state=[], problems=False)))
    with bare_ledger(settings) as ledger:
        add_local(ledger, report.nodes)
    document: Document = to_builtins(question.summarise(report))
    return document


def pointing_here(settings: Settings, question: Command[Any], error: NotFound) -> NotFound:
    """The server knows a client's run by another id, and never has its lines."""
    if isinstance(question, Logs | RunDetail) and question.run_id:
        with bare_ledger(settings) as ledger, suppress(UsageError):
            run_id = find_run(ledger, question.run_id).run_id
            command = "logs" if isinstance(question, Logs) else "history"
            return NotFound(
                error.message, f"This run is on this machine: `barca {command} {run_id} --local`."
            )
    return error


def add_local(ledger: Ledger, nodes: list[StatusEntry]) -> None:
    """A result made here with other code than the server's leaves the server's state as it is."""
    unsent = outbox.unsent_by_node(ledger)
    for node in nodes:
        cache, mine = node.cache, unsent.get(node.id, [])
        node.local = bool(cache.artifact) and os.path.isfile(f"{ledger.root}/{cache.artifact}")
        if node.partitioned:
            missing = set(node.partitions.missing_keys if node.partitions else ())
            is_unsent = any(record.key in missing for record in mine)
        else:
            is_unsent = any(
                record.run_hash == cache.run_hash and record.artifact.path != cache.artifact
                for record in mine
            )
        if is_unsent:
            cache.mark_unsynced("not_in_ledger", UNSENT)
            node.local = not node.partitioned
