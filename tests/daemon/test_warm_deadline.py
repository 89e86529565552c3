from unittest.mock import Mock

from barca.daemon import prewarm
from barca.runtime.messages import Warm


def test_workers_that_never_finish_warming_are_replaced(monkeypatch, tmp_path):
    monkeypatch.setattr(prewarm, "_WARM_SECONDS", 0.05)
    workers = prewarm.PrewarmedJob(Mock(folder=str(tmp_path)), Mock(), 0)
    workers._pool, workers._warming = Mock(), {1}
    pool = workers.pool(Warm(str(tmp_path), 1, {}, []), False, set())
    pool.discard_workers.assert_called_once()
