"""An S3 server on loopback (moto), and buckets in it."""

import os
import socket
import subprocess
import sys
import urllib.request
from contextlib import contextmanager

from harness import until

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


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
