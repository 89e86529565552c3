"""`list`, `plan` and `status`: they run no step and write nothing."""

from typing import Any

import click

from barca.cli import render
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
from barca.commands.reports.listing import LIST_FIELDS
from barca.commands.reports.status import STATUS_FIELDS
from barca.commands.status import ColdPlan, ListNodes, Status
from barca.errors import UsageError
from barca.planner.selection import parse_selection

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
    context.choose_output(**output, valid=LIST_FIELDS)
    if groups:
        from barca.cli import render_graph
        from barca.commands.graph import ListGroups

        if context.fields or limit is not None:
            raise UsageError("--groups cannot go with --fields or --limit", "Leave one of them out.")
        report = context.ask(ListGroups(files=list(files)), None, here=context.server_flag is None)
        context.show(report, "groups", render_graph.groups)
        return
    report = context.ask(ListNodes(files=list(files)), None, here=context.server_flag is None)
    context.show_nodes(report, limit, everything, render.nodes)


@click.command()
@_files_argument
@partition_option
@format_options
@click.pass_obj
def plan(context: Context, /, files: tuple[str, ...], partition: tuple[str, ...], **_: Any) -> None:
    """Print, as JSON, the steps that would run with an empty cache."""
    context.choose_output(as_json=True, pretty=False)
    report = context.ask(ColdPlan(files=list(files), selection=parse_selection(partition)), None, here=True)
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
    """Show whether each node is cached and why not, its last run, and the shape of its result."""
    context.choose_output(**output, valid=STATUS_FIELDS)
    targets, files = context.targets_and_files(arguments)
    question = Status(
        files=files, targets=targets, sample=sample, states=names(state, "--state"), problems=problems
    )
    context.show_nodes(context.ask(question, env), limit, everything, render.status)
