"""Each function's arguments, and the question they come to. This runs where it is answered."""

import os
from contextlib import suppress
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, convert, to_builtins

from barca.api.context import ApiContext
from barca.commands.history import History, RunDetail
from barca.commands.plan import ColdPlan
from barca.commands.report import paginate
from barca.commands.reports.results import SENT_WHOLE
from barca.commands.reports.wording import Document
from barca.commands.results import Query
from barca.commands.run import RunRequest
from barca.commands.run_report import RunReport, artifacts_in
from barca.commands.stats import Stats
from barca.commands.status import Status
from barca.errors import StepFailed, UsageError
from barca.planner.records import Artifact
from barca.planner.selection import Selection, parse_selection
from barca.store import artifacts

Count = Annotated[int, Meta(ge=0, le=2**62)]
Names = str | list[str] | None
Partition = str | list[str] | dict[str, Any] | None


class Arguments(Struct, kw_only=True):
    def answer(self, asked: ApiContext) -> Document:
        raise NotImplementedError


class OfUpdate(Arguments, kw_only=True):
    refresh_all: bool = False
    cascade: bool = True
    partition: Partition = None
    batch: str | int | dict[str, str | int] | None = None
    dry_run: bool = False
    prune: bool = False
    take_over: bool = False
    output: Literal["value", "path", "url", "json"] = "value"
    expires: str | float | None = None
    reader: Literal["pandas", "polars", "lazy", "arrow", "duckdb"] | None = None
    downloads: str = ""  # a folder for the results of a server's run

    def answer(self, asked: ApiContext) -> Document:
        command, named = asked.function, asked.named
        if command == "run" and self.output in ("path", "url"):
            raise UsageError(f"barca.run() has no output={self.output!r}", 'Use "value" or "json".')
        loads = self.output == "value" and not self.dry_run
        given = {name: getattr(self, name) for name in RunRequest.__struct_fields__ if hasattr(self, name)}
        run = RunRequest(
            **given,
            command=command,  # type: ignore[arg-type]
            targets=list(named.targets),
            refresh=named.refresh,
            files=asked.files,
        ).to_command(self.output == "url", _duration(self.expires), loads and not asked.on_server)
        request = run.request
        try:
            report = asked.ask(run, here=True)
        except StepFailed as failed:
            if failed.raised:
                asked.narrator.emit({"type": "raised", "packed": failed.raised, "modules": asked.modules()})
            raise
        if not loads:
            return {
                "returned": report if self.dry_run or self.output == "json" else self._places(asked, report)
            }
        results = (
            asked.download(report["run_id"], request, self.downloads)
            if asked.on_server
            else report["results"]
        )
        has_pickles = any(
            fields[1] == "pickle" for each in results.values() for fields, _ in each["files"].values()
        )
        root = self.downloads or asked.settings.root
        for name, result in results.items():
            result["as_returned"] = name in named.by_function
            result["pickles"] = {} if self.reader else _take_small_pickles(root, result["files"])
        return {
            "results": {named.targets.get(name, ""): result for name, result in results.items()},
            "single": named.single,
            "root": root,
            "downloaded": asked.on_server,
            "modules": asked.modules() if has_pickles else {},
        }

    def _places(self, asked: ApiContext, report: Document) -> Any:
        """Each target's path or link or, if it is partitioned, a dict of them."""
        root, found = "" if asked.on_server else asked.settings.root, {}
        for name, output in convert(report, RunReport).outputs().items():
            if output and "_barca_partitions" in output:
                raise UsageError(
                    f"output={self.output!r} cannot list all {output['_barca_partitions']['keys']:,} keys",
                    "Name those that you want with partition=.",
                )
            places = {
                key: pointer["url"] if self.output == "url" else os.path.join(root, pointer["path"])
                for key, pointer in artifacts_in(output)
            }
            found[asked.named.targets.get(name or next(iter(asked.named.targets), ""))] = places.get(
                "", places
            )
        return next(iter(found.values())) if asked.named.single else found


class OfPlan(Arguments, kw_only=True):
    partition: Partition

    def answer(self, asked: ApiContext) -> Document:
        return asked.ask(ColdPlan(files=asked.files, partition=_selection(self.partition)), here=True)


class OfStatus(Arguments, kw_only=True):
    sample: Count
    state: Names
    problems: bool
    limit: Count | None

    def answer(self, asked: ApiContext) -> Document:
        question = Status(
            files=asked.files,
            targets=list(asked.named.targets),
            sample=self.sample,
            state=_listed(self.state),
            problems=self.problems,
        )
        page: Document = to_builtins(
            paginate(question.parse_report(asked.ask(question)), "nodes", self.limit)
        )
        return page


class OfHistory(Arguments, kw_only=True):
    limit: Count | None
    run_id: str | None
    status: Names
    target: str | None
    triggered_by: Names
    since: str | float | None  # or seconds ago

    def answer(self, asked: ApiContext) -> Document:
        if self.run_id is not None:
            if self.status or self.target or self.triggered_by or self.since:
                raise UsageError("run_id= cannot go with filters", "Leave them out.")
            return asked.ask(RunDetail(run_id=self.run_id, limit=None))
        statuses, triggers = _listed(self.status), _listed(self.triggered_by)
        since = _duration(self.since)
        return asked.ask(
            History(status=statuses, target=self.target, triggered_by=triggers, since=since, limit=self.limit)
        )


class OfStats(Arguments, kw_only=True):
    def answer(self, asked: ApiContext) -> Document:
        if len(asked.named.targets) != 1:
            raise UsageError("barca.stats() needs one node", "Give its function or its name.")
        return asked.ask(Stats(files=asked.files, target=next(iter(asked.named.targets))))


class OfSql(Arguments, kw_only=True):
    query: str
    limit: Count | None
    into: str

    def answer(self, asked: ApiContext) -> Document:
        return Query(files=asked.files, query=self.query, limit=self.limit, into=self.into).execute(
            asked.context
        )


class OfSignedUrl(Arguments, kw_only=True):
    uri: str
    expires: str | float

    def answer(self, asked: ApiContext) -> Document:
        from barca.store.remote.links import link_to_object

        return {"url": link_to_object(asked.settings, self.uri, _duration(self.expires))}


ARGUMENTS: dict[str, type[Arguments]] = {
    "get": OfUpdate,
    "run": OfUpdate,
    "plan": OfPlan,
    "status": OfStatus,
    "history": OfHistory,
    "stats": OfStats,
    "sql": OfSql,
    "signed_url": OfSignedUrl,
}


def _take_small_pickles(root: str, files: Document) -> dict[str, bytes]:
    """Their verified bytes, which spare the caller the imports that reading a file takes. Tables stay."""
    taken = {}
    for key, ((path, format, size, digest, stamp), reader) in list(files.items()):
        if format == "pickle" and size <= SENT_WHOLE and not reader:
            with suppress(artifacts.Damaged):
                taken[key] = artifacts.read_bytes(root, Artifact(path, format, size, digest, stamp, None))
                del files[key]
    return taken


def _listed(names: Names) -> list[str]:
    return [name.strip() for name in names.split(",")] if isinstance(names, str) else names or []


def _selection(partition: Partition) -> Selection:
    if partition is None:
        return {}
    return parse_selection(partition if isinstance(partition, list) else [partition])


def _duration(given: str | float | None) -> str | None:
    return given if isinstance(given, str | None) else f"{given:.0f}s"
