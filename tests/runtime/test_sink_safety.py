"""What is published survives other environments, short answers from a source, and runs that overlap."""

import json
import shutil
import subprocess
import sys

import fsspec
import pytest
from support.harness import until

KEYED = """
    import json
    @sensor()
    def feed():
        if "slow" in os.environ["FEED"]:
            gate()
        return json.loads(os.environ["FEED"])

    @asset(partitions={{"k": partitions_from(feed)}})
    @sink("{base}/files/v.json"{more})
    @sink("{base}/set/"{more})
    def v(k, feed):
        trace("ran", k)
        return feed

    @asset(inputs={{"parts": collect(v)}})
    def total(parts): return len(parts)

    @task(inputs={{"_total": total}})
    def wait(_total):
        trace("wait")
        while not (OUT / "end").exists():
            time.sleep(0.02)
"""


class Lake:
    """A folder or a bucket, with the two sinks of `KEYED` in it."""

    def __init__(self, project, fs, base):
        self.project, self.fs, self.base = project, fs, base
        self.declare()

    def declare(self, more=""):
        self.project.pipeline(KEYED.format(base=self.base, more=more))

    def held(self, folder):
        names = [name for name in self.fs.find(f"{self.base}/{folder}") if "_barca_sink.json" not in name]
        return sorted(json.loads(self.fs.cat_file(name)) for name in names)

    def both(self):
        assert self.held("files") == self.held("set")
        return self.held("set")


@pytest.fixture(params=["folder", "bucket"])
def lake(project, request, monkeypatch):
    if request.param == "folder":
        return Lake(project, fsspec.filesystem("file", auto_mkdir=True), str(project.outside / "lake"))
    s3 = request.getfixturevalue("s3")
    base = s3.pop("BARCA_REMOTE_URI") + "/lake"
    project.env |= s3
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    options = {"key": "dummy", "secret": "dummy", "endpoint_url": s3["AWS_ENDPOINT_URL"]}
    return Lake(project, fsspec.filesystem("s3", use_listings_cache=False, **options), base)


def feed(**versions):
    return {"FEED": json.dumps(versions)}


def removals(report):
    steps = report["steps"]
    return [(each["removed"], each["refused"], each["names"]) for s in steps for each in s.get("sinks", ())]


def test_a_sink_is_its_environments_until_it_is_handed_over(project, lake):
    prod, dev = feed(a="p1", b="p2", c="p3"), feed(a="d1", b="d2")
    project.executed("--env", "prod", **prod)
    for flags in ([], ["--dry-run"], ["--prune"]):
        error = project.error("get", "--env", "dev", *flags, **dev)
        assert error["code"] == 2 and "belongs to env prod" in error["error"] and "/set/" in error["error"]
        assert all(fix in error["remediation"] for fix in ("{env}", 'envs=["prod"]', "--take-over"))
    assert project.executed("feed", "--env", "dev", **dev) == 1
    project.json("get", "--env", "dev", "--take-over", "--dry-run", **dev)
    assert (lake.both(), len(project.lines("ran"))) == (["p1", "p2", "p3"], 3)

    done = project.cli("get", "--env", "dev", "--take-over", **dev)
    assert "takes it over from prod" in done.stderr and "did not write" not in done.stderr
    assert (done.returncode, lake.both()) == (0, ["d1", "d2"])
    assert "belongs to env dev" in project.error("get", "--env", "prod", **prod)["error"]
    project.executed("--env", "prod", "--take-over", **prod)

    lake.declare(', envs=["prod"]')
    assert project.value("total", "--env", "dev", **feed()) == 0
    lake.declare()
    shutil.rmtree(project.root / ".barca")
    error = project.error("get", "--env", "dev", **dev)
    assert error["code"] == 2 and "/set/ of v belongs to env prod" in error["error"]
    assert lake.both() == ["p1", "p2", "p3"]


def test_ledgers_name_the_owner_where_nothing_else_does(project):
    project.pipeline('@asset()\n@sink("v.json")\ndef v(): return os.environ["BARCA_ENV"]')
    project.executed("--env", "prod")
    shutil.rmtree(project.root / ".barca/sinks")
    assert "belongs to env prod" in project.error("get", "--env", "dev")["error"]
    project.executed("--env", "prod")
    project.edit('"v.json"', '"./v.json"')
    assert "belongs to env prod" in project.error("get", "--env", "dev")["error"]

    project.edit('"./v.json"', '"v.json"')
    project.executed("--env", "dev", "--take-over")
    shutil.rmtree(project.root / ".barca/sinks")
    for env in ("dev", "prod"):
        assert "was written by envs dev, prod" in project.error("get", "--env", env)["error"]
    project.edit('"v.json"', '"v.json", envs=["prod"]')
    project.edit("@asset()", '@asset()\n@sink("{env}/v.json")')
    assert project.executed("--env", "prod") == project.executed("--env", "dev") == 0
    held = [json.loads((project.root / folder / "v.json").read_text()) for folder in (".", "prod", "dev")]
    assert held == ["prod", "prod", "dev"]


