"""The size limit without Ray: results are put straight into a ledger, and evicted as `barca gc` does."""

import os
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import pytest
from msgspec import to_builtins

from barca.commands.gc import collect
from barca.errors import InfraError, UsageError
from barca.planner.hashing import digest
from barca.planner.records import Outcome, Record
from barca.runtime.events import Observer
from barca.settings.config import load_settings
from barca.settings.sizes import format_size, parse_limit
from barca.store import artifacts, disk_usage, values
from barca.store.cache import Cache
from barca.store.eviction.policy import Folder, Item, Kind, choose
from barca.store.eviction.sweep import sweeping
from barca.store.ledger.ledger import Ledger
from barca.store.ledger.runs import Run
from barca.store.ledger.usage import Usage
from barca.store.remote import catalog
from barca.store.remote.connections import put

DEAD_PID = 99_999_999


class Store(Observer):
    def __init__(self, root):
        self.root, self.notes, self.environ = root, [], {}
        root.mkdir()
        (root / "p.py").write_text(
            "from barca import *\n@asset()\ndef a(): ...\n@asset(freshness=Manual)\ndef pin(): ...\n"
        )

    def note(self, text):
        self.notes.append(text)

    @contextmanager
    def ledger(self, env=None):
        settings = load_settings(str(self.root), self.environ, env)
        with closing(Ledger(settings.root, settings.state_folder)) as ledger:
            yield settings, ledger

    def result(self, name, version=1, key="", env=None, manual=False):
        """Records a result, and returns its path."""
        node, run_hash = f"p.py:{name}", digest(name, key, str(version))[:32]
        with self.ledger(env) as (settings, ledger):
            cache = Cache(ledger, {}, None)
            run = Run(run_id=os.urandom(6).hex(), command="get", target=None, job="all", files=[], started=0)
            ledger.begin(run)
            cache.usage.note_begun(run, [node], [node] * manual)
            cache.commit()
            folder = f"{settings.state_folder}/artifacts/{name}{key}"
            artifact = artifacts.write(settings.root, folder, run_hash, values.pack("x" * 50_000, None))
            cache.add(Record(0, node, key, "d", run_hash, (), "r", Outcome(artifact), time.time()), {})
            run.status = "success"
            cache.commit()
        return artifact.path

    def read(self, name, key=""):
        with self.ledger() as (_, ledger):
            usage = Usage(ledger)
            usage.note_read([(f"p.py:{name}", key)])
            usage.save()

    def uploaded(self, *paths, env=None):
        with self.ledger(env) as (settings, ledger):
            catalog.save(ledger, settings.remote.artifacts, dict.fromkeys(paths, catalog.RemoteCopy()))
            for path in paths:
                name = path.partition("/artifacts/")[2]
                put(str(self.root / path), f"{settings.remote.artifacts}/{name}", settings)

    def file(self, path, age=1000):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_bytes(b"x" * 5000)
        for each in (self.root / path, (self.root / path).parent):
            os.utime(each, (time.time() - age,) * 2)
        return path

    def gc(self, size="1", env=None, dry_run=False):
        with self.ledger(env) as (settings, ledger):
            return to_builtins(collect(settings, ledger, parse_limit(size, "test"), bool(env), dry_run, self))

    def evicted(self, *args, **options):
        return [each["path"] for each in self.gc(*args, **options)["evicted"]]

    def has(self, path):
        return os.path.lexists(self.root / path)

    @contextmanager
    def another_command(self, home=".barca"):
        script = (
            f"from barca.store.ledger.locks import Locks; locks = Locks('{home}/ledger/claims'); "
            "locks.enter(); print(flush=True); input()"
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", script], cwd=self.root, **pipes) as process:
            process.stdout.readline()
            yield
            process.stdin.write(b"\n")


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "project")


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *[("20GB", 20 * 10**9), ("500MB", 500 * 10**6), ("3KB", 3000), ("2TB", 2 * 10**12), ("10B", 10)],
        *[("20GiB", 20 << 30), ("1KiB", 1024), ("2MiB", 2 << 20), ("1TiB", 1 << 40), (4096, 4096)],
        *[("123", 123), (" 1.5 gb ", 1_500_000_000), ("4.1MB", 4_100_000), ("5k", 5000), ("OFF", None)],
    ],
)
def test_every_form_of_a_size(text, size):
    assert parse_limit(text, "test").bytes_at(".") == size


