"""`barca state`: listing backups, restoring one, and starting over. None of it needs a sound ledger."""

import os
import shlex

from msgspec import structs

from barca.commands.reports.wording import Document
from barca.errors import UsageError
from barca.runtime.events import Observer
from barca.settings.config import DEFAULT_ENV, Settings
from barca.store.backups import names
from barca.store.backups.finding import BackupCopy, Backups, bring, find_backups
from barca.store.ledger.export import files
from barca.store.ledger.export.loading import Unusable
from barca.store.ledger.replacement import Replacement


def backups_report(settings: Settings, observer: Observer) -> Document:
    backups, failure = find_backups(settings)
    entries = []
    for index, (name, copies) in enumerate(backups.items(), start=1):
        first, *others = copies.values()
        entries.append(
            {
                "index": index,
                "name": f"{name}.db",
                "where": "both" if others else next(iter(copies)),
                "size_bytes": first.size,
                **structs.asdict(first.sidecar),
                "agree": (first.size, first.sidecar) == (others[0].size, others[0].sidecar)
                if others
                else None,
                "mine": _is_mine(settings, first) if first.sidecar.host else None,
            }
        )
    report = {
        "backups": entries,
        "local_dir": _shown(settings, names.local_folder(settings)),
        "store": names.store_folder(settings),
    }
    if failure:
        observer.note(f"warning: only the local backups are listed: {failure.message}")
        return report | {"store_error": failure.message}
    return report


def restore(settings: Settings, choice: str | None, observer: Observer) -> Document:
    name, copies, instead = _choose(settings, choice, observer)
    problems = []
    with Replacement(settings) as replacement:
        for place, copy in copies.items():
            source = _shown(settings, copy.source)
            try:
                bring(place, copy, replacement.copy, settings)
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
    sidecar = copy.sidecar
    return {
        "restored": name,
        "from": place,
        "source": source,
        "pre_restore": moved[0] if moved else None,
        **{key: getattr(sidecar, key) for key in ("rows", "run_id", "host", "project")},
    }


def reset(settings: Settings, observer: Observer) -> Document:
    with Replacement(settings) as replacement:
        replacement.build(empty=True)
        moved, kept = _swap(settings, replacement, f".reset-{files.stamp()}", observer)
    undo = _restore_command(settings, moved[0]) if moved else None
    observer.note(f"history and cache records start over{f'. To undo it: {undo}' if undo else ''}")
    if os.path.isdir(artifacts := f"{settings.state_path}/artifacts"):
        observer.note(
            f"the files in {_shown(settings, artifacts)} stay until the size limit or `barca gc` evicts them"
        )
    return {
        "database": _shown(settings, f"{settings.state_path}/metadata.db"),
        "moved_to": moved[0] if moved else None,
        "moved": moved + kept,
        "undo": undo,
    }


def _swap(
    settings: Settings, new: Replacement, suffix: str, observer: Observer
) -> tuple[list[str], list[str]]:
    moved, unreadable = new.swap(suffix, observer.note)
    kept = [_shown(settings, unreadable)] if unreadable else []
    for folder in kept:
        observer.note(f"the old ledger could not be exported, so it is kept in {folder}")
    return [_shown(settings, path) for path in moved], kept


def _choose(
    settings: Settings, choice: str | None, observer: Observer
) -> tuple[str, dict[str, BackupCopy], str]:
    """The backup's name, its copies, and what to try if none of them will do."""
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
    """This project's newest, or on a new machine the newest of all."""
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
    """A path in the project, as the caller would type it."""
    return os.path.relpath(source, settings.cwd) if source.startswith(f"{settings.root}/") else source
