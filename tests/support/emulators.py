"""Emulators of Google Cloud Storage and Azure Blob Storage on loopback, and empty buckets in them.

Each bucket comes with explicit credentials, so no library looks for default ones at a metadata address.
"""

import base64
import json
import os
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager

from support.harness import until
from support.object_store import DIRECT
from support.ports import free_port, listening

ACCOUNT, KEY = "tests", base64.b64encode(b"a key for the tests").decode()
GOOGLE_OFFLINE = {
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # it needs gRPC, which the emulator does not speak
}


@contextmanager
def _serving(command, port, **variables):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env=os.environ | variables)
        try:
            until(lambda: listening(port) or process.poll() is not None)
            log.seek(0)
            assert process.poll() is None, log.read().decode()
            yield port
        finally:
            process.terminate()
            process.wait()


def gcs_server():
    """A context that yields the emulator's port."""
    port = free_port()
    start = ["start", "--host", "127.0.0.1", "--port", str(port), "--in-memory", "--quiet"]
    return _serving([sys.executable, "-m", "gcp_storage_emulator", *start], port)


def azure_server():
    """A context that yields Azurite's port."""
    port, path = free_port(), os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    program = shutil.which("azurite-blob", path=path)
    assert program, "azurite-blob is not installed: `make test` installs it"
    options = "--disableTelemetry --inMemoryPersistence --skipApiVersionCheck --silent --blobHost 127.0.0.1"
    command = [program, *options.split(), "--blobPort", str(port)]
    return _serving(command, port, AZURITE_ACCOUNTS=f"{ACCOUNT}:{KEY}", PATH=path)


def new_gcs_bucket(port):
    """Create a bucket, and return the variables that point Barca at it."""
    name, host = f"bucket-{os.urandom(4).hex()}", f"http://127.0.0.1:{port}"
    body, headers = json.dumps({"name": name}).encode(), {"Content-Type": "application/json"}
    DIRECT.open(urllib.request.Request(f"{host}/storage/v1/b?project=tests", body, headers)).close()
    return GOOGLE_OFFLINE | {
        "BARCA_REMOTE_URI": f"gs://{name}/project",
        "STORAGE_EMULATOR_HOST": host,
        "FSSPEC_GCS_TOKEN": "anon",
    }


def azure_connection(port):
    """The variable that sends every Azure request to this port."""
    parts = f"AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint=http://127.0.0.1:{port}/{ACCOUNT}"
    return {"AZURE_STORAGE_CONNECTION_STRING": f"DefaultEndpointsProtocol=http;{parts}"}


def azure_container(variables):
    """A client of the container that these variables name."""
    from azure.storage.blob import ContainerClient

    name = variables["BARCA_REMOTE_URI"].split("/")[2]
    return ContainerClient.from_connection_string(
        variables["AZURE_STORAGE_CONNECTION_STRING"], name, use_env_settings=False
    )


def new_azure_container(port):
    """Create a container, and return the variables that point Barca at it."""
    variables = azure_connection(port) | {"BARCA_REMOTE_URI": f"abfs://bucket-{os.urandom(4).hex()}/project"}
    with azure_container(variables) as container:
        container.create_container()
    return variables
