"""S3, GCS and Azure, on loopback: credentials, regions, proxies and archived objects."""

import json
import os
import shutil
import socketserver
import threading
import time
import urllib.request
from contextlib import closing
from http.server import BaseHTTPRequestHandler

import pytest
from support import emulators
from support.object_store import DIRECT, Proxy, keys, request
from support.ports import free_port

from barca.settings.config import load_settings
from barca.store.remote import connections
from barca.text.formats import zulu

CHAIN = """
@asset()
def numbers(): return [1, 2, 3]

@asset(inputs={"numbers": numbers})
def total(numbers): return sum(numbers) + 0
"""


@pytest.fixture(autouse=True)
def disconnected():
    yield
    connections.disconnect()


@pytest.fixture(scope="module")
def gcs_port():
    with emulators.gcs_server() as port:
        yield port


@pytest.fixture(scope="module")
def azure_port():
    with emulators.azure_server() as port:
        yield port


@pytest.fixture
def gcs(gcs_port, monkeypatch):
    for name, value in emulators.GOOGLE_OFFLINE.items():  # this process may import the libraries too
        monkeypatch.setenv(name, value)
    return emulators.new_gcs_bucket(gcs_port)


@pytest.fixture
def azure(azure_port):
    return emulators.new_azure_container(azure_port)


class Bucket:
    """The project's store, as the test itself reads and writes it."""

    def __init__(self, project, variables):
        project.env |= variables
        self.url = variables["BARCA_REMOTE_URI"]
        self._settings = load_settings(str(project.root), variables)

    def put(self, name, data):
        connections.put(data, f"{self.url}/{name}", self._settings)

    def contents(self, folder):
        found = connections.call(f"{self.url}/{folder}", self._settings, "find")
        names = [path.partition(f"/project/{folder}/")[2] for path in found]
        return {n: connections.call(f"{self.url}/{folder}/{n}", self._settings, "cat_file") for n in names}


@pytest.fixture(params=["gcs", "azure"])
def bucket(request, project):
    return Bucket(project, request.getfixturevalue(request.param))


def computed(project, target):
    done = project.cli("get", target, "-o", "value", "--json")
    assert done.returncode == 0 and not {"warning:", "Traceback"} & set(done.stderr.split()), done.stderr
    result = json.loads(done.stdout)
    return result["steps_executed"], result["final_output"]


def delete_local_artifacts(project):
    shutil.rmtree(project.root / ".barca/artifacts")


def test_results_and_backups_reach_the_store_and_restore_a_lost_machine(project, bucket):
    project.pipeline(CHAIN)
    assert computed(project, "total") == (2, 6)
    assert sorted(bucket.contents("default/artifacts").values()) == [b"6", b"[1,2,3]"]
    assert sorted(name.rpartition(".")[2] for name in bucket.contents("default/state")) == ["db", "json"]

    shutil.rmtree(project.root / ".barca")
    assert project.json("state", "restore")["rows"] == 3
    assert computed(project, "total") == (0, 6)
    project.edit("+ 0", "+ 1")
    assert computed(project, "total") == (1, 7)


def test_packed_results_and_a_lazy_table_are_read_from_the_store(project, bucket):
    project.pipeline("""
        import numpy as np, polars as pl
        @asset(partitions={"k": partitions([str(i) for i in range(100)])})
        def part(k): return int(k)
        @asset()
        def wide(): return pl.DataFrame({"one": [1] * 99_999, "x": np.random.default_rng(0).random(99_999)})
        @asset(inputs={"parts": collect(part), "wide": wide})
        def total(parts: list, wide: pl.LazyFrame):
            return sum(parts) + wide.select(pl.col("one").sum()).collect().item() + 0
    """)
    assert project.json("get", "total", BARCA_REMOTE="off")["steps_executed"] == 102
    assert computed(project, "total") == (0, 4950 + 99_999)
    assert len(bucket.contents("default/artifacts/.packs")) == 1
    delete_local_artifacts(project)
    project.edit("+ 0", "+ 1")
    assert computed(project, "total") == (1, 4950 + 100_000)
    assert not (project.root / ".barca/artifacts/pipeline.py--wide").exists()


