"""Reports as text for a person."""

import json
from collections.abc import Sequence

from barca.commands.reports.outputs import outputs_of, pointers_in
from barca.commands.reports.wording import Document
from barca.text.formats import count
from barca.text.terminal import escape_controls, width

_MAX_CELL = 90
_SHOWN_VALUE_LINES = 10
_SHOWN_VALUE_BYTES = 2000


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Columns that are empty throughout are left out."""
    cells = [list(header), *([_cell(value) for value in row] for row in rows)]
    columns = [column for column in zip(*cells, strict=True) if not rows or set(column[1:]) != {"-"}]
    widths = [max(map(width, column)) for column in columns]
    return "\n".join("  ".join(map(_padded, row, widths)).rstrip() for row in zip(*columns, strict=True))


def _padded(cell: str, columns: int) -> str:
    return cell + " " * (columns - width(cell))


def value(item: object) -> str:
    return json.dumps(item, indent=2, ensure_ascii=False)


def nodes(report: Document) -> str:
    rows = [
        (
            n["id"],
            n["kind"],
            f"cron: {n['schedule']}" if "schedule" in n else n["freshness"],
            n.get("next_fire"),
            n["inputs"],
            n["env"],
        )
        for n in report["nodes"]
    ]
    return table(("NAME", "KIND", "FRESHNESS", "NEXT FIRE (LOCAL TIME)", "DEPS", "ENV"), rows)


def status(report: Document) -> str:
    rows, samples = [], []
    scheduled = ["SCHEDULE"] if any("schedule" in node for node in report["nodes"]) else []
    for node in report["nodes"]:
        cache, last, shape = node["cache"], node["last_materialization"], node["shape"]
        why = cache["detail"] if cache["state"] not in ("cached", "always_runs") else None
        if last and "error" in last and cache["state"] != "cached" and cache["reason"] != "failed":
            why = "; ".join(filter(None, (why, f"last run failed: {last['error']}")))
        if node.get("schedule", {}).get("failing"):
            why = why or f"last tick failed: {node['schedule']['last_error']}"
        state, check = cache["state"].replace("_", "-"), node.get("check")
        if check and check["state"] != "pending":
            keys_failed = (
                f"{count(check['failures'], 'key')}, first {check['failed_keys'][0]}: "
                if "failed_keys" in check
                else ""
            )
            state, why = check["state"], keys_failed + check.get("error", "")
        ran = last and f"{last['status']} {last['created_at']} UTC {last['elapsed_seconds']:.2f}s"
        keys = node.get("partitions") and count(node["partitions"]["total"], "key")
        deps = [name.rpartition(":")[2] for name in node["inputs"]]
        rows.append(
            (
                node["name"],
                node["kind"],
                state,
                why,
                ran,
                keys,
                shape and _shape(shape),
                deps,
                *([_schedule(node.get("schedule"))] if scheduled else []),
            )
        )
        if shape and "sample" in shape:
            sample = shape["sample"] if isinstance(shape["sample"], list) else [shape["sample"]]
            samples += [
                "",
                f"{node['name']}:",
                *(f"  {json.dumps(row, ensure_ascii=False)}" for row in sample),
            ]
    summary = ", ".join(
        f"{number} {state.replace('_', ' ')}" for state, number in report["summary"].items() if number
    )
    if failed := sum(node.get("check", {}).get("state") == "failed" for node in report["nodes"]):
        summary += f"; {count(failed, 'check')} failed"
    return "\n".join(
        [
            table(("NAME", "KIND", "STATE", "WHY", "LAST RUN", "KEYS", "SHAPE", "DEPS", *scheduled), rows),
            *samples,
            "",
            summary,
        ]
    )


def _schedule(schedule: Document | None) -> str | None:
    if not schedule:
        return None
    if schedule["paused"]:
        state = f"paused until {schedule['paused_until']}" if schedule["paused_until"] else "paused"
    elif schedule["failing"]:
        state = f"failing {schedule['failures']}/{schedule['max_failures']}"
    else:
        failures = f"{count(schedule['failures'], 'failure')}, " if schedule["failures"] else ""
        state = f"{failures}next {schedule['next_fire']}"
    return f"{schedule['cron']}; {state}"


def dry_run(report: Document) -> str:
    rows = []
    for step in report["steps"]:
        why, keys = step.get("detail"), step.get("partitions")
        if keys and not keys["total"]:
            why = "it has no keys"
        elif keys and step["action"] != "cached":
            why = (
                f"{keys['will_run']} of {count(keys['total'], 'key')} "
                f"({', '.join(keys['will_run_keys'][:3])}{', ...' * (keys['will_run'] > 3)}); {why}"
            )
        rows.append((step["id"], "will run" if step["action"] == "run" else step["action"], why))
    summary = report["summary"]
    totals = f"{summary['will_run']} will run, {summary['cached']} cached, {summary['unknown']} unknown"
    removals = [_removal(sink) for step in report["steps"] for sink in step.get("sinks", ())]
    parts = ("Dry run: nothing is executed or written.", table(("STEP", "STATUS", "WHY"), rows), *removals)
    return "\n\n".join((*parts, totals))


def _removal(sink: Document) -> str:
    number = sink["refused"] or sink["removed"]
    keys = f"{count(number, 'key')} ({', '.join(sink['names'][:3])}{', ...' * (number > 3)})"
    what = f"will fail, since removing {keys} takes --prune" if sink["refused"] else f"will lose {keys}"
    return escape_controls(f"The sink {sink['path']} {what}.")


def run(report: Document, command: str, targets: list[str], root: str | None) -> str:
    """With no `root` the artifacts are a server's, so no value is shown."""
    what = (
        f"{'got' if command == 'get' else 'ran'} {', '.join(map(repr, targets))}" if targets else "all assets"
    )
    lines = [
        f"Run {report['run_id']} | {what} in {report['elapsed_seconds']:.3f}s "
        f"({count(report['steps_executed'], 'step')})"
    ]
    causes = [
        f"  {escape_controls(step['id'])}: {escape_controls(step['detail'])}"
        for step in report["steps"]
        if "changed" in step
    ]
    lines += causes[:_SHOWN_VALUE_LINES]
    for name, output in outputs_of(report).items():
        lines += ["", f"{name}:"] if name else [""]
        if command == "run":
            lines.append(value(output))
            continue
        for key, artifact in pointers_in(output):
            lines.append(f"{escape_controls(key)}: {artifact['path']}" if key else artifact["path"])
            small = artifact["format"] == "json" and artifact["size_bytes"] <= _SHOWN_VALUE_BYTES
            if root and small and not key:
                with open(f"{root}/{artifact['path']}", "rb") as file:
                    shown = value(json.load(file)).splitlines()
                lines += [f"  {line}" for line in shown] if len(shown) <= _SHOWN_VALUE_LINES else []
    return "\n".join(lines)


def _shape(shape: Document) -> str:
    if shape.get("type") == "table":
        return f"{count(shape['rows'], 'row')} x {count(len(shape['columns']), 'col')}"
    if "keys" in shape:
        return f"dict ({count(shape.get('key_count', len(shape['keys'])), 'key')})"
    return (
        f"list ({count(shape['rows'], 'row')})"
        if "rows" in shape
        else str(shape.get("type") or shape["note"])
    )


def _cell(item: object) -> str:
    text = ", ".join(item) if isinstance(item, list) else "" if item is None else str(item)
    text = escape_controls(text.partition("\n")[0])
    return (text if len(text) <= _MAX_CELL else text[: _MAX_CELL - 3] + "...") or "-"
