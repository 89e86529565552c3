"""Read the nodes that one file declares from its decorators. If that fails, it has to be imported."""

import ast
import os
import time
from functools import cached_property, partial
from typing import Any

from barca import markers
from barca.decorators import OPTIONS
from barca.errors import UsageError, suggest
from barca.periods import MAX_KEYS
from barca.planner.analysis.factories import find_makers
from barca.planner.analysis.loading import Loaded
from barca.planner.analysis.modules import Module
from barca.planner.analysis.names import NODE_KINDS, Links, Names
from barca.planner.analysis.reach import Code, Reach, reach_of
from barca.planner.analysis.source import Function, Ref, Source, Statement, dotted, error_at
from barca.planner.analysis.syntax import assigned_value
from barca.planner.declarations.constants import Constants, TooManyKeys, Unresolved, effective_binding
from barca.planner.declarations.groups import Declared, read_group
from barca.planner.declarations.key_inputs import dropped_keys, keys_read, previous_input
from barca.planner.declarations.options import (
    NEEDS_OPTIONS,
    PLAIN_OPTIONS,
    is_names,
    is_seconds,
    is_whole,
    needs_from,
)
from barca.planner.declarations.parameters import unused_parameters, wanted
from barca.planner.keys import checked_keys
from barca.planner.nodes import Expression, Input, Node, NodeRef, Param, Previous, Sink, Upstream
from barca.planner.outputs import with_output_dimension

_NAME_A_NODE = 'Name the decorated function itself, or use asset_ref("file.py:function").'
_GROUPS = ("batches", "batches_by")


class NeedsImport(Exception):
    """Only importing the file can show its nodes, or one of their arguments."""


class _Unreadable(UsageError):
    """An argument that importing would fail on too, so the whole file is left out."""


class BadCron(UsageError):
    """A schedule that could never fire."""