@pytest.mark.parametrize("text", ["", "0", -5, "0%", "101%", "0.1", "GB", "1e9", "nan", "5 XB", "5iB", "١٢"])
def test_a_wrong_size_names_where_it_came_from(text):
    with pytest.raises(UsageError, match="invalid cache size .*the source"):
        parse_limit(text, "the source")


def test_sizes_are_shown_in_three_digits():
    assert list(map(format_size, (0, 999, 1000, 999_600, 21.44e9, 1.5e15))) == [
        *("0 B", "999 B", "1 KB", "1 MB", "21.4 GB", "1500 TB")
    ]


def test_the_variable_beats_the_file_which_beats_a_tenth_of_the_filesystem(tmp_path):
    def limit(**environ):
        return load_settings(str(tmp_path), environ).max_size.bytes_at(str(tmp_path))

    filesystem = os.statvfs(tmp_path)
    assert limit() == filesystem.f_blocks * filesystem.f_frsize // 10
    (tmp_path / "barca.toml").write_text("[cache]\nmax_size = 5000")
    assert (limit(), limit(BARCA_CACHE_MAX_SIZE=""), limit(BARCA_CACHE_MAX_SIZE="off")) == (5000, 5000, None)
    with pytest.raises(UsageError, match="BARCA_CACHE_MAX_SIZE"):
        limit(BARCA_CACHE_MAX_SIZE="lots")
    for wrong in ("true", '"lots"', "0"):
        (tmp_path / "barca.toml").write_text(f"[cache]\nmax_size = {wrong}")
        with pytest.raises(UsageError, match="max_size"):
            limit()


def test_eviction_stops_at_four_fifths_and_counts_emptied_folders():
    folder = Folder("f", 10, 2)
    items = [Item(f"{n}", Kind.CURRENT, 10, used=n, folder=folder if n < 2 else None) for n in range(9)]
    chosen = choose(items, 120, 100, True, lambda item: False)
    assert [(item.path, freed) for item, freed in chosen] == [("0", 10), ("1", 20), ("2", 10)]


def test_the_order_is_that_of_what_it_costs_to_need_a_file_again(store):
    first, second, read_last = (store.result("a", version) for version in (1, 2, 3))
    never_read, other_env = store.result("b"), store.result("a", env="dev")
    store.read("a")
    ranges = [store.file(f".barca/range-cache/{name}/0-9", age) for name, age in (("y", 900), ("x", 800))]
    copies = [store.file(f".barca/sql-cache/s3/b/{name}", age) for name, age in (("y", 900), ("x", 800))]
    unrecorded = [
        store.file(".barca/artifacts/a/z.json", 900),
        store.file(".barca/artifacts/a/h.7.partial", 800),
    ]
    aside = store.file(".barca/artifacts/a/h.json.moved-aside.7/inner")
    staged = store.file(f".barca/staging/{DEAD_PID}/part")

    predicted = store.gc(dry_run=True)
    assert [each["path"] for each in predicted["evicted"]] == [
        *map(os.path.dirname, (staged, aside)),
        *(*unrecorded, *copies, *map(os.path.dirname, ranges)),
        *(first, second, never_read, other_env, read_last),
    ]
    tiers = [(each["tier"], each["files"]) for each in predicted["tiers"]]
    assert tiers == [("leftovers", 8), ("superseded", 2), ("current", 3)]
    assert store.has(first) and store.has(staged)
    assert store.gc() == predicted | {"dry_run": False}
    assert os.listdir(store.root / ".barca/artifacts") == []
    assert sum(each["bytes"] for each in predicted["held"]) == predicted["after_bytes"]


def test_with_no_limit_only_what_costs_no_current_result_goes(store):
    old, _ = store.result("a", 1, "k=1"), store.result("a", 2, "k=1")
    store.result("a", 1, "k=2")
    (store.root / ".barca/artifacts/empty").mkdir()
    assert store.evicted("off") == [".barca/artifacts/empty", old]


def test_a_file_that_several_records_name_is_current_if_any_is(store):
    original, edited, reverted = (store.result("a", version) for version in (1, 2, 1))
    assert original == reverted
    assert store.evicted("off") == [edited]