def test_a_short_answer_removes_nothing_without_leave(project, lake):
    project.executed(**feed(a=1, b=2, c=3, d=4))
    half = project.json("get", **feed(a=1, b=2))
    assert removals(half) == [(2, 0, ["v_k_c.json", "v_k_d.json"]), (2, 0, ["k=c/", "k=d/"])]
    for short in (feed(), feed(z=9)):
        done = project.cli("get", "--json", **short)
        report = json.loads(done.stdout)
        assert done.returncode == 1 and "would remove 2 of its 2 keys" in report["error"]
        assert [each[:2] for each in removals(report)] == [(0, 2), (0, 2)]
        assert [step["status"] for step in report["steps"]] == ["ran", "failed", "skipped"]
    assert "takes --prune" in project.cli("get", "--dry-run", "--pretty", **short).stdout
    assert removals(project.json("get", "--dry-run", "--prune", **short))[1] == (2, 0, ["k=a/", "k=b/"])
    assert lake.both() == [1, 2]
    assert (project.value("total", "--prune", **short), lake.both()) == (1, [9])
    lake.declare(", prune=True")
    assert (project.value("total", **feed()), lake.both()) == (0, [])


def test_the_python_api_and_a_server_take_both_flags(project):
    project.pipeline("""
        @sensor()
        def feed(): return (OUT / "feed").read_text().split()

        @asset(partitions={"k": partitions_from(feed)})
        @sink("out/v.json")
        def v(k): return k
    """)

    def python(keys, call):
        (project.outside / "feed").write_text(keys)
        command = [sys.executable, "-c", f"import barca; barca.get('v', {call})"]
        return subprocess.run(command, cwd=project.root, env=project.env, capture_output=True).returncode

    assert python("a", "env='dev'") == 0
    assert [python("b", f"take_over=True, prune={prune}") for prune in (False, True)] == [1, 0]
    server = project.serve("--env", "prod")
    url = f"--server=http://127.0.0.1:{server.port}"
    (project.outside / "feed").write_text("c")
    assert project.error("get", "v", url)["code"] == project.error("get", "v", url, "--dry-run")["code"] == 2
    assert "--prune" in project.error("get", "v", url, "--take-over")["error"]
    assert removals(project.json("get", "v", url, "--take-over", "--prune")) == [(1, 0, ["v_k_b.json"])]
    assert [path.name for path in (project.root / "out").iterdir()] == ["v_k_c.json"]


def test_a_removal_is_reported_by_a_command_that_had_to_start_the_engine(lone_project):
    project = lone_project
    project.pipeline('@asset(partitions={"k": partitions(["a", "b"])})\n@sink("v.json")\ndef v(k): return k')
    project.executed()
    project.cli("engine", "stop")
    project.edit('["a", "b"]', '["c"]')
    assert removals(project.json("get")) == [(2, 0, ["v_k_a.json", "v_k_b.json"])]


@pytest.mark.parametrize("later", [{"a": "new", "c": "new too"}, {"a": "first"}], ids=["writes", "reverts"])
def test_the_run_that_started_later_wins(project, lake, later):
    project.executed(**feed(a="first"))
    earlier = project.start("get", **feed(a="slow", b="slow"))
    until((project.outside / "waiting").exists)
    project.executed(**feed(**later))
    (project.outside / "go").touch()
    assert earlier.wait(60) == 0
    assert lake.both() == sorted(later.values())
    assert "kept the newer result of another run" in (project.outside / "log0").read_text()


def test_an_earlier_run_on_another_machine_leaves_a_dataset_alone(project, lake):
    shutil.copytree(project.root, other := project.outside / "other")
    earlier = project.start("get", **feed(a="slow", b="slow"))
    until((project.outside / "waiting").exists)
    assert project.cli("get", cwd=other, **feed(a="new", c="new too")).returncode == 0
    (project.outside / "go").touch()
    assert (earlier.wait(60), lake.held("set")) == (0, ["new", "new too"])


def test_a_later_run_undoes_what_an_earlier_one_wrote_meanwhile(project, lake):
    project.executed(**feed(a="first"))
    earlier = project.start("get", **feed(a="slow", b="slow"))
    until((project.outside / "waiting").exists)
    later = project.start("run", "wait", **feed(a="first"))
    until(lambda: project.lines("wait"))
    (project.outside / "go").touch()
    assert earlier.wait(60) == 0
    (project.outside / "end").touch()
    assert (later.wait(60), lake.both()) == (0, ["first"])


