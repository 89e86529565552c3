"""A run as a series of JSON events, which a terminal, the Python API and HTTP all show.

line           a note of Barca's. `when` is "always", or "agent" for one that only `--agent` prints
log            `lines` that a step wrote to a `stream`
step_finished  a step succeeded or failed for good, or a whole node came from the cache
running        the steps that are running, and `done` of `total` steps, overall and for `nodes` at work.
               `bars` has the line of each step that is drawing a progress bar
bar            such a `line` now and then, for a log that cannot redraw one
transferred    the `artifacts` and `bytes` that went to the store or came from it, by `direction`
"""

import json
import time
from collections.abc import Callable

from barca.commands.report import Document
from barca.planner.node_state import NodeState, step_id
from barca.planner.plan import Plan
from barca.planner.records import Record
from barca.planner.variables import display_value
from barca.runtime.events import Observer
from barca.runtime.run import total_steps

_FIRST_BAR_SECONDS, _BAR_SECONDS = 1, 10


class EventEmitter(Observer):
    """Turns a run's progress into events for `emit`. `flush` is called when those so far should be shown.

    `agent` asks for a line of text for each step, and `steps` for an event. Both cost time, so are
    optional.
    """

    def __init__(
        self,
        emit: Callable[[Document], None],
        flush: Callable[[], None],
        agent: bool = False,
        steps: bool = False,
    ) -> None:
        self.emit, self.flush, self.agent, self._steps = emit, flush, agent, steps
        self._plan: Plan | None = None
        self._started = time.monotonic()
        self._done = 0
        self._total = 0
        self._bars: dict[str, str] = {}
        self._logged_bars: dict[str, tuple[float, str]] = {}  # when the next may be logged, and the last

    def note(self, text: str, when: str = "always") -> None:
        self.emit({"type": "line", "line": f"[barca] {text}", "when": when})

    def planned(self, plan: Plan) -> None:
        self._plan, self._total = plan, total_steps(plan)
        self.flush()

    def recorded(self, state: NodeState, record: Record) -> None:
        self._done += 1
        if self.agent and self._plan:
            failure = record.outcome.failure
            if self._done > self._total:
                self._total = total_steps(self._plan)
            what = f"completed {record.outcome.elapsed:.1f}s ({self._done}/{self._total})"
            if failure:
                what = "failed: " + failure.error.partition("\n")[0]
            elif record.outcome.not_ready:
                what = "not ready"
            attempts = f" attempts={record.attempts}" if record.attempts > 1 else ""
            self.note(f"step:{step_id(record.node, record.key)} {what}{attempts}{_env(state)}", "agent")
        if self._steps:
            failure = record.outcome.failure
            event = _step_finished(state, step_id(record.node, record.key), not failure)
            event["elapsed_seconds"] = record.outcome.elapsed
            if record.outcome.not_ready:
                event["not_ready"] = record.outcome.not_ready
            self.emit(event | {"error": failure.error} if failure else event)

    def printed(self, step: str, stream: str, lines: list[str]) -> None:
        self.emit({"type": "log", "node_id": step, "stream": stream, "at": time.time(), "lines": lines})

    def redrawn(self, bars: dict[str, str]) -> None:
        now, self._bars = time.monotonic(), bars
        self._logged_bars = {
            step: self._logged_bars.get(step, (now + _FIRST_BAR_SECONDS, "")) for step in bars
        }
        for step, (due, last) in self._logged_bars.items():
            if now >= due and bars[step] not in (last, ""):
                self._logged_bars[step] = now + _BAR_SECONDS, bars[step]
                self.emit({"type": "bar", "node_id": step, "line": bars[step]})

    def tick(self, running: list[str]) -> None:
        if self._plan:
            self._total = total_steps(self._plan)
            opened = [state for state in self._plan.states.values() if state.opened]
            at_work = (t for t in opened if t.steps and self._plan.progress.has_run(t.node.id))
            self.emit(
                {
                    "type": "running",
                    "running": running,
                    "bars": {step: line for step, line in self._bars.items() if step in running},
                    "done": sum(map(_settled, opened)),
                    "total": self._total,
                    "nodes": {state.node.id: [_settled(state), len(state.rows)] for state in at_work},
                }
            )
        self.flush()

    def transferred(self, direction: str, artifacts: int, size: int) -> None:
        if self._steps:
            self.emit({"type": "transferred", "direction": direction, "artifacts": artifacts, "bytes": size})

    def finished(self, plan: Plan, status: str) -> None:
        for state in plan.states.values() if self.agent or self._steps else ():
            if state.ended and not plan.progress.has_run(state.node.id):
                if self.agent:
                    self.note(f"step:{state.node.id} cached{_env(state)}", "agent")
                if self._steps:
                    event = _step_finished(state, state.node.id, True)
                    self.emit(event | {"cached": True, "steps": len(state.rows)})
        if self._plan:
            how = {"success": "done in", "skipped": "done in", "cancelled": "cancelled after"}.get(
                status, "failed in"
            )
            self.note(
                f"{plan.progress.executed}/{total_steps(plan)} steps | {how} "
                f"{time.monotonic() - self._started:.1f}s"
            )


def _step_finished(state: NodeState, step: str, ok: bool) -> Document:
    return {
        "type": "step_finished",
        "node_id": step,
        "node": state.node.id,
        "kind": state.node.kind,
        "ok": ok,
    }


def _settled(state: NodeState) -> int:
    return len(state.rows) - len(state.steps)


def _env(state: NodeState) -> str:
    def text(value: str | None) -> str:
        return "<unset>" if value is None else json.dumps(value) if len(value.split()) != 1 else value

    pairs = [f"{name}={text(display_value(name, value))}" for name, value in state.env.items()]
    return " env " + " ".join(pairs) if pairs else ""
