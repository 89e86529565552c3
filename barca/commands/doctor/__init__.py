"""`barca doctor`: whether this machine can run this project. It runs no step and changes nothing."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from barca.commands.doctor import machine, project, server, storage
from barca.commands.doctor.examining import Check, Exam, examine
from barca.errors import UsageError
from barca.settings.config import Settings, find_root, load_settings, settings_from
from barca.settings.toml_file import TomlFile
from barca.store.backups.names import store_folder

_SECONDS = 30
_ENGINE_SECONDS = 10


def diagnose(
    cwd: str,
    environ: dict[str, str],
    env: str | None,
    files: Sequence[str],
    server_flag: str | None = None,
    local: bool = False,
) -> list[Check]:
    root = find_root(cwd)
    found = os.path.isfile(f"{root}/barca.toml")
    how = "the nearest folder with a barca.toml" if found else "the current folder: there is no barca.toml"
    checks = [
        Check(
            "project_root",
            True,
            f"{root} ({how})",
            {"path": root, "source": "barca.toml" if found else "cwd"},
        )
    ]
    try:
        settings, valid = load_settings(cwd, environ, env, server_flag, local), True
    except UsageError as error:
        settings, valid = _defaults(cwd, root, environ, env), False
        checks.append(Check.failed("configuration", error, {"found": found}))
        checks += map(_unchecked, ("environment", "state", "capacity"))
    else:
        checks.append(Check("configuration", True, "valid", {"found": found}))
        checks += [project.environment(settings), storage.state(settings), project.capacity(settings)]
    exams = [
        Exam(
            "plan",
            partial(project.sources, settings, files),
            _SECONDS,
            "Name fewer files, or add [discovery] exclude.",
        ),
        Exam("python", machine.python, _SECONDS, machine.REINSTALL),
        Exam("engine", machine.engine, _ENGINE_SECONDS, machine.RESTART),
        Exam("local_cache", partial(storage.local_cache, settings), _SECONDS, storage.CHECK_THE_DISK),
        Exam("ledger", partial(storage.ledger, settings), _SECONDS, storage.ledger_fix(settings)),
        Exam("metadata", partial(storage.metadata, settings), _SECONDS, storage.CHECK_THE_DISK),
        Exam("cache_size", partial(storage.cache_size, settings), _SECONDS, storage.CHECK_THE_DISK),
    ]
    if not valid:
        return [*checks, *examine(exams), _unchecked("store:artifacts")]
    stores = {"store:artifacts": settings.remote.artifacts if settings.remote else None}
    if url := store_folder(settings):
        stores["store:backups"] = url
    for name, url in stores.items():
        exams.append(Exam(name, partial(storage.store, name, url, settings), _SECONDS, "Check the network."))
    if settings.server:
        exams.append(Exam("server", partial(server.server, settings), _SECONDS, "Check the network."))
        exams.append(
            Exam("server_posts", partial(server.posts, settings), _SECONDS, storage.ledger_fix(settings))
        )
    return checks + examine(exams)


def _defaults(cwd: str, root: str, environ: dict[str, str], env: str | None) -> Settings:
    """What the checks of this machine go by when the configuration cannot be used."""
    plain = {name: value for name, value in environ.items() if not name.startswith("BARCA_")}
    env = env or environ.get("BARCA_ENV") or None
    for name in (env, None):
        with suppress(UsageError):  # the file may be sound, and only a variable wrong
            return load_settings(cwd, plain, name)
        with suppress(UsageError):
            return settings_from(TomlFile(), root, cwd, plain, name)
    raise AssertionError("the defaults are valid")


def _unchecked(name: str) -> Check:
    return Check(name, False, "not checked, because the configuration is invalid")
