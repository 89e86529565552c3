"""Showing a run as it goes: a bar in a terminal, plain lines with `--agent`, and what steps print."""

import json
import os
import sys
import time

from barca.cli.console import Console, clipped, harmless
from barca.planner.plan import Plan
from barca.planner.records import Record
from barca.planner.tables import Table, step_id
from barca.runtime.events import Observer
from barca.runtime.reports.wording import shown_env
from barca.runtime.running import total_steps

_BAR_WIDTH = 20


class Progress(Observer):
    def __init__(self, console: Console, agent: bool = False) -> None:
        self._console, self._agent = console, agent
        self._plan: Plan | None = None
        self._started = time.monotonic()
        self._done = 0
        self._total = 0

    def note(self, text: str) -> None:
        self._console.say(f"[barca] {harmless(text)}")

    def planned(self, plan: Plan) -> None:
        self._plan, self._total = plan, total_steps(plan)
        self._console.flush()

    def recorded(self, table: Table, record: Record) -> None:
        self._done += 1
        if self._agent and self._plan:
            failure = record.outcome.failure
            if self._done > self._total:
                self._total = total_steps(self._plan)
            what = f"completed {record.outcome.elapsed:.1f}s ({self._done}/{self._total})"
            if failure:
                what = "failed: " + failure.error.partition("\n")[0]
            attempts = f" attempts={record.attempts}" if record.attempts > 1 else ""
            self.note(f"step:{step_id(record.node, record.key)} {what}{attempts}{_env(table)}")

    def printed(self, step: str, stream: str, lines: list[str]) -> None:
        prefix = f"[{harmless(step)}] "
        self._console.say(prefix + f"\n{prefix}".join(lines))

    def tick(self, running: list[str]) -> None:
        if self._plan and self._console.interactive and not self._agent:
            tables = self._plan.tables.values()
            self._total = total = total_steps(self._plan)
            settled = sum(len(table.rows) - len(table.steps) for table in tables if table.opened)
            filled = _BAR_WIDTH * settled // max(total, 1)
            names = ", ".join(name.split(".py:", 1)[-1] for name in running)
            line = (
                f"[{'#' * filled:.<{_BAR_WIDTH}}] {settled}/{total} steps  "
                f"{time.monotonic() - self._started:.1f}s  {names}"
            )
            columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            self._console.show_bar(clipped(harmless(line).replace("\n", " "), columns - 1))
        self._console.flush()

    def finished(self, plan: Plan, status: str) -> None:
        self._console.show_bar("")
        for table in plan.tables.values() if self._agent else ():
            if table.ended and not plan.progress.has_run(table.node.id):
                self.note(f"step:{table.node.id} cached{_env(table)}")
        if self._plan:
            how = {"success": "done in", "cancelled": "cancelled after"}.get(status, "failed in")
            self.note(
                f"{plan.progress.executed}/{total_steps(plan)} steps | {how} "
                f"{time.monotonic() - self._started:.1f}s"
            )


def _env(table: Table) -> str:
    def text(value: str | None) -> str:
        return "<unset>" if value is None else json.dumps(value) if len(value.split()) != 1 else value

    pairs = [f"{name}={text(value)}" for name, value in shown_env(table.env).items()]
    return " env " + " ".join(pairs) if pairs else ""