def test_sinks_are_written_repaired_and_pruned_in_a_bucket(project, bucket):
    project.pipeline(f"""
        @asset(partitions={{"k": partitions([str(n) for n in range(10)])}})
        @sink("{bucket.url}/exports/v.json")
        @sink("{bucket.url}/exports/set/")
        def v(k): return int(k)
    """)
    assert project.executed() == 10
    assert len(bucket.contents("exports")) == 21
    bucket.put("exports/v_k_0.json", b"7")
    project.edit("range(10)", "range(2)")
    assert project.executed() == 0
    found = bucket.contents("exports")
    assert found.pop("set/_barca_sink.json") and found == {
        "set/k=0/part-0.jsonl": b"0\n",
        "set/k=1/part-0.jsonl": b"1\n",
        "v_k_0.json": b"0",
        "v_k_1.json": b"1",
    }


def test_file_versions_follows_the_objects_of_a_bucket(project, bucket):
    for name in ("a.csv", "b.csv", "notes.txt", "deep/c.csv"):
        bucket.put(f"drop/{name}", b"1")
    project.pipeline(f"""
        @sensor()
        def flat(): return file_versions("{bucket.url}/drop/*.csv")
        @sensor()
        def everything(): return file_versions("{bucket.url}/drop/")
    """)
    a, b, before = f"{bucket.url}/drop/a.csv", f"{bucket.url}/drop/b.csv", project.value("flat")
    assert list(before) == [a, b]
    assert len(project.value("everything")) == 4
    bucket.put("drop/b.csv", b"2")
    after = project.value("flat")
    assert (after[a] == before[a], after[b] == before[b]) == (True, False)


def test_a_bucket_that_does_not_exist_is_named(project, bucket):
    project.pipeline(CHAIN)
    error = project.error("get", BARCA_REMOTE_URI=bucket.url.replace("bucket-", "absent-"))
    assert error["code"] == 3 and "does not exist" in error["error"]


def test_an_azure_link_downloads_the_result(project, azure):
    project.pipeline(CHAIN)
    with DIRECT.open(project.cli("get", "total", "-o", "url", **azure).stdout.strip()) as response:
        assert response.read() == b"6"


def test_azure_requests_go_through_the_callers_proxy(project, azure, azure_port):
    project.pipeline(CHAIN)
    with closing(Proxy(azure_port)) as proxy:
        closed_port = emulators.azure_connection(free_port())
        project.env = {name: value for name, value in project.env.items() if "proxy" not in name.lower()}
        project.env |= azure | closed_port | {"HTTP_PROXY": f"http://127.0.0.1:{proxy.port}"}
        assert computed(project, "total") == (2, 6)
        assert all(seen.path.startswith("http://127.0.0.1:") for seen in proxy.seen)
    with emulators.azure_container(azure) as container:
        assert len(list(container.list_blob_names(name_starts_with="project/default/artifacts/"))) == 2


def archive_in_azure(variables):
    with emulators.azure_container(variables) as container:
        for name in container.list_blob_names(name_starts_with="project/default/artifacts/"):
            container.get_blob_client(name).set_standard_blob_tier("Archive")


def archive_in_s3(variables):
    for key in [key for key in keys(variables) if key.startswith("default/artifacts/")]:
        data = request(variables, "GET", key)
        request(variables, "PUT", key, data, {"x-amz-storage-class": "DEEP_ARCHIVE"})


@pytest.mark.parametrize(("cloud", "archive"), [("s3", archive_in_s3), ("azure", archive_in_azure)])
def test_an_archived_result_is_computed_and_uploaded_again(project, request, cloud, archive):
    project.env |= (variables := request.getfixturevalue(cloud))
    project.pipeline(CHAIN)
    project.executed("total")
    archive(variables)
    delete_local_artifacts(project)
    assert computed(project, "total") == (2, 6)
    delete_local_artifacts(project)
    assert computed(project, "total") == (0, 6)

    archive(variables)
    with DIRECT.open(project.cli("get", "total", "-o", "url").stdout.strip()) as response:
        assert response.read() == b"6"