class Declarations:
    """One file's `nodes` by function name, its groups, and what a worker must know before importing it."""

    def __init__(self, names: Names, module: Module, source: Source, loaded: Loaded) -> None:
        self._names, self._module, self._loaded = names, module, loaded
        self._constants = Constants(names, lambda: self._reach)
        self.nodes: dict[str, Node] = {}
        self.faults: dict[str, UsageError] = {}  # by function: the nodes that are wrongly declared
        self.groups: dict[str, Declared] = {}
        self.is_imported = False
        self.observed: list[tuple[str, str]] = []  # what its import read, if it is imported
        self._links = Links(names, loaded)
        self._makers = find_makers(self._links)
        self.has_factories = any(each.source is source for each in self._makers)
        for statement in source.statements:
            try:
                self._read(statement)
            except RecursionError:
                raise error_at(
                    statement, statement.tree, "this is nested too deeply to analyse", "Split it up."
                ) from None
        self.changes_environment = bool(self.nodes) and self._reach.changes_environment
        self.packages = loaded.packages

    @cached_property
    def by_id(self) -> dict[str, Node]:
        return {node.id: node for node in self.nodes.values()}

    @cached_property
    def by_name(self) -> dict[str, tuple[Node, ...]]:
        """The nodes that each id, function name or `file:function` could mean."""
        found: dict[str, tuple[Node, ...]] = {}
        for node in self.nodes.values():
            for name in {node.id, node.function, f"{node.file}:{node.function}"}:
                found[name] = (*found.get(name, ()), node)
        return found

    @cached_property
    def _reach(self) -> Reach:
        return reach_of(self._names, self._module, self._loaded)

    def _read(self, statement: Statement) -> None:
        _reject_unimported_decorators(self._names, statement)
        if self._makers and self._may_make_nodes(statement):
            raise NeedsImport
        decorators, tree = self._names.decorators(statement), statement.tree
        if not isinstance(tree, Function):
            if group := read_group(self._names, statement, self.groups, partial(self._value, statement)):
                self.groups[group.id] = group
            return
        if set(decorators.values()) <= {"unsafe"}:
            return
        if {"check", "sink"} <= set(decorators.values()):
            raise error_at(statement, tree, f"the check {tree.name} has a @sink", "Move it to the asset.")
        decorators = {position: kind for position, kind in decorators.items() if kind in OPTIONS}
        if not decorators:
            raise error_at(statement, tree, f"{tree.name} has a @sink but is not a node", "Add @asset().")
        if len(decorators) > 1:
            raise error_at(
                statement,
                tree,
                f"{tree.name} has more than one of @asset, @task, @sensor and @check",
                "Keep one.",
            )
        if rebound := [s for s in statement.source.bindings[tree.name] if s.position > statement.position]:
            raise error_at(
                statement,
                tree,
                f"the name `{tree.name}` is bound again on line {rebound[0].line}",
                "Rename one of them.",
            )
        ((position, kind),) = decorators.items()
        given = keywords_of(statement, kind, tree.decorator_list[position])
        try:
            self.nodes[tree.name] = self._node(statement, tree, kind, tree.decorator_list[position], given)
        except _Unreadable:
            raise
        except UsageError as error:
            self.faults[tree.name] = error

    def _may_make_nodes(self, statement: Statement) -> bool:
        """Return whether running the statement may make a node: in a loop, a class or a factory."""
        if statement in self._makers and not isinstance(statement.tree, Function):
            return True
        facts, links = self._names.facts(statement), self._links
        run = links.through(statement, facts.runs | facts.decorators | facts.assumed_pure)
        return not self._makers.isdisjoint(links.closure(run.statements))

    def _code(self, statement: Statement) -> Code:
        return self._reach.of(statement)

    def _node(
        self,
        statement: Statement,
        function: Function,
        kind: str,
        decorator: ast.expr,
        given: dict[str, ast.expr],
    ) -> Node:
        options: dict[str, Any] = {}
        for name, (is_valid, description) in PLAIN_OPTIONS.items():
            if name in given and (value := self._value(statement, name, given[name])) is not None:
                if not is_valid(value):
                    raise error_at(statement, given[name], f"{name}= is {value!r}", f"Make it {description}.")
                options[name] = list(value) if name in ("env", "covers") else value
        if "timeout_seconds" in given:
            options.setdefault("timeout_seconds", 0)  # it is None
        options["needs"] = needs_from(*(options.pop(name, None) for name in NEEDS_OPTIONS))
        options["tags"] = {tag: str(value) for tag, value in options.get("tags", {}).items()}
        if "freshness" in given:
            options |= self._freshness(statement, given["freshness"])
        elif kind == "sensor":
            options["freshness"] = "manual"
        inputs, params, previous = self._inputs(statement, given.get("inputs"))
        dimensions, keeps = self._dimensions(statement, given.get("partitions"))
        passed = [each.parameter for each in (*inputs, *params, previous) if each]
        arguments, source = function.args, statement.source
        positional = [*arguments.posonlyargs, *arguments.args]
        required = positional[: len(positional) - len(arguments.defaults)]
        required += [
            a for a, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True) if not default
        ]
        by_keyword = (*arguments.args, *arguments.kwonlyargs)
        name = options.pop("name", None)
        node = Node(
            id=name or f"{source.label}:{function.name}",
            name=name or function.name,
            kind=kind,
            path=source.path,
            file=source.label,
            line=function.lineno,
            module=self._module.name,
            function=function.name,
            parameters={a.arg: wanted(self._names, source, a.annotation) for a in by_keyword},
            # A decorator of the user's own may supply arguments.
            required=[] if function.decorator_list[1:] else [argument.arg for argument in required],
            takes_any_keyword=bool(arguments.kwarg),
            unused=unused_parameters(function, [name for name in passed if not name.startswith("_")]),
            inputs=[self._checked_input(statement, decorator), *inputs] if kind == "check" else inputs,
            dimensions=dimensions,
            batch=self._batch(statement, given["batch"]) if "batch" in given else None,
            code=self._code(statement),
            sinks=self._sinks(statement, function),
            params=tuple(params),
            previous=previous,
            keeps=keeps,
            **options,
        )
        return with_output_dimension(node) if node.outputs else node

    def _checked_input(self, statement: Statement, decorator: ast.expr) -> Input:
        """Return a check's input. `wiring` picks its parameter, which depends on the dimensions."""
        if not isinstance(decorator, ast.Call) or len(decorator.args) != 1:
            cause = "@check takes the one asset to check"
            raise _Unreadable(*error_at(statement, decorator, cause, "Write @check(orders).").args)
        try:
            value = self._constants.evaluate(statement, decorator.args[0])
        except (Unresolved, TooManyKeys):
            raise NeedsImport from None
        return Input("", _upstream(statement, decorator, value), False)

    def _sinks(self, statement: Statement, function: Function) -> tuple[Sink, ...]:
        kinds = self._names.decorators(statement)
        if len(kinds) == 1:
            return ()
        from barca.planner.declarations.sinks import read_sink

        return tuple(
            read_sink(f"{statement.source.label}:{each.lineno}", each, partial(self._value, statement))
            for position, each in enumerate(function.decorator_list)
            if kinds.get(position) == "sink"
        )

    def _value(self, statement: Statement, option: str, expression: ast.expr) -> Any:
        try:
            return self._constants.evaluate(statement, expression)
        except Unresolved:
            raise NeedsImport from None
        except TooManyKeys:
            raise _too_many(statement, expression) from None

    def _freshness(self, statement: Statement, expression: ast.expr) -> dict[str, Any]:
        value = self._value(statement, "freshness", expression)
        if isinstance(value, markers.Schedule):
            from barca.planner.declarations.cron import cron_fault

            if fault := cron_fault(value.cron):
                cause = f"Schedule({value.cron!r}) {fault}"
                raise BadCron(*error_at(statement, expression, cause, 'Write it like "0 5 * * *".').args)
            if not (value.batch in (None, "none", "all") or is_whole(value.batch)):
                fix = 'Use a whole number of at least 1, "all" or "none".'
                raise error_at(statement, expression, f"the schedule's batch= is {value.batch!r}", fix)
            if not is_whole(value.max_failures) and value.max_failures != 0:
                raise error_at(
                    statement, expression, "max_failures= is not a count", "Make it a whole number."
                )
            if value.timeout_seconds is not None and not is_seconds(value.timeout_seconds):
                raise error_at(
                    statement,
                    expression,
                    "timeout_seconds= is not a duration",
                    "Make it a number of seconds.",
                )
            return {"freshness": "schedule", "schedule": value}
        for marker in (markers.Always, markers.Manual):
            if value is marker or isinstance(value, marker):
                return {"freshness": marker.__name__.lower()}
        raise error_at(
            statement, expression, f"freshness= is {value!r}", "Use Always, Manual or Schedule(...)."
        )

    def _inputs(
        self, statement: Statement, expression: ast.expr | None
    ) -> tuple[list[Input], list[Param], Previous | None]:
        if not expression:
            return [], [], None
        value = self._value(statement, "inputs", expression) or {}
        if not isinstance(value, dict) or not is_names(list(value)):
            raise error_at(
                statement,
                expression,
                "inputs= is not a dict of names",
                'Write inputs={"parameter": upstream}.',
            )
        inputs, params, place = [], [], f"{statement.source.label}:{expression.lineno}"
        for parameter, given in value.items():
            if isinstance(given, markers.param):
                params.append(_param(statement, expression, parameter, given))
            elif not isinstance(given, markers.previous):
                collected = isinstance(given, markers.collect)
                given = given.upstream if collected else given
                is_keyed = isinstance(given, markers.pick if collected else markers.window | markers.pick)
                upstream = _upstream(statement, expression, given.upstream if is_keyed else given)
                inputs.append(Input(parameter, upstream, collected, keys_read(place, given)))
        return inputs, params, previous_input(place, value)

    def _dimensions(
        self, statement: Statement, expression: ast.expr | None
    ) -> tuple[dict[str, Any], dict[str, tuple[str, ...]]]:
        """Return a node's `dimensions` and its `keeps`."""
        if not expression:
            return {}, {}
        value = self._with_deferred_keys(statement, expression) or {}
        fix = 'Write partitions={"name": partitions([...])}, or use partitions_from(...) or daily(...).'
        if not isinstance(value, dict) or not is_names(list(value)):
            raise error_at(statement, expression, "partitions= is not a dict of names", fix)
        dimensions: dict[str, Any] = {}
        keeps, place = {}, f"{statement.source.label}:{expression.lineno}"
        for name, spec in value.items():
            keys = spec.keys if isinstance(spec, markers.partitions) else spec
            if isinstance(spec, markers.partitions_from):
                dimensions[name] = _upstream(statement, expression, spec.upstream)
                if spec.keep or spec.drop:
                    keeps[name] = dropped_keys(place, spec)
            elif isinstance(keys, markers.Periods | Expression):
                dimensions[name] = keys
            elif isinstance(spec, markers.partitions):
                dimensions[name] = checked_keys(keys, f"{place}: `{name}`")
            else:
                raise error_at(
                    statement, expression, f"the dimension `{name}` is a {type(spec).__name__}", fix
                )
        return dimensions, keeps

    def _with_deferred_keys(self, statement: Statement, expression: ast.expr) -> Any:
        """Evaluate `partitions=`, leaving keys that only the module can compute as an `Expression`."""
        try:
            return self._constants.evaluate(statement, expression)
        except TooManyKeys:
            raise _too_many(statement, expression) from None
        except Unresolved:
            if isinstance(expression, ast.Dict) and all(expression.keys):
                return {
                    self._value(statement, "partitions", key): self._with_deferred_keys(statement, value)
                    for key, value in zip(filter(None, expression.keys), expression.values, strict=True)
                }
            if self._barca_call(statement, expression) in (
                "partitions",
                "hourly",
                "daily",
                "weekly",
                "monthly",
            ):
                return Expression(ast.unparse(expression))
            if binding := self._only_assignment(statement, expression):
                return self._with_deferred_keys(*binding)
            raise NeedsImport from None

    def _only_assignment(self, user: Statement, expression: ast.expr) -> tuple[Statement, ast.expr] | None:
        binding = effective_binding(user, expression.id) if isinstance(expression, ast.Name) else None
        value = assigned_value(binding.tree) if binding else None
        if not binding or not value or (isinstance(value, ast.Dict) and self._reach.may_change(binding)):
            return None
        return binding, value

    def _barca_call(self, statement: Statement, expression: ast.expr) -> str | None:
        ref = dotted(expression.func) if isinstance(expression, ast.Call) else None
        return self._names.barca_name(self._names.resolve(statement.source, ref)) if ref else None

    def _batch(self, statement: Statement, expression: ast.expr) -> Any:
        if (
            self._barca_call(*self._only_assignment(statement, expression) or (statement, expression))
            in _GROUPS
        ):
            try:
                value = self._constants.evaluate(statement, expression)
            except (Unresolved, TooManyKeys):
                value = None
            return value if isinstance(value, markers.batches) else Expression(ast.unparse(expression))
        value = self._value(statement, "batch", expression)
        if (
            value is None
            or value == "all"
            or is_whole(value)
            or isinstance(value, markers.batches | Expression)
        ):
            return value
        fix = 'Use a whole number of at least 1, "all", batches([...]) or batches_by(function).'
        raise error_at(statement, expression, f"batch= is {value!r}", fix)


