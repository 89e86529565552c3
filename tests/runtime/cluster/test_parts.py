"""What decides how a run uses a cluster, with no cluster."""

import json
import os
import socket
from hashlib import sha256
from types import SimpleNamespace

import pytest
from support.sources import graph_of, hashed, write

from barca.errors import InfraError, UsageError
from barca.planner.graph import Graph
from barca.planner.snapshot import snapshot_of
from barca.runtime.cluster import blobs
from barca.runtime.cluster.head import nodes as cluster_nodes
from barca.runtime.cluster.head.artifact_transfer import Incoming
from barca.runtime.cluster.head.bootstrap import ProjectFiles, variables_to_send
from barca.runtime.cluster.head.pool import Handshake
from barca.runtime.cluster.node.project_copy import ProjectCopy
from barca.runtime.cluster.protocol import Blob
from barca.runtime.messages import Piece
from barca.settings.cluster import check_address
from barca.settings.config import load_settings

ON_CLUSTER = {"BARCA_RAY_ADDRESS": "127.0.0.1:6379"}


def read(root, text, **environ):
    """The settings, the snapshot and the nodes."""
    write(root, text)
    settings = load_settings(str(root), ON_CLUSTER | environ)
    graph = Graph(settings, ())
    return settings, snapshot_of(graph), list(graph.nodes.values())


@pytest.mark.parametrize(
    ("toml", "environ", "address"),
    [
        ("", {}, None),
        ("", {"RAY_ADDRESS": "ray:1"}, "ray:1"),
        ("toml:1", {"RAY_ADDRESS": "ray:1"}, "toml:1"),
        ("toml:1", {"BARCA_RAY_ADDRESS": "ours:1"}, "ours:1"),
        ("toml:1", {"BARCA_RAY_ADDRESS": "local", "RAY_ADDRESS": "ray:1"}, None),
    ],
)
def test_which_address_wins(tmp_path, toml, environ, address):
    (tmp_path / "barca.toml").write_text(f'[execution]\nray_address = "{toml}"')
    cluster = load_settings(str(tmp_path), environ).cluster
    assert (cluster and cluster.address) == address


@pytest.mark.parametrize("address", ["ray://head:10001", "http://head:8265", "head", "head:99999"])
def test_an_address_that_is_not_a_gcs_is_refused(tmp_path, address):
    with pytest.raises(UsageError, match=r"invalid Ray address .* \(RAY_ADDRESS\)"):
        check_address(load_settings(str(tmp_path), {"RAY_ADDRESS": address}).cluster)


def test_auto_is_looked_up_in_the_callers_temporary_folder(tmp_path):
    with pytest.raises(InfraError, match=f"left none in {tmp_path}/ray"):
        cluster_nodes._started_here({"TMPDIR": str(tmp_path)})
    (tmp_path / "ray").mkdir()
    (tmp_path / "ray" / "ray_current_cluster").write_text("head:6379")
    assert cluster_nodes._started_here({"TMPDIR": str(tmp_path)}) == "head:6379"


def test_another_version_of_ray_is_named():
    said = json.dumps({"ray_version": "2.9.0", "python_version": "3.9.1"})
    with pytest.raises(
        InfraError, match=r"the cluster has Ray 2\.9\.0 and Python 3\.9\.1, and Barca runs on"
    ):
        cluster_nodes._check_versions(SimpleNamespace(internal_kv_get=lambda *_, **__: said), "the cluster")


def test_needs_are_read_and_not_hashed(tmp_path):
    text = '@asset(<<|gpus=0.5, memory="8GB", resources={"licence": 2}>>)\ndef v(): return 1'
    assert hashed(tmp_path, text, False) == hashed(tmp_path, text, True)
    graph = Graph(load_settings(str(tmp_path), {}), ())
    assert graph.find("v").needs == (("GPU", 0.5), ("licence", 2), ("memory", 8e9))


@pytest.mark.parametrize("given", ["gpus=1.5", "gpus=True", 'memory="lots"', 'resources={"GPU": 1}'])
def test_a_need_that_ray_could_not_take_is_refused_with_its_place(tmp_path, given):
    with pytest.raises(UsageError, match=f"pipeline.py:2.*{given.partition('=')[0]}= is"):
        graph_of(tmp_path, f"@asset({given})\ndef v(): return 1")


