"""The process-wide settings that a step can change, and the hooks that report a change.

A hook runs before the change, so a setting's old value is read only when a step does change it.
"""

import os
import sys
import time
from collections.abc import Callable
from functools import cache
from typing import Any

from barca.tracking import hooks
from barca.tracking.hooks.patching import Hook
from barca.tracking.importing import is_users


class CannotRestore(Exception):
    """Raised when a change can be undone only by importing the project again."""


class Setting:
    """A piece of process state whose value compares with `==`. A dict's entries are independent."""

    is_global = True  # or it belongs to an object that the project's modules hold

    def read(self) -> Any:
        raise NotImplementedError

    def write(self, value: Any) -> None:
        raise NotImplementedError

    def advances(self, value: Any) -> bool:
        """Return whether the setting changes from this value with no hook running, as a seeded generator
        does.
        """
        return False

    def is_live(self) -> bool:
        """Return False once the object that has this setting is gone."""
        return True


class Listener:
    """Is told before a setting changes. This base class ignores everything."""

    is_importing = False  # whether one of the project's modules is being imported

    def changing(self, setting: Setting) -> None:
        """The calling code is about to change the setting."""


listener = Listener()


def changing(setting: Setting) -> None:
    listener.changing(setting)


class Option(Setting):
    """A setting with a getter and a setter, each of which is given the module that has it."""

    def __init__(self, module: str, read: Callable[[Any], Any], write: Callable[[Any, Any], object]) -> None:
        self._module, self._read, self._write = module, read, write

    def read(self) -> Any:
        return self._read(sys.modules[self._module])

    def write(self, value: Any) -> None:
        self._write(sys.modules[self._module], value)

    def hook(self, names: str) -> Hook:
        """Return a hook that reports a change whenever one of these functions of the module is called."""
        return Hook(self._module, names, lambda *_, **__: changing(self))


@cache
def variable(name: str) -> Setting:
    def write(_: Any, value: str | None) -> None:
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
        if name == "TZ":
            time.tzset()
        elif name.startswith("POLARS_") and "polars" in sys.modules:
            # polars 1 has no such function, and reads the variables each time.
            getattr(sys.modules["polars"].Config, "reload_env_vars", tuple)()

    return Option("os", lambda _: os.environ.get(name), write)


class SearchPath(list[str]):
    """A replacement for `sys.path` that reports changes to itself, as a plain list cannot."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _announcing(method: Callable[..., Any]) -> Callable[..., Any]:
    def announce(*arguments: Any) -> Any:
        if not hooks.report.thread.pauses:
            with hooks.paused():
                changing(SEARCH_PATH)
        return method(*arguments)

    return announce


for _name in "append extend insert remove pop clear __setitem__ __delitem__ __iadd__".split():
    setattr(SearchPath, _name, _announcing(getattr(list, _name)))

SEARCH_PATH = Option("sys", lambda _: list(sys.path), lambda _, v: list.__setitem__(sys.path, slice(None), v))
DIRECTORY = Option("os", lambda _: os.getcwd(), lambda _, path: os.chdir(path))


def _umask(_: Any) -> int:
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def _decimal_context(decimal: Any) -> dict[str, Any]:
    context = decimal.getcontext()
    fields = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
    return {name: getattr(context, name) for name in fields} | {"traps": dict(context.traps)}


def _set_decimal_context(decimal: Any, fields: dict[str, Any]) -> None:
    context = decimal.getcontext()
    context.clear_flags()
    for name, value in fields.items():
        setattr(context, name, value)


def _set_filters(warnings: Any, filters: list[Any]) -> None:
    warnings.resetwarnings()  # which also forgets what has been shown
    warnings.filters[:] = filters


_WARNINGS = Option("warnings", lambda warnings: list(warnings.filters), _set_filters)


def _filter_warnings(action: str, *_: object, **__: object) -> None:
    """Report only filters that raise: no other can change a result, and libraries add many."""
    if action == "error" and is_users(sys._getframe(2).f_code.co_filename):
        changing(_WARNINGS)


@cache
def _handlers(logger: Any) -> Setting:
    return Option("logging", lambda _: logger.handlers[:], lambda _, v: setattr(logger, "handlers", v[:]))


def _add_handler(logger: object, *_: object, **__: object) -> None:
    """Report a new logging handler, or a module imported twice would log each line twice."""
    if listener.is_importing:
        changing(_handlers(logger))


def _pandas_options(config: Any) -> dict[str, Any]:
    return {name: root[key] for name in config._registered_options for root, key in [config._get_root(name)]}


def _set_pandas_options(config: Any, options: dict[str, Any]) -> None:
    import warnings

    with warnings.catch_warnings(action="ignore"):  # the step has been told of a deprecated option
        for name, now in _pandas_options(config).items():
            if options.get(name, now) is not now:
                config.set_option(name, options[name])


def _polars_options(config: Any) -> dict[str, Any]:
    """Return the options of polars that it does not keep in environment variables."""
    return {setter: read() for setter, read in config._POLARS_CFG_DIRECT_VARS.items()}


def _set_polars_options(config: Any, options: dict[str, Any]) -> None:
    for setter, value in options.items():
        getattr(config.Config, setter)(value)


def _set_figures(helpers: Any, managers: list[Any]) -> None:
    helpers.Gcf.figs.clear()
    helpers.Gcf.figs.update((manager.num, manager) for manager in managers)


def _rc_params(matplotlib: Any) -> dict[str, Any]:
    """Return matplotlib's settings without the backend, which stays loaded once a figure has chosen it."""
    return {name: value for name, value in dict.items(matplotlib.rcParams) if name != "backend"}


