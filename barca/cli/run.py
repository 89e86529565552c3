"""The command lines of `barca get`, `barca run` and `barca accept`."""

import os
from typing import Any

import click
from msgspec import convert

from barca.cli import render
from barca.cli.context import (
    Context,
    env_option,
    format_options,
    local_option,
    names,
    options,
    output_options,
    partition_option,
    ray_option,
    server_options,
)
from barca.cli.progress import Progress
from barca.commands.accept import Accept
from barca.commands.run import RunRequest
from barca.commands.run_report import DryRunReport, RunReport, StepEntry, artifacts_in
from barca.errors import BarcaError, StepFailed, UsageError
from barca.text.formats import count


def _parse_overrides(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    pairs = [each.partition("=") for each in given]
    if not all(name and equals for name, equals, _ in pairs):
        raise click.BadParameter("write NAME=VALUE")
    return {name: value for name, _, value in pairs}


_run_options = options(
    click.argument("arguments", nargs=-1, metavar="[TARGET[,TARGET]] [FILE|FOLDER/]..."),
    click.option(
        "--refresh",
        multiple=True,
        metavar="A,B",
        help="Compute these assets again, and everything downstream.",
    ),
    click.option(
        "--no-cascade",
        "cascade",
        flag_value=False,
        default=True,
        help="With --refresh: compute only the named assets, and leave downstream ones stale.",
    ),
    click.option("--refresh-all", is_flag=True, help="Compute everything again, ignoring the cache."),
    click.option(
        "--dry-run", is_flag=True, help="Say what would run and why. Nothing is executed or written."
    ),
    click.option("--prune", is_flag=True, help="Let a sink lose most or all of its keys."),
    click.option(
        "--take-over", is_flag=True, help="Write to sinks that another environment owns, and take ownership."
    ),
    click.option(
        "--set",
        "params",
        multiple=True,
        metavar="NAME=VALUE",
        callback=_parse_overrides,
        help="Override a parameter for this run. Only sinks whose paths name it are written.",
    ),
    click.option(
        "--reuse", metavar="ENV", help="Take that environment's results where code, inputs and reads agree."
    ),
    partition_option,
    click.option(
        "--batch",
        multiple=True,
        metavar="[NODE=]none|all|N",
        help="Partition keys per call. Overrides batch=.",
    ),
    click.option("--agent", is_flag=True, help="Print a line per step instead of the progress bar."),
    output_options,
    env_option,
    ray_option,
    server_options,
    click.pass_obj,
)


@click.command()
@click.option(
    "-o",
    "--output",
    type=click.Choice(["path", "value", "url", "json", "pretty"]),
    help="Print only the paths, the value, or signed URLs. With --json, this sets what final_output holds.",
)
@click.option(
    "--expires", metavar="DURATION", help="With -o url: how long links work, as 30m, 12h or 7d. [1h]"
)
@click.option("--at", metavar="RUN|DATE|TAG", help="Give the result that was current then. Nothing runs.")
@_run_options
def get(context: Context, /, **given: Any) -> int:
    """Bring assets up to date, running only what is stale.

    With no target, it updates every asset and sensor. With no files, it reads the whole project.
    A target may be a pattern: raw_*, tag:team=finance, or raw+ for a node and all downstream of it.
    """
    return _get_or_run(context, "get", **given)


@click.command()
@click.option(
    "-o", "--output", type=click.Choice(["value", "json", "pretty"]), help="Print only the task's value."
)
@_run_options
def run(context: Context, /, **given: Any) -> int:
    """Run tasks, using cached inputs where possible."""
    return _get_or_run(context, "run", **given)


@click.command()
@click.argument("arguments", nargs=-1, metavar="[TARGET[,TARGET]] [FILE|FOLDER/]...")
@format_options
@env_option
@local_option
@click.pass_obj
def accept(
    context: Context, arguments: tuple[str, ...], as_json: bool, pretty: bool, env: str | None
) -> None:
    """Keep cached results after a harmless edit.

    It keeps the results of the targets and everything upstream of them, or with no target all results.
    Downstream results stay valid too, unless they have changes of their own.
    """
    context.choose_output(as_json, pretty)
    targets, files = context.targets_and_files(arguments)
    context.show(
        context.execute(Accept(files=files, targets=targets), env, here=True), "accepted", render.accept
    )


def _get_or_run(context: Context, command: str, *, output: str | None, **given: Any) -> int:
    console = context.console
    as_json = given["as_json"] or output == "json"
    bare = output in ("path", "value", "url") and not as_json and not given["fields"]
    context.choose_output(
        as_json, given["pretty"] or output == "pretty" or bare, given["fields"], StepEntry.__struct_fields__
    )
    targets, files = context.targets_and_files(given["arguments"])
    if context.ray_flag and context.server_flag is not None:
        raise UsageError(
            "--ray cannot go with --server", "Give --ray to `barca serve`, which runs the steps."
        )
    given |= {
        "command": command,
        "targets": targets,
        "files": files,
        "refresh": [name for each in given["refresh"] for name in names(each, "--refresh")],
        "values": output == "value",
    }
    # An option reaches the request by having the name of one of its fields.
    request = convert({name: given[name] for name in RunRequest.__struct_fields__}, RunRequest)
    run_command = request.to_command(links=output == "url", expires=given.get("expires"))
    progress, error = Progress(console, request.agent), None
    try:
        if given.get("at") is None:
            here = context.server_flag is None
            report = context.execute(run_command, given["env"], here, progress)
        else:
            from barca.commands.load import Load

            report = context.execute(Load.instead_of(run_command, given["at"]), given["env"], here=True)
    except BarcaError as raised:
        if raised.report is None:
            raise
        report, error = run_command.parse_report(raised.report), raised
    finally:
        console.bar.clear()
    if isinstance(report, DryRunReport):
        context.show(report, "steps", render.dry_run)
        return 0
    root = context.settings(given["env"]).root if context.server_flag is None else None
    if console.json and report.status != "cancelled":
        context.show(report, "steps", str)
    elif not error or (report.targets and isinstance(error, StepFailed)):
        _show_text(context, report, request, root, output if bare else None)
    if error:
        console.error(error)
    if isinstance(error, StepFailed):
        skipped = sum(step.reason == "upstream_failed" for step in report.steps)
        progress.note(
            f"run failed: step '{error.node}' failed; {count(skipped, 'downstream step')} skipped (exit 1)"
        )
    return error.code if error else 0


def _show_text(
    context: Context, report: RunReport, request: RunRequest, root: str | None, only: str | None
) -> None:
    outputs = report.outputs()
    if only and report.status == "skipped" and all(output is None for output in outputs.values()):
        return  # `null` would pass for a value
    if only == "value":
        context.console.result(render.value(outputs.get("", outputs)))
    elif only == "url":
        links = [artifact["url"] for output in outputs.values() for _, artifact in artifacts_in(output)]
        context.console.result("\n".join(links))
    elif only == "path":
        paths = [artifact["path"] for output in outputs.values() for _, artifact in artifacts_in(output)]
        # From another folder a path relative to the root would not open.
        shown = (os.path.relpath(f"{root}/{path}", context.cwd) if root else path for path in paths)
        context.console.result("\n".join(shown))
    else:
        context.console.result(render.run(report, request.command, request.targets, root))
    for output in outputs.values():
        if only != "value" and isinstance(output, dict) and (summary := output.get("_barca_partitions")):
            context.console.say(
                f"[barca] {summary['cached']:,} of {summary['keys']:,} keys were cached: {summary['hint']}"
            )
