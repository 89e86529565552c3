"""Declaring sinks, naming their files, and putting them in destination."""

import errno
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.harness import until
from support.ledgers import add, begin, opened

from barca.errors import UsageError
from barca.planner.declarations.sinks import folded
from barca.planner.graph import Graph
from barca.planner.hashing import bytes_digest
from barca.planner.keys import UNPARTITIONED, Keys
from barca.settings.config import load_settings
from barca.store.remote import connections
from barca.store.sinks import buckets
from barca.store.sinks.buckets import Bucket
from barca.store.sinks.destination import LOCK, LocalFolder
from barca.store.sinks.naming import file_names, folder_names
from barca.store.sinks.writer import Removal, RunInfo, SinkWriter

KEYED = 'partitions={"k": partitions(["a"])}'
TEXTS = st.lists(st.text("aAbB_%41/.= éÉe\u0301ßs\u212ak", max_size=4), min_size=1, max_size=6, unique=True)


def graph(folder, *decorators):
    """A node for each pair of a sink's arguments and an asset's."""
    nodes = [
        f"@asset({asset})\n@sink({sink})\ndef n{i}(k=0): pass" for i, (sink, asset) in enumerate(decorators)
    ]
    start = "import os\nfrom pathlib import Path\nfrom barca import *\nOUT = Path('/data')\n"
    (folder / "p.py").write_text(start + "\n".join(nodes))
    return Graph(load_settings(str(folder), {}), [])


@pytest.mark.parametrize(
    ("written", "path"),
    [
        ('f"{OUT}/a.json"', "/data/a.json"),
        ('OUT / "a" / "b.csv"', "/data/a/b.csv"),
        ('os.path.join(OUT, "a.json")', "/data/a.json"),
        ('Path(__file__).resolve().parent / "a.json"', "{root}/a.json"),
        ('os.path.dirname(__file__) + "/set/"', "{root}/set/"),
    ],
)
def test_a_path_may_be_a_constant_expression(tmp_path, written, path):
    (sink,) = graph(tmp_path, (written, "")).nodes["p.py:n0"].sinks
    assert sink.path == path.format(root=tmp_path)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("", "one argument by position"),
        ('path="a.json"', "one argument by position"),
        ('"a", "json"', "one argument by position"),
        ('"a", serialiser="json"', "Did you mean `serializer`"),
        ('"a", serializer="xml"', "serializer= is 'xml'"),
        ("3", "the path of @sink is 3"),
        ('"./"', "a folder of its own"),
        ('OUT / "set/", partition_by=["a"]', "End the path with `/`"),
        ('"set/", partition_by="day"', "a list of column names"),
        ('"set/", partition_by=["k"]', "is a dimension"),
        ('"set/", rows_per_file=0', "at least 1"),
        ('"set/", serializer="pickle"', "cannot be made of pickles"),
        ('"set/", serializer="raw"', "cannot be made of raw bytes"),
        ('"a", envs="prod"', "a list of the names"),
        ('"a", envs=[]', "a list of the names"),
        ('"a", envs=["prod,dev"]', "a list of the names"),
        ('"a", prune="yes"', "True or False"),
        ('"a\\ud800.json"', "path"),
        ('".barca/a.json"', "is in .barca/"),
    ],
)
def test_a_wrong_sink_is_refused_with_its_line(tmp_path, arguments, said):
    with pytest.raises(UsageError, match="p.py:6: ") as refusal:
        graph(tmp_path, (arguments, KEYED))
    assert said in str(refusal.value)


