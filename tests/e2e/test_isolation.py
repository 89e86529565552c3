"""A step's result does not depend on which steps shared its worker."""

import pytest

ONE_WORKER = {"BARCA_POOL_SIZE": "1"}


@pytest.mark.parametrize("where", ["project", "cluster_project"])
def test_an_isolated_step_has_a_process_of_its_own_that_ends_cleanly(where, request):
    """first -> alone[3 keys] -> last"""
    project = request.getfixturevalue(where)
    project.pipeline("""
        import atexit
        log = (OUT / "unflushed").open("a")
        @asset()
        def first():
            trace("first")
            return os.getpid()
        @asset(inputs={"_first": first}, partitions={"k": partitions([1, 2, 3])}, isolated=True)
        def alone(k, _first):
            log.write(f"{k}\\n")
            atexit.register(print, f"goodbye from {k}")
            return [os.getpid(), "x" * 5_000_000]
        @asset(inputs={"first": first, "alone": collect(alone)})
        def last(first, alone):
            trace("processes", len({pid for pid, _ in alone} - {first, os.getpid()}))
    """)
    done = project.cli("get", "last", **ONE_WORKER)
    assert done.returncode == 0, done.stderr
    assert project.lines("processes") == ["3"]
    assert project.lines("first") == ["x"]
    assert sorted(project.lines("unflushed")) == ["1", "2", "3"]
    assert all(f"[pipeline.py:alone[k={k}]] goodbye from {k}" in done.stderr for k in (1, 2, 3))
    assert "attempt" not in done.stderr
