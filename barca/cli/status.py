"""The command lines of `barca list`, `barca plan` and `barca status`, and their reports as text."""

import json
from collections import Counter
from typing import Any

import click
from msgspec import to_builtins

from barca.cli.context import (
    Context,
    env_option,
    format_options,
    limit_options,
    names,
    output_options,
    partition_option,
    server_options,
)
from barca.commands.list_nodes import ListEntry, ListGroups, ListNodes, ListReport
from barca.commands.plan import ColdPlan
from barca.commands.report import paginate
from barca.commands.status import ScheduleInfo, Shape, Status, StatusEntry, StatusReport
from barca.errors import UsageError
from barca.planner.selection import parse_selection
from barca.text.formats import count
from barca.text.tables import table

_LISTED_NODES = 100
_files_argument = click.argument("files", nargs=-1, metavar="[FILE|FOLDER/]...")


@click.command("list")
@_files_argument
@click.option("--groups", is_flag=True, help="List the groups and their members instead.")
@output_options
@limit_options
@server_options
@click.pass_obj
def list_nodes(
    context: Context,
    /,
    files: tuple[str, ...],
    groups: bool,
    limit: int | None,
    everything: bool,
    **output: Any,
) -> None:
    """List the assets, tasks and sensors, with their inputs."""
    context.choose_output(**output, valid=ListEntry.__struct_fields__)
    if groups:
        from barca.cli import render_graph

        if context.fields or limit is not None:
            raise UsageError("--groups cannot go with --fields or --limit", "Leave one of them out.")
        found = context.execute(ListGroups(files=list(files)), None, here=context.server_flag is None)
        context.show(found, "groups", render_graph.groups)
        return
    report = context.execute(ListNodes(files=list(files)), None, here=context.server_flag is None)
    context.show(
        paginate(report, "nodes", context.limit(limit, everything, _LISTED_NODES)), "nodes", _list_text
    )


@click.command()
@_files_argument
@partition_option
@format_options
@click.pass_obj
def plan(context: Context, /, files: tuple[str, ...], partition: tuple[str, ...], **_: Any) -> None:
    """Print the steps that would run with an empty cache, as JSON."""
    context.choose_output(as_json=True, pretty=False)
    report = context.execute(
        ColdPlan(files=list(files), partition=parse_selection(partition)), None, here=True
    )
    context.console.result_json(to_builtins(report), indent=2)


@click.command()
@click.argument("arguments", nargs=-1, metavar="[TARGET[,TARGET]] [FILE|FOLDER/]...")
@click.option("--sample", type=click.IntRange(min=0), default=0, help="Show this many rows of each result.")
@click.option("--state", metavar="A,B", help="Only the nodes in these states.")
@click.option("--problems", is_flag=True, help="Only the nodes that are not cached, or have failed.")
@output_options
@limit_options
@env_option
@server_options
@click.pass_obj
def status(
    context: Context,
    /,
    arguments: tuple[str, ...],
    sample: int,
    state: str | None,
    problems: bool,
    limit: int | None,
    everything: bool,
    env: str | None,
    **output: Any,
) -> None:
    """Show which nodes are cached, and why the others are not.

    Each node also shows its last run and the shape of its result.
    """
    context.choose_output(**output, valid=StatusEntry.__struct_fields__)
    targets, files = context.targets_and_files(arguments)
    command = Status(
        files=files, targets=targets, sample=sample, state=names(state, "--state"), problems=problems
    )
    report = paginate(context.execute(command, env), "nodes", context.limit(limit, everything, _LISTED_NODES))
    context.show(report, "nodes", _status_text)


def _list_text(report: ListReport) -> str:
    rows = [
        (n.id, n.kind, f"cron: {n.schedule}" if n.schedule else n.freshness, n.next_fire, n.inputs, n.env)
        for n in report.nodes
    ]
    return table(("NAME", "KIND", "FRESHNESS", "NEXT FIRE (LOCAL TIME)", "DEPS", "ENV"), rows)


def _status_text(report: StatusReport) -> str:
    header = ["NAME", "KIND", "STATE", "WHY", "LAST RUN", "KEYS", "SHAPE", "DEPS", "SCHEDULE"]
    uses = Counter(node.name for node in report.nodes)
    rows = [_status_row(node, node.name if uses[node.name] == 1 else node.id) for node in report.nodes]
    lines = [table(header if rows else header[:-1], rows)]
    for node in report.nodes:
        if node.shape and "sample" in node.shape:
            sample = (
                node.shape["sample"] if isinstance(node.shape["sample"], list) else [node.shape["sample"]]
            )
            lines += ["", f"{node.name}:", *(f"  {json.dumps(row, ensure_ascii=False)}" for row in sample)]
    summary = ", ".join(f"{n} {state.replace('_', ' ')}" for state, n in report.states.items())
    return "\n".join([*lines, "", summary])


def _status_row(node: StatusEntry, name: str) -> tuple[object, ...]:
    last = node.last_materialization
    why = node.detail if node.state not in ("cached", "passed", "always_runs") else None
    if node.schedule and node.schedule.failing:
        why = why or f"last tick failed: {node.schedule.last_error}"
    return (
        name,
        node.kind,
        node.state.replace("_", "-"),
        why,
        last and f"{last.status} {last.created_at} UTC {last.elapsed_seconds:.2f}s",
        node.partitions and count(node.partitions.total, "key"),
        node.shape and _shape_text(node.shape),
        [name.rpartition(":")[2] for name in node.inputs],
        node.schedule and _schedule_text(node.schedule),
    )


def _schedule_text(schedule: ScheduleInfo) -> str:
    if schedule.paused:
        state = f"paused until {schedule.paused_until}" if schedule.paused_until else "paused"
    elif schedule.failing:
        state = f"failing {schedule.failures}/{schedule.max_failures}"
    else:
        failures = f"{count(schedule.failures, 'failure')}, " if schedule.failures else ""
        why = f"; {schedule.state}: {schedule.reason}" if schedule.reason else ""
        state = f"{failures}next {schedule.next_fire}{why}"
    return f"{schedule.cron}; {state}"


def _shape_text(shape: Shape) -> str:
    if shape.get("type") == "table":
        return f"{count(shape['rows'], 'row')} x {count(len(shape['columns']), 'col')}"
    if "files" in shape:
        return count(shape["files"], "file")
    if "keys" in shape:
        return f"dict ({count(shape.get('key_count', len(shape['keys'])), 'key')})"
    if "rows" in shape:
        return f"list ({count(shape['rows'], 'row')})"
    return str(shape.get("type") or shape["note"])
