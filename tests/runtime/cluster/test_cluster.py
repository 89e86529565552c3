"""Runs on a real cluster: a head with no CPUs, and two nodes that cannot see the project."""

import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from support.harness import alive, until

EXAMPLE = Path(__file__).parents[3] / "examples" / "flights"


def errors_of(project, *arguments, **env):
    """By the name of each step that failed, its error."""
    assert project.cli(*arguments, **env).returncode == 1
    with closing(sqlite3.connect(project.root / ".barca" / "metadata.db")) as history:
        failed = history.execute(
            "select node_id, error_message from materializations where status = 'failed'"
        )
        return {node.partition(":")[2]: error for node, error in failed}


def test_flights_gives_the_same_values_here_and_on_the_cluster_and_each_reuses_the_other(cluster_project):
    project = cluster_project
    shutil.copytree(EXAMPLE, project.root, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".barca"))
    there = project.json("get", "report", "-o", "value")
    assert there["final_output"]["flights"] == 336_776
    assert project.executed("report", "--ray", "local") == 1  # the sensor

    here = project.json("get", "report", "-o", "value", "--refresh-all", "--ray", "local")
    assert here["final_output"] == there["final_output"]
    assert project.executed("report") == 1

    project.edit("desc, name", "desc, name limit 5", "queries/carriers.sql")
    result = project.json("get", "report", "-o", "value")
    assert result["steps_executed"] == 3
    assert result["final_output"]["carriers"] == there["final_output"]["carriers"][:5]


def test_steps_run_on_the_nodes_that_have_what_they_ask_for(cluster_project, ray_cluster):
    project = cluster_project
    project.write("data/rates.txt", "3")
    project.write("tools.py", "def rate():\n    return int(open('data/rates.txt').read())")
    project.pipeline(f"""
        import subprocess
        from tools import rate
        def node():
            return dict(os.environ)["NODE" + "_NAME"]
        @asset(gpus=1, memory="100MB")
        def trained():
            trace("gpu", os.environ["CUDA_VISIBLE_DEVICES"])
            return os.urandom(300_000).hex()
        @asset(inputs={{"trained": trained}}, resources={{"licence": 1}}, weight=8)
        def licensed(trained):
            trace("node", node())
            trace("sees", subprocess.getoutput("ls -A {ray_cluster.hidden}"))
            print("from afar", end="")
            return len(trained) * rate()
        def times(x):
            return x * rate()
        @asset(partitions={{"k": partitions([1, 2, 3, 4])}})
        def fanned(k):
            return sum(parallel_map(times, [k, 1]))
        @asset(inputs={{"licensed": licensed, "fanned": collect(fanned)}})
        def total(licensed, fanned):
            return [licensed, fanned]
    """)
    done = project.cli("get", "total", "-o", "value", "--json")
    assert '"final_output":[1800000,[6,9,12,15]]' in done.stdout, done.stderr
    assert "[pipeline.py:licensed] from afar" in done.stderr
    assert project.lines("gpu") in (["0"], ["1"])
    assert (project.lines("node"), project.lines("sees")) == (["two"], [""])

    project.edit('gpus=1, memory="100MB"', "gpus=0.5")
    assert project.status()["fanned"]["cache"]["state"] == project.states()["trained"] == "cached"
    project.write("data/rates.txt", "4")
    assert project.status()["fanned"]["cache"]["changed"] == ["file data/rates.txt"]


