"""A command with no engine up. It runs here, unless a step has to run: then it goes to a new engine."""

import os
import signal
import sys

from barca.cli.console import Console
from barca.errors import BarcaError, Cancelled, InfraError


def run(argv: list[str]) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from barca.cli.main import main
        from barca.runtime.running import NeedsEngine

        try:
            return main(argv, os.getcwd(), dict(os.environ), None)
        except NeedsEngine:
            from barca.runtime.engine.control import run_on_engine

            return run_on_engine(argv, "barca.cli.resident")
    except KeyboardInterrupt:
        return _report(argv, Cancelled())
    except FileNotFoundError:
        return _report(argv, InfraError("the current directory no longer exists", "Change to one that does."))
    except BarcaError as error:
        return _report(argv, error)


def report_lost_runner(argv: list[str], interrupted: bool) -> int:
    lost = InfraError(
        "the engine ended before the command did: it or Ray was killed, ran out of memory, or crashed",
        "Run the command again: finished steps are cached. If it ends here every time, "
        "the ledger may be damaged: move .barca/ledger away.",
    )
    return _report(argv, Cancelled() if interrupted else lost)


def _report(argv: list[str], error: BarcaError) -> int:
    console = Console(argv, os.environ, sys.stdout, sys.stderr)
    console.error(error)
    console.flush()
    return error.code
