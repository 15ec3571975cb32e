"""Runs a template. A missing map key is an error, as it is in NFD."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from nfd_agent import limits
from nfd_agent.api.fields import quoted
from nfd_agent.budget import Budget
from nfd_agent.template.functions import call
from nfd_agent.template.tree import Action, Call, Constant, Fields, Node, Operand, Pipeline, Template, Variable
from nfd_agent.template.values import check_length, kind_of, show, weigh


def render(template: Template, data: object, budget: Budget) -> str:
    run = _Run(template, budget)
    try:
        run.block(template.body, {"$": data, ".": data})
    except ValueError as error:
        raise ValueError(f"line {run.line}: {error}") from None
    return "".join(run.output)


class _Run:
    """Holds the variables and the output of one run of a template."""

    def __init__(self, template: Template, budget: Budget) -> None:
        self._defined, self._budget = template.defined, budget
        self._scopes: list[dict[str, Any]] = []
        self._length = 0
        self.output: list[str] = []
        self.line = 1

    def block(self, nodes: Sequence[Node], scope: dict[str, Any]) -> str:
        """Runs nodes in a new scope. Returns `break` or `continue` if it met one, or else an empty string."""
        self._budget.spend()
        # Each level of nesting takes two scopes. Only a template that calls itself gets here.
        if len(self._scopes) > 2 * limits.TEMPLATE_DEPTH:
            raise ValueError(f"nested deeper than the limit of {limits.TEMPLATE_DEPTH}")
        self._scopes.append(scope)
        jump = ""
        for node in nodes:
            if isinstance(node, str):
                self._write(node)
            elif jump := self._act(node):
                break
        self._scopes.pop()
        return jump

    def _act(self, action: Action) -> str:
        self.line = action.line
        if action.keyword in ("break", "continue"):
            return action.keyword
        if action.keyword == "template":
            if action.name not in self._defined:
                raise ValueError(f"no template {quoted(action.name)} is defined")
            data = self._value(action.pipeline) if action.pipeline else None
            return self.block(self._defined[action.name], {"$": data, ".": data})
        assert action.pipeline
        if action.keyword:
            self._scopes.append({})
            jump = self._control(action, action.pipeline)
            self._scopes.pop()
            return jump
        value = self._value(action.pipeline)
        if not action.pipeline.targets:
            weigh(value, self._budget)
            self._write("<no value>" if value is None else show(value))
        return ""

    def _control(self, action: Action, pipeline: Pipeline) -> str:
        value = self._value(pipeline)
        if action.keyword != "range":
            if not value:
                return self.block(action.otherwise, {})
            return self.block(action.body, {".": value} if action.keyword == "with" else {})
        empty = True
        for pair in self._pairs(value):
            empty = False
            for target, part in zip(reversed(pipeline.targets), reversed(pair), strict=False):
                self._scope_of(target)[target] = part
            if self.block(action.body, {".": pair[1]}) == "break":
                break
        return self.block(action.otherwise, {}) if empty else ""

    def _pairs(self, value: Any) -> Iterable[tuple[Any, Any]]:
        if isinstance(value, dict):
            self._budget.spend(len(value))
            return [(key, value[key]) for key in sorted(value)]
        if kind_of(value) not in ("list", "int", "nil"):
            raise ValueError(f"range cannot go through a {kind_of(value)}")
        return enumerate(range(value) if isinstance(value, int) else value or ())

    def _value(self, operand: Operand) -> Any:
        self._budget.spend()
        match operand:
            case Constant():
                return operand.value
            case Variable():
                return self._scope_of(operand.name)[operand.name]
            case Fields():
                return self._fields(operand)
            case Call():
                return self._call(operand)
        value = self._value(operand.first)
        for command in operand.then:
            value = self._call(command, Constant(value))
        for target in operand.targets:
            (self._scopes[-1] if operand.declares else self._scope_of(target))[target] = value
        return value

    def _fields(self, operand: Fields) -> Any:
        value = self._value(operand.base)
        self._budget.spend(len(operand.names))
        for name in operand.names:
            if not isinstance(value, dict):
                raise ValueError(f"a {kind_of(value)} has no field {quoted(name)}")
            if name not in value:
                known = ", ".join(map(quoted, sorted(value)[:8])) or "nothing"
                raise ValueError(f"there is no {quoted(name)} here, only {known}")
            value = value[name]
        return value

    def _call(self, command: Call, *piped: Operand) -> Any:
        values = []
        for argument in (*command.arguments, *piped):
            values.append(self._value(argument))
            if command.function == ("or" if values[-1] else "and"):
                break  # the rest is not evaluated, so it cannot fail
        return call(command.function, values, self._budget)

    def _scope_of(self, name: str) -> dict[str, Any]:
        for scope in self._scopes[::-1]:
            if name in scope:
                return scope
        raise ValueError(f"the variable {quoted(name)} has no value here")

    def _write(self, text: str) -> None:
        self._length += len(text)
        check_length(self._length)
        self.output.append(text)
