"""The command line, from arguments to an exit code."""

import sys

import click

from barca import __version__
from barca.cli import (
    debug,
    doctor,
    engine,
    gc,
    graph,
    history,
    manual,
    past,
    run,
    serve,
    sql,
    state,
    status,
)
from barca.cli.console import Console
from barca.cli.context import Context, with_bare_server
from barca.daemon.thin_client import COMPLETING
from barca.errors import BarcaError, Cancelled, UsageError, unexpected
from barca.runtime.run import Workers, disconnect_remote
from barca.system import timing


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, "-V", "--version", message="barca %(version)s")
# Declared for --help. `barca.__main__` turns it into the variable before the command is sent anywhere.
@click.option(
    "-v",
    "--verbose",
    is_flag=True,
    expose_value=False,
    help="Print a debug log on stderr, as BARCA_LOG_LEVEL=debug does. It goes before the command.",
)
def barca() -> None:
    """Run what is stale, and cache the rest.

    Results go to stdout: text in a terminal, JSON when piped. Exit codes: 0 done, 1 a step failed,
    2 a mistake in the command or the project, 3 Barca or the machine failed, 130 cancelled.
    """


@barca.command()
def version() -> None:
    """Print the version."""
    click.echo(f"barca {__version__}")


@barca.command(name="help")
@click.argument("command", nargs=-1)
@click.pass_context
def show_help(context: click.Context, command: tuple[str, ...]) -> None:
    """Print a command's flags, as --help does."""
    with barca.make_context("barca", [*command, "--help"], obj=context.obj) as help_context:
        barca.invoke(help_context)


@barca.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_obj
def completion(context: Context, shell: str) -> None:
    """Print the script that completes commands, flags and targets.

    For bash or zsh, add `eval "$(barca completion bash)"` to its start-up file. For fish, add
    `barca completion fish | source`.
    """
    from click.shell_completion import get_completion_class

    script = get_completion_class(shell)
    assert script
    context.console.result(script(barca, {}, "barca", COMPLETING).source())


for _command in (
    *(run.get, run.run, run.accept, engine.engine),
    *(status.list_nodes, status.plan, status.status, graph.graph),
    *(history.history, history.logs, history.stats),
    *(sql.sql, past.diff, past.tag, state.state),
    *(serve.serve, serve.queue),
    *(gc.gc, doctor.doctor, debug.debug, manual.docs, completion),
):
    barca.add_command(_command)


def main(argv: list[str], cwd: str, environ: dict[str, str], workers: Workers | None) -> int:
    """Run one command line, and return its exit code.

    With no `workers`, a command that has a step to run raises `NeedsEngine` before it prints anything.
    """
    timing.start()
    console = Console(argv, environ, sys.stdout, sys.stderr)
    error: BarcaError
    try:
        if environ.get(COMPLETING):
            from barca.cli.completion import complete

            return complete(barca, Context(cwd, environ, console, None), COMPLETING)
        with barca.make_context(
            "barca", with_bare_server(argv), obj=Context(cwd, environ, console, workers)
        ) as context:
            code: int | None = barca.invoke(context)
        if environ.get("BARCA_TRACE_TIMING"):
            timing.mark("report")
            console.say(f"[barca] timing: {timing.breakdown()}")
        console.flush()
        return code or 0
    except click.exceptions.Exit as done:
        return done.exit_code
    except getattr(click.exceptions, "NoArgsIsHelpError", ()) as bare:  # click 8.1 prints the help itself
        console.say(bare.format_message())
        console.flush()
        return UsageError.code
    except click.UsageError as mistake:
        error = UsageError(
            mistake.format_message(), f"See `{mistake.ctx.command_path if mistake.ctx else 'barca'} --help`."
        )
    except BarcaError as raised:
        error = raised
    except KeyboardInterrupt:
        error = Cancelled()
    except Exception:
        error = unexpected()
    finally:
        disconnect_remote()
    console.error(error)
    console.flush()
    return error.code
