"""One eviction across all environments: scan, choose, delete.

Other commands keep running meanwhile. Each holds a shared lock (`Locks.enter`), and files that one of them
might need are deleted only in short turns under the exclusive lock. A file that has been written again, or
has been tagged or become current again, since the scan is skipped.
"""

import os
import shutil
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from stat import S_ISDIR

from barca.errors import InfraError, UsageError
from barca.settings.config import Settings, env_of, load_settings
from barca.store import disk_usage, packs
from barca.store.eviction.disk_scan import DiskScan, disk_size, identify, is_current
from barca.store.eviction.policy import Item, Kind, Pack, choose
from barca.store.ledger.database import translate_errors
from barca.store.ledger.ledger import Ledger
from barca.store.ledger.tags import tagged_records
from barca.store.ledger.usage import Usage
from barca.store.remote.catalog import upload_state
from barca.store.remote.downloads import Downloads
from barca.system.file_locks import locked_file, locked_folder

_TURN_SECONDS = 0.02
"""The longest that a starting command waits, give or take one deletion."""


class Sweep:
    def __init__(self, settings: Settings, ledgers: dict[str, Ledger], unreadable: list[InfraError]) -> None:
        self._settings, self._root, self.ledgers = settings, settings.root, ledgers
        self.unreadable = unreadable
        self._gauges = {home: disk_usage.gauge(ledger) for home, ledger in ledgers.items()}
        with is_alone(ledgers) as alone:
            self.alone = alone
        self._scanned_at = time.time()
        self._scan = DiskScan(self._root)
        self.size = self._scan.size
        self.evicted: list[tuple[Item, int]] = []  # each with the bytes that it freed
        self.failed: list[tuple[Item, str]] = []
        self.out_of_time = False
        self._downloads: dict[str, Downloads] = {}

    def choose(
        self, limit: int | None, spare: Callable[[Item], bool], is_pin: Callable[[Item], bool]
    ) -> list[tuple[Item, int]]:
        """Choose what to evict.

        `spare` is asked about every recorded file, `is_pin` only about those next in line.
        """
        self._scan.items = [item for item in self._scan.items if not item.home]
        for home, files in self._scan.artifacts.items():
            items = list(files.values())
            if ledger := self.ledgers.get(home):
                with translate_errors(ledger.folder):
                    using = self._with_store(home)
                    store = using.remote.artifacts if using and using.remote else None
                    items = identify(ledger, files, self._scanned_at, store)
            for item in items:
                item.kept = item.kept or not ledger or bool(item.records and spare(item))
            self._scan.items += items
        return choose(self._scan.items, self.size, limit, self.alone, is_pin)

    def pretend(self, chosen: list[tuple[Item, int]]) -> None:
        """Count these items as evicted without deleting them, for a dry run."""
        self.evicted = chosen
        self.size -= sum(freed for _, freed in chosen)

    def delete(self, chosen: list[tuple[Item, int]], seconds: float = float("inf")) -> None:
        by_file: dict[str, list[Item]] = {}
        for item, _ in chosen:
            by_file.setdefault((item.folder if isinstance(item.folder, Pack) else item).path, []).append(item)
        waiting, deadline = deque(by_file.values()), time.monotonic() + seconds
        try:
            while waiting and time.monotonic() < deadline:
                with is_alone(self.ledgers) as alone:
                    tagged = {home: tagged_records(ledger) for home, ledger in self.ledgers.items()}
                    end = time.monotonic() + _TURN_SECONDS
                    while waiting and time.monotonic() < end:
                        items = [item for item in waiting.popleft() if self._may_go(item, tagged, alone)]
                        if items and isinstance(pack := items[0].folder, Pack):
                            self._delete_members(pack, items)
                        elif items:
                            self._delete(items[0], alone)
            self.out_of_time = bool(waiting)
        finally:
            with suppress(InfraError):  # on a disk that is still full, deleting was what mattered
                self._record_evictions()

    def record_size(self, stuck: disk_usage.Stuck | None) -> None:
        with suppress(OSError), disk_usage.updating(self._root) as reading:
            reading.size, reading.measured_at = self.size, self._scanned_at
            reading.gauges, reading.stuck = self._gauges, stuck

    def held(self) -> Counter[str]:
        """Return the size that remains, by category."""
        held, gone = Counter[str](), {id(item) for item, _ in self.evicted}
        counted = set()
        for item in self._scan.items:
            if id(item) not in gone:
                what = "results" if item.records else "unreferenced" if item.home else "other"
                held[what] += item.size
                for shared in (item.folder, item.links):
                    if shared and shared.path not in counted:
                        counted.add(shared.path)
                        held[what] += shared.size
        held += self._scan.fixed
        held["other"] += self.size - held.total()
        return +held

    def is_in_store(self, item: Item) -> bool:
        """Ask the store whether it can return an item. A lifecycle rule may have deleted or archived it."""
        if item.home not in self._downloads:
            settings = self._with_store(item.home)
            assert settings
            self._downloads[item.home] = Downloads(settings, self.ledgers[item.home])
        assert item.artifact
        return self._downloads[item.home].is_there(item.artifact)

    def _with_store(self, home: str) -> Settings | None:
        """Return an environment's settings, if it uploads to the store that is configured now."""
        settings = self._settings
        if not settings.remote or home == settings.state_folder:
            return settings if settings.remote else None
        if used := upload_state(self.ledgers[home]).store:
            with suppress(UsageError):  # the folder was renamed by hand
                theirs = load_settings(settings.cwd, settings.environ, env_of(home))
                return theirs if theirs.remote and theirs.remote.artifacts == used else None
        return None

    def _may_go(self, item: Item, tagged: dict[str, set[int]], alone: bool) -> bool:
        if item.records and not tagged[item.home].isdisjoint(item.records):
            return False
        if item.kind.needs_exclusive_lock and not alone:
            self.alone = False
            return False
        return not (item.kind is Kind.SUPERSEDED and is_current(self.ledgers[item.home], item))

    def _delete_members(self, pack: Pack, items: list[Item]) -> None:
        """Write a pack again without these items, unless it is being written or awaits a record."""
        path, going = f"{self._root}/{pack.path}", set(map(id, items))
        staying = [item.artifact for item in pack.items if id(item) not in going]
        try:
            with locked_file(path, wait=False, flags=os.O_RDWR):
                status = os.lstat(path)
                if status.st_mtime_ns != pack.stamp or None in staying:
                    return
                freed = disk_size(status)
                if staying:
                    packs.keep_only(path, filter(None, staying))
                    freed -= disk_size(os.lstat(path))
                else:
                    os.unlink(path)
        except (FileNotFoundError, BlockingIOError):
            return
        except OSError as error:
            self.failed.append((items[0], error.strerror or str(error)))
            return
        share, rest = divmod(freed, len(items))
        self.evicted += [(item, share + (position < rest)) for position, item in enumerate(items)]
        self.size -= freed

    def _delete(self, item: Item, alone: bool) -> None:
        path = f"{self._root}/{item.path}"
        try:
            status = os.lstat(path)
            if status.st_mtime_ns != item.stamp:
                return
            if S_ISDIR(status.st_mode):
                shutil.rmtree(path)
            else:
                os.unlink(path)
        except FileNotFoundError:
            self.size -= item.size
            return
        except OSError as error:
            self.failed.append((item, error.strerror or str(error)))
            return
        freed = item.size
        if item.links:
            item.links.entries -= 1
            freed += 0 if item.links.entries else item.links.size
        if item.folder and alone:  # else a worker may have just found the folder there
            with suppress(OSError):
                os.rmdir(f"{self._root}/{item.folder.path}")
                freed += item.folder.size
        self.evicted.append((item, freed))
        self.size -= freed

    def _record_evictions(self) -> None:
        for home, ledger in self.ledgers.items():
            if mine := [item for item, _ in self.evicted if item.home == home and item.records]:
                with translate_errors(ledger.folder):
                    usage = Usage(ledger)
                    usage.prune()
                    usage.note_evicted(
                        (record for item in mine for record in item.records),
                        {item.node for item in mine if item.key and item.kind is Kind.CURRENT},
                    )
                    usage.save()


