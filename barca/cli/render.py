"""The reports of `barca get`, `barca run` and `barca accept` as text."""

import json

from barca.commands.accept import AcceptReport
from barca.commands.run_report import NOT_READY, DryRunReport, RunReport, SinkRemoval, artifacts_in
from barca.text.formats import count
from barca.text.tables import table
from barca.text.terminal import escape_controls

_SHOWN_VALUE_LINES = 10
_SHOWN_VALUE_BYTES = 2000


def value(item: object) -> str:
    return json.dumps(item, indent=2, ensure_ascii=False)


def dry_run(report: DryRunReport) -> str:
    rows = []
    for step in report.steps:
        why, keys = step.detail, step.partitions
        if keys and not keys.total:
            why = "it has no keys"
        elif keys and step.action != "cached":
            first = _first_few(keys.will_run_keys, keys.will_run)
            why = f"{keys.will_run} of {count(keys.total, 'key')} ({first}); {why}"
        rows.append((step.id, "will run" if step.action == "run" else step.action, why))
    summary = report.summary
    parts = (
        "Dry run: nothing is executed or written.",
        table(("STEP", "STATUS", "WHY"), rows),
        *(_removal(sink) for step in report.steps for sink in step.sinks),
        f"{summary.will_run} will run, {summary.cached} cached, {summary.unknown} unknown",
    )
    return "\n\n".join(parts)


def run(report: RunReport, command: str, targets: list[str], root: str | None) -> str:
    """Format a finished run. With no `root` its artifacts are on a server, so no value is shown."""
    what = (
        f"{'got' if command == 'get' else 'ran'} {', '.join(map(repr, targets))}" if targets else "all assets"
    )
    if report.status == "skipped":
        what = "skipped"
    lines = [
        f"Run {report.run_id} | {what} in {report.elapsed_seconds:.3f}s "
        f"({count(report.steps_executed, 'step')})"
    ]
    causes = [
        escape_controls(f"  {step.id}: {step.detail}")
        for step in report.steps
        if step.changed or step.reason == NOT_READY
    ]
    lines += causes[:_SHOWN_VALUE_LINES]
    for name, output in report.outputs().items():
        if output is None and report.status == "skipped":
            continue
        lines += ["", f"{name}:"] if name else [""]
        if command == "run":
            lines.append(value(output))
            continue
        for key, artifact in artifacts_in(output):
            lines.append(f"{escape_controls(key)}: {artifact['path']}" if key else artifact["path"])
            if artifact["format"] == "files" and not key:
                lines.append("  a tar of files, which `-o value` unpacks")
            small = artifact["format"] == "json" and artifact["size_bytes"] <= _SHOWN_VALUE_BYTES
            if root and small and not key:
                with open(f"{root}/{artifact['path']}", "rb") as file:
                    shown = value(json.load(file)).splitlines()
                lines += [f"  {line}" for line in shown] if len(shown) <= _SHOWN_VALUE_LINES else []
    return "\n".join(lines)


def accept(report: AcceptReport) -> str:
    lines = [f"accepted {each.id} ({count(each.steps, 'result')})" for each in report.accepted]
    lines += [f"still to run: {node}: {reason}" for node, reason in report.reasons.items()]
    lines += [f"pinned and still stale: {node}: {reason}" for node, reason in report.stale_pins.items()]
    return "\n".join(lines) or "Nothing to accept: everything is up to date."


def _removal(sink: SinkRemoval) -> str:
    number = sink.refused or sink.removed
    keys = f"{count(number, 'key')} ({_first_few(sink.names, number)})"
    what = f"will fail, since removing {keys} takes --prune" if sink.refused else f"will lose {keys}"
    return escape_controls(f"The sink {sink.path} {what}.")


def _first_few(names: list[str], total: int) -> str:
    return ", ".join(names[:3]) + ", ..." * (total > 3)