_RC_PARAMS = Option("matplotlib", _rc_params, lambda m, values: dict.update(m.rcParams, values))


def _set_rc_param(parameters: object, *_: object) -> None:
    if parameters is vars(sys.modules["matplotlib"]).get("rcParams"):
        changing(_RC_PARAMS)


def _pair(module: str, getter: str, setter: str, also: str = "") -> Hook:
    """Hook a setting that is read with `getter()` and written with `setter(value)`."""
    option = Option(module, lambda m: getattr(m, getter)(), lambda m, value: getattr(m, setter)(value))
    return option.hook(f"{setter} {also}")


def _keywords(module: str, getter: str, setter: str) -> Hook:
    """Hook options that are read with `getter()` and written with `setter(**options)`."""
    option = Option(module, lambda m: getattr(m, getter)(), lambda m, value: getattr(m, setter)(**value))
    return option.hook(setter)


HOOKS = [
    Hook("os", "putenv unsetenv", lambda name, *_: changing(variable(os.fsdecode(name)))),
    DIRECTORY.hook("chdir fchdir"),
    Option("os", _umask, lambda _, mask: os.umask(mask)).hook("umask"),
    Option("decimal", _decimal_context, _set_decimal_context).hook("getcontext setcontext"),
    Option("locale", lambda m: m.setlocale(m.LC_ALL), lambda m, v: m.setlocale(m.LC_ALL, v)).hook(
        "setlocale"
    ),
    _pair("sys", "getrecursionlimit", "setrecursionlimit"),
    _pair("csv", "field_size_limit", "field_size_limit"),
    _pair("socket", "getdefaulttimeout", "setdefaulttimeout"),
    Option("calendar", lambda m: m.firstweekday(), lambda m, v: m.setfirstweekday(v)).hook("setfirstweekday"),
    Hook("warnings", "simplefilter filterwarnings", _filter_warnings),
    Hook("logging", "Logger.addHandler", _add_handler),
    _keywords("numpy", "get_printoptions", "set_printoptions"),
    _keywords("numpy", "geterr", "seterr"),
    Option("pandas._config.config", _pandas_options, _set_pandas_options).hook(
        "set_option _set_option? _set_option_impl?"
    ),
    Option("polars.config", _polars_options, _set_polars_options).hook(
        "Config.set_fmt_float Config.set_float_precision Config.set_thousands_separator "
        "Config.set_decimal_separator Config.set_trim_decimal_zeros"
    ),
    Hook("matplotlib", "RcParams._set RcParams._update_raw?", _set_rc_param),
    Option("matplotlib._pylab_helpers", lambda m: list(m.Gcf.figs.values()), _set_figures).hook(
        "Gcf._set_new_active_manager Gcf.set_active Gcf.destroy Gcf.destroy_fig Gcf.destroy_all"
    ),
    _keywords("sklearn._config", "get_config", "set_config"),
    _pair("torch", "get_default_dtype", "set_default_dtype"),
]
