"""Whatever was edited, and whatever ran in between, a result is what an empty cache would give.

Each setting has few values, so that edits often revert one another and old records come into play.
"""

import random
import shutil

import pytest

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
import json, lib
@sensor()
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
@asset(inputs={{"a": left, "b": right, "shops": collect(shop), "_export": export}})
def report(a, b, shops, _export): return [a, b, shops, Path("export.txt").read_text()]
"""
VARIABLES = ("REGION", "CURRENCY", "EXPORTED")
SETTINGS = (*"constant helper body mode rate note flag plugin version keys shop".split(), *VARIABLES)


def apply(project, s):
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
    } | {f"shops/{key}.txt": str(s["shop"] * (key == "b")) for key in "abcd"}
    for name, text in files.items():
        if text:
            project.write(name, text)
        else:
            (project.root / name).unlink(missing_ok=True)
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
    ]


@pytest.mark.parametrize(("seed", "workers"), [(1, "1"), (2, "2"), (3, "1"), (4, "2")])
def test_random_edits_give_what_an_empty_cache_gives(project, seed, workers):
    project.env["BARCA_POOL_SIZE"] = workers
    chance, settings, story = random.Random(seed), dict.fromkeys(SETTINGS, 1), []
    earlier = [dict(settings)]
    for _ in range(30):
        if chance.random() < 0.2:
            settings = dict(chance.choice(earlier))
        for name in chance.sample(SETTINGS, chance.choice([1, 1, 2])):
            settings[name] = (settings[name] + chance.choice([1, 2])) % 3
        earlier.append(dict(settings))
        env = apply(project, settings)
        target = chance.choice(["report"] * 8 + ["left", "right", "shop", "export"])
        story.append((target, dict(settings)))
        value = project.value(target, **env)
        if target == "report":
            assert value == expected(settings, env), story
    cached = project.value("report", **env)
    assert project.executed("report", **env) == 1, "only the sensor runs when nothing has changed"
    shutil.rmtree(project.root / ".barca")
    assert cached == project.value("report", **env) == expected(settings, env)
