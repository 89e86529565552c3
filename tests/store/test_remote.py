"""Settings, requests and downloads of the remote store, without a run."""

import os
import re
import sys
import threading
from contextlib import closing
from importlib import import_module

import pytest
from support.harness import until
from support.object_store import Proxy, endpoint, keys, request

from barca.errors import UsageError
from barca.settings.config import load_settings
from barca.settings.remote import Remote
from barca.store import artifacts, values
from barca.store.ledger.ledger import Ledger
from barca.store.remote import catalog, connections, downloads, packs, uploads
from barca.text.redaction import redact

TOML = """
[remote]
uri = "s3://from-toml/p/"
transfer_concurrency = 7
transfer_timeout = 9
[remote.storage_options.s3]
endpoint_url = "{url}"
key = "toml-key"
secret = "toml-secret"
"""


@pytest.fixture(autouse=True)
def disconnected():
    yield
    connections.disconnect()


@pytest.fixture
def proxy(moto):
    with closing(Proxy(moto)) as made:
        yield made


def settings_of(folder, toml="", **variables):
    (folder / "barca.toml").write_text(toml)
    return load_settings(str(folder), variables)


def test_a_variable_beats_the_file_and_off_beats_both(tmp_path):
    def load(toml=TOML, **variables):
        return settings_of(tmp_path, toml, **variables)

    assert load("").remote is None
    assert (load("").access.concurrency, load("").access.timeout) == (4, 600)
    assert load(BARCA_REMOTE_URI="", BARCA_REMOTE="", BARCA_ENV="dev").remote == Remote(
        "s3://from-toml/p/dev/artifacts", "s3://from-toml/p/dev/state"
    )
    assert (load().access.concurrency, load().access.timeout) == (7, 9)
    access = load(BARCA_TRANSFER_CONCURRENCY="2", BARCA_TRANSFER_TIMEOUT="3").access
    assert (access.concurrency, access.timeout) == (2, 3)
    assert load(BARCA_REMOTE_URI="shared").remote.artifacts == f"{tmp_path}/shared/default/artifacts"
    assert load(BARCA_REMOTE_URI="file:///mnt/a").remote.state == "/mnt/a/default/state"
    assert load(BARCA_ARTIFACT_URI="gs://b/x", BARCA_ENV="dev").remote == Remote("gs://b/x", None)
    assert load('[remote]\nartifacts_uri = "s3://b/x"').remote == Remote("s3://b/x", None)
    both = '[remote]\nartifacts_uri = "s3://b/x"\nuri = "s3://b/y"'
    assert load(both).remote == Remote("s3://b/x", "s3://b/y/default/state")
    off = load(BARCA_REMOTE="off", BARCA_ARTIFACT_URI="s3://b", BARCA_STORAGE_OPTIONS="{")
    assert (off.remote, off.access.options) == (None, {})


@pytest.mark.parametrize(
    ("toml", "variables", "message"),
    [
        ("", {"BARCA_REMOTE": "on"}, "BARCA_REMOTE"),
        ("", {"BARCA_TRANSFER_CONCURRENCY": "0"}, "at least 1"),
        ("", {"BARCA_TRANSFER_TIMEOUT": "1.5"}, "at least 1"),
        ("", {"BARCA_STORAGE_OPTIONS": '{"secret": "hunter2"}'}, "keyed by protocol"),
        ("", {"BARCA_REMOTE_URI": "ftp://host/x"}, "s3://bucket/prefix"),
        ("", {"BARCA_REMOTE_URI": "s3://me:hunter2@bucket/x"}, "from the environment"),
        ("", {"BARCA_REMOTE_URI": "abfs://container/x?sig=hunter2"}, "from the environment"),
        ("", {"BARCA_REMOTE_URI": ".barca/store"}, "inside .barca/"),
        ("[remote]\ntransfer_timeout = 0", {}, "at least 1"),
        ("[remote.storage_options]\nsecret = 'hunter2'", {}, "a table per protocol"),
        ("[remote]\npush_retries = 3", {"BARCA_REMOTE": "off"}, "push_retries"),
    ],
)
def test_a_wrong_setting_is_refused_without_showing_a_secret(tmp_path, toml, variables, message):
    with pytest.raises(UsageError, match=message) as raised:
        settings_of(tmp_path, toml, **variables)
    assert "hunter2" not in str(raised.value)


def test_storage_options_merge_key_by_key_and_nothing_of_them_stays(tmp_path, s3):
    variables = s3 | {
        "BARCA_STORAGE_OPTIONS": '{"s3": {"key": "json-key"}}',
        "FSSPEC_S3_SECRET": "fsspec-secret",
        "FSSPEC_S3_TOKEN": "fsspec-token",
    }
    settings = settings_of(tmp_path, TOML.format(url=s3["AWS_ENDPOINT_URL"]), **variables)
    environ, threads = dict(os.environ), set(threading.enumerate())
    fs, path = connections.filesystem("s3://bucket/a", settings)
    assert (fs.key, fs.secret, fs.token, path) == ("json-key", "toml-secret", "fsspec-token", "bucket/a")
    connections.check(settings.remote.artifacts, settings)
    connections.disconnect()
    assert dict(os.environ) == environ
    until(lambda: set(threading.enumerate()) <= threads)


