"""The command line of `barca debug`. It runs in the caller's process, which has the terminal."""

import signal
import sys

import click

from barca.cli.context import Context, env_option, partition_option
from barca.cli.progress import Progress
from barca.errors import UsageError
from barca.planner.selection import parse_selection


@click.command()
@click.argument("arguments", nargs=-1, required=True, metavar="TARGET [FILE|FOLDER/]...")
@partition_option
@env_option
@click.pass_obj
def debug(context: Context, arguments: tuple[str, ...], partition: tuple[str, ...], env: str | None) -> None:
    """Open pdb on one step, with its cached inputs.

    It stops at the step's first line, and again at the exception if the step raises. Nothing is recorded.
    """
    import faulthandler

    from barca.commands.debug import debug as run_under_pdb
    from barca.commands.debug import prepare
    from barca.system.process_tree import CRASH_SIGNALS

    targets, files = context.targets_and_files(arguments)
    if len(targets) != 1:
        raise UsageError("`barca debug` needs one target", "Name the asset, task or sensor to debug.")
    progress = Progress(context.console)

    def say(text: str) -> None:
        sys.stdout.flush()
        context.console.say(f"[barca] {text}")
        context.console.flush()

    # The ledger is closed before the prompt opens, so that no other command waits for the user.
    with context.project(env, files) as project:
        prepared = prepare(project, targets[0], parse_selection(partition), progress)
    for number in (*CRASH_SIGNALS, signal.SIGTERM):  # from here on a crash is the step's, not Barca's
        signal.signal(number, signal.SIG_DFL)
    faulthandler.enable()
    try:
        run_under_pdb(project.settings, prepared, say)
    finally:
        sys.stdout.flush()