def signed_region(tmp_path, variables):
    (tmp_path / "barca.toml").touch()
    settings = load_settings(str(tmp_path), variables)
    link = connections.sign(f"{variables['BARCA_REMOTE_URI']}/a", settings, 60)
    return link.partition("X-Amz-Credential=")[2].split("%2F")[2]


@pytest.mark.parametrize(
    "given",
    [
        {"AWS_REGION": "eu-west-2"},
        {"AWS_DEFAULT_REGION": "eu-west-2"},
        {"AWS_REGION": "eu-west-2", "AWS_DEFAULT_REGION": "us-west-1"},
        {"AWS_PROFILE": "london"},
        {"AWS_REGION": "us-west-1", "FSSPEC_S3": '{"client_kwargs": {"region_name": "eu-west-2"}}'},
        {"BARCA_STORAGE_OPTIONS": '{"s3": {"config_kwargs": {"region_name": "eu-west-2"}}}'},
    ],
    ids=",".join,
)
def test_a_link_is_signed_for_the_region_that_is_given(tmp_path, s3, given):
    del s3["AWS_DEFAULT_REGION"]
    (config := tmp_path / "config").write_text("[profile london]\nregion = eu-west-2\n")
    assert signed_region(tmp_path, s3 | given | {"AWS_CONFIG_FILE": str(config)}) == "eu-west-2"


def test_a_link_is_signed_for_the_buckets_region_when_none_is_given(tmp_path, s3):
    del s3["AWS_DEFAULT_REGION"], s3["FSSPEC_S3_ENDPOINT_URL"]
    region = b"<LocationConstraint>eu-west-3</LocationConstraint>"
    body = b"<CreateBucketConfiguration>%s</CreateBucketConfiguration>" % region
    url, headers = f"{s3['AWS_ENDPOINT_URL']}/in-paris", {"Content-Type": "application/xml"}
    DIRECT.open(urllib.request.Request(url, body, headers, method="PUT")).close()
    variables = s3 | {"BARCA_REMOTE_URI": "s3://in-paris/project", "AWS_CONFIG_FILE": os.devnull}
    assert signed_region(tmp_path, variables) == "eu-west-3"


def test_one_commands_region_does_not_reach_the_next(project, s3):
    del s3["AWS_DEFAULT_REGION"]
    project.env |= s3 | {"AWS_CONFIG_FILE": os.devnull}
    project.pipeline(CHAIN)
    project.executed("total")
    assert "%2Feu-west-2%2Fs3" in project.cli("get", "total", "-o", "url", AWS_REGION="eu-west-2").stdout
    assert "%2Fus-east-1%2Fs3" in project.cli("get", "total", "-o", "url").stdout


class PodIdentityAgent(BaseHTTPRequestHandler):
    """Gives credentials so close to their expiry that the library renews them before each request."""

    def do_GET(self):
        self.server.tokens.append(token := self.headers["Authorization"])
        keys = {"AccessKeyId": "dummy", "SecretAccessKey": "dummy-secret", "Token": "dummy-token"}
        self.send_response(200 if token else 401)
        self.end_headers()
        self.wfile.write(json.dumps(keys | {"Expiration": zulu(time.time() + 300)}).encode())

    def log_message(self, *_):
        pass


def test_pod_identity_credentials_are_refreshed_during_a_run(project, s3):
    (token := project.outside / "token").write_text("first")
    project.pipeline("""
        @asset()
        def rotates_the_token(): return (OUT / "token").write_text("second")
    """)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), PodIdentityAgent) as agent:
        agent.tokens = []
        threading.Thread(target=agent.serve_forever, daemon=True).start()
        project.env = {name: value for name, value in (project.env | s3).items() if "ACCESS_KEY" not in name}
        project.env |= {
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"http://127.0.0.1:{agent.server_address[1]}/credentials",
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": str(token),
        }
        try:
            assert computed(project, "rotates_the_token") == (1, 6)
        finally:
            agent.shutdown()
    assert list(dict.fromkeys(agent.tokens)) == ["first", "second"]
    assert sum(key.startswith("default/artifacts/") for key in keys(s3)) == 1
