"""`barca tag`: naming a result so that it is kept, listing the names, and removing one."""

import re
import time

from barca.commands.base import Command, CommandContext, ProjectCommand
from barca.commands.history import matches_node
from barca.commands.past import past_results
from barca.commands.report import JsonObject
from barca.errors import Conflict, NotFound, UsageError
from barca.store.backups.automatic import back_up_now_if_due
from barca.store.ledger.ledger import Ledger
from barca.store.ledger.tags import Tag, all_tags, replace_tag, tags_of
from barca.text.formats import utc

_NAME = re.compile(r"[^\W\d][\w.-]{0,99}")


class TagEntry(JsonObject):
    node: str
    tag: str
    tagged_at: str
    created_at: str  # of its newest result
    run_id: str | None
    keys: int
    size_bytes: int


class TagsReport(JsonObject):
    tags: list[TagEntry]


class ListTags(Command[TagsReport], frozen=True, kw_only=True):
    """List the tags of one node or of all, even of nodes that the code no longer has."""

    target: str | None = None

    def execute(self, context: CommandContext) -> TagsReport:
        with context.ledger() as ledger:
            entries = [_entry(ledger, tag) for tag in list(all_tags(ledger))]
        listed = (each for each in entries if not self.target or matches_node(self.target, each.node))
        return TagsReport(sorted(listed, key=lambda each: (each.node, each.tagged_at)))


class AddTag(ProjectCommand[TagsReport], frozen=True, kw_only=True):
    """Name a node's latest result, or that of a run, a time or another tag."""

    target: str
    tag: str
    at: str | None = None
    force: bool = False  # move the tag if it exists

    def execute(self, context: CommandContext) -> TagsReport:
        if not _NAME.fullmatch(self.tag):
            raise UsageError(
                f"{self.tag!r} cannot be a tag",
                "Start with a letter, and use letters, digits, `.`, `-` and `_`.",
            )
        with context.project(self.files) as project:
            node, cache = project.graph.find(self.target), project.cache
            records = past_results(project, node, self.at, {}).records
            for record in records:
                if not (cache.intact(record.artifact) or cache.stored(record.artifact)):
                    raise NotFound(
                        f"that result of '{node.name}' was evicted or damaged: {record.artifact.path}",
                        f"Run `barca get {node.name}` to compute it, and tag that.",
                    )
            new = Tag(self.tag, time.time(), [record.id for record in records])
            old = tags_of(cache.ledger, node.id).get(self.tag)
            if old and old.records != new.records and not self.force:
                raise Conflict(
                    f"'{node.name}' already has the tag {self.tag}, on another result",
                    "Choose another name, or pass --force to move it. The other result may then be evicted.",
                )
            return _replace(context, cache.ledger, old, new)


class RemoveTag(Command[TagsReport], frozen=True, kw_only=True):
    """Remove a tag, so that its result can be evicted again."""

    target: str
    tag: str

    def execute(self, context: CommandContext) -> TagsReport:
        with context.ledger() as ledger:
            named = [
                (tag, ledger.record(tag.records[0]).node)
                for tag in list(all_tags(ledger))
                if tag.name == self.tag
            ]
            found = [tag for tag, node in named if matches_node(self.target, node)]
            if len(found) != 1:
                raise (UsageError if found else NotFound)(
                    f"{'more than one' if found else 'no'} node '{self.target}' has the tag {self.tag}",
                    "`barca tag` lists the tags, each with its node's full id.",
                )
            return _replace(context, ledger, found[0], None)


def _replace(context: CommandContext, ledger: Ledger, old: Tag | None, new: Tag | None) -> TagsReport:
    report = TagsReport([_entry(ledger, tag) for tag in filter(None, [new or old])])
    replace_tag(ledger, old, new)
    if not context.settings.is_client:
        back_up_now_if_due(context.settings, ledger, context.observer.note)
    return report


def _entry(ledger: Ledger, tag: Tag) -> TagEntry:
    records = list(map(ledger.record, tag.records))
    newest = max(records, key=lambda record: record.created)
    return TagEntry(
        node=newest.node,
        tag=tag.name,
        tagged_at=utc(tag.created),
        created_at=utc(newest.created),
        run_id=ledger.run_id_of(newest.id),
        keys=len(records),
        size_bytes=sum(record.artifact.size for record in records),
    )