def test_a_key_that_was_asked_for_outlives_the_others(store):
    one, two = store.result("a", key="k=1"), store.result("a", key="k=2")
    store.read("a", "k=1")
    assert store.evicted() == [two, one]


def test_a_pin_stays_and_its_predecessor_goes(store):
    old, pin = store.result("pin", 1), store.result("pin", 2)
    assert store.evicted() == [old]
    assert store.has(pin)


def test_copies_of_what_the_store_holds_go_before_other_results_and_pending_uploads_stay(store):
    storeless = store.result("a", env="local")
    store.environ["BARCA_REMOTE_URI"] = "../bucket"
    old, held, pin, in_dev = (
        store.result("a", 1),
        store.result("a", 2),
        store.result("pin"),
        store.result("a", env="dev"),
    )
    store.result("b", 1), store.result("b", 2), store.result("b", env="dev")
    store.uploaded(old, held, pin)
    store.uploaded(in_dev, env="dev")
    store.read("a")
    assert [(each["tier"], each["path"]) for each in store.gc()["evicted"]] == [
        ("superseded", old),
        *[("store_held", path) for path in (pin, in_dev, held)],
        ("current", storeless),
    ]


@pytest.mark.parametrize("change", [{"BARCA_REMOTE": "off"}, {"BARCA_REMOTE_URI": "../another"}])
def test_a_pin_stays_when_the_store_that_holds_it_is_not_the_one_in_use(store, change):
    store.environ["BARCA_REMOTE_URI"] = "../bucket"
    store.uploaded(store.result("pin"))
    store.environ |= change
    assert store.evicted() == []


def test_a_pin_stays_when_its_source_is_out_of_sight(store):
    store.result("on_another_branch", manual=True)
    no_longer_manual = store.result("a", manual=True)
    assert store.evicted() == [no_longer_manual]


def test_a_result_with_keep_stays_until_its_key_is_dropped(store):
    with (store.root / "p.py").open("a") as file:
        file.write('@asset(partitions={"k": partitions_from(a, keep=True, drop=["..2"])})\ndef b(k): ...\n')
    dropped, _ = store.result("b", key="k=2"), store.result("b", key="k=10")
    assert store.evicted() == [dropped]


def test_no_current_result_goes_while_a_file_does_not_parse(store):
    old, _ = store.result("a", 1), store.result("a", 2)
    (store.root / "q.py").write_text("from barca import asset\ndef (")
    assert store.evicted() == [old]
    assert "any could be Manual" in store.notes[0]


def test_what_may_still_be_in_use_stays(store):
    store.result("pin")
    store.file(".barca/artifacts/a/young.json", age=-1)
    store.file(f".barca/staging/{os.getpid()}/part")
    store.file(".barca/sql-cache/s3/b/x", age=200)
    store.file(".barca/range-cache/x/0-9", age=200)
    older_than_the_ledger = store.file(".barca/artifacts/a/before.json", age=30)
    report = store.gc()
    assert [each["path"] for each in report["evicted"]] == [older_than_the_ledger]
    assert "unreferenced" in [each["what"] for each in report["held"]]


def test_databases_backups_and_strangers_are_counted_and_never_deleted(store):
    store.result("pin")
    for name in (
        "metadata.db",
        "metadata.db.pre-restore",
        "ledger.reset-1/data.mdb",
        "backups/1.db",
        "mine/x",
    ):
        store.file(f".barca/{name}")
    report = store.gc()
    assert report["evicted"] == []
    assert {each["what"]: each["evictable"] for each in report["held"]} == {
        **dict.fromkeys(("metadata", "db_copies", "backups"), False),
        **dict.fromkeys(("results", "other"), True),
    }


def test_beside_a_command_in_any_environment_nothing_that_it_could_need_goes(store):
    old, current = store.result("a", 1), store.result("a", 2)
    store.result("pin", env="dev")
    staged, unrecorded = store.file(f".barca/staging/{DEAD_PID}/x"), store.file(".barca/artifacts/a/x.json")
    with store.another_command(".barca/envs/dev"):
        report = store.gc()
    assert [each["path"] for each in report["evicted"]] == [old]
    assert "another command" in report["restricted"]
    assert store.evicted() == [os.path.dirname(staged), unrecorded, current]