def test_only_declared_and_named_variables_and_the_stores_travel(tmp_path):
    sent = {"DECLARED", "API_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL", "TZ"}
    kept = {"HOME", "GITHUB_TOKEN", "DATABASE_URL", "AWS_PROFILE", "AZURE_KEY", "RAY_AUTH_TOKEN", "APP_URL"}
    environ = dict.fromkeys(sent | kept, "x") | {"BARCA_REMOTE_URI": "s3://bucket"}
    text = """
        import os
        TOKEN, HOME = os.environ["API_TOKEN"], os.getenv("HOME")
        @asset(env=["DECLARED"])
        def v(): return "url"
    """
    sent |= {"BARCA_ENV", "BARCA_ENV_UNNAMED"}
    assert variables_to_send(*read(tmp_path, text, **environ)).keys() == sent
    copying = text.replace('"url"', 'dict(os.environ)["app"]')
    assert variables_to_send(*read(tmp_path, copying, **environ)).keys() == sent | {"APP_URL"}


def test_a_copy_has_the_projects_files_and_stand_ins_and_a_node_fetches_each_once(tmp_path, monkeypatch):
    root, node = tmp_path / "project", tmp_path / "node"
    text = """
        @asset(partitions={"k": partitions([1])})
        @sink("out.json")
        def v(k): return 1
        --- barca.toml
        [cluster]
        exclude = ["**/*.bak"]
        --- .env
        --- out_k_1.json
        --- data/old.bak
        --- env/pyvenv.cfg
    """
    given = read(root, text)
    (root / "data" / "large").write_bytes(large := os.urandom(200_000))
    (tmp_path / "outside").write_text("far")
    for name, target in {"near": "data/large", "far": "../outside", "data/up": str(root)}.items():
        (root / name).symlink_to(target)
    (root / "pipeline.py").write_text("edited after it was hashed")
    (node / "blobs").mkdir(parents=True)
    fetched = []
    monkeypatch.setattr(blobs, "get", lambda piece: fetched.append(piece) or piece)

    def post(pieces):
        return Blob(sha256(data := b"".join(pieces)).hexdigest(), [data])

    def copied(run):
        (node / run).mkdir()
        tree, copy = ProjectFiles(*given).packed(post), ProjectCopy(str(node / run), str(root))
        copy.make(tree, blobs.BlobCache(str(node)))
        return tree, tmp_path / copy.root

    tree, copy = copied("first")
    assert tree.left_out.keys() == {".env", "out_k_1.json", "data/old.bak", "data/up", "env"}
    assert sorted(os.listdir(copy)) == sorted(os.listdir(root))
    assert not (copy / ".env").exists() and not os.listdir(copy / "env")
    assert ((copy / "near").read_bytes(), (copy / "far").read_text()) == (large, "far")
    assert (copy / "data" / "large").stat().st_mtime_ns == (root / "data" / "large").stat().st_mtime_ns
    assert "def v(k)" in (copy / "pipeline.py").read_text()

    (root / "new.txt").write_text("new")
    assert (copied("second")[1] / "new.txt").read_text() == "new"
    assert fetched.count(large) == 1

    (node / "blobs" / sha256(large).hexdigest()).write_text("damaged")
    assert (copied("third")[1] / "near").read_bytes() == large


def test_a_project_over_the_limit_is_refused_with_what_to_leave_out(tmp_path):
    files = '--- barca.toml\n[cluster]\nmax_project_size = "1KB"\n--- raw/a\n' + "x" * 2000
    given = read(tmp_path, "@asset\ndef v(): return 1\n" + files)
    with pytest.raises(UsageError, match=r'(?s)over 1 KB.*exclude = \["raw"\]'):
        ProjectFiles(*given)


def test_only_a_caller_with_the_password_is_let_in():
    bootstrap = SimpleNamespace(password=b"p" * 32, run_password=b"c" * 32)
    for password, node in ((b"p" * 32, "n" * 56), (b"q" * 32, None)):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            handshake = Handshake(ours)
            theirs.sendall(password)
            assert handshake.node(bootstrap) == ""
            theirs.sendall(b"n" * 56)
            assert handshake.node(bootstrap) == node
            ours.shutdown(socket.SHUT_WR)
            assert theirs.recv(32) == (b"c" * 32 if node else b"")


