"""What the Kubernetes manifests and the Dockerfile promise, and that their parts agree."""

import json
import re
import subprocess
import sys
import tomllib

import yaml
from support.manifests import (
    CLUSTER,
    DOCUMENTS,
    FOLDERS,
    HEAD,
    JOB,
    JOB_HEAD,
    RAY,
    REPOSITORY,
    SERVER,
    kustomization,
    manifest,
    variables,
)

CLUSTERS = [CLUSTER, JOB["rayClusterSpec"]]
WORKERS = [group["template"] for cluster in CLUSTERS for group in cluster["workerGroupSpecs"]]
PODS = [HEAD, JOB_HEAD, JOB["submitterPodTemplate"], *WORKERS]
CONTAINERS = [container for pod in PODS for container in pod["spec"]["containers"]]
DOCKERFILE = (REPOSITORY / "Dockerfile").read_text()
MANUAL = (REPOSITORY / "docs/guide/cluster.md").read_text()


def selected(labels):
    return [pod for pod in PODS if labels.items() <= pod["metadata"]["labels"].items()]


def flag(name):
    return int(SERVER["command"][SERVER["command"].index(name) + 1])


def test_every_file_is_applied_to_one_namespace_with_one_image():
    for folder in FOLDERS:
        given = kustomization(folder)
        assert {path.name for path in folder.glob("*.yaml")} == {"kustomization.yaml", *given["resources"]}
        assert (given["namespace"], given["images"]) == ("barca", kustomization(FOLDERS[0])["images"])
        assert {container["image"] for container in CONTAINERS} == {given["images"][0]["name"]}


def test_nothing_runs_as_root_or_without_limits():
    user = int(re.findall(r"^USER (\w+)", DOCKERFILE, re.MULTILINE)[-1])
    for pod in PODS:
        context = pod["spec"]["securityContext"]
        assert (context["runAsNonRoot"], context["runAsUser"]) == (True, user)
        assert context["seccompProfile"] == {"type": "RuntimeDefault"}
    for container in [*CONTAINERS, *(cluster["autoscalerOptions"] for cluster in CLUSTERS)]:
        assert container["securityContext"] == {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
        }
        assert {"cpu", "memory"} <= container["resources"]["limits"].keys()
    assert not any(pod["spec"]["automountServiceAccountToken"] for pod in WORKERS)


def test_ray_is_the_pinned_version_and_needs_a_token():
    for cluster in CLUSTERS:
        assert f"ray=={cluster['rayVersion']}\n" in (REPOSITORY / "constraints.txt").read_text()
        assert cluster["authOptions"]["mode"] == "token"
    [token] = [each["valueFrom"] for each in SERVER["env"] if each["name"] == "RAY_AUTH_TOKEN"]
    assert token == {"secretKeyRef": {"name": CLUSTER["authOptions"]["secretName"], "key": "auth_token"}}


def test_secrets_are_only_referred_to_and_the_manual_names_each():
    assert "Secret" not in {document["kind"] for document in DOCUMENTS}
    for container in CONTAINERS:
        for name, value in variables(container, {"barca_token": None, "auth_token": None}).items():
            assert value is None or not re.search("TOKEN|SECRET|KEY|PASSWORD", name)
    for name in re.findall(r'"secret(?:Name|Ref|KeyRef)": (?:\{"name": )?"(.+?)"', json.dumps(DOCUMENTS)):
        assert f"create secret generic {name} " in MANUAL


def test_steps_run_on_workers_that_scale_from_none():
    for cluster in CLUSTERS:
        assert cluster["enableInTreeAutoscaling"]
        assert cluster["headGroupSpec"]["rayStartParams"]["num-cpus"] == "0"
        assert all(group["minReplicas"] == 0 < group["maxReplicas"] for group in cluster["workerGroupSpecs"])
    assert {pod["spec"]["restartPolicy"] for pod in WORKERS} == {"Never"}  # or an idle one would come back
    assert any("nvidia.com/gpu" in container["resources"]["limits"] for container in CONTAINERS)


def test_only_the_groups_without_gpus_have_the_resource_that_other_steps_ask_for():
    name = manifest("ConfigMap")["data"]["BARCA_CLUSTER_CPU_RESOURCE"]
    for group in (group for cluster in CLUSTERS for group in cluster["workerGroupSpecs"]):
        limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
        assert (name in group.get("resources", ())) == ("nvidia.com/gpu" not in limits)


def test_the_server_is_restarted_and_has_time_to_drain():
    assert (HEAD["spec"]["restartPolicy"], CLUSTER["autoscalerOptions"]["version"]) == ("Always", "v1")
    assert HEAD["spec"]["terminationGracePeriodSeconds"] >= flag("--drain-timeout") + 20


