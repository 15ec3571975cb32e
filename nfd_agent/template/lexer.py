"""Splits a template into text and the tokens of its `{{ actions }}`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from nfd_agent.api.fields import quoted

_SPACE = " \t\r\n"
_OPEN = re.compile(r"\{\{(-[ \t\r\n])?")
_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
_CLOSE = re.compile(r"([ \t\r\n]+-)?\}\}")
_TOKEN = re.compile(
    r"""(?P<space>[ \t\r\n]*+)(?:
        (?P<close>\}\}|(?<=[ \t\r\n])-\}\})
      | (?P<string>"(?:[^"\\\n]|\\.)*+"|`[^`]*+`)
      | (?P<character>'(?:[^'\\\n]|\\.)++')
      | (?P<number>[+-]?\.?[0-9](?:[eE][+-]|[\w.])*+)
      | (?P<field>\.\w++)
      | (?P<variable>\$\w*+)
      | (?P<word>\w++)
      | (?P<mark>:=|[=|(),.])
    )""",
    re.VERBOSE,
)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[0-7]{3}|.)")
_SHORT_ESCAPES = dict(zip("abfnrtv\\\"'", "\a\b\f\n\r\t\v\\\"'", strict=True))


@dataclass(frozen=True, slots=True)
class Token:
    """Holds a run of text, or one token of an action."""

    kind: str
    """`text`, `open`, `end`, or the name of a group of _TOKEN."""
    text: str
    line: int
    after_space: bool = False


def tokens(source: str) -> Iterator[Token]:
    position, line, trim = 0, 1, False
    while True:
        opening = _OPEN.search(source, position)
        text = source[position : opening.start() if opening else None]
        text = text.lstrip(_SPACE) if trim else text
        if text := text.rstrip(_SPACE) if opening and opening[1] else text:
            yield Token("text", text, line)
        if not opening:
            yield Token("end", "", line)
            return
        line += source.count("\n", position, opening.start())
        if source.startswith("/*", opening.end()):
            position, trim = _skip_comment(source, opening.end(), line)
        else:
            action, position = _action(source, opening.end(), line)
            trim = action[-1].text != "}}"
            yield from action
        line += source.count("\n", opening.start(), position)


def _skip_comment(source: str, position: int, line: int) -> tuple[int, bool]:
    comment = _COMMENT.match(source, position)
    close = _CLOSE.match(source, comment.end()) if comment else None
    if not close:
        raise ValueError(f"line {line}: a comment must end with */}}}}")
    return close.end(), bool(close[1])


def _action(source: str, position: int, line: int) -> tuple[list[Token], int]:
    action = [Token("open", "{{", line)]
    while action[-1].kind != "close":
        found = _TOKEN.match(source, position)
        if not found or not found.lastgroup:
            rest = source[position:].lstrip(_SPACE)
            raise ValueError(f"line {line}: " + (f"unexpected {quoted(rest[:20])}" if rest else "{{ is not closed"))
        action.append(Token(found.lastgroup, found[found.lastgroup], line, bool(found["space"])))
        position = found.end()
    return action, position


def unquote(literal: str) -> str:
    return literal[1:-1].replace("\r", "") if literal[0] == "`" else _ESCAPE.sub(_unescape, literal[1:-1])


def _unescape(found: re.Match[str]) -> str:
    code = found[1]
    if code in _SHORT_ESCAPES:
        return _SHORT_ESCAPES[code]
    number = -1 if len(code) == 1 else int(code, 8) if code[0].isdigit() else int(code[1:], 16)
    if not 0 <= number <= 0x10FFFF or 0xD800 <= number <= 0xDFFF:
        raise ValueError(f"\\{code} is not an escape that a string may hold")
    return chr(number)
