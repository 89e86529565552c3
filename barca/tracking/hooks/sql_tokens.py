"""Cut SQL into statements and tokens: enough to tell a path from a comment, a name or a plain string.

This is not a parser. Text that is not valid SQL gives some tokens and no error.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from barca.tracking.hooks.report import is_list


class Token(NamedTuple):
    kind: Literal["string", "name", "word", "other"]  # A name is quoted or dotted; a word may be a keyword.
    text: str  # As written.
    value: str  # Without its quotes; a word in lower case.


_PART = r'(?:"(?:[^"]|"")*"|[^\W\d][\w$]*)'
_TOKEN = re.compile(
    rf"""(?P<comment>--[^\n]*|/\*.*?\*/)
    |(?P<escaped>[eE]'(?:[^'\\]|\\.|'')*')
    |(?P<string>'[^']*(?:''[^']*)*')
    |(?P<dollar>\$(?P<tag>[^\W\d]\w*|)\$(?P<body>.*?)\$(?P=tag)\$)
    |(?P<parameter>[?$]\d+|\?|\$\w+)
    |(?P<name>{_PART}(?:\.{_PART})*)
    |\d[\w.]*|\|\||::|:=|->|=>|[<>!]=|<>|\S""",
    re.VERBOSE | re.DOTALL,
)
OPEN, CLOSE = ("(", "[", "{"), (")", "]", "}")


def statements(text: str, values: object = None) -> list[list[Token]]:
    """The statements of a script, with the parameters' values in place of their markers."""
    found: list[list[Token]] = [[]]
    position = 0
    for match in _TOKEN.finditer(text):
        kind, raw = match.lastgroup, match[0]
        if raw == ";":
            found.append([])
            position = 0
        elif kind == "parameter":
            position += 1
            found[-1] += literal(_value(values, raw[1:] or str(position)))
        elif kind == "string":
            found[-1].append(Token("string", raw, raw[1:-1].replace("''", "'")))
        elif kind == "escaped":
            found[-1].append(Token("string", raw, re.sub(r"\\(.)|'(')", r"\1\2", raw[2:-1])))
        elif kind == "dollar":
            found[-1].append(Token("string", raw, match["body"]))
        elif kind == "name" and ('"' in raw or "." in raw):
            found[-1].append(Token("name", raw, re.sub('"("?)', r"\1", raw) if raw != '""' else ""))
        elif kind != "comment":
            found[-1].append(Token("word" if kind else "other", raw, raw.lower()))
    return [tokens for tokens in found if tokens]


def _value(values: object, key: str) -> object:
    if isinstance(values, Mapping):
        return next((value for name, value in values.items() if str(name).lower() == key.lower()), None)
    if isinstance(values, Sequence) and key.isdigit() and 0 < int(key) <= len(values):
        return values[int(key) - 1]
    return None


def symbol(text: str) -> Token:
    return Token("other", text, text)


def literal(value: object) -> list[Token]:
    """A Python value as SQL, or a marker for one that has no part in a path."""
    if isinstance(value, str):
        return [Token("string", "'" + value.replace("'", "''") + "'", value)]
    if isinstance(value, (int, float)):
        return [symbol(str(value))]
    if is_list(value) and all(isinstance(item, str) for item in value):
        items = [token for item in value for token in (*literal(item), symbol(","))]
        return [symbol("["), *items[:-1], symbol("]")]
    if hasattr(value, "isoformat"):
        return [Token("word", "timestamp" if hasattr(value, "hour") else "date", ""), *literal(str(value))]
    return [symbol("?")]


def split(tokens: Sequence[Token], separator: str, start: int = 0) -> Iterator[list[Token]]:
    """The pieces between separators outside brackets, up to the bracket that closes the enclosing one."""
    depth, piece = 0, list[Token]()
    for index in range(start, len(tokens)):
        token = tokens[index]
        depth += (token.text in OPEN) - (token.text in CLOSE)
        if depth < 0:
            break
        if depth == 0 and token.text.lower() == separator:
            yield piece
            piece = []
        else:
            piece.append(token)
    yield piece


def keyword(tokens: Sequence[Token], index: int) -> str:
    """The bare word or symbol at a position; empty for anything quoted and beyond either end."""
    inside = 0 <= index < len(tokens) and tokens[index].kind in ("word", "other")
    return tokens[index].value if inside else ""
