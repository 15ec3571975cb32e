"""`make reference`: writes the page of all commands and flags from the programs' own parsers."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn
from unittest import mock

import coordinator.cli
import nfd_agent.cli
import yurthub.cli.main
from kubewire.runtime import flags

_HEAD = """# Commands and flags

<!-- `make reference` writes this page from the programs. Change their help, not the page. -->

Durations are written as in Go (`500ms`, `1m30s`), and booleans as `--flag`, `--flag=true` or `--flag=false`.
Bad input ends a command with one line and exit code 2. The hub's flags can also go in a
[configuration file](reference.md#configuration).
"""


class _AboutToParseError(Exception):
    pass


def _parser_of(main: Callable[[Sequence[str]], int], *words: str) -> argparse.ArgumentParser:
    """Runs the command until it is about to parse its arguments, and returns its parser."""

    def stop(parser: flags.Parser, _: Sequence[str]) -> NoReturn:
        raise _AboutToParseError(parser)

    try:
        with mock.patch.object(flags.Parser, "parse", stop):
            main([*words, "--help"])
    except _AboutToParseError as stopped:
        parser: flags.Parser = stopped.args[0]
        return parser
    raise AssertionError(f"{words} has no parser")


def _prose(text: str) -> str:
    quoted = re.sub(r"`[^`]*`|(--[a-z][a-z-]*[a-z])", lambda found: f"`{found[1]}`" if found[1] else found[0], text)
    return quoted.replace("|", "\\|").replace("%%", "%").replace("<", "&lt;")


class _Row(NamedTuple):
    name: str
    usage: str
    default: str
    meaning: str


def _row(action: argparse.Action) -> _Row:
    usage = " ".join(
        filter(None, [", ".join(action.option_strings), "" if action.metavar == "BOOL" else str(action.metavar)])
    )
    parts = re.fullmatch(r"(.*?)(?: \(default: (.*)\))?", action.help or "")
    assert parts
    name = max(action.option_strings, key=len, default=usage)
    return _Row(name, "`{}`".format(usage.replace("|", "\\|")), _prose(parts[2] or ""), _prose(parts[1]))


def _commands(name: str, parser: argparse.ArgumentParser, summary: str = "") -> Iterator[tuple[str, str, list[_Row]]]:
    """Yields the name, description and flags of this command, and of each one below it."""
    rows = [_row(each) for each in parser._actions if each.type or not (each.option_strings or each.choices)]
    rows = [row for row in rows if argparse.SUPPRESS not in row.meaning]
    groups = [each for each in parser._actions if isinstance(each, argparse._SubParsersAction)]
    if rows or " " not in name:
        about = _prose(parser.description or summary).removesuffix(".")
        yield name, f"{about[:1].upper()}{about[1:]}.", rows
    for group in groups:
        summaries = {each.dest: each.help or "" for each in group._choices_actions}
        for word, below in group.choices.items():
            yield from _commands(f"{name} {word}", below, summaries.get(word, ""))


def _table(rows: list[_Row]) -> str:
    if any(row.default for row in rows):
        lines = [f"| {row.usage} | {row.default} | {row.meaning} |" for row in rows]
        return "\n".join(["| Flag | Default | Meaning |", "|---|---|---|", *lines])
    return "\n".join(["| Flag | Meaning |", "|---|---|", *(f"| {row.usage} | {row.meaning} |" for row in rows)])


def _section(name: str, about: str, rows: list[_Row], described_under: dict[_Row, str]) -> str:
    """Describes the flags that are new, and links to the earlier command for each of the others."""
    by_command: dict[str, list[_Row]] = {}
    for row in rows:
        command = described_under.setdefault(row, name) if row.name.startswith("-") else name
        by_command.setdefault(command, []).append(row)
    paragraphs = [f"{'###' if ' ' in name else '##'} `{name}`", about]
    if own := by_command.pop(name, None):
        paragraphs.append(_table(own))
    links = [
        f"- As for [`{command.partition(' ')[2] or command}`](#{command.replace(' ', '-')}): "
        + ", ".join(f"`{row.name}`" for row in shared)
        for command, shared in by_command.items()
    ]
    return "\n\n".join(filter(None, [*paragraphs, "\n".join(links)])) + "\n"


def parsers() -> dict[str, argparse.ArgumentParser]:
    """Returns the parsers by command. A parser that knows its own subcommands stands for them too."""
    return {
        "yurthub": _parser_of(yurthub.cli.main.main),
        **{f"yurthub {word}": _parser_of(yurthub.cli.main.main, word) for word in yurthub.cli.main.SUBCOMMANDS},
        "pool-coordinator": _parser_of(coordinator.cli.main),
        "nfd-agent": _parser_of(nfd_agent.cli.main),
    }


def page() -> str:
    by_program: dict[str, dict[_Row, str]] = {}
    sections = [
        _section(name, about, rows, by_program.setdefault(name.split()[0], {}))
        for top, parser in parsers().items()
        for name, about, rows in _commands(top, parser)
    ]
    return "\n".join([_HEAD, *sections])


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page())
