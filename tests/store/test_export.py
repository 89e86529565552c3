import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.ledgers import add, begin, commit, contents, end, opened, query

from barca.errors import InfraError
from barca.settings.config import Retention
from barca.store.backups.restore import Unusable, load
from barca.store.ledger import logs
from barca.store.ledger.export import export
from barca.store.ledger.ledger import EXPORTED
from barca.store.ledger.retention import prune

STRUCTURED = ("meta", "runs", "records", "index", "nodes", "definitions", "reads", "digests", "logs")
text = st.text(max_size=5)
other_database = st.sampled_from([name for name in EXPORTED if name not in STRUCTURED])
short_key = st.sampled_from([b"\0", b"a", b"\xff\0"])
action = st.one_of(
    st.tuples(st.just("record"), st.sampled_from("ab"), text, text, st.booleans()),
    st.tuples(st.just("print"), text, st.lists(text, max_size=3)),
    st.tuples(st.just("put"), other_database, short_key, st.binary(max_size=5)),
    st.tuples(st.just("delete"), other_database, short_key),
    st.tuples(st.just("empty"), other_database),
    st.tuples(st.sampled_from(["commit", "export", "next run", "kill", "prune"])),
)


def one_run(ledger):
    run = begin(ledger)
    add(ledger, "p.py:a", version=run.run_id)
    end(ledger, run)


def exported(root):
    notes = []
    with opened(root) as ledger:
        export(ledger, notes.append)
    return notes


@pytest.fixture
def path(tmp_path):
    """The export of a ledger with one run."""
    with opened(tmp_path) as ledger:
        one_run(ledger)
        return Path(export(ledger, pytest.fail))


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(action, min_size=5, max_size=30))
def test_ledger_to_export_to_ledger_loses_nothing(actions):
    with tempfile.TemporaryDirectory() as root, opened(f"{root}/a") as ledger, opened(f"{root}/b") as copy:
        run = begin(ledger)
        for kind, *details in actions:
            if kind == "record":
                add(ledger, *details)
            elif kind == "print":
                ledger.log.add(details[0], "stdout", details[1])
            elif kind in ("put", "delete"):
                with ledger.writing() as transaction:
                    getattr(transaction, kind)(*details[1:], db=ledger.database(details[0]))
            elif kind == "empty":
                with ledger.writing() as transaction:
                    transaction.drop(ledger.database(details[0]), delete=False)
            elif kind == "export":
                export(ledger, pytest.fail)
            elif kind == "prune":
                prune(ledger, Retention(1, None, 10**6), 0)
            else:
                end(ledger, run) if kind == "next run" else commit(ledger)
                run = run if kind == "commit" else begin(ledger)
        end(ledger, run)
        load(export(ledger, pytest.fail), copy)
        assert contents(copy) == contents(ledger)


def test_the_tables_say_what_happened(tmp_path):
    with opened(tmp_path) as ledger:
        run = begin(ledger, started=86400)
        add(ledger, "p.py:a", "k=1")
        add(ledger, "p.py:b", fails=True)
        ledger.log.add("p.py:b", "stderr", ["é", ""])
        end(ledger, run)
        path = export(ledger)
    assert query(path, "select run_id, files, status, started_at from runs") == [
        (run.run_id, '["p.py"]', "success", "1970-01-02 00:00:00")
    ]
    assert query(path, "select run_id, node_id, partition, status, error_type from materializations") == [
        (run.run_id, "p.py:a[k=1]", "k=1", "success", None),
        (run.run_id, "p.py:b", None, "failed", "KeyError"),
    ]
    assert query(path, "select run_id, node_id, stream, line from log_lines") == [
        (run.run_id, "p.py:b", "stderr", line) for line in ("é", "")
    ]


def test_an_update_touches_only_what_changed_and_no_reader_holds_it_up(tmp_path, path):
    query(path, "update runs set command = 'marked'")
    with closing(sqlite3.connect(path, isolation_level=None)) as reader, opened(tmp_path) as ledger:
        reader.execute("begin")
        reader.execute("select * from runs").fetchall()
        one_run(ledger)
        export(ledger, wait=0)
    assert query(path, "select command from runs") == [("marked",), ("get",)]


def test_an_export_catches_up_after_a_writer_and_after_the_journal_has_moved_on(tmp_path, path):
    with opened(tmp_path) as ledger:
        for _ in range(130):
            one_run(ledger)
        assert ledger.count("journal") < 256
    assert exported(tmp_path) == []
    assert query(path, "select count(*) from runs") == [(131,)]
    with closing(sqlite3.connect(path, isolation_level=None)) as writer, opened(tmp_path) as ledger:
        writer.execute("begin immediate")
        one_run(ledger)
        with pytest.raises(InfraError, match="database is locked"):
            export(ledger, wait=0)
    exported(tmp_path)
    assert query(path, "select count(*) from runs") == [(132,)]