def test_a_result_is_in_place_only_once_it_has_arrived_whole(tmp_path):
    project = SimpleNamespace(settings=SimpleNamespace(root=tmp_path), cache=SimpleNamespace(remote=None))
    incoming, digest = Incoming(project), sha256(b"abcd").hexdigest()
    incoming.take(Piece("a/interrupted", b"xx", "", 0))
    incoming.take(Piece("a/whole", b"ab", "", 0))
    assert not (tmp_path / "a" / "whole").exists()
    incoming.take(Piece("a/whole", b"cd", digest, 2))
    with pytest.raises(InfraError, match="damaged on its way"):
        incoming.take(Piece("a/other", b"abce", digest, 0))
    assert {path.name: path.read_bytes() for path in (tmp_path / "a").iterdir()} == {"whole": b"abcd"}


def nodes_under(autoscaler, root, *alive, infeasible=(), **environ):
    """A run's view of a cluster whose autoscaler is "none", or "v1" or "v2" and "idle" or "adding"."""
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply
    from ray.core.generated.gcs_pb2 import GcsNodeInfo

    status, is_adding, of_v1 = GetClusterStatusReply(), "adding" in autoscaler, None
    if "v1" in autoscaler:
        pending = [["pod", "10.0.0.1", "cpu", "waiting"]] * is_adding
        of_v1 = json.dumps({"autoscaler_report": {"pending_nodes": pending, "pending_launches": {}}})
    elif "v2" in autoscaler:
        state = status.autoscaling_state
        state.autoscaler_state_version = 1
        if is_adding:
            state.pending_instances.add()
        if infeasible:
            state.infeasible_resource_requests.add(resources_bundle=infeasible)
    gcs = SimpleNamespace(
        get_all_node_info=lambda **_: {os.urandom(4): GcsNodeInfo(resources_total=n) for n in alive},
        get_cluster_status=lambda **_: status.SerializeToString(),
        internal_kv_get=lambda *_, **__: of_v1,
    )
    return cluster_nodes.Nodes(gcs, load_settings(str(root), ON_CLUSTER | environ))


def becomes_true_after(seconds, condition, monkeypatch):
    answers = []
    for now in (0, seconds - 1, seconds + 1):
        monkeypatch.setattr(cluster_nodes, "time", SimpleNamespace(monotonic=lambda now=now: now))
        answers.append(bool(condition()))
    return answers == [False, False, True]


@pytest.mark.parametrize(
    ("autoscaler", "infeasible", "seconds"),
    [
        ("none", {}, 20),
        ("v1 idle", {}, 900),
        ("v2 idle", {}, 900),
        ("v2 idle", {"CPU": 1, "GPU": 8}, 20),
        ("v2 idle", {"CPU": 64, "GPU": 8}, 900),  # a node with fewer CPUs would do
        ("v2 adding", {"CPU": 1, "GPU": 8}, 900),  # more steps are waiting than its nodes will hold
    ],
)
def test_how_long_a_step_waits_for_a_node_depends_on_the_autoscaler(
    tmp_path, monkeypatch, autoscaler, infeasible, seconds
):
    nodes = nodes_under(autoscaler, tmp_path, {"CPU": 100, "GPU": 1}, infeasible=infeasible)
    needs = (("GPU", 8),)
    assert (nodes.limits.capacity, nodes.cpus_for(128, ()), nodes.cpus_for(1, needs)) == (200, 100, 0)
    assert becomes_true_after(seconds, lambda: nodes.refusal("model", needs), monkeypatch)


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize(("state", "seconds"), [("idle", 15), ("adding", 300)])
def test_a_heavy_step_settles_for_a_smaller_node_later_while_one_is_being_added(
    tmp_path, monkeypatch, version, state, seconds
):
    nodes = nodes_under(f"{version} {state}", tmp_path)
    assert becomes_true_after(seconds, lambda: nodes._is_passed_over(()), monkeypatch)


def test_the_cpu_resource_is_for_steps_that_ask_for_no_gpu_or_other_resource(tmp_path, monkeypatch):
    nodes = nodes_under("none", tmp_path, {"CPU": 4, "GPU": 1}, BARCA_CLUSTER_CPU_RESOURCE="plain")
    for needs in ((("GPU", 1),), (("licence", 1), ("memory", 1e9))):
        assert nodes.with_cpu_resource(needs) == needs
    large, small = nodes.with_cpu_resource((("memory", 1e9),)), nodes.with_cpu_resource(())
    assert nodes.describe(large) == 'a node with memory="1 GB" and the resource plain'
    assert nodes.cpus_for(1, small) == 0
    assert becomes_true_after(900, lambda: nodes.refusal("small", small), monkeypatch)
    with pytest.raises(UsageError, match="'CPU' is Ray's own"):
        nodes_under("none", tmp_path, BARCA_CLUSTER_CPU_RESOURCE="CPU")
