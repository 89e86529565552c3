"""The entry point of an engine, whose runners answer with this package's commands."""

from typing import TYPE_CHECKING

from barca.daemon.main import run_engine

if TYPE_CHECKING:
    from barca.daemon.runner import Command
    from barca.runtime.run import Workers


def serve(listening: int, private: bool, idle_seconds: int, eager: bool) -> None:
    run_engine(listening, private, idle_seconds, eager, _load_command)


def _load_command() -> "Command":
    """Everything that a command may import later is imported now, once for all runners."""
    import tomllib  # noqa: F401

    import dotenv  # noqa: F401

    import barca
    from barca.api import handler
    from barca.cli.main import main
    from barca.commands import remote, schedules  # noqa: F401
    from barca.daemon import rpc, rpc_handler
    from barca.planner.declarations import cron  # noqa: F401
    from barca.runtime import (
        sinks,
        uploads,  # noqa: F401
    )
    from barca.store.backups import taking  # noqa: F401
    from barca.store.ledger import export  # noqa: F401
    from barca.store.remote import read_through  # noqa: F401

    for name in barca.__all__:  # each is looked up when first asked for
        getattr(barca, name)
    marked: dict[str, Command] = {rpc.COMMAND: rpc_handler.handle_command, rpc.PYTHON_API: handler.handle}

    def command(argv: list[str], cwd: str, environ: dict[str, str], workers: "Workers | None") -> int:
        return marked.get(argv[0] if argv else "", main)(argv, cwd, environ, workers)

    return command