def test_an_export_ahead_of_a_ledger_that_lost_its_last_commit_is_built_again(tmp_path, path):
    data = tmp_path / ".barca/ledger/data.mdb"
    before = data.read_bytes()
    for node in ("p.py:undone", "p.py:kept"):
        data.write_bytes(before)
        with opened(tmp_path) as ledger:
            run = begin(ledger)
            add(ledger, node)
            end(ledger, run)
            export(ledger)
    assert query(path, "select node_id from materializations") == [("p.py:a",), ("p.py:kept",)]


@pytest.mark.parametrize("harm", ["delete", "truncate", "drop a table"])
def test_a_deleted_or_damaged_export_is_rebuilt_with_one_line(tmp_path, path, harm):
    if harm == "delete":
        path.unlink()
    elif harm == "truncate":
        path.write_bytes(path.read_bytes()[:5000])
    else:
        query(path, "drop table export")
    (note,) = exported(tmp_path)
    assert ("barca state reset" if harm == "delete" else "was damaged") in note
    assert query(path, "select count(*) from materializations") == [(1,)]
    assert exported(tmp_path) == []


def test_a_database_that_we_did_not_write_is_moved_aside_with_its_log(tmp_path, path):
    with closing(sqlite3.connect(tmp_path / "theirs.db", isolation_level=None)) as theirs:
        theirs.executescript("pragma journal_mode = wal; create table runs (x); insert into runs values (7)")
        files = {suffix: (tmp_path / f"theirs.db{suffix}").read_bytes() for suffix in ("", "-wal")}
    for suffix, data in files.items():
        Path(f"{path}{suffix}").write_bytes(data)
    (note,) = exported(tmp_path)
    (aside,) = path.parent.glob("metadata.db.moved-*Z")
    assert aside.name in note
    assert {suffix: Path(f"{aside}{suffix}").read_bytes() for suffix in files} == files
    assert query(aside, "select x from runs") == [(7,)]


def test_an_export_that_the_original_has_taken_over_is_moved_aside(tmp_path, path):
    query(path, "insert into runs (run_id) values ('theirs')")
    query(path, "pragma user_version = 1")
    (note,) = exported(tmp_path)
    (aside,) = path.parent.glob("metadata.db.moved-*Z")
    assert aside.name in note
    assert query(aside, "select status from runs where run_id = 'theirs'") == [("running",)]
    assert query(path, "select * from runs where run_id = 'theirs'") == []


def test_the_export_of_a_deleted_ledger_is_kept(tmp_path, path):
    shutil.rmtree(tmp_path / ".barca/ledger")
    with opened(tmp_path) as ledger:
        end(ledger, begin(ledger))
    (note,) = exported(tmp_path)
    (aside,) = path.parent.glob("metadata.db.moved-*Z")
    assert f"barca state restore --from .barca/{aside.name}" in note
    assert query(aside, "select count(*) from materializations") == [(1,)]


def test_a_newer_format_is_refused_and_left_alone(tmp_path, path):
    query(path, "pragma user_version = 99")
    before = path.read_bytes()
    with pytest.raises(InfraError, match="metadata.db has format 99"):
        exported(tmp_path)
    with opened(tmp_path / "other") as ledger, pytest.raises(Unusable, match="format 99"):
        load(str(path), ledger)
    assert path.read_bytes() == before
    with opened(tmp_path) as ledger, ledger.writing() as transaction:
        transaction.put(b"format", b"99", db=ledger.database("meta"))
    for _ in range(2):
        with pytest.raises(InfraError, match="ledger has format 99"):
            opened(tmp_path)


def test_a_run_keeps_its_lines_up_to_the_cap_and_then_says_so(monkeypatch):
    monkeypatch.setattr(logs, "MAX_RUN_BYTES", 100)
    log = logs.Log()
    log.add("a", "stdout", ["x" * 30, "y" * 30, "z" * 30, ""])
    log.add("a", "stdout", ["later"])
    kept, note = log.buffered
    assert (kept.lines, note.step) == (["x" * 30, "y" * 30], None)


@pytest.mark.parametrize("remembered", [0, 1])
def test_the_last_write_of_a_key_is_exported_whichever_command_made_it(tmp_path, path, remembered):
    with opened(tmp_path) as ledger:
        for value in (b"first", b"last"):
            with ledger.writing() as transaction:
                transaction.put(b"key", value, db=ledger.database("usage"))
        del ledger.last_written[1 - remembered]  # as if another command had written it
        export(ledger, pytest.fail)
    assert query(path, "select value from entries where database = 'usage'") == [(b"last",)]
