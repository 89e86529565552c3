"""The command line of `barca graph`."""

import click

from barca.cli.context import Context, env_option, server_options
from barca.errors import UsageError


@click.command()
@click.argument("arguments", nargs=-1, metavar="[TARGET[,TARGET]] [FILE|FOLDER/]...")
@click.option(
    "--format", "form", type=click.Choice(["tree", "mermaid", "dot", "json"]), help="What to print. [tree]"
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--pretty", is_flag=True, help="Print text. The default, also when piped.")
@env_option
@server_options
@click.pass_obj
def graph(
    context: Context,
    /,
    arguments: tuple[str, ...],
    form: str | None,
    as_json: bool,
    pretty: bool,
    env: str | None,
) -> None:
    """Show the dependency graph, with each node's state."""
    from barca.cli import render_graph
    from barca.commands.graph import Lineage

    if as_json and form not in (None, "json"):
        raise UsageError(f"--json cannot go with --format {form}", "Leave one of them out.")
    as_json = (
        as_json or form == "json" or (not (form or pretty) and context.environ.get("BARCA_OUTPUT") == "json")
    )
    context.choose_output(as_json, pretty or not as_json)
    targets, files = context.targets_and_files(arguments)
    report = context.execute(Lineage(files=files, targets=targets), env)
    renderers = {"mermaid": render_graph.mermaid, "dot": render_graph.dot}
    context.show(report, "nodes", renderers.get(form or "", render_graph.tree))
