import os
import time

import pytest

from barca.planner import observed
from barca.planner.changes import MAX_CHANGES, ChangeDetector, SensorCoverage
from barca.planner.observed import CODE, FILE, FOLDER, UNKNOWN, Fingerprints
from barca.planner.records import Reads


@pytest.fixture
def digested(monkeypatch):
    """The files whose content is read."""
    paths, real = [], observed.file_digest
    monkeypatch.setattr(observed, "file_digest", lambda path: paths.append(path) or real(path))
    return paths


def clock_ahead(monkeypatch, seconds):
    now = time.time_ns()
    monkeypatch.setattr(time, "time_ns", lambda: now + seconds * 10**9)


def test_a_large_file_is_read_once_and_once_more_after_a_touch(tmp_path, digested, monkeypatch):
    (tmp_path / "big").write_bytes(bytes(observed.LARGE_FILE))
    clock_ahead(monkeypatch, 3600)
    ledger = {}

    def command():
        fingerprints = Fingerprints(str(tmp_path), {}, ledger.get)
        taken = fingerprints.take(FILE, "big")
        ledger.update(fingerprints.learned)
        return taken

    first = command()
    assert (command(), len(digested)) == (first, 1)
    os.utime(tmp_path / "big", (5, 5))
    assert (command(), command(), len(digested)) == (first, first, 2)


def test_the_digest_of_a_file_that_has_only_just_changed_is_not_kept(tmp_path, digested, monkeypatch):
    clock_ahead(monkeypatch, -1)
    (tmp_path / "new").write_text("1")
    fingerprints = Fingerprints(str(tmp_path), {}, {}.get)
    assert fingerprints.take(FILE, "new") == fingerprints.take(FILE, "new")
    assert len(digested) == 2


def test_a_missing_folder_is_not_an_empty_one_and_an_empty_journal_is_none(tmp_path):
    take = Fingerprints(str(tmp_path), {}, {}.get).take
    folder, journal = take(FOLDER, "data"), take(FILE, "shop.db-wal")
    (tmp_path / "data").mkdir()
    (tmp_path / "shop.db-wal").touch()
    assert take(FOLDER, "data") != folder
    assert take(FILE, "shop.db-wal") == journal


def test_a_sensor_covers_data_and_never_code(tmp_path):
    reads = Reads(((FILE, "a", UNKNOWN), (FILE, "b", UNKNOWN), (CODE, "a", "old")))
    checker = ChangeDetector(Fingerprints(str(tmp_path), {}, {}.get), {"id": reads}.__getitem__, None)
    assert checker.changed(["id"], SensorCoverage(frozenset("a"))) == {(FILE, "b"), (CODE, "a")}
    assert (FILE, "a") in checker.changed(["id"])


def test_a_long_chain_is_walked_once_and_names_a_bounded_number_of_changes(tmp_path):
    loaded = []

    def load(each):
        loaded.append(each)
        return Reads(((FILE, each, "old"),), str(int(each) - 1 or ""))

    checker = ChangeDetector(Fingerprints(str(tmp_path), {}, {}.get), load, None)
    sizes = [len(checker.changed([str(n)])) for n in range(5000, 0, -1)]
    assert (len(loaded), max(sizes), min(sizes)) == (5000, MAX_CHANGES, 1)
