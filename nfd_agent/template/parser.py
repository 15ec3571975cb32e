"""Parses a template's tokens into a tree."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from kubewire.runtime.flags import suggestion
from nfd_agent import limits
from nfd_agent.api.fields import quoted
from nfd_agent.template.functions import FUNCTIONS, LEFT_OUT
from nfd_agent.template.lexer import Token, tokens, unquote
from nfd_agent.template.tree import Action, Call, Constant, Fields, Node, Operand, Pipeline, Template, Variable

_CONSTANTS = {"true": True, "false": False, "nil": None}


def parse_template(source: str) -> Template:
    if len(source.encode()) > limits.TEMPLATE:
        raise ValueError(f"longer than the limit of {limits.TEMPLATE} bytes")
    parser = _Parser(list(tokens(source)))
    try:
        body, _ = parser.nodes()
    except ValueError as error:
        raise ValueError(f"line {parser.line}: {error}") from None
    return Template(body, parser.defined)


class _Parser:
    def __init__(self, found: list[Token]) -> None:
        self._ahead = found[::-1]
        self._variables = ["$"]
        self._depth, self._in_range = 0, False
        self.defined: dict[str, tuple[Node, ...]] = {}
        self.line = 1

    def nodes(self, *closers: str) -> tuple[tuple[Node, ...], str]:
        """Parses up to one of the keywords `closers`, and returns it too. With none, parses to the template's end."""
        nodes: list[Node] = []
        while (token := self._take()).kind != "end":
            if token.kind == "text":
                nodes.append(token.text)
            elif closer := self._take_if(*closers):
                return tuple(nodes), closer
            elif action := self._action():
                nodes.append(action)
        if closers:
            raise ValueError("{{ end }} is missing")
        return tuple(nodes), ""

    def _action(self) -> Action | None:
        line = self.line
        if keyword := self._take_if("if", "with", "range"):
            return self._control(keyword)
        if keyword := self._take_if("break", "continue"):
            if not self._in_range:
                raise ValueError(f"{keyword} stands outside a range")
            self._expect("close")
            return Action(line, keyword)
        if keyword := self._take_if("define", "block", "template"):
            name = unquote(self._expect("string").text)
            pipeline = None if keyword == "define" or self._ahead[-1].kind == "close" else self._pipeline()
            self._expect("close")
            if keyword != "template":
                self._define(name)
            return None if keyword == "define" else Action(line, "template", pipeline, name=name)
        if keyword := self._take_if("end", "else"):
            raise ValueError(f"{keyword} belongs to no if, with or range")
        pipeline = self._pipeline()
        self._expect("close")
        return Action(line, "", pipeline)

    def _control(self, keyword: str) -> Action:
        line, known, in_range = self.line, len(self._variables), self._in_range
        with self._deeper():
            pipeline = self._pipeline(most_targets=2 if keyword == "range" else 1)
            self._expect("close")
            self._in_range = in_range or keyword == "range"
            body, closer = self.nodes("else", "end")
            self._in_range = in_range
            otherwise: tuple[Node, ...] = ()
            if closer == "else" and keyword != "range" and self._take_if(keyword):
                otherwise = (self._control(keyword),)  # which takes the one `end` of the chain
            else:
                self._expect("close")
                if closer == "else":
                    otherwise = self._until_end()
        del self._variables[known:]
        return Action(line, keyword, pipeline, body, otherwise)

    def _define(self, name: str) -> None:
        outer = self._variables, self._in_range
        self._variables, self._in_range = ["$"], False
        with self._deeper():
            self.defined[name] = self._until_end()
        self._variables, self._in_range = outer

    def _until_end(self) -> tuple[Node, ...]:
        body, _ = self.nodes("end")
        self._expect("close")
        return body

    def _pipeline(self, most_targets: int = 1) -> Pipeline:
        targets: list[str] = []
        declares = True
        if self._ahead[-1].kind == "variable" and self._ahead[-2].text in (":=", "=", ","):
            targets.append(self._take().text)
            if most_targets > 1 and self._take_if(","):
                targets.append(self._expect("variable").text)
            declares = not self._take_if("=")
            if declares and not self._take_if(":="):
                raise self._unexpected()
        first, then = self._command(), []
        while self._take_if("|"):
            if not isinstance(command := self._command(), Call):
                raise ValueError("only a function can follow |")
            then.append(command)
        if declares:
            self._variables += targets
        return Pipeline(first, tuple(then), tuple(map(self._known, targets)), declares)

    def _command(self) -> Operand:
        head, arguments = self._operand(), []
        while self._ahead[-1].kind != "close" and self._ahead[-1].text not in ("|", ")"):
            if not self._ahead[-1].after_space:
                raise self._unexpected()
            arguments.append(self._operand())
        if isinstance(head, Call):
            return Call(head.function, tuple(arguments))
        if arguments:
            raise ValueError("only a function takes arguments")
        if head == Constant(None):
            raise ValueError("nil is not a command")
        return head

    def _operand(self) -> Operand:
        names = [self._take().text[1:]] if self._ahead[-1].kind == "field" else []
        base = Variable(".") if names else self._term()
        while self._ahead[-1].kind == "field" and not self._ahead[-1].after_space:
            names.append(self._take().text[1:])
        return Fields(base, tuple(names)) if names else base

    def _term(self) -> Operand:
        if self._take_if("."):
            return Variable(".")
        if self._take_if("("):
            with self._deeper():
                pipeline = self._pipeline()
            if not self._take_if(")"):
                raise ValueError("( is not closed")
            return pipeline
        token = self._expect("variable", "string", "character", "number", "word")
        if token.kind == "variable":
            return Variable(self._known(token.text))
        if token.kind != "word":
            return Constant(_literal(token))
        if token.text in _CONSTANTS:
            return Constant(_CONSTANTS[token.text])
        if token.text in LEFT_OUT:
            raise ValueError(f"there is no function {quoted(token.text)} here, since {LEFT_OUT[token.text]}")
        if token.text not in FUNCTIONS:
            raise ValueError(f"there is no function {quoted(token.text)}{suggestion(token.text[:40], FUNCTIONS)}")
        return Call(token.text)

    def _known(self, variable: str) -> str:
        if variable not in self._variables:
            raise ValueError(f"the variable {quoted(variable)} is not declared")
        return variable

    @contextmanager
    def _deeper(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > limits.TEMPLATE_DEPTH:
            raise ValueError(f"nested deeper than the limit of {limits.TEMPLATE_DEPTH}")
        yield
        self._depth -= 1

    def _take(self) -> Token:
        token = self._ahead.pop()
        self.line = token.line
        return token

    def _take_if(self, *texts: str) -> str:
        return self._take().text if self._ahead[-1].text in texts else ""

    def _expect(self, *kinds: str) -> Token:
        if self._ahead[-1].kind not in kinds:
            raise self._unexpected()
        return self._take()

    def _unexpected(self) -> ValueError:
        return ValueError(f"unexpected {quoted(self._ahead[-1].text)}")


def _literal(token: Token) -> object:
    if token.kind == "string":
        return unquote(token.text)
    if token.kind == "character":
        if len(character := unquote(token.text)) != 1:
            raise ValueError(f"{quoted(token.text)} is not one character; text goes in double quotes")
        return ord(character)
    try:
        if not re.fullmatch(r"[+-]?(0[xXbBoO]\w+|[0-9_]+)", token.text):
            return float(token.text)
        number = int(token.text, 8 if re.match(r"[+-]?0[0-9_]", token.text) else 0)
    except ValueError:
        raise ValueError(f"{quoted(token.text)} is not a number") from None
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{quoted(token.text)} does not fit in 64 bits")
    return number
