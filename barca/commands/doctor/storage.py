"""Checks of `.barca/` and of the remote store."""

import os
from collections import deque
from contextlib import suppress

from msgspec import structs

from barca.commands.doctor.examining import Check
from barca.errors import BarcaError, InfraError
from barca.runtime.project import bare_ledger
from barca.settings.config import Settings
from barca.settings.sizes import human
from barca.store import remote
from barca.store.backups.names import store_folder
from barca.store.eviction.survey import DiskScan
from barca.store.ledger.database import damaged, refuse_network_filesystem
from barca.store.ledger.export import refuse_newer
from barca.store.ledger.ledger import EXPORTED, decode_record, decode_run
from barca.store.remote.catalog import unmounted

CHECK_THE_DISK = "Check that the disk under .barca/ is mounted and readable."
_ENOUGH_ROOM = 50_000_000
_STORE_SECONDS = 10


def local_cache(settings: Settings) -> Check:
    home = settings.state_folder
    data = {"artifacts": f"{home}/artifacts", "metadata": f"{home}/metadata.db"}
    try:
        for name in ("", "/artifacts", "/ledger"):
            folder = _nearest(f"{settings.root}/{home}{name}")
            if not os.path.isdir(folder):
                what = "a link to nothing" if not os.path.exists(folder) else "not a folder"
                raise InfraError(f"{folder} is {what}", "Move it away, or point it at a folder.")
            if not os.access(folder, os.W_OK | os.X_OK):
                raise InfraError(
                    f"{folder} is not writable", "Change its owner or mode, or mount it read-write."
                )
        refuse_network_filesystem(folder)
    except InfraError as error:
        return Check.failed("local_cache", error, data)
    return Check("local_cache", True, f"{home} is writable and on a local disk", data)


def ledger_fix(settings: Settings) -> str:
    advice = damaged(f"{settings.state_path}/ledger", "").remediation
    return f"If a barca command is suspended, resume or end it. If not, the ledger is damaged. {advice}"


def ledger(settings: Settings) -> Check:
    """Every entry is read, and every run and result decoded."""
    path = f"{settings.state_folder}/ledger"
    decoders = {"runs": decode_run, "records": decode_record}
    with bare_ledger(settings) as opened:
        if not opened.exists:
            return Check("ledger", True, "none yet; the first run creates it", {"path": path})
        for name in EXPORTED:
            deque(map(decoders.get(name, len), (data for _, data in opened.scan(name))), 0)
        counts = {name: opened.count(name) for name in decoders}
    detail = f"{path} reads whole (runs: {counts['runs']:,}, records: {counts['records']:,})"
    return Check("ledger", True, detail, {"path": path, **counts})


def metadata(settings: Settings) -> Check:
    path = f"{settings.state_folder}/metadata.db"
    if found := refuse_newer(f"{settings.root}/{path}"):
        detail = f"{path} has format {found}"
    elif os.path.lexists(f"{settings.root}/{path}"):
        detail = f"{path} is not this Barca's; the next run moves it aside and exports the ledger"
    else:
        detail = "no export yet; the next run writes it"
    return Check("metadata", True, detail, {"path": path})


def cache_size(settings: Settings) -> Check:
    folder = f"{settings.root}/.barca"
    folder = folder if os.path.isdir(folder) else settings.root
    size, filesystem, setting = DiskScan(settings.root).size, os.statvfs(folder), settings.max_size
    free, whole = filesystem.f_bavail * filesystem.f_frsize, filesystem.f_blocks * filesystem.f_frsize
    limit = setting.bytes_at(folder)
    data = {"size_bytes": size, "limit_bytes": limit, "max_size": setting.text, "source": setting.source}
    data |= {"available_bytes": free, "filesystem_bytes": whole}
    against = f" of its {human(limit)} limit" if limit else ", with no limit"
    detail = (
        f"{human(size)}{against} ({setting.text}, {setting.source}); {human(free)} free of {human(whole)}"
    )
    fix = "Free some disk space: `barca gc --max-size SIZE` shrinks the cache."
    if whole and free < _ENOUGH_ROOM:
        return Check.failed("cache_size", InfraError(f"the disk is nearly full: {detail}", fix), data)
    if filesystem.f_files and not filesystem.f_favail:
        return Check.failed("cache_size", InfraError(f"the disk has no inodes left: {detail}", fix), data)
    if limit and size > limit:
        detail += "; `barca gc --dry-run` shows what keeps it over"
    elif limit and limit - size > free:
        detail += "; the disk will fill before the limit is reached"
    return Check("cache_size", True, detail, data)


def state(settings: Settings) -> Check:
    url = store_folder(settings)
    data = {"mode": "backup" if url else "local", "uri": url}
    detail = f"backed up to {url}" if url else "local: with no [remote] uri, the history is not backed up"
    if settings.is_client:
        data["mode"], detail = (
            "server",
            "the server backs up the team's history, and this machine takes no backups",
        )
    return Check("state", True, detail, data | {"local_backups": f"{settings.state_folder}/backups"})


def store(name: str, url: str | None, settings: Settings) -> Check:
    data = {"enabled": True, "uri": url}
    if not url:
        return Check(name, True, "none: results stay on this machine", {"enabled": False})
    access = structs.replace(settings.access, timeout=min(settings.access.timeout, _STORE_SECONDS))
    try:
        remote.check(url, access)
        if gone := _unmounted(url, settings):
            raise gone
    except BarcaError as error:
        return Check.failed(name, error, data)
    return Check(name, True, f"{url} is within reach", data)


def _unmounted(url: str, settings: Settings) -> BarcaError | None:
    if url.startswith("/") and not os.path.isdir(url):
        with (
            suppress(InfraError),  # the ledger has a check of its own
            bare_ledger(settings) as opened,
        ):
            return unmounted(opened, url)
    return None


def _nearest(path: str) -> str:
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return path
