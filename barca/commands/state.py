"""`barca state`: list, take and restore backups, or start over. Only taking one needs a readable ledger."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import field, structs

from barca.commands.base import Command, CommandContext
from barca.commands.report import JsonObject
from barca.errors import UsageError
from barca.runtime.events import Observer
from barca.runtime.project import check_environment
from barca.settings.config import DEFAULT_ENV, Settings
from barca.store.backups import names
from barca.store.backups.create import take_backup
from barca.store.backups.restore import BackupCopy, Backups, Replacement, Unusable, fetch_backup, find_backups
from barca.store.ledger.database import translate_errors
from barca.store.ledger.export import files


class BackupEntry(JsonObject):
    index: int
    name: str
    where: str
    size_bytes: int
    run_id: str | None
    rows: int | None
    digest: str | None
    barca_version: str | None
    db_format: int | None
    host: str | None
    project: str | None
    agree: bool | None  # whether the local and the remote copy match, if there are both
    mine: bool | None  # whether this project took it on this machine, if that is known


class BackupsReport(JsonObject):
    backups: list[BackupEntry]
    local_dir: str
    store: str | None
    store_error: str | None = None


class ListBackups(Command[BackupsReport], frozen=True, kw_only=True):
    def execute(self, context: CommandContext) -> BackupsReport:
        with _without_ledger(context) as settings:
            backups, failure = find_backups(settings)
        if failure:
            context.observer.note(f"warning: only the local backups are listed: {failure.message}")
        return BackupsReport(
            backups=[_entry(settings, index, name, backups[name]) for index, name in enumerate(backups, 1)],
            local_dir=_shown(settings, names.local_folder(settings)),
            store=names.store_folder(settings),
            store_error=failure.message if failure else None,
        )


class BackupReport(JsonObject):
    name: str


class TakeBackup(Command[BackupReport], frozen=True, kw_only=True):
    def execute(self, context: CommandContext) -> BackupReport:
        with context.ledger() as ledger:
            return BackupReport(f"{take_backup(context.settings, ledger, context.observer.note)}.db")


class RestoreReport(JsonObject):
    restored: str
    place: str = field(name="from")
    source: str
    pre_restore: str | None
    rows: int | None
    run_id: str | None
    host: str | None
    project: str | None


class Restore(Command[RestoreReport], frozen=True, kw_only=True):
    """Replace the ledger with the first usable copy of a backup."""

    choice: str | None = None  # a backup's number or name, or a file

    def execute(self, context: CommandContext) -> RestoreReport:
        observer, problems = context.observer, []
        with _without_ledger(context) as settings:
            name, copies, instead = _choose(settings, self.choice, observer)
            with Replacement(settings) as replacement:
                for place, copy in copies.items():
                    source = _shown(settings, copy.source)
                    try:
                        fetch_backup(place, copy, replacement.copy, settings)
                        replacement.build()
                        break
                    except Unusable as why:
                        problems.append(f"{source} {why}")
                else:
                    upgrade = "Upgrade Barca. " if "from a newer Barca" in problems[-1] else ""
                    raise UsageError("; ".join(problems), f"Nothing was changed. {upgrade}{instead}")
                moved = _swap(settings, replacement, ".pre-restore", observer)[0]
        for problem in problems:
            observer.note(f"warning: {problem}")
        replaced = f"; the history that it replaced is in {moved[0]}" if moved else ""
        observer.note(f"restored {source}{replaced}")
        return RestoreReport(
            restored=name,
            place=place,
            source=source,
            pre_restore=moved[0] if moved else None,
            rows=copy.sidecar.rows,
            run_id=copy.sidecar.run_id,
            host=copy.sidecar.host,
            project=copy.sidecar.project,
        )


class ResetReport(JsonObject):
    database: str
    moved_to: str | None
    moved: list[str]
    undo: str | None


class Reset(Command[ResetReport], frozen=True, kw_only=True):
    """Replace the ledger with an empty one, and move the old one aside."""

    def execute(self, context: CommandContext) -> ResetReport:
        observer = context.observer
        with _without_ledger(context) as settings, Replacement(settings) as replacement:
            replacement.build(empty=True)
            moved, kept = _swap(settings, replacement, f".reset-{files.stamp()}", observer)
        undo = _restore_command(settings, moved[0]) if moved else None
        observer.note(f"history and cache records start over{f'. To undo it: {undo}' if undo else ''}")
        if os.path.isdir(artifacts := f"{settings.state_path}/artifacts"):
            folder = _shown(settings, artifacts)
            observer.note(f"the files in {folder} stay until the size limit or `barca gc` evicts them")
        database = _shown(settings, f"{settings.state_path}/metadata.db")
        return ResetReport(database, moved[0] if moved else None, moved + kept, undo)


@contextmanager
def _without_ledger(context: CommandContext) -> Iterator[Settings]:
    """Check the environment and translate errors as `context.ledger()` does, but leave the ledger closed."""
    check_environment(context.settings, context.observer)
    with translate_errors(f"{context.settings.state_path}/ledger"):
        yield context.settings


def _entry(settings: Settings, index: int, name: str, copies: dict[str, BackupCopy]) -> BackupEntry:
    first, *others = copies.values()
    return BackupEntry(
        index=index,
        name=f"{name}.db",
        where="both" if others else next(iter(copies)),
        size_bytes=first.size,
        **structs.asdict(first.sidecar),
        agree=(first.size, first.sidecar) == (others[0].size, others[0].sidecar) if others else None,
        mine=_is_mine(settings, first) if first.sidecar.host else None,
    )


def _swap(
    settings: Settings, new: Replacement, suffix: str, observer: Observer
) -> tuple[list[str], list[str]]:
    """Put the new ledger in place. Returns the old exports, and any old ledger that could not be exported."""
    moved, unreadable = new.swap(suffix, observer.note)
    kept = [_shown(settings, unreadable)] if unreadable else []
    for folder in kept:
        observer.note(f"the old ledger could not be exported, so it is kept in {folder}")
    return [_shown(settings, path) for path in moved], kept


def _choose(
    settings: Settings, choice: str | None, observer: Observer
) -> tuple[str, dict[str, BackupCopy], str]:
    """Return the chosen backup's name, its copies, and what to suggest if none of them is usable."""
    see_list = "See `barca state backups`."
    if choice and not choice.isdecimal() and os.path.isfile(path := os.path.join(settings.cwd, choice)):
        return os.path.basename(path), {"file": BackupCopy(path, 0, names.Sidecar())}, see_list
    backups, failure = find_backups(settings)
    # The newest backup, and what a number stands for, are known only from a whole listing.
    if failure and (choice or "").removesuffix(".db") not in backups:
        raise failure
    order = list(backups)
    if choice is not None:
        by_index = {str(index): name for index, name in enumerate(order, start=1)}
        name = by_index.get(choice, choice.removesuffix(".db"))
        if name not in backups:
            raise UsageError(f"--from {choice} is neither a backup's number or name, nor a file", see_list)
    elif backups:
        name = _default(settings, backups, observer)
    else:
        raise UsageError(
            f"there is no backup of env {settings.env}"
            + (f" in {store}" if (store := names.store_folder(settings)) else ", and no remote store is set"),
            "Set [remote] uri or BARCA_REMOTE_URI to the store that has them, or give a file with --from.",
        )
    following = order.index(name) + 2
    older = f"The next newest is `{_restore_command(settings, str(following))}`."
    return f"{name}.db", backups[name], older if following <= len(order) else "There is no older backup."


def _default(settings: Settings, backups: Backups, observer: Observer) -> str:
    """Return the newest backup that this project took here, or on a new machine the newest of all."""
    mine = (name for name, copies in backups.items() if any(_is_mine(settings, c) for c in copies.values()))
    newest = next(iter(backups))
    if (name := next(mine, newest)) != newest:
        observer.note(
            f"this is the newest backup taken here. For the newest of all: {_restore_command(settings, '1')}"
        )
    return name


def _is_mine(settings: Settings, copy: BackupCopy) -> bool:
    return (copy.sidecar.host, copy.sidecar.project) == (os.uname().nodename, settings.root)


def _restore_command(settings: Settings, source: str) -> str:
    env = ("--env", settings.env) if settings.env != DEFAULT_ENV or settings.env_is_named else ()
    return shlex.join(["barca", "state", "restore", "--from", source, *env])


def _shown(settings: Settings, source: str) -> str:
    """Return a path in the project relative to the caller's directory, and any other as it is."""
    return os.path.relpath(source, settings.cwd) if source.startswith(f"{settings.root}/") else source
