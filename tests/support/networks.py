"""Hosts for a test cluster: network namespaces on a bridge, with no route to anything else.

The namespaces have no names and change nothing in this machine's own network. So parallel tests may use
the same addresses, and each namespace ends with the last process that is in it or holds it open.
"""

import ctypes
import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, nullcontext, suppress

_CLONE_NEWNET = 0x40000000
_SUBNET = "192.0.2"  # reserved for examples
_IP = shutil.which("ip")


def new_network(loopback=False):
    """A `Bridge` where this process may make one, which takes Linux, root and iproute2."""
    if sys.platform == "linux" and _IP and not loopback:
        with suppress(PermissionError, subprocess.CalledProcessError):
            return Bridge()
    return Loopback()


class Loopback:
    """A network whose hosts are all this machine."""

    address, name, entered = "127.0.0.1", "", nullcontext

    def add_host(self):
        return self

    def forward(self, port):
        pass

    def close(self):
        pass


class Bridge:
    def __init__(self):
        self._switch, self._hosts, self._listeners = Host(), [], []
        self._switch.ip("link add name switch up type bridge")

    def add_host(self):
        number = len(self._hosts) + 1
        self._hosts.append(host := Host(f"{_SUBNET}.{number}"))
        self._switch.ip(
            f"link add name port{number} up master switch type veth peer name eth0 netns {host.path}"
        )
        host.ip("link set lo up", f"address add {host.address}/24 dev eth0", "link set eth0 up")
        return host

    def forward(self, port):
        """Let every host reach, on its own loopback, the server that this thread has at a loopback port."""
        here = os.readlink("/proc/thread-self/ns/net")
        for host in self._hosts:
            if host.name != here and (host, port) not in (each[:2] for each in self._listeners):
                with host.entered():
                    listener = socket.create_server(("127.0.0.1", port))
                self._listeners.append((host, port, listener))
                _in_thread(_forward, listener, port)

    def close(self):
        for _, _, listener in self._listeners:
            listener.shutdown(socket.SHUT_RDWR)
        for host in (*self._hosts, self._switch):
            os.close(host.descriptor)


class Host:
    """A new network namespace."""

    def __init__(self, address=None):
        with _returning():
            _call("unshare", _CLONE_NEWNET)
            self.descriptor = _open_current()
        self.address, self.path = address, f"/proc/{os.getpid()}/fd/{self.descriptor}"
        self.name = os.readlink(self.path)

    @contextmanager
    def entered(self):
        """Move this thread here. The sockets, threads and processes that it makes meanwhile stay here."""
        with _returning():
            _call("setns", self.descriptor, _CLONE_NEWNET)
            yield

    def ip(self, *commands):
        with self.entered():
            subprocess.run([_IP, "-batch", "-"], input="\n".join(commands), text=True, check=True)


def _open_current():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


@contextmanager
def _returning():
    """Return this thread to its present namespace afterwards. Fails at once if it has no right to."""
    before = _open_current()
    try:
        _call("setns", before, _CLONE_NEWNET)
        try:
            yield
        finally:
            _call("setns", before, _CLONE_NEWNET)
    finally:
        os.close(before)


def _call(name, *arguments):
    """`os` has these functions only from Python 3.12."""
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _in_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _forward(listener, port):
    with listener, suppress(OSError):
        while True:
            _in_thread(_join, listener.accept()[0], port)


def _join(client, port):
    with client, suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
        replies = _in_thread(_copy, server, client)
        _copy(client, server)
        replies.join()


def _copy(source, target):
    with suppress(OSError):
        while data := source.recv(1 << 20):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)
