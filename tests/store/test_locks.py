import subprocess
import sys
from contextlib import closing

from barca.store.ledger.locks import Locks


def test_releasing_several_offsets_frees_those_and_none_between(tmp_path):
    path = str(tmp_path / "claims")
    look = f"from barca.store.ledger.locks import Locks; print(*filter(Locks({path!r}).is_held, range(12)))"
    with closing(Locks(path)) as locks:
        assert all(map(locks.take, range(1, 11)))
        locks.release()
        locks.release(9, 3, 2, 5, 3, 8, 7)
        assert subprocess.check_output([sys.executable, "-c", look], text=True) == "1 4 6 10\n"


def test_taking_several_offsets_takes_all_that_are_free(tmp_path):
    path = str(tmp_path / "claims")
    take = (
        f"from barca.store.ledger.locks import Locks; locks = Locks({path!r}); "
        "print(*locks.take_each([9, 1, 2, 3, 4, 7, 8]), flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with closing(Locks(path)) as locks:
        assert locks.take_each([3, 5]) == []
        with subprocess.Popen([sys.executable, "-c", take], **pipes) as other:
            refused, held = other.stdout.readline(), list(filter(locks.is_held, (0, 1, 2, 4, 6, 7, 8, 9, 10)))
            other.communicate("\n")
    assert (refused, held) == ("3\n", [1, 2, 4, 7, 8, 9])
