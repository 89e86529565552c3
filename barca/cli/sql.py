"""The command line of `barca sql`.

It runs in the caller's process, since a query may use that process's directory, variables and streams.
"""

from decimal import Decimal
from typing import Any

import click
import msgspec

from barca.cli.context import Context, env_option, format_options, server_options
from barca.text.tables import align
from barca.text.terminal import escape_controls

_encode = msgspec.json.Encoder(decimal_format="number").encode


@click.command()
@click.argument("query")
@click.argument("files", nargs=-1, metavar="[FILE|FOLDER/]...")
@click.option(
    "-l", "--limit", type=click.IntRange(min=0), default=100, help="Show at most this many rows (100)."
)
@click.option("--all", "everything", is_flag=True, help="Show every row.")
@format_options
@env_option
@server_options
@click.pass_obj
def sql(
    context: Context,
    /,
    query: str,
    files: tuple[str, ...],
    limit: int,
    everything: bool,
    env: str | None,
    **output: Any,
) -> None:
    """Query cached results with DuckDB.

    No step runs. Each node is a view, with a `partition` column if it is partitioned. history.NAME has all
    its kept results. Runs are in barca.runs, barca.materializations and barca.nodes.

    Try: barca sql "show tables"
    """
    from barca.commands.sql import Sql

    context.choose_output(**output)
    command = Sql(files=list(files), query=query, limit=None if everything else limit)
    console, report = context.console, context.execute(command, env, here=True)
    columns, rows = report.columns, report.rows
    if console.json:
        report.rows = [dict(zip(columns, row, strict=True)) for row in rows]
        console.result(_encode(report).decode())
        return
    if columns == ["explain_key", "explain_value"]:
        console.result("\n".join(escape_controls(line) for _, plan in rows for line in plan.splitlines()))
    elif columns:
        console.result(_table(columns, rows))
    if report.hint:
        console.say(f"[barca] {report.hint}")


def _table(names: list[str], rows: list[list[Any]]) -> str:
    """Format rows with no cell cut short, and with numbers aligned on the right."""
    numbers = {int, float, Decimal, type(None)}
    numeric = [at for at in range(len(names)) if {type(row[at]) for row in rows} <= numbers]
    return align((list(map(_text, row)) for row in (names, *rows)), right=numeric)


def _text(cell: Any) -> str:
    if cell is None:
        return "NULL"
    if isinstance(cell, Decimal):
        return format(cell, "f")
    text = str(cell) if isinstance(cell, str | float) else _encode(cell).decode()
    return escape_controls(text.replace("\n", "\\n").replace("\t", "\\t"))