@pytest.mark.parametrize(
    ("one", "other", "collide"),
    [
        (("out/a.json", ""), ("./out/../OUT/A.json", ""), True),
        (("out/", ""), ("out/a.json", ""), True),
        (("out/", KEYED), ("out/inner/", ""), True),
        (("out", ""), ("out/a.json", ""), True),
        (("v.json", KEYED), ("v.json", KEYED), True),
        (("v.json", KEYED), ("v_k_b.json", ""), True),
        (("v.json", KEYED), ("v_k_b.json", KEYED), True),
        (("s3://b/set/", ""), ("s3://b/set/a.json", ""), True),
        (("v.json", KEYED), ("v.json", ""), False),
        (("v.json", KEYED), ("v.csv", KEYED), False),
        (("out/", ""), ("out2/", ""), False),
        (("a.json", ""), ("a.json.bak", ""), False),
    ],
)
def test_sinks_that_could_share_a_file_are_refused(tmp_path, one, other, collide):
    decorators = [(repr(path), asset) for path, asset in (one, other)]
    if collide:
        with pytest.raises(UsageError, match="collides with"):
            graph(tmp_path, *decorators)
    else:
        assert graph(tmp_path, *decorators).has_sinks


def test_a_dataset_is_not_searched_for_pipelines(tmp_path):
    (tmp_path / "set/k=a").mkdir(parents=True)
    (tmp_path / "set/_barca_sink.json").touch()
    (tmp_path / "set/k=a/unread.py").write_text("import barca\nnot Python at all")
    assert list(graph(tmp_path, ('"set/"', KEYED)).nodes) == ["p.py:n0"]


def test_key_text_stays_text():
    keys = Keys({"k": ["007", "New_York", "a/b", "münchen", "x" * 300]})
    *plain, long = file_names("v.json", keys)
    assert plain == ["v_k_007.json", "v_k_New_York.json", "v_k_a%2Fb.json", "v_k_münchen.json"]
    assert len(long) == 255 and long.endswith(".json")
    keys = Keys({"year": [2026], "city": ["a b", "c"]})
    assert file_names("v.json", keys) == ["v_city_a%20b_year_2026.json", "v_city_c_year_2026.json"]
    assert folder_names(keys) == ["year=2026/city=a%20b/", "year=2026/city=c/"]
    assert len(set(file_names("v", Keys({"a": ["x_b", "x"], "b": ["y", "b_y"]})))) == 4


@settings(derandomize=True, max_examples=300, deadline=None)
@given(TEXTS, TEXTS)
def test_no_two_keys_share_a_path(firsts, seconds):
    keys = Keys({"a": firsts, "b": seconds})
    for names in (file_names("v.json", keys), folder_names(keys)):
        assert len(set(map(folded, names))) == len(keys)
    decoded = [tuple(unquote(level[2:]) for level in name.split("/")[:-1]) for name in folder_names(keys)]
    assert decoded == keys.values


def test_a_file_is_replaced_atomically_across_filesystems(tmp_path, monkeypatch):
    staged, target, replace = tmp_path / "staged", tmp_path / "out/v.json", os.replace
    target.parent.mkdir()
    target.write_text("old")
    target.chmod(0o600)
    staged.write_text("new")

    def within_one_folder(source, destination):
        if os.path.dirname(source) != os.path.dirname(destination):
            raise OSError(errno.EXDEV, "another filesystem")
        replace(source, destination)

    monkeypatch.setattr(os, "replace", within_one_folder)
    folder = LocalFolder(str(target.parent))
    with target.open() as reader:
        (written,) = folder.publish("v.json", [("", str(staged), "")], ())
        assert (reader.read(), target.read_text()) == ("old", "new")
    assert (os.listdir(target.parent), target.stat().st_mode & 0o777) == (["v.json"], 0o600)
    assert folder.signatures(["v.json"]) == [written.signature]


def writer_of(ledger, node, location, destination_at=LocalFolder):
    """For a run that starts now."""
    staging = tempfile.mkdtemp(dir=ledger.root)
    run = RunInfo("default", time.time(), False, staging, lambda: time.sleep(0.002), destination_at)
    return SinkWriter(ledger, node, "", node.sinks[0], location, run), staging


