"""A cluster that grows from no workers, and loses a node while it runs."""

import json

from support.harness import until


def test_work_waits_for_the_first_node_and_a_lost_node_costs_only_what_was_not_persisted(
    tmp_path, empty_cluster
):
    cluster = empty_cluster
    with cluster.project(tmp_path) as project:
        project.pipeline("""
            def held(name):
                trace(name)
                gate()
            @asset()
            def early():
                trace("early")
                return 1
            @asset(inputs={"early": early})
            def large(early): return os.urandom(early * 5 << 20)
            @asset(inputs={"large": large})
            def start(large): return large[:8].hex()
            @asset(inputs={"early": early})
            def late(early):
                held("late")
                return early + 1
            @task()
            def once(): held("once")
            @task(retries=2)
            def twice(): held("twice")
            @task(inputs={"start": start, "large": large, "late": late})
            def report(start, large, late): trace("report", [start == large[:8].hex(), late])
        """)
        run = project.start("run", "report,once,twice", "--json", BARCA_COMM_COST_SECONDS="0")
        until(lambda: "is waiting for a node with a CPU" in "".join(project.lines("log0")))
        until(lambda: cluster.demand() == [{"CPU": 1}] * 3)

        first = cluster.add_node(3)
        until(lambda: all(map(project.lines, ("late", "once", "twice"))))
        # `late` has taken the last CPU, so that `large` has no writer and is only in the object store.
        cluster.kill(first)
        (project.outside / "go").touch()
        cluster.add_node(2)
        assert run.wait(120) == 1
        starts = {name: len(project.lines(name)) for name in ("early", "late", "once", "twice")}
        report, log = project.lines("report"), project.lines("log0")
    assert (starts, report) == ({"early": 1, "late": 2, "once": 1, "twice": 2}, ["[True, 2]"])
    assert "Plasma" not in "".join(log)
    error = next(json.loads(line) for line in log if line.startswith('{"error"'))
    assert error["node"] == "pipeline.py:once" and "its node left the cluster" in error["error"]