_cache: dict[str, tuple[object, Declarations | NeedsImport]] = {}


def declarations_of(names: Names, source: Source) -> Declarations | NeedsImport:
    """Return a file's declarations, cached until it, a module that it loads or a package changes.

    The cache also expires every quarter of an hour, since `list(daily(...))` grows when a period ends.
    """
    module = names.modules.of_file(source)
    loaded = names.loading.of(module)
    key = (
        names.modules.packages,
        names.modules.ignored_packages,
        loaded.content,
        time.time() // 900,
    )
    before = _cache.get(source.path)
    if before is None or before[0] != key:
        declared = None if loaded.is_split_wrongly else _declarations(names, module, source, loaded)
        if declared is None or loaded.is_split_wrongly:  # which only the analysis may show
            declared = _declarations(names, module, source, loaded.unsplit())
        before = _cache[source.path] = key, declared
    return before[1]


def _declarations(names: Names, module: Module, source: Source, loaded: Loaded) -> Declarations | NeedsImport:
    try:
        return Declarations(names, module, source, loaded)
    except NeedsImport:
        return NeedsImport()


def keywords_of(statement: Statement, kind: str, decorator: ast.expr) -> dict[str, ast.expr]:
    if not isinstance(decorator, ast.Call):
        return {}
    if not all(keyword.arg for keyword in decorator.keywords):
        raise NeedsImport
    if decorator.args and kind != "check":
        raise error_at(
            statement, decorator, f"@{kind} takes only named arguments", "Write each one out: name=value."
        )
    for keyword in decorator.keywords:
        if keyword.arg and keyword.arg not in OPTIONS[kind]:
            raise error_at(
                statement,
                keyword,
                f"`{keyword.arg}` is not an argument of @{kind}, which accepts: {', '.join(OPTIONS[kind])}",
                'To run after another node, write inputs={"_name": upstream}.'
                if keyword.arg == "after"
                else f"Remove or rename it.{suggest(keyword.arg, list(OPTIONS[kind]))}",
            )
    return {keyword.arg: keyword.value for keyword in decorator.keywords if keyword.arg}


