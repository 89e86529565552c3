"""A cold run over many keys, with an S3 store that is slow to answer.

The store is moto on loopback, behind a proxy that delays each request. Each run has a new project
and a new bucket, and includes its uploads and backup. Afterwards the bucket is read back without
the contender's help: every result must be there with the right value, as an object or in a pack.
"""

import io
import json
import zipfile
from contextlib import closing

from harness.projects import Project
from harness.scratch import Failure, folder
from harness.tables import Comparison
from harness.workloads import summed_keys
from support.object_store import Proxy, endpoint, keys, moto_server, new_bucket, request

DELAY_SECONDS = 0.02


def _arrived(bucket: dict[str, str]) -> dict[str, bytes]:
    found = {}
    for key in keys(bucket):
        if (name := key.removeprefix("default/artifacts/")) != key:
            data = request(bucket, "GET", key)
            if name.startswith(".packs/"):
                pack = zipfile.ZipFile(io.BytesIO(data))
                found |= {member: pack.read(member) for member in pack.namelist()}
            else:
                found[name] = data
    return found


def _cold_run(contender, count, proxy):
    """Its seconds, and the number of its requests."""
    bucket = new_bucket(proxy.upstream)
    with folder() as base:
        project = Project(base / "project", summed_keys(count), "barca")
        proxy.seen.clear()
        seconds, requests = contender.get(project, bucket | endpoint(proxy.port)), len(proxy.seen)
    expected = [project.expected, *({"n": key} for key in range(count))]
    if sorted(map(json.loads, _arrived(bucket).values()), key=str) != sorted(expected, key=str):
        raise Failure(f"the bucket does not hold the {count + 1} results", "wrong")
    return seconds, requests


def remote(bench):
    repeats = bench.options.repeats
    caption = f"A cold run, with {DELAY_SECONDS * 1000:g} ms added to each S3 request. Medians of {repeats}."
    with (
        moto_server() as port,
        closing(Proxy(port, DELAY_SECONDS)) as proxy,
        Comparison(bench, "A remote store", caption, ("Keys",), bench.barcas) as table,
    ):
        for each in bench.barcas:
            bench.after_pause(each, _cold_run, each, 2, proxy)
        for count in bench.sizes(2000):
            row = (f"{count:,}",)
            for _ in range(repeats):
                for each in bench.barcas:
                    with table.attempt(row, each):
                        seconds, requests = bench.after_pause(each, _cold_run, each, count, proxy)
                        table.add(row, each, seconds)
                        table.notes.append(f"- {each.name} made {requests:,} requests for {count:,} keys.")
            table.print(row, repeats)