def test_the_server_keeps_its_state_and_shares_rays_folders():
    assert "command" not in RAY and SERVER["volumeMounts"] == RAY["volumeMounts"]
    volumes = {volume["name"]: volume for volume in HEAD["spec"]["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in SERVER["volumeMounts"]}
    assert mounted.keys() == {"/app/.barca", "/tmp/ray", "/dev/shm"} and "\nWORKDIR /app\n" in DOCKERFILE
    assert manifest("PersistentVolumeClaim", mounted["/app/.barca"]["persistentVolumeClaim"]["claimName"])


def test_ports_and_selectors_agree():
    [port] = SERVER["ports"]
    assert port["containerPort"] == flag("--port")
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert SERVER[probe]["httpGet"] == {"path": "/health", "port": port["name"]}

    service, monitor = manifest("Service"), manifest("PodMonitor")["spec"]
    [offered] = service["spec"]["ports"]
    assert offered["targetPort"] == monitor["podMetricsEndpoints"][0]["port"] == port["name"]
    assert selected(service["spec"]["selector"]) == selected(monitor["selector"]["matchLabels"]) == [HEAD]
    of_job = variables(JOB_HEAD["spec"]["containers"][0], {"barca_token": ""})
    assert of_job["BARCA_SERVER"] == f"http://{service['metadata']['name']}:{offered['port']}"

    ray, server = (manifest("NetworkPolicy", name)["spec"] for name in ("barca-ray", "barca-server"))
    assert selected(ray["podSelector"]["matchLabels"]) == PODS
    assert ray["ingress"][0] == {"from": [{"podSelector": ray["podSelector"]}]}
    assert selected(server["podSelector"]["matchLabels"]) == [HEAD]
    assert [rule["ports"] for rule in server["ingress"]] == [[{"port": port["containerPort"]}]]


def test_the_operator_gets_the_tested_rules_and_the_label_that_the_manual_names():
    monitor, rules = manifest("PodMonitor"), manifest("PrometheusRule")
    assert rules["spec"] == yaml.safe_load((REPOSITORY / "deploy/prometheus/alerts.yaml").read_text())
    assert monitor["metadata"]["labels"] == rules["metadata"]["labels"]
    assert f"`release: {rules['metadata']['labels']['release']}`" in MANUAL


def test_the_image_finds_gkes_gpu_driver_and_no_probe_needs_wget():
    assert "\nENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64\n" in DOCKERFILE
    assert "wget" not in DOCKERFILE + json.dumps(DOCUMENTS)
    for cluster in CLUSTERS:  # for an older Ray, KubeRay's probes run wget
        assert tuple(map(int, cluster["rayVersion"].split("."))) >= (2, 53)


def test_the_image_copies_all_that_the_wheel_needs_from_its_context():
    copied = set(" ".join(re.findall(r"^COPY (?:--\S+ )?(.+) \S+$", DOCKERFILE, re.MULTILINE)).split())
    admitted = re.findall("^!(.+)", (REPOSITORY / ".dockerignore").read_text(), re.MULTILINE)
    assert copied == set(admitted) and all((REPOSITORY / path).exists() for path in copied)
    toml = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    assert copied >= {
        toml["project"]["readme"],
        *toml["tool"]["hatch"]["build"]["targets"]["wheel"]["only-include"],
    }


def test_with_the_images_settings_rays_dashboard_would_contact_nobody(tmp_path):
    """It asks the functions that the dashboard calls. No Ray starts, and any use of a socket is a failure."""
    environ = dict(pair.split("=") for pair in re.findall(r"^ENV (.+)", DOCKERFILE, re.MULTILINE)[0].split())
    [(text, name)] = re.findall(rf"echo '(.+)' > {environ['HOME']}/(\S+)", DOCKERFILE)
    (tmp_path / name).write_text(text)
    script = """if True:
        import inspect, os, sys, pytest, requests
        from ray._common.usage import usage_lib as usage
        from ray.dashboard.modules.usage_stats import usage_stats_head as head

        usage.get_cloud_from_metadata_requests = lambda: os._exit(7)
        sys.addaudithook(lambda event, _: event.startswith("socket.") and os._exit(8))
        assert not usage.usage_stats_enabled() and f"~/{sys.argv[1]}" in inspect.getsource(head)
        usage.get_cluster_config_to_report(os.path.expanduser(f"~/{sys.argv[1]}"))
        with pytest.raises(requests.exceptions.MissingSchema):
            requests.Request("POST", usage._usage_stats_report_url()).prepare()
    """
    subprocess.run([sys.executable, "-c", script, name], env=environ | {"HOME": str(tmp_path)}, check=True)
