"""`make reference`: writes the page of all commands and flags from the programs' own parsers."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn
from unittest import mock

import coordinator.cli
import nfd_agent.cli
import yurthub.cli
from kubewire import flags

_HEAD = """# Commands and flags

<!-- `make reference` writes this page from the programs. Change their help, not the page. -->

Durations are written as in Go (`500ms`, `1m30s`), and booleans as `--flag`, `--flag=true` or `--flag=false`.
Bad input ends a command with one line and exit code 2. The [reference](reference.md) has the configuration
file, the endpoints, the metrics and the limits.
"""


class _AboutToParseError(Exception):
    pass


def _parser_of(main: Callable[[Sequence[str]], int], *words: str) -> argparse.ArgumentParser:
    """Runs the command as far as its parser."""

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


def _row(action: argparse.Action) -> str:
    usage = " ".join(
        filter(None, [", ".join(action.option_strings), "" if action.metavar == "BOOL" else str(action.metavar)])
    )
    parts = re.fullmatch(r"(.*?)(?: \(default: (.*)\))?", action.help or "")
    assert parts
    default = _prose(parts[2] or "")
    return "| `{}` | {} | {} |".format(usage.replace("|", "\\|"), default, _prose(parts[1]))


def _sections(name: str, parser: argparse.ArgumentParser, summary: str = "") -> Iterator[str]:
    rows = [_row(each) for each in parser._actions if each.type or not (each.option_strings or each.choices)]
    rows = [row for row in rows if argparse.SUPPRESS not in row]
    groups = [each for each in parser._actions if isinstance(each, argparse._SubParsersAction)]
    if rows or " " not in name:
        table = "\n".join(["", "| Flag | Default | Meaning |", "|---|---|---|", *rows, ""]) if rows else ""
        about = _prose(parser.description or summary).removesuffix(".")
        yield f"{'###' if ' ' in name else '##'} `{name}`\n\n{about[:1].upper()}{about[1:]}.\n{table}"
    for group in groups:
        summaries = {each.dest: each.help or "" for each in group._choices_actions}
        for word, below in group.choices.items():
            yield from _sections(f"{name} {word}", below, summaries.get(word, ""))


def parsers() -> dict[str, argparse.ArgumentParser]:
    """By command. A parser that knows its own subcommands stands for them too."""
    return {
        "yurthub": _parser_of(yurthub.cli.main),
        **{f"yurthub {word}": _parser_of(yurthub.cli.main, word) for word in yurthub.cli.SUBCOMMANDS},
        "pool-coordinator": _parser_of(coordinator.cli.main),
        "nfd-agent": _parser_of(nfd_agent.cli.main),
    }


def page() -> str:
    sections = [section for name, parser in parsers().items() for section in _sections(name, parser)]
    return "\n".join([_HEAD, *sections])


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page())