def test_what_stayed_on_the_head_is_an_error_that_says_so(cluster_project, ray_cluster):
    project = cluster_project
    project.write("barca.toml", '[cluster]\nexclude = ["raw"]')
    project.write("raw/a.csv", "x\n1")
    project.pipeline(f"""
        @asset()
        def hopeful():
            try:
                return open("raw/a.csv").read()
            except BaseException:
                return "nothing"
        @sensor()
        def listed(): return file_versions("**/*.csv")
        @asset()
        def computed(): return os.environ.get("".join(["REG", "ION"]), "none")
        @asset()
        def writes():
            Path("notes.txt").write_text("x")
        @asset()
        def absolute(): return os.path.exists("{project.root}/barca.toml")
        @asset()
        def place(): return str(Path(__file__).parent)
        @asset(env=["DECLARED"])
        def fine():
            Path("scratch").write_text("x")
            os.remove("scratch")
            told = [os.environ["NAMED_TOKEN"], os.environ["DECLARED"]]
            trace("environment", Path("/proc/self/environ").read_bytes().hex())
            trace("values", " ".join(os.environ.values()))
            return told
    """)
    secrets = {"NAMED_TOKEN": "s3cr3t-1", "DECLARED": "s3cr3t-2", "OTHER_TOKEN": "s3cr3t-3", "REGION": "eu"}
    errors = errors_of(project, "get", **secrets)
    assert errors.keys() == {"hopeful", "listed", "computed", "writes", "absolute", "place"}
    assert "raw/a.csv, which was left out" in errors["hopeful"] and "[cluster] exclude" in errors["hopeful"]
    assert 'Add env=["REGION"]' in errors["computed"]
    assert "wrote notes.txt" in errors["writes"]
    assert "the project's path on the head" in errors["absolute"]
    assert "holds a path into a node's copy" in errors["place"]

    assert project.value("fine", **secrets) == ["s3cr3t-1", "s3cr3t-2"]
    assert "s3cr3t-3" not in project.lines("values")[0]
    logs = ray_cluster.logs
    assert logs and not [path for path in logs if b"s3cr3t" in path.read_bytes()]


def test_no_way_round_the_copy_gives_a_result_that_the_head_would_not(cluster_project):
    project = cluster_project
    project.write("barca.toml", '[cluster]\nexclude = ["raw"]')
    for name in ("raw/a.csv", "../beside/a.csv", ".git/HEAD", "env/pyvenv.cfg", "data/a.txt"):
        project.write(name, "1")
    project.pipeline("""
        import glob, subprocess
        @asset()
        def child(): return subprocess.getoutput("cat raw/a.csv | wc -c")
        @asset()
        def child_lists(): return subprocess.getoutput("ls raw")
        @asset()
        def climbs(): return glob.glob("../beside/*.csv")
        @asset()
        def peeks(): return (Path(__file__).parents[1] / "beside").exists()
        @asset()
        def drops(): Path("../out.txt").write_text("x")
        @asset()
        def commit():
            try:
                return open(".git/HEAD").read()
            except OSError:
                return "unknown"
        @asset()
        def fine():
            return [subprocess.getoutput("env true"), os.path.exists("../nothing"), Path.cwd().parent.name]
    """)
    errors = errors_of(project, "get")
    assert errors.keys() == {"child", "child_lists", "climbs", "peeks", "drops", "commit"}
    assert "raw/a.csv, which was left out" in errors["child"]
    assert "../beside, which is outside the project" in errors["peeks"]
    assert project.value("fine") == ["", False, project.root.parent.name]

    project.pipeline("""
        @sensor(covers=["data"])
        def files(): return open("data/a.txt").read()
        @asset(resources={"licence": 0.5})
        def spoils():
            while not (OUT / "sensed").exists():
                time.sleep(0.02)
            Path("data/a.txt").write_text("spoilt")
            trace("spoilt")
        @asset(inputs={"files": files}, resources={"licence": 0.5})
        def reads(files):
            trace("sensed")
            while not (OUT / "spoilt").exists():
                time.sleep(0.02)
            return open("data/a.txt").read()
    """)
    assert "data/a.txt, which another step has changed" in errors_of(project, "get")["reads"]


