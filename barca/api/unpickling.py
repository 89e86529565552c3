"""The project's classes in the caller's process: in a pickled result, and in a step's exception.

A worker may know a file by another name than the caller does, as with a script, which is `__main__`
here. So a class is looked for by its file. A file that the caller has not imported is imported now,
and what that does to the directory, the environment, `sys.path` and signal handlers is undone.
"""

from __future__ import annotations

import builtins
import io
import marshal
import os
import pickle
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType

from barca.errors import BarcaError, UsageError
from barca.text.redaction import REDACTED
from barca.tracking.finder import Finder, Places

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MISSING = object()
_importing = threading.RLock()
_imported_here: dict[str, tuple[str, int]] = {}
"""By module name: its file, and that file's change time then."""
notebook_files: set[str] = set()
"""The files that this process's cells were saved to. Their classes are those of `__main__`."""


class RemoteTraceback(Exception):
    """The traceback from the step's worker, as text."""


class ClassResolver:
    """Unpickles values, finding the project's classes by the files that define them."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._modules: dict[str, str] = {}
        self._checked: set[int] = set()

    def loads(self, data: bytes) -> Any:
        return _Unpickler(data, self).load()

    def find_class(self, module: str, name: str) -> Any:
        return _Unpickler(b"", self).find_class(module, name)

    def value_of(self, data: bytes) -> Any:
        try:
            return self.loads(data)
        except BarcaError:
            raise
        except Exception as error:  # unpickling runs the user's code
            raise UsageError(
                f"cannot load a pickled result: {type(error).__name__}: {error}",
                "If its class has changed since this process imported it, start the process again.",
            ) from error

    def local_name(self, name: str) -> str:
        """Return this process's name for the module that a worker knows as `name`."""
        if name.partition(".")[0] == "ray":
            raise pickle.UnpicklingError(f"it needs {name}, and Ray is never imported in the caller")
        if name not in self._modules:
            path = self._places.get(name, (None, None))[0]
            self._modules[name] = self._find(name, path) if path else name
        return self._modules[name]

    def check(self, module: str, found: Any) -> None:
        """Refuse a class or a function of the project that the caller imported before an edit."""
        if module in self._places and callable(found) and id(found) not in self._checked:
            from barca.api.edits import refuse_if_edited

            places = self._places.items()
            fresh = {path for name, (path, _) in places if name in _imported_here}
            refuse_if_edited(found, {path for _, (path, _) in places if path} - notebook_files, fresh)
            self._checked.add(id(found))

    def _find(self, name: str, path: str) -> str:
        if path in notebook_files:
            return "__main__"
        with _importing:
            self._forget_outdated()
            for each in (name, "__main__", *sys.modules):
                if _is_from(sys.modules.get(each), path):
                    return each
            before = set(sys.modules)
            try:
                with _importable(self._places), _restoring_process_state():
                    module = import_module(name)
            finally:
                for each in self._places.keys() & (sys.modules.keys() - before):
                    file = self._places[each][0] or ""
                    _imported_here[each] = (file, _changed_at(file))
        if not _is_from(module, path):
            raise UsageError(
                f"a class of {path} is needed, and `{name}` is already another module here: {module!r}",
                "Rename one of the two files, or use a process for each project.",
            )
        return name

    def _forget_outdated(self) -> None:
        """Drop the modules imported here if any has changed. Those the caller imported are left alone."""
        if any(
            (self._places.get(name, (file,))[0] or "") != file or _changed_at(file) != changed
            for name, (file, changed) in _imported_here.items()
        ):
            for name in _imported_here:
                sys.modules.pop(name, None)
            _imported_here.clear()


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, classes: ClassResolver) -> None:
        super().__init__(io.BytesIO(data))
        self._classes = classes

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(self._classes.local_name(module), name)
        self._classes.check(module, found)
        return found


def load_pickles(report: dict[str, Any]) -> None:
    """Unpickle the `pickles` of each result in the report into its `values`."""
    classes = ClassResolver(report["modules"])
    for result in report["results"].values():
        result["values"].update({key: classes.value_of(data) for key, data in result["pickles"].items()})


def exception_of(failed: BarcaError, raised: dict[str, Any]) -> BaseException | None:
    """Rebuild the exception that the step raised. Returns None if it raised none, as in a crash."""
    name, _, text = failed.message.partition("' failed: ")[2].partition(": ")
    if raised:
        error = _rebuild_exception(ClassResolver(raised["modules"]), *marshal.loads(raised["packed"]))
    elif name.isidentifier():  # a timeout, or a server's run, of which there is only the text
        kind = getattr(builtins, name, None)
        error = _stand_in(
            name, text, [kind] if isinstance(kind, type) and issubclass(kind, Exception) else []
        )
    else:
        return None
    if REDACTED in failed.message + (failed.traceback or ""):
        error = _without_secrets(error, text)
    if failed.traceback:
        error.__cause__ = RemoteTraceback(f"in the worker\n{failed.traceback}")
    return error


