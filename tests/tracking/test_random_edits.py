"""Whatever was edited, and whatever ran in between, a result is what an empty cache would give.

A second run then executes nothing. Each setting has few values, so that edits often revert one another
and old records come into play.
"""

import random
import shutil

import h5py
import pytest
from support.staleness import sql

LIBRARY = """
import functools, importlib, json, os
from pathlib import Path
CONFIG = json.loads(Path("config.json").read_text())
SCALE = {constant}
def scaled(n): return n * SCALE + {helper}
@functools.cache
def rate(): return [Path("rate.txt").read_text(), os.getenv("CURRENCY")]
_notes = None
def notes():
    global _notes
    if _notes is None:
        _notes = sorted(path.name + path.read_text() for path in Path("notes").glob("*.txt"))
    return _notes
def plugin(): return importlib.import_module("plug" + "in").VALUE
"""
PIPELINE = """
import h5py, json, lib, random, sqlite3, subprocess
random.seed(0)
DEFAULTS = {{"depth": 0}}
@sensor(covers=["shops.json"])
def versions(): return json.loads(Path("shops.json").read_text())
@asset(partitions={{"k": partitions_from(versions)}})
def shop(k):
    return [json.loads(Path("shops.json").read_text())[k], Path(f"shops/{{k}}.txt").read_text(), lib.rate()]
@asset()
def base(): return [lib.scaled(10), {body}, lib.CONFIG["mode"], lib.notes()]
@asset(cutoff=True)
def parity(): return lib.scaled(1) % 2
@asset(inputs={{"b": base, "p": parity}})
def left(b, p): return [b, p, lib.rate(), os.path.exists("flag"), os.getenv("REGION")]
@asset(inputs={{"p": parity}})
def right(p): return [p, lib.notes(), lib.plugin()]
@asset()
def export(): Path("export.txt").write_text(os.getenv("EXPORTED", "none"))
@asset()
def native():
    with h5py.File("native.h5") as file: return int(file["n"][0])
@asset()
def child(): return subprocess.check_output(["sh", "child.sh"], text=True).split()
@asset()
def far(): return Path("../far.txt").read_text() if os.path.exists("../far.txt") else None
@asset(inputs={{"n": native}})
def checkpoint(n):
    subprocess.run(f"echo {{n + {trained}}} > checkpoint.txt", shell=True)
    return "checkpoint.txt"
def run(script): sqlite3.connect("wh.db", 60).executescript(script).connection.close()
@asset()
def staged(): run("drop table if exists staged; create table staged as select n + {staged} as n from raw")
@asset(inputs={{"_s": staged}})
def mart(_s): run("drop table if exists mart; create table mart as select n * 10 as n from staged")
@asset()
def untidy():
    DEFAULTS["depth"], os.environ["LEFT"] = {leak}, "{leak}"
    return [random.random() for _ in range({leak})] and None
@asset(inputs={{"path": checkpoint, "_m": mart, "_u": untidy, "c": child, "f": far}})
def others(path, _m, _u, c, f):
    rows = sqlite3.connect("wh.db", 60).execute("select n from mart").fetchall()
    return [int(Path(path).read_text()), rows[0][0], c, f, DEFAULTS, os.getenv("LEFT"), random.random()]
@asset(inputs={{"a": left, "b": right, "shops": collect(shop), "_export": export, "o": others}})
def report(a, b, shops, _export, o): return [a, b, shops, Path("export.txt").read_text(), o]
"""
VARIABLES = ("REGION", "CURRENCY", "EXPORTED", "INHERITED")
SETTINGS = (
    *"constant helper body mode rate note flag plugin version keys shop".split(),
    *"native sourced far trained raw staged leak".split(),
    *VARIABLES,
)
WRITTEN = ("checkpoint.txt", "export.txt")


def apply(project, s, before):
    """Writes the project for these settings, and returns its variables. A setting of 0 means absent."""
    project.write("lib.py", LIBRARY.format(**s))
    project.pipeline(PIPELINE.format(**s))
    files = {
        "config.json": f'{{"mode": {s["mode"]}}}',
        "rate.txt": str(s["rate"]),
        "plugin.py": f"VALUE = {s['plugin']}",
        "shops.json": str(shops(s)).replace("'", '"'),
        "notes/extra.txt": s["note"] and str(s["note"]),
        "flag": s["flag"] and "set",
        "child.sh": ". ./sourced.sh; echo $N ${INHERITED:-0}",
        "sourced.sh": f"N={s['sourced']}",
        "../far.txt": s["far"] and str(s["far"]),
    } | {f"shops/{key}.txt": str(s["shop"] * (key == "b")) for key in "abcd"}
    for name, text in files.items():
        if text:
            project.write(name, text)
        else:
            (project.root / name).unlink(missing_ok=True)
    if s["native"] != before.get("native"):
        with h5py.File(project.root / "native.h5", "w") as file:
            file["n"] = [s["native"]]
    if s["raw"] != before.get("raw"):
        sql(project.root / "wh.db", f"drop table if exists raw; create table raw as select {s['raw']} as n")
    return {name: str(s[name]) for name in VARIABLES if s[name]}


def shops(s):
    return {key: s["version"] * (key == "a") for key in "abcd"[: 2 + s["keys"]]}


def expected(s, env):
    rate = [str(s["rate"]), env.get("CURRENCY")]
    notes = [f"extra.txt{s['note']}"] if s["note"] else []
    parity = (s["constant"] + s["helper"]) % 2
    base = [10 * s["constant"] + s["helper"], s["body"], s["mode"], notes]
    return [
        [base, parity, rate, bool(s["flag"]), env.get("REGION")],
        [parity, notes, s["plugin"]],
        [[version, str(s["shop"] * (key == "b")), rate] for key, version in shops(s).items()],
        env.get("EXPORTED", "none"),
        [
            s["native"] + s["trained"],
            (s["raw"] + s["staged"]) * 10,
            [str(s["sourced"]), str(s["INHERITED"])],
            str(s["far"]) if s["far"] else None,
            {"depth": 0},
            None,
            random.Random(0).random(),
        ],
    ]


@pytest.mark.parametrize(("seed", "workers"), [(1, "1"), (2, "2"), (3, "1"), (4, "2")])
def test_random_edits_give_what_an_empty_cache_gives(project, seed, workers):
    project.env["BARCA_POOL_SIZE"] = workers
    chance, settings, story = random.Random(seed), dict.fromkeys(SETTINGS, 1), []
    earlier = [dict(settings)]
    apply(project, settings, {})
    for _ in range(30):
        if chance.random() < 0.2:
            settings = dict(chance.choice(earlier))
        for name in chance.sample(SETTINGS, chance.choice([1, 2, 3])):
            settings[name] = (settings[name] + chance.choice([1, 2])) % 3
        env = apply(project, settings, earlier[-1])
        earlier.append(dict(settings))
        damaged = chance.choice([*WRITTEN, *[None] * 6])
        if damaged and chance.random() < 0.5:
            (project.root / damaged).unlink(missing_ok=True)
        elif damaged:
            project.write(damaged, "99")
        target = chance.choice(["report"] * 12 + ["left", "right", "shop", "export", "staged", "checkpoint"])
        story.append((target, damaged, dict(settings)))
        value = project.value(target, **env)
        if target == "report":
            assert value == expected(settings, env), story
            assert project.executed("report", **env) == 1, f"only the sensor runs a second time: {story}"
    cached = project.value("report", **env)
    shutil.rmtree(project.root / ".barca")
    assert cached == project.value("report", **env) == expected(settings, env)
