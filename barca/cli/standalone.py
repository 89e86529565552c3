"""A command with no engine up. It runs here, unless a step has to run: then it goes to a new engine."""

import os
import signal
import sys

from barca import client
from barca.cli.console import Console
from barca.errors import BarcaError, Cancelled, InfraError


def run(argv: list[str], code: int | None) -> int:
    """`code` is what came of sending the command to an engine."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    error: BarcaError = Cancelled()
    try:
        code = _run_here_or_start_engine(argv) if code is None else code
        if code >= 0:
            return code
        if code == client.LOST:
            error = InfraError(
                "the engine ended before the command did: it or Ray was killed, crashed or ran out of memory",
                "Run the command again: finished steps are cached. If it ends here every time, "
                "the ledger may be damaged: `barca state restore --from .barca/metadata.db` rebuilds it.",
            )
    except KeyboardInterrupt:
        pass
    except BarcaError as raised:
        error = raised
    console = Console(argv, os.environ, sys.stdout, sys.stderr)
    console.error(error)
    console.flush()
    return error.code


def _run_here_or_start_engine(argv: list[str]) -> int:
    from barca.cli.main import main
    from barca.runtime.running import NeedsEngine

    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        raise InfraError("the current directory no longer exists", "Change to one that does.") from None
    try:
        return main(argv, cwd, dict(os.environ), None)
    except NeedsEngine:
        from barca.runtime.engine.control import run_on_engine

        return run_on_engine(argv, "barca.cli.resident")