def write(writer, staging, record, parts):
    staged = [(f"{name}part-0.csv", f"{staging}/{n}", bytes_digest(b"rows")) for n, name in enumerate(parts)]
    for _, path, _ in staged:
        Path(path).write_text("rows")
    writer.write(0, record, staged)


def test_the_files_of_a_command_that_was_killed_before_it_recorded_them_are_still_ours(tmp_path):
    node = graph(tmp_path, ('"set/"', KEYED)).nodes["p.py:n0"]
    with opened(tmp_path) as ledger:
        begin(ledger)
        killed, staging = writer_of(ledger, node, f"{tmp_path}/set")
        killed.inspect(Keys({"k": ["a"]}), prune=True, guarded=False)
        write(killed, staging, add(ledger, node.id), ["d=1/", "d=2/"])
        writer_of(ledger, node, f"{tmp_path}/set")[0].inspect(Keys({"k": []}), prune=True, guarded=False)
    assert os.listdir(tmp_path / "set") == ["_barca_sink.json"]
    assert not list(tmp_path.glob(".barca/ledger/sink.*"))


@pytest.mark.parametrize(
    ("gone", "of", "most"),
    [(0, 0, False), (1, 1, True), (1, 2, False), (2, 2, True), (2, 3, True), (2, 4, False), (3, 5, True)],
)
def test_what_counts_as_most_of_a_sinks_keys(gone, of, most):
    assert Removal(["k"] * gone, of).is_most is most


@pytest.fixture
def bucket(s3, tmp_path):
    """A location in a bucket, and how to reach it."""
    access = load_settings(str(tmp_path), s3).access
    yield s3["BARCA_REMOTE_URI"] + "/set", lambda url: Bucket(url, access)
    connections.disconnect()


@pytest.mark.parametrize("kind", ["folder", "bucket"])
def test_machines_that_write_one_dataset_at_once_leave_the_latest_result(tmp_path, request, kind):
    location, destination_at = (
        request.getfixturevalue(kind) if kind == "bucket" else (f"{tmp_path}/set", LocalFolder)
    )
    node = graph(tmp_path, ('"set/"', "")).nodes["p.py:n0"]
    with ExitStack() as stack:
        ledgers = [stack.enter_context(opened(tmp_path / name)) for name in "abcd"]
        for ledger in ledgers:
            begin(ledger)

        def run(number, writer, staging):
            writer.inspect(UNPARTITIONED, prune=True, guarded=True)
            record = add(ledgers[number % 4], node.id, version=str(number))
            with writer.locked(), writer.modifying():
                if not writer.is_up_to_date(0, record):
                    write(writer, staging, record, [f"v={number}/d={day}/" for day in range(3)])

        for first in (0, 4, 8):
            runs = [
                (first + n, *writer_of(each, node, location, destination_at))
                for n, each in enumerate(ledgers)
            ]
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(lambda each: run(*each), runs[::-1] if first == 4 else runs))
            parts = {f"v={first + 3}/d={day}/part-0.csv" for day in range(3)}
            assert destination_at(location).dataset_files().keys() == {"_barca_sink.json", *parts}


def test_a_buckets_lock_is_renewed_and_a_dead_writers_expires(bucket, monkeypatch):
    monkeypatch.setattr(buckets, "RENEW_SECONDS", 0.1)
    monkeypatch.setattr(buckets, "EXPIRY_SECONDS", 1.5)
    location, destination_at = bucket
    destination, order = destination_at(location), []

    def second():
        with destination.locked("second", lambda: time.sleep(0.01)):
            order.append("second")

    destination._put(f"{LOCK}/dead", b"")
    with ThreadPoolExecutor() as pool, destination.locked("first", lambda: time.sleep(0.01)):
        waiting = pool.submit(second)
        time.sleep(2)
        order.append("first")
    assert (waiting.result(), order) == (None, ["first", "second"])
    until(lambda: not destination.dataset_files())
