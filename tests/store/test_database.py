import os
import subprocess
import sys
from contextlib import closing

import lmdb
import pytest

from barca.errors import InfraError
from barca.store.ledger import database
from barca.store.ledger.database import filesystem_of, open_environment, translate_errors
from barca.store.ledger.ledger import Ledger


def test_a_folders_filesystem_is_found_by_its_device(tmp_path):
    device = tmp_path.stat().st_dev
    mounts = tmp_path / "mountinfo"
    mounts.write_text(
        "1 0 9999:1 / / rw - ext4 /dev/a rw\n"
        f"2 1 {os.major(device)}:{os.minor(device)} / /home rw shared:1 - nfs4 files:/home rw\n"
    )
    assert filesystem_of(str(tmp_path), str(mounts)) == "nfs4"
    assert filesystem_of(str(tmp_path), str(tmp_path / "none")) is None


def test_a_network_filesystem_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "filesystem_of", lambda folder: "nfs4")
    with pytest.raises(InfraError, match=r"network filesystem \(nfs4\)"):
        open_environment(str(tmp_path), 1)
    assert list(tmp_path.iterdir()) == []


def test_a_truncated_file_is_refused_before_it_is_read(tmp_path):
    with open_environment(str(tmp_path), 1) as environment, environment.begin(write=True) as transaction:
        transaction.put(b"key", bytes(1 << 20))
    os.truncate(tmp_path / "data.mdb", 1 << 19)
    with pytest.raises(InfraError, match="cut short"):
        open_environment(str(tmp_path), 1)


def test_the_lock_file_has_no_holes(tmp_path):
    open_environment(str(tmp_path), 1).close()
    status = (tmp_path / "lock.mdb").stat()
    assert status.st_blocks * 512 >= status.st_size


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (PermissionError(13, "Permission denied", "/a/file"), "cannot use /a/file: Permission denied"),
        (lmdb.Error("mdb_txn_commit: File too large"), "cannot use .*: File too large"),
        (lmdb.BadTxnError("MDB_BAD_TXN"), "is damaged"),
        (OSError(28, "No space left on device"), "^No space left on device\nFree some disk space"),
        (OSError(24, "Too many open files", "/a/file"), "ulimit"),
        (ConnectionResetError(104, "Connection reset by peer"), "^Connection reset by peer\nRun the command"),
    ],
)
def test_a_failure_is_put_down_to_its_cause(tmp_path, error, said):
    with pytest.raises(InfraError, match=said), translate_errors(str(tmp_path)):
        raise error


def test_only_the_ledgers_own_bytes_are_blamed_on_it(tmp_path):
    with pytest.raises(UnicodeDecodeError), translate_errors(str(tmp_path)):
        b"Z\xfcrich".decode()
    with closing(Ledger(str(tmp_path), ".barca")) as ledger:
        with ledger.writing() as transaction:
            transaction.put(b"a\0", b"\xfc" * 40, db=ledger.database("index"))
            transaction.put(b"a", b"\xc1", db=ledger.database("nodes"))
        for read in (lambda: ledger.candidates("a", ""), lambda: ledger.history("a")):
            with pytest.raises(InfraError, match="is damaged"), translate_errors(ledger.folder):
                read()


def test_a_process_with_the_same_id_in_another_container_is_named(tmp_path):
    """LMDB locks the byte at a reader's process id, as the other process does here."""
    open_environment(str(tmp_path), 1).close()
    hold = (
        f"import fcntl; fcntl.lockf(f := open('lock.mdb', 'r+'), fcntl.LOCK_EX, 1, {os.getpid()}); input('.')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold], cwd=tmp_path, **pipes) as other:
        other.stdout.read(1)
        with (
            pytest.raises(InfraError, match="another container"),
            translate_errors(str(tmp_path)),
            closing(open_environment(str(tmp_path), 1)) as environment,
        ):
            environment.begin()
        other.communicate(b"\n")
