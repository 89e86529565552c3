"""The command lines of `barca tag` and `barca diff`."""

import json
from typing import TYPE_CHECKING, Any

import click

from barca.cli.context import Context, env_option, format_options, names, partition_option, server_options
from barca.commands.tags import AddTag, ListTags, RemoveTag, TagsReport
from barca.errors import UsageError
from barca.planner.selection import parse_selection
from barca.settings.sizes import format_size
from barca.text.formats import count
from barca.text.tables import table
from barca.text.terminal import escape_controls

if TYPE_CHECKING:
    from barca.commands.diff import DiffReport, Version

_WHEN = "RUN|DATE|TAG"


@click.command()
@click.argument("target", required=False)
@click.argument("name", required=False)
@click.option("--at", metavar=_WHEN, help="Name the result that was current then, and not the latest.")
@click.option("-f", "--force", is_flag=True, help="Move the tag if it names another result.")
@click.option("-d", "--delete", is_flag=True, help="Remove the tag.")
@format_options
@env_option
@server_options
@click.pass_obj
def tag(
    context: Context, /, target: str | None, name: str | None, at: str | None, env: str | None, **given: Any
) -> None:
    """Name a result so that it is kept, or list the names.

    `barca tag model baseline` names the latest result of model, which `barca get model --at baseline` gives
    from then on. With no NAME, it lists the tags.
    """
    context.choose_output(given["as_json"], given["pretty"])
    if not (target and name):
        if at or given["force"] or given["delete"]:
            raise UsageError("the tag's name is missing", "Write `barca tag TARGET NAME`.")
        context.show(context.execute(ListTags(target=target), env), "tags", _tags_text)
    elif given["delete"]:
        report = context.execute(RemoveTag(target=target, tag=name), env)
        context.show(report, "tags", lambda _: escape_controls(f"Removed the tag {name} of {target}."))
    else:
        report = context.execute(AddTag(target=target, tag=name, at=at, force=given["force"]), env)
        context.show(report, "tags", _tags_text)


def _tags_text(report: TagsReport) -> str:
    rows = [
        (
            each.node,
            each.tag,
            each.run_id,
            each.created_at,
            each.keys > 1 and each.keys or None,
            format_size(each.size_bytes),
        )
        for each in report.tags
    ]
    return table(("NODE", "TAG", "RUN_ID", "COMPUTED", "KEYS", "SIZE"), rows) if rows else "No tags."


@click.command()
@click.argument("target")
@click.argument("files", nargs=-1, metavar="[FILE|FOLDER/]...")
@click.option("--at", metavar=_WHEN, help="Compare with the result that was current then.")
@click.option("--to", metavar=_WHEN, help="Take this result in place of the latest.")
@click.option("--against", metavar="ENV", help="Compare with that environment's result.")
@click.option(
    "--key", metavar="A,B", help="The columns that identify a row, so that it can count as changed."
)
@click.option("--samples", type=click.IntRange(0, 1000), default=5, help="Rows of each kind to show (5).")
@partition_option
@format_options
@env_option
@server_options
@click.pass_obj
def diff(context: Context, /, as_json: bool, pretty: bool, env: str | None, **given: Any) -> None:
    """Show how a node's latest result differs from the one before.

    No step runs. For a table it gives the columns and rows that were added, removed or changed.
    """
    from barca.commands.diff import Diff

    context.choose_output(as_json, pretty)
    given |= {"key": names(given["key"], "--key"), "partition": parse_selection(given["partition"])}
    given["files"] = list(given["files"])
    command = Diff(**given)
    context.show(context.execute(command, env, here=True), "causes", _diff_text)


def _diff_text(report: "DiffReport") -> str:
    envs = report.before.env != report.after.env
    lines = [f"before  {_version(report.before, envs)}", f"after   {_version(report.after, envs)}"]
    if report.causes:
        lines.append(f"differs in: {', '.join(report.causes[:20])}" + ", ..." * (len(report.causes) > 20))
    if report.identical:
        return "\n".join(map(escape_controls, [*lines, "The results are identical."]))
    if keys := report.keys:
        counts = f"{keys.added:,} added, {keys.removed:,} removed, {keys.changed:,} changed"
        lines.append(f"keys: {counts}, {keys.unchanged:,} unchanged")
    if schema := report.schema:
        lines += [f"+ column {name} {kind}" for name, kind in schema.added.items()]
        lines += [f"- column {name} {kind}" for name, kind in schema.removed.items()]
        lines += [f"~ column {name} {old} -> {new}" for name, (old, new) in schema.changed.items()]
    if (rows := report.rows) and (samples := report.samples):
        lines.append(f"{count(rows.added, 'row')} added, {rows.removed:,} removed, {rows.changed:,} changed")
        lines += [f"+ {_cells(row)}" for row in samples.added] + [
            f"- {_cells(row)}" for row in samples.removed
        ]
        lines += [
            f"~ {_cells(r['key'])}: {_cells(r['before'])} -> {_cells(r['after'])}" for r in samples.changed
        ]
    return "\n".join(map(escape_controls, lines + (report.text or "").splitlines()))


def _version(version: "Version", with_env: bool) -> str:
    commit = version.git_commit and f"commit {version.git_commit[:10]}"
    parts = (f"env {version.env}" * with_env, version.run_id and f"run {version.run_id}", commit)
    return ", ".join(filter(None, (*parts, f"{version.created_at} UTC")))


def _cells(row: dict[str, Any]) -> str:
    return " ".join(
        f"{name}={json.dumps(cell, ensure_ascii=False, default=str)}" for name, cell in row.items()
    )