def _upstream(statement: Statement, expression: ast.expr, value: object) -> Upstream:
    if isinstance(value, NodeRef) or (isinstance(value, markers.asset_ref) and isinstance(value.name, str)):
        return value
    raise error_at(statement, expression, f"{value!r} is not an asset, task or sensor", _NAME_A_NODE)


def _param(statement: Statement, expression: ast.expr, parameter: str, marker: markers.param) -> Param:
    file = os.fspath(marker.file) if isinstance(marker.file, os.PathLike) else marker.file
    if not (isinstance(marker.name, str) and marker.name and isinstance(file, str | None)):
        fix = 'Write param("train.rate"), with any of default= and file="params.yaml".'
        raise error_at(statement, expression, f"the param() for `{parameter}` is not valid", fix)
    return Param(parameter, marker.name, file, marker.default)


def _too_many(statement: Statement, expression: ast.expr) -> UsageError:
    return error_at(
        statement, expression, f"this makes more than {MAX_KEYS:,} keys", "Use fewer, coarser keys."
    )


def _reject_unimported_decorators(names: Names, statement: Statement) -> None:
    for ref in names.facts(statement).decorators:
        if ref[-1] in NODE_KINDS and _is_unbound(names, statement, ref):
            fix = f"Add `from barca import {ref[-1]}`, and write @{ref[-1]}."
            raise error_at(statement, statement.tree, f"`{'.'.join(ref)}` is not imported from Barca", fix)


def _is_unbound(names: Names, statement: Statement, ref: Ref) -> bool:
    """Return whether the name is undefined, or reached through an alias of the module (`b = barca`)."""
    resolved = names.resolve_in(statement, ref)
    copies = (dotted(getattr(each.tree, "value", each.tree)) for each in resolved.statements)
    return not resolved.size or any(
        ("barca",) in names.resolve(statement.source, copy).external for copy in copies if copy
    )
