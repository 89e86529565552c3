"""The engine's entry point. It gives the engine the code that its runners execute commands with."""

import pkgutil
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

import barca
from barca.daemon.main import run_engine

if TYPE_CHECKING:
    from barca.daemon.runner import Handler
    from barca.runtime.run import Workers

_NOT_PRELOADED = (
    "barca.__main__",
    "barca.server",
    "barca.runtime.cluster",
    "barca.commands.sql",
    "barca.store.sql",
)
"""No local runner needs these, and they import FastAPI and DuckDB, which a worker must not start with."""
_LAZY_LIBRARIES = ("tomllib", "dotenv")


def serve(arguments: list[str]) -> None:
    """Run an engine, with the arguments that `daemon.control` started this process with."""
    listening, private, idle_seconds, eager = map(int, arguments)
    run_engine(listening, bool(private), idle_seconds, bool(eager), load_handler, preload)


def load_handler() -> "Handler":
    """Return the function that executes a command."""
    from barca.api import handler
    from barca.cli.main import main
    from barca.daemon import rpc, rpc_handler

    marked: dict[str, Handler] = {rpc.COMMAND: rpc_handler.handle_command, rpc.PYTHON_API: handler.handle}

    def handle(argv: list[str], cwd: str, environ: dict[str, str], workers: "Workers | None") -> int:
        return marked.get(argv[0] if argv else "", main)(argv, cwd, environ, workers)

    return handle


def preload() -> None:
    """Import all that a command may need, once for all runners and workers."""
    _import_submodules(barca)
    for name in _LAZY_LIBRARIES:
        import_module(name)
    for name in barca.__all__:  # each is looked up on first use
        getattr(barca, name)


def _import_submodules(package: ModuleType) -> None:
    for found in pkgutil.iter_modules(getattr(package, "__path__", ()), f"{package.__name__}."):
        if found.name not in _NOT_PRELOADED:
            _import_submodules(import_module(found.name))
