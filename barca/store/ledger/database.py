"""Opening the ledger's LMDB environment safely, and turning its failures into errors that name a fix."""

import errno
import os
import shlex
import struct
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

import lmdb

from barca.errors import InfraError

FORMAT = 1
_MAP_SIZE = 1 << 38
"""Address space only. A map that another process has outgrown would break this one's readers."""
_LOCK_FILE_SIZE = 68 << 10
"""Room for a little over a thousand readers."""
_NETWORK_FILESYSTEMS = frozenset(
    "nfs nfs4 cifs smb3 smbfs afs ceph lustre gpfs glusterfs fuse.glusterfs fuse.sshfs fuse.s3fs "
    "fuse.gcsfuse fuse.rclone fuse.ceph fuse.juicefs".split()
)
_DAMAGE = (
    lmdb.CorruptedError,
    lmdb.InvalidError,
    lmdb.PageNotFoundError,
    lmdb.VersionMismatchError,
    lmdb.IncompatibleError,
)
_LEDGER_CODE = ("barca.store.", "barca.commands.doctor")
_USER_DATA_CODE = ("barca.store.values", "barca.store.sql", "barca.store.sinks.rendering")


def refuse_network_filesystem(folder: str) -> None:
    if (kind := filesystem_of(folder)) in _NETWORK_FILESYSTEMS:
        raise InfraError(
            f"{folder} is on a network filesystem ({kind}), where the ledger's locks do not hold",
            "Replace .barca with a symbolic link to a folder on a local disk.",
        )


def open_environment(folder: str, databases: int, read_only: bool = False) -> lmdb.Environment:
    refuse_network_filesystem(folder)
    if not read_only:
        _reserve_lock_file(os.path.join(folder, "lock.mdb"))
    environment = lmdb.open(
        folder,
        map_size=_MAP_SIZE,
        max_dbs=databases,
        max_readers=1024,
        lib_version=0,
        readonly=read_only,
        create=not read_only,
        readahead=False,
        metasync=False,  # one sync per commit: a power cut may undo the last, and never corrupts
        mode=0o777,
    )
    # Touching a page past the end of a truncated file is a SIGBUS, so look before reading any.
    expected = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
    if os.path.getsize(os.path.join(folder, "data.mdb")) < expected:
        with environment.begin(write=not read_only):  # touches no page, and holds other writers still
            cut_short = has_problems(folder)
        if cut_short:
            environment.close()
            raise damaged(folder, "its file is cut short")
    environment.reader_check()
    return environment


def damaged(folder: str, cause: object) -> InfraError:
    """Build the error for a damaged ledger, with the command that restores it."""
    home = os.path.dirname(folder)
    env = f" --env {os.path.basename(home)}" if os.path.dirname(home).endswith("/.barca/envs") else ""
    export = os.path.join(home, "metadata.db")
    way_back = (
        f"Rebuild it from its export: `barca state restore --from {shlex.quote(export)}{env}`."
        if os.path.exists(export)
        else f"Put a backup in its place: `barca state restore{env}`."
    )
    return InfraError(
        f"the ledger {folder} is damaged: {cause}", f"{way_back} Or start over: `barca state reset{env}`."
    )


def too_new(path: str, found: int) -> InfraError:
    return InfraError(
        f"{path} has format {found}, from a newer Barca, and this one reads up to format {FORMAT}",
        "Upgrade Barca.",
    )


@contextmanager
def translate_errors(folder: str) -> Iterator[None]:
    """Turn a failure of the disk or of LMDB into an `InfraError` that names its cause."""
    from msgspec import DecodeError

    try:
        yield
    except OSError as error:
        place = f"cannot use {error.filename}: " if error.filename else ""
        raise InfraError(f"{place}{error.strerror or error}", _fix_for(error.errno)) from None
    except lmdb.Error as error:
        number = _errno_of(folder, error)
        if number == errno.EAGAIN:  # a reader locks the byte at its process id
            raise InfraError(
                f"cannot use {folder}: a process with the same id, in another container, has it open",
                "Use a .barca from one container at a time. To share one, use `barca serve` and --server.",
            ) from None
        if isinstance(error, lmdb.ReadersFullError):
            raise InfraError(f"too many commands have {folder} open", "Wait for some to end.") from None
        if number:
            raise InfraError(f"cannot use {folder}: {os.strerror(number)}", _fix_for(number)) from None
        raise damaged(folder, error) from None
    except (DecodeError, struct.error, UnicodeDecodeError) as error:
        # What is read from a garbled page can go wrong in any of these ways, but so can a user's file.
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if reads_the_ledger(frame):
            raise damaged(folder, error) from None
        raise


def reads_the_ledger(frame: FrameType) -> bool:
    """Return whether a stack frame handles the ledger's bytes, and not a value or file of the user's."""
    module = str(frame.f_globals.get("__name__"))
    return module.startswith(_LEDGER_CODE) and not module.startswith(_USER_DATA_CODE)


def _errno_of(folder: str, error: lmdb.Error) -> int | None:
    """Return the system's error number behind an LMDB error, which keeps only its text."""
    if isinstance(error, _DAMAGE):
        return None
    # LMDB reports a write that was cut short as an input/output error.
    if os.path.isdir(folder) and not os.statvfs(folder).f_bavail:
        return errno.ENOSPC
    return next((number for number in errno.errorcode if str(error).endswith(os.strerror(number))), None)


def _fix_for(number: int | None) -> str:
    if number in (errno.ENOSPC, errno.EDQUOT):
        return "Free some disk space, and run the command again."
    if number in (errno.EACCES, errno.EPERM, errno.EROFS):
        return "Make it readable and writable for this user, and run the command again."
    if number in (errno.EMFILE, errno.EFBIG, errno.ENOMEM):
        return "Raise the limit that was reached (see `ulimit -a`), and run the command again."
    return "Run the command again once that is fixed. `barca doctor` checks this machine."


def _reserve_lock_file(path: str) -> None:
    """Allocate the lock file's blocks. LMDB maps it, and on a full disk touching a hole is a SIGBUS."""
    with suppress(FileNotFoundError):
        if os.stat(path).st_blocks * 512 >= _LOCK_FILE_SIZE:
            return
    if hasattr(os, "posix_fallocate"):
        with open(path, "ab") as file:
            os.posix_fallocate(file.fileno(), 0, _LOCK_FILE_SIZE)


def filesystem_of(path: str, mounts: str = "/proc/self/mountinfo") -> str | None:
    if not os.path.exists(mounts):
        return None
    device = os.stat(path).st_dev
    with open(mounts, encoding="utf-8", errors="replace") as lines:
        wanted = f" {os.major(device)}:{os.minor(device)} "
        return next((line.partition(" - ")[2].split()[0] for line in lines if wanted in line), None)


def has_problems(folder: str) -> bool:
    """Verify every page of a ledger without mapping it. A short file may lack only unused pages."""
    import subprocess

    from lmdb import verify

    try:
        if verify.verify(folder):
            return True
    except verify.VerifyError:
        return True
    # That passes a file that ends inside a large value. Copying it fails or crashes, so a child does.
    copy = "import lmdb, sys; lmdb.open(sys.argv[1], readonly=True, lock=False).copyfd(1, compact=True)"
    return subprocess.run([sys.executable, "-P", "-c", copy, folder], capture_output=True).returncode != 0
