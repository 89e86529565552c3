"""What the web UI shows of a step's results: their numbers over time, and the images in one of them.

Nothing here runs the project's code.
"""

import base64
import math
import tarfile
from contextlib import suppress
from itertools import islice
from typing import Any

from barca.commands.base import Command, CommandContext
from barca.commands.report import JsonObject
from barca.commands.sql_results import origins_of
from barca.planner.records import Artifact
from barca.store import artifacts
from barca.store.safe_pickle import NotPlain
from barca.text.formats import utc

_MAX_NUMBERS, _MAX_DOCUMENT = 12, 64 << 10
_MAX_IMAGES, _MAX_IMAGE = 12, 4 << 20
_STARTS = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif"}
_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".svg")


class ListedResult(JsonObject):
    created_at: str
    run_id: str | None
    git_commit: str | None
    params: str | None
    tags: list[str]
    path: str
    size_bytes: int
    numbers: dict[str, float]


class ResultsReport(JsonObject):
    results: list[ListedResult]


class ListResults(Command[ResultsReport], frozen=True, kw_only=True):
    """List the results of a node, or of one of its keys, that the cache can still serve. Newest first."""

    node: str
    key: str = ""

    def execute(self, context: CommandContext) -> ResultsReport:
        with context.ledger() as ledger:
            ids = sorted({each for _, each in ledger.candidates(self.node, self.key)})
            records = sorted(map(ledger.record, ids), key=lambda record: -record.created)
            origins = origins_of(ledger, self.node, records)
        return ResultsReport(
            [
                ListedResult(
                    *(utc(record.created), origin.run_id, origin.git_commit, origin.params, origin.tags),
                    *(
                        record.artifact.path,
                        record.artifact.size,
                        _numbers(context.settings.root, record.artifact),
                    ),
                )
                for record, origin in zip(records, origins, strict=True)
            ]
        )


def _numbers(root: str, artifact: Artifact) -> dict[str, float]:
    """Return a table's number of rows, or the first few numbers of a small value, by their dotted names."""
    if artifact.is_table:
        return {"rows": rows} if (rows := (artifact.shape or {}).get("rows")) is not None else {}
    found, waiting = {}, [("", _plain_value(root, artifact, _MAX_DOCUMENT))]
    for name, value in islice(waiting, 1000):
        if isinstance(value, dict):
            waiting += [(f"{name}.{key}".removeprefix("."), each) for key, each in value.items()]
        elif type(value) in (int, float) and abs(value) < 1e300 and not math.isnan(value):
            found[name or "value"] = float(value)
    return dict(islice(found.items(), _MAX_NUMBERS))


def _plain_value(root: str, artifact: Artifact, most_bytes: int) -> Any:
    size = artifact.size - (artifact.shape or {}).get("bytes", 0)  # without its files, if it has any
    if not artifact.is_table and size <= most_bytes:
        with suppress(artifacts.Damaged, NotPlain):
            return artifacts.read_outline(root, artifact)
    return None


class Image(JsonObject):
    name: str
    url: str  # a `data:` URL, in which even an SVG can neither run a script nor load anything


def images_in(root: str, artifact: Artifact) -> list[Image]:
    """Return the first images among a result's files, or the result if it is an image itself."""
    found: list[tuple[str, Any]] = []
    if artifact.format != "files":
        found.append(("", _plain_value(root, artifact, _MAX_IMAGE)))
    elif artifacts.intact(root, artifact):
        with tarfile.open(f"{root}/{artifact.path}", "r:") as tar:
            named = (
                each for each in tar if each.name.lower().endswith(_SUFFIXES) and each.size <= _MAX_IMAGE
            )
            for member in islice(named, _MAX_IMAGES):
                if content := tar.extractfile(member):
                    found.append(
                        (member.name.partition("/")[2].encode(errors="replace").decode(), content.read())
                    )
    return [Image(name, url) for name, content in found if (url := _data_url(content))]


def _data_url(content: Any) -> str | None:
    data = content.encode(errors="replace") if isinstance(content, str) else content
    if not isinstance(data, bytes):
        return None
    kind = next((kind for start, kind in _STARTS.items() if data.startswith(start)), None)
    if data[8:12] == b"WEBP":
        kind = "webp"
    elif data.lstrip().startswith((b"<svg", b"<?xml")) and b"<svg" in data[:1000]:
        kind = "svg+xml"
    return kind and f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