@pytest.mark.parametrize("outlasts", [False, True])
def test_a_refresh_wins_over_a_later_run_that_is_served_the_old_result(project, outlasts):
    project.pipeline("""
        @asset(deterministic=False)
        @sink("v.json")
        def v():
            if again := (OUT / "ran").exists():
                gate()
            trace("ran")
            return "new" if again else "old"

        @task(inputs={"_v": v})
        def wait(_v):
            trace("wait")
            while not (OUT / "end").exists():
                time.sleep(0.02)
    """)
    project.executed()
    refresh = project.start("get", "--refresh", "v")
    until((project.outside / "waiting").exists)
    later = project.start("run", "wait") if outlasts else project.start("get")
    until(lambda: project.lines("wait") or later.poll() is not None)
    (project.outside / "go").touch()
    assert refresh.wait(60) == 0
    (project.outside / "end").touch()
    assert (later.wait(60), (project.root / "v.json").read_text()) == (0, '"new"')


def test_a_refused_removal_fails_a_checked_node_that_has_no_keys_left(project):
    project.pipeline("""
        def keys(): return os.environ["KEYS"].split()

        @asset(partitions={"k": partitions(keys())})
        @sink("v.json")
        def v(k): return k

        @check(v)
        def fine(v): assert v
    """)
    project.executed(KEYS="a")
    error = project.error("get", "v", KEYS="")
    assert (error["code"], error["node"]) == (1, "pipeline.py:v") and (project.root / "v_k_a.json").exists()


def test_a_run_mends_a_mixed_dataset(project, lake):
    project.executed(**feed(a=1, b=2))
    for name in ("k=a/part-1.jsonl", "k=b/day=1/part-0.jsonl", "k=b/mine.json", "k=z/part-0.jsonl"):
        lake.fs.pipe_file(f"{lake.base}/set/{name}", b"9" if name.endswith("k=z/part-0.jsonl") else b"7")
    done = project.cli("get", **feed(a=1, b=2))
    assert "deleted 2 files that did not belong" in done.stderr and lake.held("set") == [1, 2, 7, 9]


def test_renaming_a_node_leaves_its_files_as_they_are(project, lake):
    project.executed(**feed(a=1, b=2, c=3))
    project.edit("def v(", "def w(")
    project.edit("collect(v)", "collect(w)")
    done = project.cli("get", **feed(a=1, b=2))
    assert (done.returncode, lake.both()) == (0, [1, 2]) and "did not write" not in done.stderr


def test_a_dataset_survives_a_rename_and_is_no_other_assets(project):
    project.pipeline('@asset()\n@sink("set/")\ndef old(): return 1')
    project.executed()
    project.edit("def old(): return 1", "def new(): return 2")
    project.executed()
    shutil.rmtree(project.root / ".barca")
    project.edit("def new(", "def newer(")
    (project.root / "pipeline.py").rename(project.root / "moved.py")
    project.executed()
    shutil.rmtree(project.root / ".barca")
    project.edit("def newer(): return 2", "def other(): return 3", "moved.py")
    assert "it is the dataset of moved.py:newer" in project.error("get")["error"]
    assert (project.root / "set/part-0.jsonl").read_text() == "2\n"
    project.executed("--take-over")
    assert (project.root / "set/part-0.jsonl").read_text() == "3\n"


def test_bytes_and_text_are_written_as_they_are(project):
    project.pipeline("""
        class Html(str): pass

        @asset()
        @sink("plot.png")
        @sink("plot")
        def plot(): return b"\\x89PNG\\r\\n"

        @asset()
        @sink("text.txt")
        @sink("text")
        @sink("text.csv", serializer="raw")
        @sink("text.json")
        def text(): return "caf\\u00e9\\r\\n"

        @asset()
        @sink("page.html")
        def page(): return Html("<p>")

        @asset()
        @sink("cube.nc")
        @sink("cube")
        @sink("cube.geojson", serializer="json")
        def cube(): return {"a": 1}
    """)
    (project.root / "text.txt").write_text("mine")
    (project.root / "page.html").write_text("<p>")
    done = project.cli("get")
    assert done.returncode == 1 and "sink cube.nc: Barca can write only bytes or text" in done.stderr
    assert done.stderr.count("did not write") == 1 and "sink text.txt: replaced 1 file" in done.stderr
    held = {path.name: path.read_bytes() for path in project.root.glob("[ptc]*") if path.suffix != ".py"}
    assert held == {
        **dict.fromkeys(["plot.png", "plot"], b"\x89PNG\r\n"),
        **dict.fromkeys(["text.txt", "text", "text.csv"], "café\r\n".encode()),
        **dict.fromkeys(["cube", "cube.geojson"], b'{"a":1}'),
        "text.json": '"café\\r\\n"'.encode(),
        "page.html": b"<p>",
    }
