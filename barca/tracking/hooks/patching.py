"""Put a spy in front of a library's function, now or as soon as its module is imported.

A spy gets the call's arguments, with reporting paused, and then the real function runs untouched. If a hook
cannot be installed or a spy raises, the kernel watch takes over. No library is ever imported from here.
"""

import builtins
import functools
import gc
import os
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from barca.tracking.hooks import report

Spy = Callable[..., object]

FRAME_NAME = "<barca hook>"
_IMMUTABLE_TYPE = 1 << 8


class Hook(NamedTuple):
    module: str
    names: str
    """Separated by spaces, each `function`, `Class` or `Class.method`, which the library must have.

    One that ends in `?` may be missing. One that ends in `*` stands for every name that starts so
    and that no earlier hook has.
    """
    spy: Spy | None
    """None for functions that need no spy, to keep them from a later `*`."""
    reads_variables: bool = False
    """Whether the functions look up names among their caller's variables."""


def argument(action: Callable[[Any], object], position: int, *keywords: str) -> Spy:
    """A spy that hands one argument to `action`, whether it came by position or under one of `keywords`."""

    def spy(*args: object, **kwargs: object) -> None:
        if len(args) > position:
            action(args[position])
        for keyword in keywords:
            if keyword in kwargs:
                action(kwargs[keyword])

    return spy


def watch(hooks: Iterable[Hook]) -> None:
    by_module: dict[str, list[Hook]] = {}
    for hook in hooks:
        by_module.setdefault(hook.module, []).append(hook)
    sys.meta_path.insert(0, _Finder(by_module))
    for name, own in by_module.items():
        if module := sys.modules.get(name):
            _patch(module, own)


def _wrap(real: Any, spy: Spy, module: ModuleType, reads_variables: bool = False) -> Any:
    thread, pause, unhooked = report.thread, report.paused(), report.unhooked

    # polars and pandas place a warning by skipping the frames in their own directory. So the wrapper's
    # frame passes for one of theirs, which is also why it can use no global of this module.
    filename = os.path.join(os.path.dirname(getattr(module, "__file__", None) or ""), FRAME_NAME)
    relay = compile("__barca_call__()", filename, "eval") if reads_variables else None
    frame_at, partial = sys._getframe, functools.partial

    def hooked(*args: object, **kwargs: object) -> object:
        if not thread.pauses:
            with pause:
                try:
                    spy(*args, **kwargs)
                except Exception:  # the real function may still accept these arguments
                    unhooked()
        try:
            if relay is None or (caller := frame_at().f_back) is None:
                return real(*args, **kwargs)
            # DuckDB resolves `select * from df` in the frame that calls it, so that has the caller's names.
            names = {**caller.f_locals, "__barca_call__": partial(real, *args, **kwargs)}
            return eval(relay, caller.f_globals, names)
        except BaseException as error:
            # A bare `raise` does not put these frames back into the traceback.
            while error.__traceback__ and error.__traceback__.tb_frame.f_code.co_filename == filename:
                error.__traceback__ = error.__traceback__.tb_next
            raise

    code = hooked.__code__.replace(co_filename=filename, co_name=FRAME_NAME)
    scope = {"__name__": module.__name__, "__builtins__": builtins}
    return FunctionType(code, scope, closure=hooked.__closure__)


class _Builtin(staticmethod):  # type: ignore[type-arg]
    """Like a built-in function, this pickles by name and does not bind when stored in a class."""

    __qualname__: str

    def __reduce__(self) -> str:
        return self.__qualname__


def _stand_in(real: type, spy: Spy, module: ModuleType) -> type:
    """A class that answers for a native one, whose constructor cannot be replaced."""

    def construct(cls: type, /, *args: object, **kwargs: object) -> object:
        return type.__call__(real if cls is stand_in else cls, *args, **kwargs)

    class StandIn(type):
        __call__ = _wrap(construct, lambda cls, /, *args, **kwargs: spy(*args, **kwargs), module)

        def __instancecheck__(cls, instance: object) -> bool:
            return type.__instancecheck__(real if cls is stand_in else cls, instance)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return type.__subclasscheck__(real if cls is stand_in else cls, subclass)

    namespace = {"__module__": module.__name__, "__doc__": real.__doc__, "__slots__": ()}
    stand_in: type = StandIn(real.__name__, (real,), namespace)
    return stand_in


