"""Evaluating the user's code in a subprocess, for the few things that cannot be read from source.

Those are generated nodes, partition keys, the labels of `batches_by`, and the printable or exported form of a
pickle. `@on_failure` functions are called here too. No step runs here, and the calling process never imports
the project.
"""

import fcntl
import os
import pickle
import select
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from importlib import import_module
from itertools import islice
from tempfile import TemporaryFile
from types import CoroutineType
from typing import Any

from barca import decorators, markers
from barca.periods import MAX_KEYS
from barca.planner.records import Artifact
from barca.planner.snapshot import Snapshot
from barca.store.redactor import Redactor
from barca.store.safe_pickle import NotPlain, loads_plain


class Unanswered(Exception):
    """The user's code raised. The message has the error and its traceback."""


def ask(
    snapshot: Snapshot,
    environ: dict[str, str],
    question: str,
    *arguments: Any,
    timeout: float | None = None,
    output: list[str] | None = None,
) -> Any:
    """Call one of `_QUESTIONS` in a subprocess that can import the project, and return its result.

    The lines that it prints are added to `output`.
    """
    redact, (theirs, ours) = Redactor(snapshot, environ), os.pipe()
    # A file, since a pipe would stay open for as long as any process that the user's code has started.
    with open(theirs), open(ours, "w"), TemporaryFile() as file:
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-c", f"from {__name__} import answer; answer({theirs})"],
                input=pickle.dumps((snapshot, question, arguments)),
                stdout=subprocess.PIPE,
                stderr=file,
                cwd=snapshot.root,
                env=environ,
                pass_fds=[theirs],
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            raise Unanswered(f"it ran past its limit of {timeout:g}s") from None
        finally:
            file.seek(0)
            printed = file.read().decode(errors="replace")
            if output is not None:
                output += redact(printed).splitlines()
    if done.returncode or not done.stdout:
        stderr = redact(printed).strip()[-2000:] if output is None else ""
        raise Unanswered(f"its process ended with status {done.returncode}\n{stderr}".strip())
    try:
        succeeded, reply = loads_plain(done.stdout)
    except NotPlain as error:
        raise Unanswered(f"it gave a {error}; convert that to a string, a number or a date") from None
    if not succeeded:
        raise Unanswered(redact(reply))
    return reply


def answer(pipe: int) -> None:
    """Read a request from stdin and write the reply to stdout. This is the subprocess's entry point.

    If the caller is killed, its end of `pipe` closes, and the SIGIO that follows ends this process.
    """
    from barca.runtime.worker.failures import failure_of
    from barca.tracking import importing, registry
    from barca.tracking.kernel import monitor

    snapshot, question, arguments = pickle.load(sys.stdin.buffer)
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # what the project prints must not mix with the reply
        if question == "declared":  # which watches the imports itself
            group = os.getpgrp()
            monitor.split()
            os.setpgid(0, group)  # so that Ctrl-C ends the import
        else:
            importing.install(snapshot, lambda path, data: None)
            registry.start(snapshot)
        fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
        poll = select.poll()
        poll.register(pipe)
        if poll.poll(0):  # it has closed already
            return
        try:
            replies.write(pickle.dumps((True, _QUESTIONS[question](*arguments))))
        except (Exception, SystemExit) as error:
            failure = failure_of(error)
            replies.write(pickle.dumps((False, "\n".join(filter(None, (failure.error, failure.traceback))))))


def _keys(module: str, text: str) -> Any:
    """Return a dimension's keys, and for `daily` and the like its name and its time zone."""
    spec = eval(text, vars(import_module(module)))
    period = (type(spec).__name__, spec.tz) if isinstance(spec, markers.Periods) else None
    return _listed(spec.keys if isinstance(spec, markers.partitions) else spec), period


def _listed(keys: Any) -> Any:
    """Return keys in a form that can be sent back. The caller rejects what is not a list of keys."""
    keys = keys.tolist() if hasattr(keys, "tolist") else keys
    if isinstance(keys, str | bytes | set | frozenset) or not isinstance(keys, Iterable):
        return keys
    return list(islice(keys, MAX_KEYS + 1))


def _batches(module: str, text: str, keys: list[Any]) -> Any:
    """Return the groups and `strict` of a `batches`, or the labels and `max_size` of a `batches_by`."""
    spec = eval(text, vars(import_module(module)))
    if isinstance(spec, markers.batches):
        return "groups", list(map(_listed, spec.groups)), spec.strict
    return "labels", [spec.label(key) for key in keys], spec.max_size


def _copies_of(artifact: Artifact) -> str:
    return os.path.abspath("/unpacked/".join(os.path.dirname(artifact.path).rsplit("/artifacts/", 1)))


def _printable(artifacts: list[Artifact]) -> Any:
    """Load pickles. Of the copies of a node's files, those that are an hour old are removed first."""
    for folder in filter(os.path.isdir, {_copies_of(each) for each in artifacts if each.format == "files"}):
        for copy in list(os.scandir(folder)):
            if copy.stat().st_mtime < time.time() - 3600:
                shutil.rmtree(copy.path, ignore_errors=True)
    return list(map(_printable_value, artifacts))


def _printable_value(artifact: Artifact) -> object:
    """Load a pickle. Each result's files are unpacked into a folder of their own."""
    from barca.store import artifacts, values
    from barca.store.values import folders

    if artifact.format == "pickle":
        return values.printable(values.load(artifacts.source(".", artifact), "pickle", None))
    into = f"{_copies_of(artifact)}/{artifact.digest[:16]}"
    shutil.rmtree(into, ignore_errors=True)
    folders.unpack(artifact.path, into)
    return values.printable(folders.value_of(artifact.path, into))


def _rendered(*arguments: Any) -> Any:
    from barca.store.sinks.rendering import render_all

    return render_all(*arguments)


def _declared(*arguments: Any) -> Any:
    from barca.runtime.declaring import declared

    return declared(*arguments)


def _hooks_of(module: str) -> list[tuple[Callable[..., object], float]]:
    marked = decorators.failure_hooks = []
    import_module(module)
    return [(hook, limit) for home, hook, limit in marked if home == module]


def _hooks(module: str) -> Any:
    """Return the name and the time limit of each of a module's `@on_failure` functions."""
    return [(str(getattr(hook, "__name__", "hook")), limit) for hook, limit in _hooks_of(module)]


def _call_hook(module: str, position: int, run: dict[str, Any]) -> None:
    sys.stdout = sys.stderr  # which holds no line back, should the hook hang
    if isinstance(returned := _hooks_of(module)[position][0](run), CoroutineType):
        import asyncio

        asyncio.run(returned)


_QUESTIONS: dict[str, Any] = {
    "hooks": _hooks,
    "call_hook": _call_hook,
    "declared": _declared,
    "keys": _keys,
    "batches": _batches,
    "printable": _printable,
    "rendered": _rendered,
}
