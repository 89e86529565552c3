"""`file_versions`: a partition per file, run again when that file changes."""

import errno
import glob
import json
import os
import shutil
import zipfile
from contextlib import closing, suppress

import fsspec
import pytest
from support.harness import Project
from support.object_store import Proxy, endpoint, request

from barca import file_versions
from barca.store.remote import connections

DROP = """
import fsspec

@sensor
def drop(): return file_versions({pattern!r})

@asset(partitions={{"path": partitions_from(drop)}})
def loaded(path):
    trace("read", path)
    with fsspec.open(path, "rt", **{options!r}) as file:
        return file.read()
"""


def tick(project):
    """The value of each key, and the files that were read for it."""
    (project.outside / "read").write_text("")
    found = project.value("loaded")
    return {key.removeprefix("path="): value for key, value in found.items()}, sorted(project.lines("read"))


@pytest.mark.parametrize("inside", [True, False])
def test_only_the_local_file_that_changed_is_read_again(project, inside):
    folder = "drop" if inside else str(project.outside / "drop")
    a, b, c = (f"{folder}/{name}.csv" for name in "abc")
    project.pipeline(DROP.format(pattern=f"{folder}/*.csv", options={}))
    assert "No such file or directory" in project.error("get")["error"]
    large = "x" * 300_000
    for path, text in ((a, "1"), (b, large), (f"{folder}/.partial.csv", ""), (f"{folder}/notes.txt", "")):
        project.write(path, text)
    assert tick(project) == ({a: "1", b: large}, [a, b])

    before = os.stat(project.root / b)
    project.write(b, large.upper())
    os.utime(project.root / b, ns=(before.st_atime_ns, before.st_mtime_ns))
    (project.root / a).touch()
    project.write(c, "3")
    assert tick(project) == ({a: "1", b: large.upper(), c: "3"}, [b, c])
    (project.root / b).unlink()
    assert tick(project) == ({a: "1", c: "3"}, [])

    if inside:
        elsewhere = Project(project.outside / "teammate", project.env["BARCA_ENGINE_DIR"])
        shutil.copytree(project.root, elsewhere.root, dirs_exist_ok=True, copy_function=shutil.copy)
        assert elsewhere.executed("loaded") == 1


def test_only_the_object_that_changed_is_read_again(project, s3):
    """The endpoint is known only from barca.toml."""
    folder, options = s3["BARCA_REMOTE_URI"] + "/drop", {"endpoint_url": s3["AWS_ENDPOINT_URL"]}
    project.env |= {name: value for name, value in s3.items() if "URL" not in name and "URI" not in name}
    project.env["AWS_ENDPOINT_URL"] = "http://127.0.0.1:1"
    project.write(
        "barca.toml", f"[remote.storage_options.s3]\nendpoint_url = {json.dumps(options['endpoint_url'])}"
    )
    project.pipeline(DROP.format(pattern=f"{folder}/*.csv", options=options))
    a, b = f"{folder}/a.csv", f"{folder}/b c.csv"
    assert tick(project) == ({}, [])
    for key, data in (("a.csv", b"1"), ("b c.csv", b"2"), ("old/d.csv", b"4"), ("old/", b"")):
        request(s3, "PUT", f"drop/{key}", data)
    assert tick(project) == ({a: "1", b: "2"}, [a, b])
    request(s3, "PUT", "drop/a.csv", b"1")
    request(s3, "PUT", "drop/b c.csv", b"3")
    assert tick(project) == ({a: "1", b: "3"}, [b])

    project.edit("/*.csv", "")
    assert tick(project) == ({a: "1", b: "3", f"{folder}/old/d.csv": "4"}, [f"{folder}/old/d.csv"])
    project.edit("s3://", "s3://no-")
    assert "does not exist" in project.error("get")["error"]


def test_an_asset_may_not_list_files(project):
    project.pipeline("@asset\ndef names(): return list(file_versions('.'))")
    assert "Call it in a @sensor" in project.error("get")["error"]


