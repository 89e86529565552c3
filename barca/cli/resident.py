"""The entry point of an engine, whose runners answer with this package's commands."""

from typing import TYPE_CHECKING

from barca.runtime.engine.daemon import run_engine

if TYPE_CHECKING:
    from barca.runtime.engine.runner import Command
    from barca.runtime.running import Workers


def serve(listening: int, private: bool, idle_seconds: int, eager: bool) -> None:
    run_engine(listening, private, idle_seconds, eager, _load_command)


def _load_command() -> "Command":
    """Everything that a command may import later is imported now, once for all runners."""
    import tomllib  # noqa: F401

    import dotenv  # noqa: F401

    import barca
    from barca.api import answering, asking
    from barca.cli.main import main
    from barca.planner.declaring import cron  # noqa: F401
    from barca.runtime import calls  # noqa: F401
    from barca.runtime.questions import scheduling  # noqa: F401
    from barca.runtime.storing import sinking, syncing  # noqa: F401
    from barca.runtime.team import sharing, status  # noqa: F401
    from barca.runtime.to_server import routing, runs  # noqa: F401
    from barca.store import export  # noqa: F401
    from barca.store.backups import taking  # noqa: F401
    from barca.store.remote import read_through  # noqa: F401

    for name in barca.__all__:  # each is looked up when first asked for
        getattr(barca, name)
    marked: dict[str, Command] = {calls.MARK: calls.answer_call, asking.MARK: answering.answer}

    def command(argv: list[str], cwd: str, environ: dict[str, str], workers: "Workers | None") -> int:
        return marked.get(argv[0] if argv else "", main)(argv, cwd, environ, workers)

    return command
