"""The threads and Ray tasks that a step starts itself."""

import pytest

NESTED = """
import ray
def span():
    start = time.time()
    time.sleep(1)
    return start, time.time()
def most_at_once(spans): return max(sum(a <= t < b for a, b in spans) for t, _ in spans)
"""


def test_the_ray_tasks_of_all_steps_share_the_runs_capacity(project):
    project.pipeline(f"""{NESTED}
@asset(partitions={{"k": partitions(["a", "b"])}})
def spans(k):
    return ray.get([ray.remote(span).options(scheduling_strategy="SPREAD").remote() for _ in range(5)])
@asset(inputs={{"spans": collect(spans)}})
def most(spans):
    return [most_at_once([s for each in spans for s in each]), ray.cluster_resources()["CPU"]]
""")
    assert project.value("most", BARCA_CAPACITY="2") == [2, 2]


def test_nothing_deadlocks_at_a_capacity_of_one(project):
    project.pipeline("""
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as InGroup
        @asset()
        def waits():
            @ray.remote
            def depth(n): return n and 1 + ray.get(depth.remote(n - 1))
            @ray.remote(num_cpus=1)
            class Actor:
                def ask(self): return ray.get(depth.remote(0)) + 1
            actors = [Actor.remote() for _ in range(2)]
            group = ray.util.placement_group([{"CPU": 1}])
            where = ray.remote(lambda: ray.util.get_current_placement_group().id)
            return [
                ray.get(depth.remote(2)),
                ray.get(depth.options(num_cpus=8).remote(0)),
                ray.get([actor.ask.remote() for actor in actors]),
                ray.get(where.options(scheduling_strategy=InGroup(group)).remote()) == group.id,
            ]
    """)
    assert project.value("waits", BARCA_CAPACITY="1") == [2, 0, [1, 1], True]


def test_a_runs_cpus_are_freed_when_it_ends(project):
    project.pipeline("""
        import ray
        @task()
        def nests(): return ray.get(ray.remote(lambda: 1).remote())
    """)
    for _ in range(5):  # together they reserve more CPUs than Ray has
        assert project.json("run", "nests", "-o", "value", BARCA_CAPACITY="999")["final_output"] == 1


@pytest.mark.parametrize("capacity", [1, 2])
def test_ray_data_plans_for_the_capacity(project, capacity):
    project.pipeline("""
        import ray.data
        @asset()
        def data():
            rows = ray.data.range(4000).map_batches(lambda batch: {"id": batch["id"] * 2}).materialize()
            limit = ray.data.DataContext.get_current().execution_options.resource_limits.cpu
            return [int(rows.sum("id")), rows.num_blocks() <= 200, limit]
    """)
    assert project.value("data", BARCA_CAPACITY=str(capacity)) == [3999 * 4000, True, capacity]


def test_ray_hands_out_only_the_gpus_that_the_shell_sees(lone_project):
    """Ray reads the variable as it starts, so each value has an engine of its own."""
    lone_project.pipeline("""
        import psutil, ray
        @task()
        def gpus():
            (raylet,) = [p for p in psutil.Process(engine_pid()).children(True) if p.name() == "raylet"]
            in_a_task = ray.get(ray.remote(lambda: os.environ["CUDA_VISIBLE_DEVICES"]).remote())
            return [raylet.environ()["CUDA_VISIBLE_DEVICES"], in_a_task]
    """)
    for visible in ("1", ""):
        report = lone_project.json("run", "gpus", "-o", "value", CUDA_VISIBLE_DEVICES=visible)
        assert report["final_output"] == [visible, visible]


def test_idle_threads_sleep_sooner_unless_the_user_has_chosen_and_no_hash_changes(project):
    project.pipeline("""
        import ctypes
        @asset()
        def native():
            getenv = ctypes.CDLL(None).getenv
            getenv.restype = ctypes.c_char_p
            return [str(getenv(name)) for name in (b"OPENBLAS_THREAD_TIMEOUT", b"GOMP_SPINCOUNT")]
        @asset()
        def reads(): return os.environ.get("OPENBLAS_THREAD_TIMEOUT")
    """)
    assert project.value("native") == ["b'16'", "b'10000'"]
    chosen = {"OPENBLAS_THREAD_TIMEOUT": "30", "OMP_WAIT_POLICY": "active"}
    assert project.value("native", "--refresh", "native", **chosen) == ["b'30'", "None"]
    assert project.value("reads") is None and project.executed("reads") == 0
