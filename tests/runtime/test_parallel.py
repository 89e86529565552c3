"""`parallel` and `parallel_map`, from inside a step."""

import pytest

from barca import ParallelError, parallel, parallel_map


def test_outside_a_run_branches_are_plain_calls():
    half, failed = parallel_map(lambda n, top: top / n, [2, 0], top=1)
    assert half == 0.5
    assert isinstance(failed, ParallelError) and "ZeroDivisionError" in failed.error
    assert parallel() == []


def test_a_result_in_place_of_a_call_is_refused():
    with pytest.raises(TypeError, match="got a list"):
        parallel([int, int])


@pytest.mark.parametrize("capacity", [1, 2])
def test_nested_branches_finish_on_a_bounded_number_of_processes(project, capacity):
    project.pipeline("""
        @task()
        def leaf(x):
            trace("pids", os.getpid())
            return x * x
        @task()
        def branch(n):
            trace("pids", os.getpid())
            return sum(parallel_map(leaf, range(n)))
        @task(partitions={"k": partitions(range(4))})
        def root(k):
            trace("pids", os.getpid())
            return parallel_map(branch, range(8))[k + 2]
    """)
    result = project.json("run", "root", BARCA_CAPACITY=str(capacity))
    assert result["final_output"] == {"k=0": 1, "k=1": 5, "k=2": 14, "k=3": 30}
    assert len(set(project.lines("pids"))) <= 8 * capacity  # for 148 calls, three deep


def test_a_branch_that_raises_or_crashes_costs_only_itself(project):
    project.pipeline("""
        import datetime
        @task()
        def check(n):
            trace("ran", n)
            if n == 3: raise ValueError("no good")
            if n == 12: os._exit(7)
            return {datetime.date(2026, 1, n)}
        @task()
        def root():
            results = parallel_map(check, range(1, 21))
            return [r.error if isinstance(r, ParallelError) else r.pop().day for r in results]
    """)
    results = project.json("run", "root")["final_output"]
    assert "exited with code 7" in results.pop(11)
    assert "ValueError: no good" in results.pop(2)
    assert results == [n for n in range(1, 21) if n not in (3, 12)]
    assert sorted(map(int, project.lines("ran"))) == list(range(1, 21))


def test_a_value_that_cannot_come_back_fails_the_caller(project):
    project.pipeline("""
        @task()
        def lazy(n): return (n for _ in "ab")
        @task()
        def root(): return parallel_map(lazy, [1])
    """)
    error = project.error("run", "root")["error"]
    assert "BranchResultError" in error and "generator" in error


def test_threads_of_one_step_each_get_their_own_results(project):
    project.pipeline("""
        from concurrent.futures import ThreadPoolExecutor
        @task()
        def root():
            with ThreadPoolExecutor(3) as threads:
                return list(threads.map(lambda n: parallel_map(str, range(n)), [1, 2, 3]))
    """)
    assert project.json("run", "root")["final_output"] == [["0"], ["0", "1"], ["0", "1", "2"]]


def test_what_a_branch_reads_counts_for_the_asset_that_called_it(project):
    project.write("a.txt", "1")
    project.pipeline("""
        def read(name): return Path(name).read_text()
        @asset()
        def texts(): return parallel_map(read, ["a.txt"])
    """)
    assert project.value("texts") == ["1"]
    project.write("a.txt", "2")
    assert project.value("texts") == ["2"]
