"""What a template is made of."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Constant:
    value: object


@dataclass(frozen=True, slots=True)
class Variable:
    name: str
    """With its `$`; or `.` for the dot."""


@dataclass(frozen=True, slots=True)
class Fields:
    base: Operand
    names: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Call:
    function: str
    arguments: tuple[Operand, ...] = ()


@dataclass(frozen=True, slots=True)
class Pipeline:
    first: Operand
    then: tuple[Call, ...]
    targets: tuple[str, ...] = ()
    declares: bool = True
    """`:=` and not `=`."""


Operand = Constant | Variable | Fields | Call | Pipeline


@dataclass(frozen=True, slots=True)
class Action:
    line: int
    keyword: str
    """if, with, range, template, break or continue; empty for a pipeline that is printed or assigned."""
    pipeline: Pipeline | None = None
    body: tuple[Node, ...] = ()
    otherwise: tuple[Node, ...] = ()
    name: str = ""
    """Of the template that is called."""


Node = str | Action


@dataclass(frozen=True, slots=True)
class Template:
    body: tuple[Node, ...]
    defined: dict[str, tuple[Node, ...]]
