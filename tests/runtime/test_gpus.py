"""Handing out the GPUs of one machine. They are logical: only `CUDA_VISIBLE_DEVICES` says they exist."""

from barca.runtime.dispatch.events import Limits
from barca.runtime.dispatch.resources import Resources
from barca.system import limits


def test_a_fraction_needs_room_on_one_gpu():
    resources, most = Resources(Limits(4, 4, gpus=["3", "5"])), (("GPU", 0.6),)
    assert [resources.hold(most), resources.hold(most)] == [["3"], ["5"]]
    assert not resources.fits(most) and resources.fits((("GPU", 0.4),))
    resources.free(most, ["5"])
    assert resources.fits((("GPU", 1),)) and not resources.fits((("GPU", 2),))
    resources.free(most, ["3"])
    assert resources.hold((("GPU", 8),)) == ["3", "5"]


def test_the_shells_variable_is_read_as_cuda_reads_it():
    found = [limits.gpus({"CUDA_VISIBLE_DEVICES": each}) for each in ("", "2, 0,-1,1", "GPU-a,GPU-b")]
    assert found == [[], ["2", "0"], ["GPU-a", "GPU-b"]]


def test_each_step_has_its_own_gpu_in_a_worker_that_used_no_other(lone_project):
    project = lone_project
    project.env |= {"CUDA_VISIBLE_DEVICES": "3,5", "BARCA_CAPACITY": "2"}
    project.pipeline("""
        def seen(): return os.environ["CUDA_VISIBLE_DEVICES"]
        def meet(name):
            trace("met", name)
            while len((OUT / "met").read_text().split()) < 2:
                time.sleep(0.02)
            return [os.getpid(), seen(), *parallel(seen)]

        @asset()
        def first(): return [os.getpid(), seen()]
        @asset(gpus=1, inputs={"_": first})
        def left(_): return meet("left")
        @asset(gpus=0.5, inputs={"_": first})
        def right(_): return meet("right")
        @asset(gpus=2, inputs={"a": left, "b": right})
        def large(a, b): return [seen(), bytes(5 << 20)]
        @asset(inputs={"a": first, "b": left, "c": right, "d": large})
        def last(a, b, c, d): return [a, b, c, d[0], seen()]
        @asset(gpus=1, partitions={"k": partitions(list(range(8)))})
        def keyed(k): trace("keyed", seen())
    """)
    first, left, right, large, last = project.value("last")
    assert sorted([left[1:], right[1:]]) == [["3", "3"], ["5", "5"]]
    assert len({first[0], left[0], right[0]}) == 3
    assert first[1] == large == last == "3,5"
    assert project.executed("last") == 0
    assert project.executed("keyed") == 8 and set(project.lines("keyed")) == {"3", "5"}


def test_with_no_gpu_a_step_runs_and_a_note_says_so(lone_project):
    lone_project.pipeline("@asset(gpus=1)\ndef model(): return 1")
    done = lone_project.cli("get", "model", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0 and "gpus=1, which this machine does not have" in done.stderr
