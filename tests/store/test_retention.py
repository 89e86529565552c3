import time

import pytest
from support.ledgers import add, begin, commit, contents, end, opened, query

from barca.errors import UsageError
from barca.settings.config import Retention, load_settings
from barca.store.backups.restore import load
from barca.store.ledger import history, retention
from barca.store.ledger import ledger as ledger_module
from barca.store.ledger.export import export
from barca.store.ledger.retention import prune, retention_progress

PLENTY = 10**9


@pytest.fixture
def ledger(tmp_path):
    with opened(tmp_path) as made:
        yield made


def tick(ledger, keep, lines=("tick",), started=None):
    run = begin(ledger, started)
    add(ledger, "p.py:feed", version=run.run_id)
    add(ledger, "p.py:flaky", version=run.run_id, fails=True)
    ledger.log.add("p.py:feed", "stdout", list(lines))
    end(ledger, run)
    prune(ledger, keep, 2)


def numbers(ledger):
    return [run.number for run in ledger.runs()]


def test_endless_ticks_stay_bounded_and_nothing_that_the_cache_needs_goes(ledger, tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "_MIN_SHARED", 50)
    monkeypatch.setattr(ledger_module, "MAX_CANDIDATES", 8)
    run = begin(ledger)
    pinned, failure = add(ledger, "p.py:pinned"), add(ledger, "p.py:broken", fails=True)
    end(ledger, run)
    for _ in range(200):
        tick(ledger, Retention(3, None, PLENTY))
        path = export(ledger)
    assert numbers(ledger) == [201, 200, 199]
    assert ledger.count("logs") == 3
    assert ledger.count("records") < 20
    assert ledger.count("reads") + ledger.count("definitions") < 130
    assert (ledger.record(pinned.id), ledger.record(failure.id)) == (pinned, failure)
    for _, record_id in ledger.candidates("p.py:feed", "") + ledger.candidates("p.py:pinned", ""):
        record = ledger.record(record_id)
        assert ledger.definition(record.definition)
        assert ledger.reads(ledger.reads(record.outcome.reads[0]).parent)
    assert query(path, "select count(*) from materializations") == [(ledger.count("records"),)]
    with opened(tmp_path / "copy") as copy:
        load(path, copy)
        assert contents(copy) == contents(ledger)


def test_a_large_old_run_goes_a_little_at_a_time(ledger):
    run = begin(ledger)
    for _ in range(1200):
        add(ledger, "p.py:flaky", fails=True)
    end(ledger, run)
    left = []
    for _ in range(3):
        tick(ledger, Retention(1, None, PLENTY))
        left.append(len(list(history.records_of_run(ledger, run.number))))
    assert left == [696, 192, 0]


def test_runs_go_by_age_but_never_the_latest(ledger):
    for age in (9, 8):
        tick(ledger, Retention(100, 7, PLENTY), started=time.time() - age * 86400)
    assert numbers(ledger) == [2]
    for age in (6, 0):
        tick(ledger, Retention(100, 7, PLENTY), started=time.time() - age * 86400)
    assert numbers(ledger) == [4, 3]


def test_a_run_in_progress_is_kept(ledger):
    tick(ledger, Retention(9, None, PLENTY))
    going = begin(ledger)
    add(ledger, "p.py:flaky", fails=True)
    commit(ledger)
    with ledger.writing() as transaction:
        ledger.put(transaction, "runs", (3).to_bytes(8), ledger.run(1))
    prune(ledger, Retention(1, None, PLENTY), 0)
    assert ledger.run(1) is None
    assert ledger.run(going.number).status == "running"


def test_the_oldest_lines_go_when_all_are_too_large(ledger):
    for _ in range(5):
        tick(ledger, Retention(100, None, 250_000), ["x" * 100_000])
    assert [n for n in numbers(ledger) if list(history.log_chunks(ledger, n))] == [5, 4]
    assert (len(numbers(ledger)), retention_progress(ledger).logs_from) == (5, 4)


def test_a_variable_beats_the_file_which_beats_the_default(tmp_path):
    assert load_settings(str(tmp_path), {}).retention == Retention(10_000, None, 100_000_000)
    (tmp_path / "barca.toml").write_text("[history]\nkeep_runs = 5\nkeep_days = 7\nkeep_log_mb = 1")
    assert load_settings(str(tmp_path), {"BARCA_HISTORY_KEEP_RUNS": "2"}).retention == Retention(2, 7, 10**6)
    with pytest.raises(UsageError, match="BARCA_HISTORY_KEEP_DAYS"):
        load_settings(str(tmp_path), {"BARCA_HISTORY_KEEP_DAYS": "0"})


def test_the_last_failure_of_a_key_outlives_its_run_until_the_key_succeeds(ledger):
    run = begin(ledger)
    first, a, b, _ = (add(ledger, "p.py:keyed", key, fails=True) for key in "aabc")
    add(ledger, "p.py:keyed", "c")
    end(ledger, run)
    for _ in range(5):
        tick(ledger, Retention(1, None, PLENTY))
    assert ledger.last_failures("p.py:keyed") == [a, b]
    assert ledger.get("records", first.id.to_bytes(8)) is None
    run = begin(ledger)
    add(ledger, "p.py:keyed", "a")
    end(ledger, run)
    assert ledger.last_failures("p.py:keyed") == [b]