@pytest.mark.parametrize(
    ("url", "module", "extra"), [("gs://b/x", "gcsfs", "gcs"), ("az://c/x", "adlfs", "azure")]
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, url, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(import_module("fsspec.registry"), "registry", {})  # another test may have loaded it
    with pytest.raises(UsageError, match=rf"pip install {module}"):
        connections.filesystem(url, settings_of(tmp_path))


def test_credentials_and_signatures_are_redacted():
    assert redact("at https://me:p@ss/w@host/a?X-Amz-Signature=1&b=2 and s3://b/k") == (
        "at https://<redacted>@host/a?<redacted> and s3://b/k"
    )
    assert redact("AccountName=a;AccountKey=k==;x") == "AccountName=a;AccountKey=<redacted>;x"
    assert redact("abfss://data@account.example/x") == "abfss://data@account.example/x"
    assert redact("http://127.0.0.1:9000/b/me@home") == "http://127.0.0.1:9000/b/me@home"
    assert redact("bad key hunter2", ["hunter2"]) == "bad key <redacted>"


@pytest.mark.parametrize("fault", [500, 429, "cut", "stall", 403])
def test_a_failed_transfer_ends_with_its_timeout_and_shows_no_part(tmp_path, s3, proxy, fault):
    settings = settings_of(tmp_path, **s3 | endpoint(proxy.port), BARCA_TRANSFER_TIMEOUT="1")
    url, tried = s3["BARCA_REMOTE_URI"], []
    request(s3, "PUT", "there", b"x" * 100_000)
    proxy.fault = lambda method, path: tried.append(method) or fault
    with pytest.raises(connections.StoreError):
        connections.put(b"x" * 100_000, f"{url}/new", settings)
    with pytest.raises(connections.StoreError):
        connections.get(f"{url}/there", str(tmp_path / "down/there"), settings)
    assert fault not in ("stall", 403) or len(tried) <= 2  # neither is worth another attempt
    assert (list(keys(s3)), os.listdir(tmp_path / "down")) == (["there"], [])


def test_a_download_outlasts_a_cut_and_a_server_error(tmp_path, s3, proxy):
    settings, data = settings_of(tmp_path, **s3 | endpoint(proxy.port)), os.urandom(200_000)
    request(s3, "PUT", "there", data)
    faults = [503, "cut"]
    proxy.fault = lambda method, path: faults.pop() if faults else None
    connections.get(f"{s3['BARCA_REMOTE_URI']}/there", str(tmp_path / "there"), settings)
    assert (tmp_path / "there").read_bytes() == data


def test_a_throttled_part_is_sent_again_alone(tmp_path, s3, proxy):
    settings, source = settings_of(tmp_path, **s3 | endpoint(proxy.port)), tmp_path / "large"
    source.write_bytes(bytes(11 << 20))
    tried = []
    proxy.fault = lambda method, path: (
        tried.append(path) or (503 if parts(tried).count("2") in (1, 2) else None)
    )

    def parts(paths):
        return re.findall(r"partNumber=(\d+)", " ".join(paths))

    fs, path = connections.filesystem(f"{s3['BARCA_REMOTE_URI']}/large", settings)
    fs.put_file(str(source), path, chunksize=5 << 20, max_concurrency=1)
    assert (parts(tried), keys(s3)) == (list("12223"), {"large": 11 << 20})


def test_only_so_many_uploads_run_at_once_and_a_silent_store_is_waited_for_once(tmp_path, s3, proxy):
    limits = {"BARCA_TRANSFER_CONCURRENCY": "3", "BARCA_TRANSFER_TIMEOUT": "2"}
    settings, tried = settings_of(tmp_path, **s3 | endpoint(proxy.port) | limits), []
    proxy.fault = lambda method, path: tried.append(path) or "stall"
    with closing(Ledger(settings.root, ".barca")) as ledger:
        uploader = uploads.Uploader(settings, ledger, uploads.Backlog(settings, ledger))
        for n in range(10):
            artifact = artifacts.write(settings.root, ".barca/artifacts/a", f"{n:032}", values.pack(n, None))
            uploader.add(uploads.Upload(artifact, "a", f"k={n}", 1))
        while uploader.advance(0.1):
            pass
        uploader.close(1)
        assert (len(tried), len(uploader.pending), catalog.holds(ledger, artifact)) == (3, 10, False)


def test_a_directory_in_an_objects_place_is_left_alone(tmp_path):
    (tmp_path / "store/object/kept").mkdir(parents=True)
    with pytest.raises(connections.StoreError, match="Remove or rename"):
        connections.put(b"1", str(tmp_path / "store/object"), settings_of(tmp_path))
    assert os.listdir(tmp_path / "store") == ["object"]


def test_packed_artifacts_are_found_with_no_catalog_and_damage_spares_the_others(tmp_path):
    settings = settings_of(tmp_path, BARCA_ARTIFACT_URI="store")
    folder = f".barca/artifacts/{'n' * 100}{'k' * 100}"
    made = [
        artifacts.write(settings.root, folder, f"{n:032}", values.pack(f"value {n:03}", None))
        for n in range(packs.MAX_MEMBERS)
    ]
    (tmp_path / made[1].path).write_text("damaged here")
    assert len(uploads.send(settings, made)) == len(made) - 1
    (pack,) = (tmp_path / "store/.packs").iterdir()
    pack.write_bytes(pack.read_bytes().replace(b"value 002", b"value 999"))
    (tmp_path / ".barca/artifacts").rename(tmp_path / "gone")
    (tmp_path / made[3].path).mkdir(parents=True)
    assert downloads.fetch(settings, made[:1]) == []
    assert downloads.fetch(settings, made) == made[1:3]
    assert (tmp_path / made[3].path).read_text() == '"value 003"'
