"""A server's answers, with what this machine holds laid over them."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import structs

from barca.commands.base import Command
from barca.commands.history import Logs, RunDetail
from barca.commands.reports.status import STATES
from barca.commands.reports.wording import Document, check_choices
from barca.commands.status import Status
from barca.errors import NotFound, UsageError
from barca.runtime.project import bare_ledger
from barca.settings.config import Settings
from barca.store.ledger.history import find_run
from barca.store.ledger.ledger import Ledger
from barca.store.team import outbox

UNSENT = "not in ledger: computed on this machine, and sent by the next `get` or `run`"


def team_status(settings: Settings, question: Status, ask: Callable[[Status], Document]) -> Document:
    """The filters apply here, since the states are not final until then."""
    check_choices(question.states, "--state", STATES)
    report = ask(structs.replace(question, states=[], problems=False))
    with bare_ledger(settings) as ledger:
        add_local(ledger, report["nodes"])
    counts = Counter(node["cache"]["state"] for node in report["nodes"])
    return question.filtered(report | {"summary": {state: counts[state] for state in STATES}})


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


def add_local(ledger: Ledger, nodes: list[Document]) -> None:
    """A result made here with other code than the server's leaves the server's state as it is."""
    unsent = outbox.unsent_by_node(ledger)
    for node in nodes:
        cache, mine = node["cache"], unsent.get(node["id"], [])
        node["local"] = "artifact" in cache and os.path.isfile(f"{ledger.root}/{cache['artifact']}")
        if node["partitioned"]:
            missing = set(node.get("partitions", {}).get("missing_keys", ()))
            is_unsent = any(record.key in missing for record in mine)
        else:
            is_unsent = any(
                record.run_hash == cache.get("run_hash") and record.artifact.path != cache.get("artifact")
                for record in mine
            )
        if is_unsent:
            cache |= {"state": "unsynced", "reason": "not_in_ledger", "detail": UNSENT}
            node["local"] = not node["partitioned"]