@contextmanager
def is_alone(ledgers: dict[str, Ledger]) -> Iterator[bool]:
    """Yield whether no other command uses any of these ledgers.

    If none does, none starts until the block ends.
    """
    with ExitStack() as stack:
        yield all(
            stack.enter_context(each.locks.exclusive_lock()) for each in ledgers.values() if each.exists
        )


@contextmanager
def sweeping(settings: Settings, own: Ledger, wait: bool) -> Iterator[Sweep | None]:
    """Yield a sweep, of which only one runs at a time. Without `wait`, yield None if another is running."""
    with ExitStack() as stack:
        try:
            with suppress(FileNotFoundError):
                stack.enter_context(locked_folder(f"{settings.root}/.barca", wait))
            free = True
        except BlockingIOError:
            free = False
        yield Sweep(settings, *stack.enter_context(every_ledger(settings, own))) if free else None


@contextmanager
def every_ledger(settings: Settings, own: Ledger) -> Iterator[tuple[dict[str, Ledger], list[InfraError]]]:
    """Yield every environment's ledger by its state folder, and the errors of those that cannot be opened."""
    ledgers, errors = {settings.state_folder: own}, []
    named = f"{settings.root}/.barca/envs"
    homes = [f".barca/envs/{name}" for name in (os.listdir(named) if os.path.isdir(named) else ())]
    with ExitStack() as stack:
        for home in sorted({".barca", *homes} - {settings.state_folder}):
            try:
                with translate_errors(f"{settings.root}/{home}/ledger"):
                    ledgers[home] = stack.enter_context(closing(Ledger(settings.root, home)))
            except InfraError as error:
                errors.append(error)
        yield ledgers, errors