def test_what_changes_after_the_measurement_is_passed_over(store):
    reverted, rewritten, old, current = (store.result("a", version) for version in (1, 2, 3, 4))
    with store.ledger() as (settings, ledger), sweeping(settings, ledger, wait=True) as sweep:
        chosen = sweep.choose(1, lambda item: False, lambda item: False)
        assert len(chosen) == 4
        ledger.promote(ledger.record(ledger.candidates("p.py:a", "")[-1][1]))
        store.file(rewritten)
        with store.another_command():
            sweep.delete(chosen)
    assert list(map(store.has, (reverted, rewritten, old, current))) == [True, True, False, True]


def test_one_environment_can_be_chosen_and_leftovers_are_shared(store):
    store.result("a")
    dev, unrecorded = store.result("a", env="dev"), store.file(".barca/artifacts/a/x.json")
    assert store.evicted(env="dev") == [unrecorded, dev]


def test_a_linked_state_folder_is_swept_and_no_link_inside_it_is_followed(store, tmp_path):
    (tmp_path / "disk").mkdir()
    (store.root / ".barca").symlink_to(tmp_path / "disk")
    result, precious = store.result("a"), store.file("../outside/folder/precious.json")
    store.file(".barca/artifacts/a/h.moved-aside.1/x")
    links = ("artifacts/b", "artifacts/a/c", "artifacts/a/h.moved-aside.1/d", "sql-cache", "staging", "envs")
    for link in links:
        (store.root / ".barca" / link).symlink_to(tmp_path / "outside")
    assert store.evicted() == [".barca/artifacts/a/h.moved-aside.1", result]
    assert store.has(precious) and store.has(".barca/artifacts/b")


def test_a_file_that_cannot_be_deleted_is_skipped_with_one_warning(store, monkeypatch):
    stuck, also_stuck, other = store.result("a", 1), store.result("a", 2), store.result("b")
    unlink = os.unlink

    def refuse(path):
        if "/artifacts/a/" in path:
            raise PermissionError(13, "Permission denied")
        unlink(path)

    monkeypatch.setattr(os, "unlink", refuse)
    report = store.gc()
    assert [each["path"] for each in report["evicted"]] == [other]
    assert report["failed"] == [{"path": path, "error": "Permission denied"} for path in (stuck, also_stuck)]
    assert store.notes == [f"warning: cannot delete {stuck} and 1 more: Permission denied"]


def test_the_files_of_a_damaged_ledger_are_not_taken_for_leftovers(store):
    mine, theirs = store.result("a"), store.result("a", env="dev")
    (store.root / ".barca/envs/dev/ledger/data.mdb").write_bytes(b"junk" * 5000)
    with pytest.raises(InfraError, match="envs/dev/ledger is damaged"):
        store.gc()
    with store.ledger() as (settings, ledger), sweeping(settings, ledger, wait=True) as sweep:
        sweep.delete(sweep.choose(1, lambda item: False, lambda item: False))
    assert (store.has(mine), store.has(theirs)) == (False, True)


def test_gc_in_an_unused_project_creates_nothing(store):
    assert store.gc("10%")["size_bytes"] == 0
    assert not store.has(".barca")


def test_the_size_estimate_never_falls_behind_the_results_of_any_environment(store):
    def estimate(env=None):
        with store.ledger(env) as (settings, ledger):
            return disk_usage.read(settings.root, settings.state_folder, ledger)

    store.result("a")
    assert estimate().is_old()
    measured = store.gc("1GB")["size_bytes"]
    assert (estimate().size, estimate().is_old()) == (measured, False)
    for key in "12345":
        store.result("a", key=key)
        store.result("a", key=key, env="dev")
    estimate("dev")
    assert 0.97 < estimate().size / store.gc("1GB", dry_run=True)["size_bytes"] < 1.2
    (store.root / ".barca/gc-state.json").write_text('{"size":')
    assert estimate().is_old()


def test_an_eviction_that_fell_short_is_tried_again_only_when_something_has_changed():
    def stuck(size=2000, age=0, limit="1KB"):
        return disk_usage.Reading(size, time.time() - age, {}, disk_usage.Stuck("1KB", 2000, False)).is_stuck(
            1000, limit
        )

    assert stuck() and stuck(size=2200)
    assert not (stuck(size=2201) or stuck(age=601) or stuck(limit="2KB"))
