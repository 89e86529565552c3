"""`BARCA_ENV` tells the user's code which environment it runs in."""

import subprocess

from support.harness import BARCA

from barca.daemon.prewarm import suits
from barca.planner.variables import is_tracked
from barca.runtime.messages import Warm


def test_steps_and_key_expressions_have_the_runs_environment(project):
    project.pipeline("""
        def keys(): return [os.environ["BARCA_ENV"]]

        @asset(partitions={"k": partitions(keys())})
        def keyed(k): return k + " " + os.environ["BARCA" + "_ENV"]

        @asset(inputs={"parts": collect(keyed)})
        def v(parts): return parts
    """)
    assert project.value("v") == ["default default"]
    assert project.value("v", "--env", "prod", BARCA_ENV="dev") == ["prod prod"]
    project.write("barca.toml", 'default_env = "staging"')
    assert project.value("v") == ["staging staging"]
    assert project.executed("v", "--env", "staging") == 0


def test_reading_it_counts_and_no_package_is_imported_ahead_for_another_environment():
    assert (
        is_tracked("BARCA_ENV") and not is_tracked("BARCA_ENV_UNNAMED") and not is_tracked("BARCA_POOL_SIZE")
    )
    dev, prod = (Warm("/p", 1, {"BARCA_ENV": env}, ["company_db"]) for env in ("dev", "prod"))
    assert suits(dev, dev) and not suits(dev, prod)


def test_the_debugger_and_a_server_set_it_too(project):
    project.pipeline('@asset()\ndef v(): return "in " + os.environ["BARCA_ENV"]')
    options = {"input": "c\n", "capture_output": True, "text": True, "timeout": 60}
    done = subprocess.run([BARCA, "debug", "v", "--env", "qa"], cwd=project.root, env=project.env, **options)
    assert "in qa" in done.stdout + done.stderr
    server = project.serve("--env", "prod")
    assert "in prod" in str(server.outcome(server.submit("get", "v", values=True)))


def test_a_command_inside_a_step_follows_an_environment_that_was_named(project):
    other = project.outside / "other"
    other.mkdir()
    (other / "barca.toml").write_text('default_env = "theirs"')
    project.pipeline(f"""
        import json, subprocess
        @task()
        def nested():
            command = [{BARCA!r}, "state", "backups", "--json"]
            return json.loads(subprocess.check_output(command, cwd=OUT / "other"))["local_dir"]
    """)
    assert "/envs/theirs/" in project.json("run", "nested")["final_output"]
    assert "/envs/prod/" in project.json("run", "nested", "--env", "prod")["final_output"]


def test_a_clusters_nodes_have_it(cluster_project):
    cluster_project.pipeline("""
        @asset()
        @sink("out/{env}/v.json")
        def v(): return os.environ["_".join(["BARCA", "ENV"])]
    """)
    assert [cluster_project.value("v", "--env", env) for env in ("dev", "prod")] == ["dev", "prod"]
    assert (cluster_project.root / "out/prod/v.json").read_text() == '"prod"'