def test_a_node_keeps_neither_a_copy_nor_a_secret_after_a_run(cluster_project, ray_cluster):
    project = cluster_project
    folder = ray_cluster.barcas_folder(ray_cluster.nodes[2])
    folder.mkdir(0o700, exist_ok=True)
    (folder / "run-killed").mkdir()
    project.write(".env", "API_TOKEN=hush-hush")
    project.pipeline("""
        @asset(resources={"licence": 1})
        def size(): return len(open(".env").read())
    """)
    assert project.value("size") == 19
    until(lambda: not list(folder.glob("run-*")))
    assert not [path for path in folder.glob("blobs/*") if b"hush-hush" in path.read_bytes()]


def test_a_package_that_a_node_lacks_is_an_error_that_names_it(cluster_project):
    project = cluster_project
    site = project.outside / "site-packages"
    for name, text in {"rates.py": "RATE = 2", "rates-1.0.dist-info/RECORD": "rates.py,,"}.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text)
    hidden = shutil.move(site, project.root.with_name("site-packages"))
    project.pipeline("import rates\n@asset()\ndef rate(): return rates.RATE")
    error = project.error("get", "rate", PYTHONPATH=str(hidden))
    assert error["code"] == 3 and "has no rates, and the head has rates 1.0" in error["error"]


def test_crashes_timeouts_and_ctrl_c_reach_a_step_on_another_node(cluster_project):
    project = cluster_project
    project.pipeline("""
        import re, subprocess
        @asset()
        def crashes():
            print("last words", flush=True)
            os._exit(7)
        @asset(timeout_seconds=0.5)
        def stuck(): return bool(re.match("(a+)+b", "a" * 60))
        @task()
        def waits():
            trace("child", subprocess.Popen(["sleep", "600"]).pid)
            try:
                gate()
            finally:
                trace("cleaned")
        @task(gpus=64)
        def never(): pass
    """)
    errors = errors_of(project, "get")
    assert "was lost: it crashed" in errors["crashes"] and "timeout_seconds=0.5" in errors["stuck"]
    assert "last words" in project.cli("logs", project.json("history")["runs"][0]["run_id"]).stdout

    run = project.start("run", "waits,never")
    until((project.outside / "waiting").exists)
    run.send_signal(signal.SIGINT)
    assert (run.wait(60), project.lines("cleaned")) == (130, ["x"])
    until(lambda: not alive(project.lines("child")[0]))


def test_a_request_that_no_node_can_meet_is_an_error_once_the_rest_is_done(cluster_project):
    project = cluster_project
    project.write("barca.toml", "[cluster]\nnode_wait = 0")
    project.pipeline("""
        @asset(gpus=3, partitions={"k": partitions(list(range(100)))})
        def greedy(k): return k
        @asset()
        def modest(): return 1
    """)
    error = project.error("get")
    assert error["code"] == 3 and "'greedy' needs a node with gpus=3" in error["error"]
    assert project.states()["modest"] == "cached"


def test_a_wrong_address_or_token_is_named_and_a_cached_command_needs_neither(ray_cluster, lone_project):
    project = lone_project
    project.env |= ray_cluster.env
    project.pipeline("@asset()\ndef one(): return 1")
    with ray_cluster.head.entered(), socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        error = project.error("get", "--ray", address)
        assert error["code"] == 3 and f"cannot reach the Ray cluster at {address}" in error["error"]
        error = project.error("get", RAY_AUTH_TOKEN="another")
        assert error["code"] == 3 and "refused the token" in error["error"]
        error = project.error("get", RAY_AUTH_TOKEN_PATH="", HOME=str(project.outside))
        assert error["code"] == 3 and "there is no token" in error["error"]

        assert project.value("one") == project.value("one", "--ray", address) == 1
    (engine,) = project.json("engine", "status")["engines"]
    assert not list(Path(engine["folder"]).glob("session_*")), "it started a Ray of its own"


