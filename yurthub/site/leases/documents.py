"""Parses a request's JSON or YAML, which may come from any caller, into plain values of a bounded size."""

from __future__ import annotations

import json
import math
from typing import Any, NamedTuple

import yaml

from kubewire import limits
from kubewire.errors import too_large

YAML_BYTES = 64 * limits.KIB  # it is parsed in Python, while other requests wait
_SHORT_BOOLEANS = {"y": True, "Y": True, "n": False, "N": False}  # Go has these, and PyYAML does not
_TYPED_SCALARS = {f"tag:yaml.org,2002:{each}" for each in ("null", "bool", "int", "float")}


class Document(NamedTuple):
    """A parsed body, and a complaint for each key that it had twice."""

    value: Any
    complaints: list[str]


class _Pairs(list[tuple[str, Any]]):
    """The members of an object, as they were written."""


def parse_json(body: bytes) -> Document:
    """Raises ValueError."""
    try:
        parsed = json.loads(body.decode(errors="replace"), object_pairs_hook=_Pairs)
    except RecursionError:
        raise _too_deep() from None
    return _document(parsed, merges=True)


def parse_yaml(body: bytes) -> Document:
    """Parses the first document. Raises ValueError, or a 413."""
    if body.lstrip().startswith(b"{"):
        try:
            return _document(json.loads(body.decode(), object_pairs_hook=_Pairs), merges=False)
        except (ValueError, RecursionError):
            pass  # it may still be YAML
    if len(body) > YAML_BYTES:
        raise too_large(YAML_BYTES)
    try:
        loader = _Loader(body)
        return _document(loader.plain(loader.get_node()) if loader.check_node() else None, merges=False)
    except (yaml.YAMLError, OverflowError, LookupError) as error:
        raise ValueError(f"error converting YAML to JSON: {getattr(error, 'problem', None) or 'bad text'}") from None


class _Loader(yaml.SafeLoader):
    """Refuses aliases, with which a small body can stand for a huge one."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise ValueError("a Lease of the site cannot be written with YAML aliases")
        if self.depth > limits.DOCUMENT_DEPTH:
            raise _too_deep()
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def plain(self, node: Any) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return [self.plain(each) for each in node.value]
        if isinstance(node, yaml.ScalarNode):
            if node.style is None and node.value in _SHORT_BOOLEANS:
                return _SHORT_BOOLEANS[node.value]
            return self.construct_object(node) if node.tag in _TYPED_SCALARS else node.value
        if not all(isinstance(key, yaml.ScalarNode) and key.value != "<<" for key, _ in node.value):
            raise ValueError("each key in the YAML must be text, and not <<")
        return _Pairs((key.value, self.plain(value)) for key, value in node.value)


def _too_deep() -> ValueError:
    return ValueError(f"nested deeper than the limit of {limits.DOCUMENT_DEPTH}")


def _text(text: str) -> str:
    """Replaces each half of a surrogate pair that stands alone, as Go does."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _document(parsed: Any, *, merges: bool) -> Document:
    """With `merges`, a repeated key adds to the earlier object, as in Go. The name that is read is then the cloud's."""
    complaints: list[str] = []

    def plain(value: Any, path: str, depth: int, earlier: Any = None) -> Any:
        if depth > limits.DOCUMENT_DEPTH:
            raise _too_deep()
        if isinstance(value, _Pairs):
            members, seen = earlier if isinstance(earlier, dict) else {}, set()
            for written, each in value:
                where = f"{path[:200]}.{_text(written)}".removeprefix(".")
                if (key := _text(written)) in seen:
                    complaints.append(f"duplicate field {quoted(where)}")
                seen.add(key)
                members[key] = plain(each, where, depth + 1, members.get(key) if merges else None)
            return members
        if isinstance(value, list):
            return [plain(each, f"{path[:200]}[{place}]", depth + 1) for place, each in enumerate(value)]
        if isinstance(value, float | int) and not -math.inf < value < math.inf:
            raise ValueError("a number is out of range")
        return _text(value) if isinstance(value, str) else earlier if value is None else value

    return Document(plain(parsed, "", 0), complaints)


def quoted(text: str) -> str:
    """Quotes a string for a message, as Go's `%q` does. The result has only printable characters."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + "".join(each if each.isprintable() else repr(each)[1:-1] for each in escaped) + '"'
