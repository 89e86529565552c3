"""What Barca imports, what it declares, and what `make test-oldest` installs all agree."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DECLARED = {each.name: each.specifier for each in map(Requirement, PROJECT["dependencies"])}


def bounds(requirements, operator):
    return {
        name: Version(s.version)
        for name, all_ in requirements.items()
        for s in all_
        if s.operator == operator
    }


def test_everything_that_is_imported_is_declared():
    imported = set()
    for path in (ROOT / "barca").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module)
    packages = (
        {name.partition(".")[0] for name in imported} - sys.stdlib_module_names - {"barca", "_typeshed"}
    )
    providers = packages_distributions()
    assert {
        p for p in packages if not DECLARED.keys() & map(canonicalize_name, providers.get(p, ()))
    } == set()


def test_the_oldest_versions_are_the_lower_bounds():
    lines = (ROOT / "constraints-oldest.txt").read_text().splitlines()
    pins = {each.name: each.specifier for each in map(Requirement, lines[1:])}
    assert bounds(pins, "==") == bounds(DECLARED, ">=")
    assert pins.keys() == DECLARED.keys()


def test_only_ray_has_an_upper_bound():
    assert {name for name, all_ in DECLARED.items() for s in all_ if s.operator != ">="} == {"ray"}
