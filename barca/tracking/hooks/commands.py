"""Guess what a child process reads from its command line, which is all that can be seen of it.

A word counts when it names an existing file, and so does a path inside a word, as in `"$(cat q.sql)"` or
a query given with `-c`. In a shell line, globs count too, and the target of a `>` is written.
"""

import glob
import os
import re
import shlex
from collections.abc import Iterable
from typing import Any

from barca.tracking.hooks import report

_SHELLS = {"sh", "bash", "dash", "zsh", "ksh"}
_COMMAND_FLAG = re.compile(r"-[a-z]*c")
_PIECE = re.compile(r">\s*[\w./-]+|([\w./-]+)")


def arguments(argv: Iterable[Any], cwd: Any = None) -> None:
    report.activity.add(report.SPAWNED)
    words = [os.fsdecode(word) for word in argv]
    directory = os.fsdecode(cwd or "")
    in_shell = False
    for previous, word in zip(["", *words], words, strict=False):
        if in_shell and _COMMAND_FLAG.fullmatch(previous):
            shell(word, directory)
        else:
            _word(word, directory)
        in_shell = in_shell or os.path.basename(word) in _SHELLS


def shell(line: str, directory: str = "") -> None:
    report.activity.add(report.SPAWNED)
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    try:
        words = list(lexer)
    except ValueError:
        # A quote in a comment or a here-document is fine for the shell.
        words = line.split()
    for previous, raw in zip(["", *words], words, strict=False):
        word = os.path.expanduser(os.path.expandvars(raw))
        if previous in (">", ">>", "&>", ">|"):
            report.tell("wrote", os.path.join(directory, word))
        elif previous == "cd":
            directory = os.path.join(directory, word)
        else:
            pattern = os.path.join(glob.escape(directory), word)
            # A bare `*` is more often arithmetic or SQL than a request for every file.
            if report.is_glob(word) and ("/" in word or "." in word) and " " not in word:
                report.tell("matched", pattern)
            _word(word, directory)


def _word(word: str, directory: str) -> None:
    whole = {word, word.partition("=")[2]}
    inner = {piece for piece in _PIECE.findall(word) if "." in piece or "/" in piece}
    for candidate in filter(None, whole | inner):
        if os.path.isfile(name := os.path.join(directory, candidate)):
            report.tell("read", name)
        elif candidate in whole:
            report.tell("mentioned", name)
