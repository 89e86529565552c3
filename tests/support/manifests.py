"""The files under deploy/k8s, as their kustomizations list them."""

from pathlib import Path

import yaml

REPOSITORY = Path(__file__).parents[2]
FOLDERS = [REPOSITORY / "deploy/k8s", REPOSITORY / "deploy/k8s/job"]


def kustomization(folder):
    return yaml.safe_load((folder / "kustomization.yaml").read_text())


DOCUMENTS = [
    document
    for folder in FOLDERS
    for name in kustomization(folder)["resources"]
    for document in yaml.safe_load_all((folder / name).read_text())
]


def manifest(kind, name=None):
    [found] = [d for d in DOCUMENTS if d["kind"] == kind and name in (None, d["metadata"]["name"])]
    return found


CLUSTER, JOB = manifest("RayCluster")["spec"], manifest("RayJob")["spec"]
HEAD = CLUSTER["headGroupSpec"]["template"]
RAY, SERVER = HEAD["spec"]["containers"]
JOB_HEAD = JOB["rayClusterSpec"]["headGroupSpec"]["template"]


def variables(container, secrets):
    """What Kubernetes would set. `secrets` has a value for each key of a Secret."""
    found = {}
    for source in container.get("envFrom", ()):
        if "configMapRef" in source:
            found |= manifest("ConfigMap", source["configMapRef"]["name"])["data"]
    for each in container.get("env", ()):
        found[each["name"]] = each.get("value") or secrets[each["valueFrom"]["secretKeyRef"]["key"]]
    return found
