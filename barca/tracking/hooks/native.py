"""Noticing that code is about to run whose files no hook reports: a child process, or a native library."""

import sys
from collections.abc import Callable

from barca.tracking.hooks import report
from barca.tracking.hooks.patching import Hook

_HOOKED = ("numpy", "pandas", "polars", "_polars_runtime", "pyarrow")
_OPEN_NO_FILES = frozenset(
    """aiohttp bottleneck charset_normalizer frozenlist google lz4 markupsafe msgpack msgspec multidict
    numexpr orjson propcache psutil pydantic_core ray regex rpds simplejson tomli ujson wrapt yaml yarl
    zstandard""".split()
)
_STANDARD_WITH_FILES = ("_dbm", "_gdbm", "_tkinter")


def _imported(module: str, path: str | None, *_: object) -> None:
    """Only an extension module is imported with a path."""
    package = module.partition(".")[0]
    is_harmless = (
        package in _OPEN_NO_FILES
        or package.rstrip("_0123456789").removesuffix("_compat") in _HOOKED
        or package.endswith("__mypyc")
        or (package in sys.stdlib_module_names and package not in _STANDARD_WITH_FILES)
    )
    if path and not is_harmless:
        report.unhooked(report.IN_A_PACKAGE if "-packages/" in path else report.ELSEWHERE)


def _library_loaded(name: object) -> None:
    if name:
        report.unhooked(report.IN_A_PACKAGE if "-packages/" in str(name) else report.ELSEWHERE)


def _function_looked_up(library: object, name: object) -> None:
    if not str(name).startswith(("Py", "_Py")):
        report.tell("unhooked")


def _spawned(*_: object, **__: object) -> None:
    report.activity.add(report.SPAWNED)
    report.tell("spawned")


EVENTS: dict[str, Callable[..., object]] = {
    "import": _imported,
    "ctypes.dlopen": _library_loaded,
    "ctypes.dlsym": _function_looked_up,
    "sqlite3.load_extension": lambda *_: report.unhooked(),
    **dict.fromkeys(("subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system"), _spawned),
}
# `multiprocessing` and joblib call this directly, and it raises no audit event.
HOOKS = [Hook("_posixsubprocess", "fork_exec", _spawned)]
