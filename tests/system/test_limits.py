"""The cores and memory that a container allows."""

import os
import subprocess
from pathlib import Path

import pytest
from support.harness import BARCA

from barca.system import limits

GIB = 1 << 30
V2 = "30 25 0:26 {root} {base}/cg rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = """31 25 0:27 {root} {base}/cpu rw - cgroup cgroup rw,cpu,cpuacct
32 25 0:28 {root} {base}/cpuset rw - cgroup cgroup rw,cpuset
33 25 0:29 {root} {base}/memory rw - cgroup cgroup rw,memory"""
V1_GROUPS = "4:memory:/docker/abc\n3:cpuset:/\n2:cpu,cpuacct:/docker/abc\n0::/"


def v1_files(folder, quota, memory):
    return {
        f"cpu/{folder}/cpu.cfs_quota_us": quota,
        f"cpu/{folder}/cpu.cfs_period_us": 100000,
        f"memory/{folder}/memory.limit_in_bytes": memory,
    }


CASES = {
    "v2 in a container": (V2, "/", "0::/", {"cg/cpu.max": "200000 100000", "cg/memory.max": GIB}, 2, 1),
    "v2 without limits": (V2, "/", "0::/", {"cg/cpu.max": "max 100000", "cg/memory.max": "max"}, 64, 256),
    "v2 with part of a core": (V2, "/", "0::/", {"cg/cpu.max": "25000 100000"}, 1, 256),
    "v2 above the machine": (
        V2,
        "/",
        "0::/",
        {"cg/cpu.max": "9900 100", "cg/memory.max": 999 * GIB},
        64,
        256,
    ),
    "v2 limited by an ancestor": (
        V2,
        "/",
        "0::/pod/app",
        {
            "cg/pod/cpu.max": "250000 100000",
            "cg/pod/app/cpu.max": "800000 100000",
            "cg/pod/memory.max": 4 * GIB,
            "cg/pod/app/memory.max": "max",
            "cg/other/cpu.max": "100000 100000",
        },
        3,
        4,
    ),
    "v1 in a container": (V1, "/docker/abc", V1_GROUPS, v1_files(".", 400000, 2 * GIB), 4, 2),
    "v1 on the host": (V1, "/", V1_GROUPS, v1_files("docker/abc", 400000, 2 * GIB), 4, 2),
    "v1 without limits": (V1, "/", V1_GROUPS, v1_files("docker/abc", -1, 9223372036854771712), 64, 256),
    "no cgroups": ("", "/", "", {}, 64, 256),
}


@pytest.mark.parametrize("case", CASES)
def test_limits_on_a_host_with_64_cores_and_256_gib(tmp_path, monkeypatch, case):
    mounts, root, groups, files, cores, gib = CASES[case]
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 256, "SC_PAGE_SIZE": GIB}.get)
    for name, text in (
        files | {"mountinfo": mounts.format(root=root, base=tmp_path), "cgroup": groups}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n" if text else "")
    assert (limits.cores(str(tmp_path)), limits.memory(str(tmp_path))) == (cores, gib * GIB)


@pytest.fixture
def one_core_cgroup():
    """A new cgroup below this process's own, with a quota of one core."""
    if limits.cores() < 2:
        pytest.skip("a limit of one core would change nothing here")
    for parent in reversed(limits._cgroup_folders("cpu", "/proc/self")):
        group = Path(parent, f"barca-test-{os.getpid()}")
        if os.access(parent, os.W_OK):
            group.mkdir()
            try:
                for file in (group / "cpu.max", group / "cpu.cfs_quota_us"):
                    if file.exists():
                        file.write_text("100000")  # of the default period's 100,000 microseconds
                        yield group
                        return
            finally:
                group.rmdir()
    pytest.skip("this user cannot create a cgroup with a CPU quota")


def test_the_pool_and_native_threads_keep_to_a_real_cgroup(one_core_cgroup, lone_project):
    project = lone_project
    del project.env["BARCA_POOL_SIZE"]
    project.pipeline("""
        @asset(partitions={"k": partitions(["a", "b", "c", "d"])})
        def busy(k):
            trace("events", "start")
            time.sleep(0.3)
            trace("events", "end")
            import duckdb, numpy, polars, pyarrow, threadpoolctl
            counts = [each["num_threads"] for each in threadpoolctl.threadpool_info()]
            counts += [polars.thread_pool_size(), pyarrow.cpu_count()]
            trace("threads", {*counts, *duckdb.sql("select current_setting('threads')").fetchall()[0]})
            return k
    """)
    subprocess.run(
        [BARCA, "get", "busy"],
        cwd=project.root,
        env=project.env | {"BARCA_ENGINE": "off"},
        preexec_fn=lambda: (one_core_cgroup / "cgroup.procs").write_text("0"),
        check=True,
        capture_output=True,
        timeout=120,
    )
    assert project.lines("events") == ["start", "end"] * 4
    assert project.lines("threads") == ["{1}"] * 4