def _without_secrets(error: BaseException, text: str) -> BaseException:
    """Return an exception that shows only the redacted message `text`, and none of its notes or members."""
    vars(error).pop("__notes__", None)
    if REDACTED not in text and not isinstance(error, BaseExceptionGroup):
        return error
    kinds = [each for each in type(error).__mro__ if issubclass(each, BaseException)]
    redacted = _stand_in(type(error).__name__, text, kinds)
    vars(redacted).update(vars(error))
    return redacted


def _rebuild_exception(
    classes: ClassResolver,
    name: str,
    text: str,
    whole: bytes,
    kinds: list[bytes],
    args: bytes,
    attributes: dict[str, bytes],
) -> BaseException:
    def loaded(data: bytes) -> Any:
        try:
            return classes.loads(data)
        except (Exception, SystemExit):  # the user's code runs, and the step's failure must not be lost
            return _MISSING

    kind, error, arguments = loaded(kinds[0]), loaded(whole), loaded(args)
    if kind is _MISSING:
        error = _stand_in(name, text, [each for each in map(loaded, kinds[1:]) if each is not _MISSING])
    elif type(error) is not kind or (arguments is not _MISSING and _differ(error.args, arguments)):
        # Pickle calls the class with `args`, which fails or garbles them where it takes other arguments.
        try:
            error = kind.__new__(kind)
            error.args = (text,) if arguments is _MISSING else arguments
        except Exception:
            error = _stand_in(name, text, [each for each in map(loaded, kinds) if each is not _MISSING])
    vars(error).update(
        {key: value for key, data in attributes.items() if (value := loaded(data)) is not _MISSING}
    )
    assert isinstance(error, BaseException)
    return error


def _differ(one: tuple[Any, ...], other: tuple[Any, ...]) -> bool:
    def texts(args: tuple[Any, ...]) -> list[str | None]:
        return [each if isinstance(each, str) else None for each in args]

    return texts(one) != texts(other)


def _stand_in(name: str, text: str, bases: list[type[BaseException]]) -> BaseException:
    """Make an exception with the step's own class name and message, from the first of `bases` that works."""
    for base in bases:
        with suppress(Exception):
            if base.__name__ == name and str(same := base(text)) == text:
                return same
        with suppress(Exception):
            kind: Any = type(name, (base,), {"__str__": lambda _: text, "__module__": "builtins"})
            error: BaseException = kind.__new__(kind)
            error.args = (text,)
            return error
    return _stand_in(name if name.isidentifier() else "Exception", text, [Exception])


def _is_from(module: ModuleType | None, path: str) -> bool:
    """Return whether the module is this file's. It reads no attribute, which would load a lazy module."""
    try:
        file = object.__getattribute__(module, "__dict__").get("__file__")
        return (
            bool(file) and os.path.basename(file) == os.path.basename(path) and os.path.samefile(file, path)
        )
    except (AttributeError, OSError, TypeError):
        return False


def _changed_at(path: str) -> int:
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return 0


class _FromSource(SourceFileLoader):
    """Ignores `.pyc` files, which pass for current after an edit of the same length in the same second."""

    def get_code(self, name: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


@contextmanager
def _importable(places: Places) -> Iterator[None]:
    thread = threading.get_ident()

    class ThisThreadsFinder(Finder):
        def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
            spec = super().find_spec(name) if threading.get_ident() == thread else None
            if spec and isinstance(spec.loader, SourceFileLoader):
                spec.loader = _FromSource(name, spec.loader.path)
            return spec

    # New lists, since another thread may be going through the old one.
    finder = ThisThreadsFinder(places)
    sys.meta_path = [finder, *sys.meta_path]
    try:
        yield
    finally:
        sys.meta_path = [each for each in sys.meta_path if each is not finder]


@contextmanager
def _restoring_process_state() -> Iterator[None]:
    cwd, path, environ = os.getcwd(), sys.path[:], dict(os.environ)
    settable = signal.valid_signals() if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.getsignal(number) for number in settable}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)
        if os.getcwd() != cwd:
            os.chdir(cwd)
        sys.path[:] = path
        for name in os.environ.keys() - environ.keys():
            del os.environ[name]
        os.environ.update(environ.items() - os.environ.items())
