"""An S3 server on loopback (moto), buckets in it, and a proxy that is slow or faulty."""

import os
import re
import socketserver
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import quote

from support.harness import until
from support.ports import free_port, listening

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def moto_server():
    """Yields its port."""
    port = free_port()
    process = subprocess.Popen(
        [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"AWS_EC2_METADATA_DISABLED": "true"},
    )
    try:
        until(lambda: listening(port))
        yield port
    finally:
        process.terminate()
        process.wait()


def endpoint(port):
    """The variables that send every S3 request to this port."""
    return dict.fromkeys(("FSSPEC_S3_ENDPOINT_URL", "AWS_ENDPOINT_URL"), f"http://127.0.0.1:{port}")


def new_bucket(port):
    """The variables that point Barca at it."""
    name = f"bucket-{os.urandom(4).hex()}"
    DIRECT.open(urllib.request.Request(f"http://127.0.0.1:{port}/{name}", method="PUT")).close()
    return endpoint(port) | {
        "BARCA_REMOTE_URI": f"s3://{name}/project",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def keys(variables):
    """The size of each object in the bucket, by its key below the project's prefix."""
    found, after = {}, ""
    while True:
        listing = request(variables, "GET", f"?list-type=2&start-after={quote(after)}").decode()
        page = re.findall(r"<Key>(.*?)</Key>.*?<Size>(\d+)</Size>", listing, re.DOTALL)
        if not page:
            return found
        found |= {key.removeprefix("project/"): int(size) for key, size in page}
        after = page[-1][0]


def request(variables, method, path, data=None, extra_headers=()):
    """`path` is a query on the bucket, or a key below the project's prefix."""
    bucket = variables["BARCA_REMOTE_URI"].split("/")[2]
    url = f"{variables['AWS_ENDPOINT_URL']}/{bucket}{path if path[0] == '?' else '/project/' + quote(path)}"
    headers = {
        "Authorization": "AWS4-HMAC-SHA256 Credential=dummy/20270101/us-east-1/s3/aws4_request",
        "Content-Type": "application/octet-stream",
    }
    with DIRECT.open(
        urllib.request.Request(url, data, headers | dict(extra_headers), method=method)
    ) as response:
        return response.read()


class Seen(NamedTuple):
    method: str
    path: str
    size: int  # of the response's body


class Proxy(ThreadingHTTPServer):
    """Stands before the server. `fault(method, path)` gives None, a status, "stall" or "cut"."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, upstream, delay=0):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream, self.delay, self.port = upstream, delay, self.server_address[1]
        self.fault = lambda method, path: None
        self.seen = []
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def server_bind(self):
        socketserver.TCPServer.server_bind(self)  # without HTTPServer's look-up of a host name

    def handle_error(self, request, client_address):
        """A client that gives up is part of the story."""

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy, length = self.server, int(self.headers.get("Content-Length", 0))
        fault = proxy.fault(self.command, self.path)
        self.close_connection = fault is not None
        if fault == "stall":
            proxy.closing.wait()
            return
        if fault == "cut" and length:
            self.rfile.read(length // 2)
            return
        body = self.rfile.read(length)
        if isinstance(fault, int):
            self.send_error(fault)
            return
        time.sleep(proxy.delay)
        with closing(HTTPConnection("127.0.0.1", proxy.upstream)) as upstream:
            headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
            upstream.request(self.command, self.path, body, headers)
            response = upstream.getresponse()
            data = response.read()
        proxy.seen.append(Seen(self.command, self.path, len(data)))
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name.lower() not in ("connection", "transfer-encoding", "content-length"):
                self.send_header(name, value)
        self.send_header("Content-Length", response.getheader("Content-Length", len(data)))
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

    def log_message(self, *_):
        pass
