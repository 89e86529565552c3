"""`list`, `plan` and `status`: they run no step and write nothing."""

from typing import Any

import click

from barca.cli import render
from barca.cli.context import (
    Context,
    choices,
    env_option,
    format_options,
    limit_options,
    output_options,
    partition_option,
)
from barca.cli.progress import Progress
from barca.planner.graph import Graph
from barca.planner.scope import Request
from barca.planner.selection import parse_selection
from barca.runtime.project import Project
from barca.runtime.reports.listing import LIST_FIELDS, list_report, plan_report
from barca.runtime.reports.status import STATES, STATUS_FIELDS, needs_attention, status_report
from barca.store.ledger import Ledger

_files_argument = click.argument("files", nargs=-1, metavar="[FILE|FOLDER/]...")


@click.command("list")
@_files_argument
@output_options
@limit_options
@click.pass_obj
def list_nodes(
    context: Context, /, files: tuple[str, ...], limit: int | None, everything: bool, **output: Any
) -> None:
    """List the assets, tasks and sensors, with their inputs."""
    context.choose_output(**output, valid=LIST_FIELDS)
    settings = context.settings(None)
    context.show_nodes(list_report(settings, Graph(settings, files)), limit, everything, render.nodes)


@click.command()
@_files_argument
@partition_option
@format_options
@click.pass_obj
def plan(context: Context, /, files: tuple[str, ...], partition: tuple[str, ...], **_: Any) -> None:
    """Print, as JSON, the steps that would run with an empty cache."""
    context.choose_output(as_json=True, pretty=False)
    settings = context.settings(None)
    project = Project(settings, files, Ledger(settings.root, None))
    report = plan_report(
        settings, project.plan(Request(command="status", selection=parse_selection(partition)))
    )
    for warning in report["warnings"]:
        Progress(context.console).note(f"warning: {warning['message']}")
    context.console.result_json(report, indent=2)


@click.command()
@click.argument("arguments", nargs=-1, metavar="[TARGET[,TARGET]] [FILE|FOLDER/]...")
@click.option("--sample", type=click.IntRange(min=0), default=0, help="Show this many rows of each result.")
@click.option("--state", metavar="A,B", help="Only the nodes in these states.")
@click.option(
    "--problems", is_flag=True, help="Only the nodes that are not cached, or whose last run failed."
)
@output_options
@limit_options
@env_option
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
    """Show whether each node is cached and why not, its last run, and the shape of its result."""
    context.choose_output(**output, valid=STATUS_FIELDS)
    states = choices(state, "--state", STATES)
    targets, files = context.targets_and_files(arguments)
    with context.project(env, files) as project:
        report = status_report(project, project.plan(Request(command="status", targets=targets)), sample)
    if states or problems:
        kept = [node for node in report["nodes"] if not states or node["cache"]["state"] in states]
        report |= {
            "nodes": list(filter(needs_attention, kept)) if problems else kept,
            "filter": {name: given for name, given in (("states", states), ("problems", problems)) if given},
        }
    context.show_nodes(report, limit, everything, render.status)