def test_any_filesystem_gives_paths_that_open_and_versions_that_follow_content(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    memory = f"memory://{tmp_path.name}"

    def write(text):
        with zipfile.ZipFile("all.zip", "w") as archive:
            archive.writestr("in/a.csv", text)
        for path in (f"{memory}/in/a.csv", "[x]/in/a.csv"):
            with fsspec.open(path, "wt") if "://" in path else open(path, "w") as file:
                file.write(text)

    os.makedirs("[x]/in")
    paths = {
        f"{memory}/**/*.csv": f"{memory}/in/a.csv",
        memory: f"{memory}/in/a.csv",
        f"{memory}/in/a.csv": f"{memory}/in/a.csv",
        "zip://*/*.csv::all.zip": "zip://in/a.csv::all.zip",
        "[x]": "[x]/in/a.csv",
        f"file://{tmp_path}/*/in/?.csv": f"{tmp_path}/[x]/in/a.csv",
    }
    for text, digest in (
        ("1", "6b86b273ff34fce19d6b804eff5a3f57"),
        ("2", "d4735e3a265e16eee03f59718b9b5d03"),
    ):
        write(text)
        assert [file_versions(pattern) for pattern in paths] == [{path: digest} for path in paths.values()]
    with pytest.raises(ValueError, match="password of memory://<redacted>@host"):
        file_versions("memory://me:secret@host/*.csv")


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.csv", ".b.csv", "x/c.csv", "x/d.txt", "x/y/c.csv", "x/.z/e.csv", "w.csv/f.csv"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text(name)
    os.symlink("x", "in/link")
    os.symlink("nowhere", "in/dangling.csv")


@pytest.mark.parametrize(
    "pattern",
    "* */ ** **/ **/*.csv **/c.csv */c.csv */*/* .* x/.*/* [aw]*  **/y/** **/**/c.csv a.csv no.csv".split(),
)
def test_a_local_pattern_means_what_it_means_to_glob(tree, pattern):
    expected = set(filter(os.path.isfile, glob.glob(f"in/{pattern}", recursive=True)))
    assert list(file_versions(f"in/{pattern}")) == sorted(expected)


@pytest.mark.parametrize("pattern", ["in", "in/**/*.csv", "in/*/*/c.csv", "in/*/y/*.csv"])
def test_a_local_folder_that_cannot_be_read_is_an_error(tree, monkeypatch, pattern):
    """Permissions would not stop root, so the system calls are made to fail."""

    def refusing(function):
        def call(path, **options):
            if "in/x/y" in str(path):
                raise PermissionError(errno.EACCES, "Permission denied", path)
            return function(path, **options)

        return call

    for name in ("listdir", "scandir", "stat"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    with pytest.raises(PermissionError, match="in/x/y"):
        file_versions(pattern)


@pytest.mark.parametrize(
    "pattern", ["drop", "drop/", "drop/*/*.csv", "dr*/*/*.csv", "drop/**/*.csv", "drop/y/b.csv"]
)
def test_a_listing_of_a_bucket_is_complete_or_an_error(tmp_path, monkeypatch, moto, s3, pattern):
    """Each request in turn is refused for good, and then throttled once."""
    for key in ("x/a.csv", "y/b.csv"):
        request(s3, "PUT", f"drop/{key}", b"1")
    monkeypatch.chdir(tmp_path)
    url = f"{s3['BARCA_REMOTE_URI']}/{pattern}"
    with closing(Proxy(moto)) as proxy:
        for name, value in (s3 | endpoint(proxy.port)).items():
            monkeypatch.setenv(name, value)
        try:
            whole = file_versions(url)
            assert len(whole) == (1 if pattern.endswith("b.csv") else 2)
            for path in {seen.path for seen in proxy.seen}:
                proxy.fault = lambda _, asked, path=path: 403 if asked == path else None
                with suppress(OSError):
                    assert file_versions(url) == whole
                once = [503]
                proxy.fault = lambda _, asked, p=path, once=once: once.pop() if asked == p and once else None
                assert file_versions(url) == whole
        finally:
            connections.disconnect()


def test_a_listing_of_another_filesystem_is_complete_or_an_error(tmp_path, monkeypatch):
    memory = fsspec.filesystem("memory")
    memory.pipe({f"{tmp_path.name}/{name}": b"1" for name in ("x/a.csv", "y/b.csv")})
    listing = type(memory).ls

    def ls(self, path, **options):
        if path.endswith("/y"):
            raise ConnectionResetError
        return listing(self, path, **options)

    monkeypatch.setattr(type(memory), "ls", ls)
    monkeypatch.setattr(type(memory), "find", fsspec.AbstractFileSystem.find)  # as sftp, ftp and smb have it
    with pytest.raises(ConnectionResetError):
        file_versions(f"memory://{tmp_path.name}/*/*.csv")


def test_a_json_file_of_versions_is_covered_only_if_the_sensor_returns_all_of_it(project):
    project.write("shops.json", '{\n  "a": 1,\n  "b": 2\n}\n')
    project.pipeline("""
        import json
        def shops(): return json.loads(Path("shops.json").read_text())
        @sensor()
        def whole(): return shops()
        @sensor()
        def names(): return dict.fromkeys(shops(), 1)
        @asset(partitions={"k": partitions_from(whole)})
        def covered(k): return shops()[k]
        @asset(partitions={"k": partitions_from(names)})
        def uncovered(k): return shops()[k]
    """)
    project.executed("covered,uncovered")
    project.edit("2", "3", "shops.json")
    assert (project.executed("covered"), project.executed("uncovered")) == (2, 3)
    assert project.value("covered") == project.value("uncovered") == {"k=a": 1, "k=b": 3}