def _patch(module: ModuleType, hooks: list[Hook]) -> None:
    siblings = functools.cache(lambda: _modules_in_package(module))
    done: set[tuple[str, str]] = set()
    for hook in hooks:
        for dotted in hook.names.split():
            owner, _, wanted = dotted.rpartition(".")
            try:
                holder: Any = vars(module)[owner] if owner else module
                for name in _expand(wanted, vars(holder)):
                    if hook.spy and not (wanted.endswith("*") and (owner, name) in done):
                        if owner:
                            _patch_method(module, holder, name, hook.spy, hook.reads_variables)
                        else:
                            _patch_global(module, name, hook.spy, hook.reads_variables, siblings())
                    done.add((owner, name))
            except Exception:  # as when this version of the library has another name for it
                report.unhooked(report.IN_A_PACKAGE)


def _expand(wanted: str, names: Collection[str]) -> list[str]:
    if wanted.endswith("*"):
        return [name for name in names if name.startswith(wanted[:-1])]
    if wanted.endswith("?"):
        return [wanted[:-1]] if wanted[:-1] in names else []
    return [wanted]


def _modules_in_package(module: ModuleType) -> list[ModuleType]:
    """The loaded modules of its package. A fork pays for this search with a copy of each module's page."""
    package = module.__name__.partition(".")[0]
    if package == module.__name__ and "__path__" not in vars(module):
        return [module]
    return [m for name, m in sys.modules.copy().items() if m and name.partition(".")[0] == package]


def _patch_global(
    module: ModuleType, name: str, spy: Spy, reads_variables: bool, siblings: list[ModuleType]
) -> None:
    real = vars(module)[name]
    if isinstance(real, type):
        # Only the public name: extension modules check the layout of the class where it is defined.
        setattr(module, name, _stand_in(real, spy, module))
        return
    wrapper: Any = functools.wraps(real)(_wrap(real, spy, module, reads_variables))
    if not hasattr(type(real), "__get__"):
        wrapper.__module__, wrapper.__qualname__ = module.__name__, name
        wrapper = _Builtin(wrapper)
    # Pickle looks a function up where it was defined, and must find this same object there.
    for member in siblings:
        if vars(member).get(name) is real:
            setattr(member, name, wrapper)
    if module is os:
        for supported in (
            os.supports_dir_fd,
            os.supports_fd,
            os.supports_follow_symlinks,
            os.supports_effective_ids,
        ):
            if real in supported:
                supported.add(wrapper)


def _patch_method(module: ModuleType, cls: type, name: str, spy: Spy, reads_variables: bool) -> None:
    found = vars(cls)[name]
    decorated = isinstance(found, (classmethod, staticmethod))
    real = found.__func__ if decorated else found
    wrapper = functools.wraps(real)(_wrap(real, spy, module, reads_variables))
    method = type(found)(wrapper) if decorated else wrapper
    if not cls.__flags__ & _IMMUTABLE_TYPE:
        setattr(cls, name, method)
        return
    # A native class refuses `setattr`, and a subclass would miss the instances that native code makes.
    # So do what `setattr` does for an ordinary method: store it, then invalidate the method caches.
    import ctypes

    gc.get_referents(vars(cls))[0][name] = method
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))(cls)


class _Finder:
    """Lets the other finders find a watched module, and has it patched once it has run."""

    def __init__(self, hooks: dict[str, list[Hook]]) -> None:
        self._hooks = hooks

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._hooks:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                if spec.loader is not None:
                    spec.loader = _Loader(spec, self._hooks[name])  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, spec: ModuleSpec, hooks: list[Hook]) -> None:
        self._spec = spec
        self._real: Any = spec.loader
        self._hooks = hooks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._real
        self._real.exec_module(module)
        with report.paused():
            _patch(module, self._hooks)
