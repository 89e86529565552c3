"""Mutual TLS between a run and its workers, with the certificates that Ray uses on each machine."""

import os
import socket
import ssl
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from barca.errors import InfraError

_FILES = _CERTIFICATE, _KEY, _AUTHORITY = "RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY", "RAY_TLS_CA_CERT"
_READ_SIZE = 1 << 20


def ray_context(environ: Mapping[str, str], server: bool) -> ssl.SSLContext | None:
    """Return a context that accepts only peers signed by Ray's authority, or None if Ray uses no TLS."""
    if environ.get("RAY_USE_TLS", "").lower() not in ("1", "true"):
        return None
    fix = f"Set {_CERTIFICATE}, {_KEY} and {_AUTHORITY} to the PEM files that Ray uses on this machine."
    for name in _FILES:
        if not os.access(path := environ.get(name, ""), os.R_OK):
            raise InfraError(f"RAY_USE_TLS is set, and {name}={path!r} is not a readable file", fix)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.verify_mode, context.minimum_version = ssl.CERT_REQUIRED, ssl.TLSVersion.TLSv1_3
    try:
        context.load_cert_chain(environ[_CERTIFICATE], environ[_KEY], password="")
        context.load_verify_locations(environ[_AUTHORITY])
    except OSError as error:
        raise InfraError(
            f"RAY_USE_TLS is set, and Ray's certificates cannot be loaded: {error}", fix
        ) from None
    return context


class TlsSocket(socket.socket):
    """A socket whose `recv` and `sendall` go through TLS. The first call of either does the handshake.

    Unlike `ssl.SSLSocket`, it takes `MSG_DONTWAIT`, and after the handshake one thread may receive while
    another sends. `recv` returns all that it has decrypted, whatever the size asked for, so that nothing
    is held back while a selector finds the socket empty.
    """

    def __init__(self, plain: socket.socket, context: ssl.SSLContext, server_name: str | None = None) -> None:
        """Take over a connection. The client gives the name that the server's certificate must have."""
        timeout = plain.gettimeout()
        super().__init__(fileno=plain.detach())
        self.settimeout(timeout)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_name is None, server_name)
        self._lock, self._established = threading.Lock(), False

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        self._establish(flags)
        while not (data := self._decrypt()) and self._fill(flags):
            pass
        return data

    def sendall(self, data: Any, flags: int = 0, /) -> None:
        self._establish(flags)
        rest = memoryview(data)
        with self._lock:
            while rest:
                rest = rest[self._tls.write(rest) :]
            encrypted = self._outgoing.read()
        super().sendall(encrypted, flags)

    def _establish(self, flags: int) -> None:
        while not self._established:
            try:
                with suppress(ssl.SSLWantReadError):
                    self._tls.do_handshake()
                    self._established = True
            finally:  # after a failure, this tells the peer why
                super().sendall(self._outgoing.read())
            if not (self._established or self._fill(flags)):
                raise ConnectionError("the connection was closed during the TLS handshake")

    def _fill(self, flags: int) -> bool:
        """Receive more, and return whether the connection is still open."""
        data = super().recv(_READ_SIZE, flags)
        with self._lock:
            self._incoming.write(data)
        return bool(data)

    def _decrypt(self) -> bytes:
        records = []
        with self._lock, suppress(ssl.SSLWantReadError):
            while record := self._tls.read(1 << 14):
                records.append(record)
        return b"".join(records)
