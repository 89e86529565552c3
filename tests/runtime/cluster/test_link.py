"""The connection between a run and its workers: its port, and TLS."""

import os
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest
from support.certificates import tls_variables
from support.harness import until
from support.ports import free_port
from support.ray_cluster import running_cluster

from barca.errors import InfraError, UsageError
from barca.runtime.cluster import relay
from barca.runtime.cluster.head.nodes import listen_for_workers
from barca.runtime.cluster.head.pool import Handshake
from barca.runtime.cluster.tls import TlsSocket, ray_context
from barca.settings.config import load_settings

PASSWORDS = SimpleNamespace(password=b"p" * 32, run_password=b"r" * 32)
NODE = "n" * 56


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """The cluster's, and those of another authority. The addresses are a head's and its first node's."""
    folder, addresses = tmp_path_factory.mktemp("tls"), ["127.0.0.1", "192.0.2.1", "192.0.2.2"]
    return tls_variables(folder / "ours", addresses), tls_variables(folder / "theirs", addresses)


@pytest.fixture
def link(monkeypatch):
    """Connects a relay to a run. Returns the run's socket, the node it admitted, and the relay's future."""
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as pool:

        def connect(of_head, of_node, host="127.0.0.1"):
            for name, value in of_node.items():
                monkeypatch.setenv(name, value)
            greeting, port = PASSWORDS.password + NODE.encode(), server.getsockname()[1]
            node = pool.submit(relay.connect, host, port, greeting, PASSWORDS.run_password, bool(of_node))
            handshake = Handshake(TlsSocket(server.accept()[0], ray_context(of_head, server=True)))
            while (admitted := handshake.node(PASSWORDS)) == "":
                pass
            if not admitted:
                handshake.connection.close()
            return handshake.connection, admitted, node

        yield connect


def test_both_sides_send_at_once_and_nothing_is_readable_on_the_way(link, certificates):
    head, admitted, connecting = link(certificates[0], certificates[0])
    node, data = connecting.result(), os.urandom(8 << 20)

    def receive(side):
        received = bytearray()
        while len(received) < len(data):
            received += side.recv(1 << 20)
        return received == data

    with head, node, ThreadPoolExecutor(4) as pool:
        assert admitted == NODE
        sent = [pool.submit(side.sendall, data) for side in (head, node)]
        assert list(pool.map(receive, (head, node))) == [True, True] and not any(s.result() for s in sent)

        node.sendall(b"a secret")
        assert b"a secret" not in socket.socket.recv(head, 100, socket.MSG_PEEK)
        assert head.recv(1) == b"a secret"
        with pytest.raises(BlockingIOError):
            head.recv(1, socket.MSG_DONTWAIT)
        node.shutdown(socket.SHUT_WR)
        assert head.recv(1) == b""


@pytest.mark.parametrize("fault", ["no TLS", "the node's certificate", "the head's certificate", "the name"])
def test_the_password_is_not_enough_without_the_right_certificates(link, certificates, fault):
    ours, theirs = certificates
    foreign = theirs | {"RAY_TLS_CA_CERT": ours["RAY_TLS_CA_CERT"]}
    arguments, error = {
        "no TLS": ((ours, {}), ConnectionError),
        "the node's certificate": ((ours, foreign), OSError),
        "the head's certificate": ((foreign, ours), ssl.SSLCertVerificationError),
        "the name": ((ours, ours, "localhost"), ssl.SSLCertVerificationError),
    }[fault]
    _, admitted, node = link(*arguments)
    assert admitted is None and isinstance(node.exception(), error)


def test_a_certificate_that_cannot_be_used_is_named(certificates):
    ours, theirs = certificates
    assert ray_context(ours | {"RAY_USE_TLS": "0"}, server=True) is None
    with pytest.raises(InfraError, match="RAY_TLS_SERVER_CERT='' is not a readable file"):
        ray_context({"RAY_USE_TLS": "True"}, server=True)
    with pytest.raises(InfraError, match=r"cannot be loaded.*mismatch"):
        ray_context(ours | {"RAY_TLS_SERVER_KEY": theirs["RAY_TLS_SERVER_KEY"]}, server=True)


def ports_of(root, toml, **environ):
    (root / "barca.toml").write_text(f"[cluster]\n{toml}")
    return load_settings(str(root), {"RAY_ADDRESS": "auto"} | environ).cluster.ports


def test_the_ports_are_any_or_one_or_a_range(tmp_path):
    assert list(ports_of(tmp_path, "")) == [0]
    assert list(ports_of(tmp_path, "ports = 8300")) == [8300]
    assert list(ports_of(tmp_path, "ports = 8300", BARCA_CLUSTER_PORTS="1-3")) == [1, 2, 3]
    for wrong in ("9-8", "65536", "0-9", "-1", "http"):
        with pytest.raises(UsageError, match=rf"invalid \[cluster\] ports in barca.toml: '{wrong}'"):
            ports_of(tmp_path, f'ports = "{wrong}"')


def test_a_run_takes_the_first_free_port():
    with closing(listen_for_workers("127.0.0.1", range(1))) as first:
        taken = first.getsockname()[1]
        with closing(listen_for_workers("127.0.0.1", range(taken, 65536))) as second:
            assert second.getsockname()[1] > taken
        with pytest.raises(InfraError, match=f"from {taken} to {taken}: Address already in use"):
            listen_for_workers("127.0.0.1", range(taken, taken + 1))


@pytest.mark.ray
def test_on_a_cluster_with_tls_the_run_has_it_too_on_the_port_that_was_set(tmp_path, certificates):
    ours = certificates[0]
    with running_cluster(ours) as cluster, cluster.project(tmp_path) as project:
        cluster.add_node(1)
        project.write("barca.toml", f"[cluster]\nports = {(port := free_port())}")
        project.pipeline("""
            @asset()
            def large():
                print("from afar")
                return os.urandom(3 << 20)
            def double(x): return 2 * x
            @task(inputs={"large": large})
            def size(large):
                gate()
                trace("size", parallel_map(double, [len(large)]))
        """)
        run = project.start("run", "size")
        until(lambda: (project.outside / "waiting").exists() or run.poll() is not None, 120)
        assert run.poll() is None, project.lines("log0")
        context, host = ray_context(ours, server=False), cluster.head.address
        with context.wrap_socket(socket.create_connection((host, port)), server_hostname=host) as connection:
            assert connection.version() == "TLSv1.3"
        (project.outside / "go").touch()
        assert (run.wait(120), project.lines("size")) == (0, [f"[{6 << 20}]"])
        assert "[pipeline.py:large] from afar" in project.lines("log0")

        error = project.error("run", "size", RAY_USE_TLS="0")
        assert error["code"] == 3 and "set RAY_USE_TLS" in error["remediation"]
