"""Ray's private API is used in one module, which checks that it exists."""

import os
import re
import subprocess
import sys
from pathlib import Path

import barca
from barca.runtime import ray_compat

PRIVATE = re.compile(
    r"\bray\._\w+|\bray\.(core|experimental|remote_function|util\.serialization_addons)\b|from ray import _"
    r"|(?<!self)\._remote\b|\b_system_config\b|\b_temp_dir=|\bgcs\.\w+\(|\bRAY_\w+"
)
DOCUMENTED = {"RAY_ADDRESS", "RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH", "RAY_USE_TLS"}


def test_no_other_module_names_a_private_part_of_ray():
    strays = [
        f"{path}: {found[0]}"
        for path in Path(barca.__file__).parent.rglob("*.py")
        if path != Path(ray_compat.__file__)
        for found in PRIVATE.finditer(path.read_text())
        if found[0] not in DOCUMENTED and not found[0].startswith(("RAY_BARCA_", "RAY_TLS_"))
    ]
    assert strays == []


def test_importing_a_ray_that_lacks_a_private_name_fails_and_names_it(tmp_path):
    script = (
        "import sys, ray._private.services as services\n"
        "from barca.runtime import ray_compat\n"
        "ray_compat.check_private_names()\n"
        "print('all there')\n"
        "del services.start_api_server\n"
        "ray_compat.import_ray(sys.argv[1])\n"
    )
    environ = os.environ | ray_compat.SAFE_ENVIRONMENT
    ended = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True, env=environ
    )
    assert ended.stdout == "all there\n"
    assert "has no `ray._private.services.start_api_server`, which Barca needs" in ended.stderr
