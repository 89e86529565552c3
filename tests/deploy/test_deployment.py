"""The manifests' own commands and variables, against the test cluster. Only places are replaced."""

import shlex
import signal
import subprocess
from contextlib import closing

from support.harness import TOKEN, Project, until
from support.manifests import JOB, JOB_HEAD, RAY, SERVER, variables

PIPELINE = """
@asset()
def orders(): return [1, 2]

@asset(inputs={"orders": orders})
def total(orders): return sum(orders)

@task(inputs={"total": total})
def publish(total):
    trace("nodes", os.environ["NODE_NAME"])
    gate()
    return total
"""


def test_jobs_and_the_server_share_results_and_ray_outlasts_a_drain(tmp_path, ray_cluster, moto, s3):
    ray_cluster.network.forward(moto)
    secrets = {"barca_token": TOKEN, "auth_token": ray_cluster.token.read_text()}

    def pod(name, container):
        made = Project(
            tmp_path / name, ray_cluster.engines, root=ray_cluster.hidden / f"{tmp_path.name}-{name}"
        )
        made.outside.rmdir()
        made.outside = tmp_path / "outside"  # the same in each, since it is part of the code
        made.outside.mkdir(exist_ok=True)
        made.pipeline(PIPELINE)
        del made.env["BARCA_POOL_SIZE"]
        made.env |= variables(container, secrets) | s3
        made.env["BARCA_CLUSTER_CPU_RESOURCE"] = "licence"  # which the test cluster's node without GPUs has
        return made

    def hook(name):
        command = [
            word.replace("/tmp/", f"{tmp_path}/") for word in RAY["lifecycle"][name]["exec"]["command"]
        ]
        head.started.append(subprocess.Popen(command, cwd=head.root))
        return head.started[-1]

    head = pod("head", SERVER)
    head.env["RAY_TMPDIR"] = str(tmp_path)
    with ray_cluster.head.entered(), closing(head):
        (tmp_path / "ray").mkdir()
        starting = hook("postStart")
        (tmp_path / "ray/ray_current_cluster").write_text(ray_cluster.address)  # as `ray start` ends
        assert starting.wait(60) == 0

        assert SERVER["command"][:2] == ["barca", "serve"]
        server = head.serve(*SERVER["command"][2:], "--host", "127.0.0.1", "--port", "0")
        assert server.request("GET", SERVER["livenessProbe"]["httpGet"]["path"], token=None)[0] == 200

        program, *arguments = shlex.split(JOB["entrypoint"])
        from_kuberay = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets["auth_token"]}
        from_kuberay["RAY_ADDRESS"] = "127.0.0.1:" + ray_cluster.address.rpartition(":")[2]
        for name, executed in (("first", 2), ("second", 0)):
            job = pod(name, JOB_HEAD["spec"]["containers"][0])
            report = job.json(*arguments, BARCA_SERVER=server.url, **from_kuberay)
            assert (program, report["steps_executed"]) == ("barca", executed)

        run_id = server.submit("run", "publish")
        until((head.outside / "waiting").exists)
        stopping = hook("preStop")
        server.process.send_signal(signal.SIGTERM)
        until(lambda: server.json("GET", "/health")["status"] == "draining")
        assert stopping.poll() is None
        (head.outside / "go").touch()
        assert (stopping.wait(60), server.process.wait(60)) == (0, 0)
        assert head.json("history", run_id)["run"]["status"] == "success"
        assert head.lines("nodes") == ["two"]
