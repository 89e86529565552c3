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