def test_large_results_go_between_nodes_and_the_store_and_not_by_the_head(cluster_project, s3):
    project = cluster_project
    project.env |= s3
    project.pipeline("""
        @asset(gpus=1)
        def large(): return os.urandom(5 << 20)
        @asset(inputs={"large": large}, resources={"licence": 1})
        def size(large): return len(large)
    """)
    assert project.value("size") == 5 << 20
    project.edit("len(large)", "len(large) + 1")
    assert project.json("get", "size", "-o", "value")["steps_executed"] == 1
    assert not list(project.root.rglob("*.pkl"))

    path = project.cli("get", "large", "-o", "path").stdout.strip()
    assert (project.root / path).stat().st_size > 5 << 20


def test_a_server_and_the_python_api_use_the_cluster_too(cluster_project):
    project = cluster_project
    address = project.env.pop("BARCA_RAY_ADDRESS")
    project.pipeline("""
        @task(resources={"licence": 1})
        def where(): trace("node", os.environ.get("NODE_NAME"))
    """)
    server = project.serve("--ray", address)
    server.events(server.submit("run", "where"))
    server.stop()

    project.write("barca.toml", f'[execution]\nray_address = "{address}"')
    script = [sys.executable, "-c", "import barca; barca.run('where')"]
    subprocess.run(script, cwd=project.root, env=project.env, check=True, capture_output=True)
    assert project.lines("node") == ["two", "two"]


NESTED = """
    import ray
    from tools import scale
    @ray.remote
    def scaled(x):
        print("nested", x)
        return x * scale()
    @ray.remote(runtime_env={"env_vars": {"ITS_OWN": "0"}})
    class Adder:
        def add(self, *numbers): return sum(numbers) + int(os.environ["ITS_OWN"])
    @asset()
    def total(): return ray.get(Adder.remote().add.remote(*[scaled.remote(x) for x in (1, 2)]))
"""


def test_a_steps_own_ray_tasks_have_the_project_and_what_they_read_counts(cluster_project):
    project = cluster_project
    project.write("scale.txt", "10")
    project.write(
        "tools.py", "import os\ndef scale(): return int(open('scale.txt').read() + os.environ['ZEROS'])"
    )
    project.pipeline(NESTED)
    done = project.cli("get", "total", "-o", "value", ZEROS="0")
    assert done.stdout == "300\n" and "[pipeline.py:total] nested 2" in done.stderr, done.stderr
    assert project.executed("total", ZEROS="0") == 0
    assert project.status(ZEROS="00")["total"]["cache"]["changed"] == ["env ZEROS"]

    project.write("scale.txt", "20")
    assert project.value("total", "--ray", "local", ZEROS="0") == 600
    project.write("scale.txt", "30")
    assert project.status(ZEROS="0")["total"]["cache"]["changed"] == ["file scale.txt"]


def test_parameters_outputs_and_checks_with_inputs_reach_the_nodes(cluster_project):
    project = cluster_project
    project.write("params.yaml", "limit: 2")
    project.pipeline("""
        @asset(inputs={"limit": param("limit", file="params.yaml")}, outputs=["low", "high"])
        def split(limit):
            return {"low": list(range(limit)), "high": list(range(limit, 5))}
        @asset(inputs={"low": pick(split, "low")})
        def total(low):
            return sum(low)
        @check(total, inputs={"high": pick(split, "high")})
        def adds_up(total, high):
            return total + sum(high) == 10
    """)
    assert project.json("get", "total", "-o", "value")["final_output"] == 1
    assert project.json("get", "total", "-o", "value", "--set", "limit=4")["final_output"] == 6
    assert project.executed("total") == 0


def test_generated_nodes_and_sql_models_reach_the_nodes(cluster_project):
    project = cluster_project
    project.write("sizes.json", '{"small": 1, "large": 2}')
    project.write("models/total.sql", "select small.n + large.n as n from small, large")
    project.pipeline("""
        import json
        for name, n in json.loads(Path("sizes.json").read_text()).items():
            asset(name=name)(lambda n=n: [{"n": n}])
        sql_assets("models/*.sql")
    """)
    assert project.value("total") == [{"n": 3}]
    project.edit("2", "5", "sizes.json")
    assert (project.executed("total"), project.value("total")) == (2, [{"n": 6}])
