"""Defines the nodes of a parsed template."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Constant:
    """A literal, such as `"a"`, `1` or `true`."""

    value: object


@dataclass(frozen=True, slots=True)
class Variable:
    """A reference to a variable or to the dot."""

    name: str
    """The name with its `$`, or `.` for the dot."""


@dataclass(frozen=True, slots=True)
class Fields:
    """A chain of field lookups, such as `.cpu.model`."""

    base: Operand
    names: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Call:
    """A call of a function. In a pipeline, the piped value becomes its last argument."""

    function: str
    arguments: tuple[Operand, ...] = ()


@dataclass(frozen=True, slots=True)
class Pipeline:
    """A value that is piped through calls, and then perhaps assigned to the variables in `targets`."""

    first: Operand
    then: tuple[Call, ...]
    targets: tuple[str, ...] = ()
    declares: bool = True
    """True for `:=`, and False for `=`."""


Operand = Constant | Variable | Fields | Call | Pipeline


@dataclass(frozen=True, slots=True)
class Action:
    """One `{{ action }}`, with the blocks that belong to it."""

    line: int
    keyword: str
    """if, with, range, template, break or continue; empty for a pipeline that is printed or assigned."""
    pipeline: Pipeline | None = None
    body: tuple[Node, ...] = ()
    otherwise: tuple[Node, ...] = ()
    name: str = ""
    """The name of the template that a `template` action calls."""


Node = str | Action


@dataclass(frozen=True, slots=True)
class Template:
    """A parsed template: its body, and the named templates that it defines."""

    body: tuple[Node, ...]
    defined: dict[str, tuple[Node, ...]]
