"""Reading the files that operators write. No error quotes their content, which may be a credential."""

from __future__ import annotations

import codecs
import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from kubewire import limits
from kubewire.errors import ConfigError, blaming

_NULLS = ("", "~", "null", "Null", "NULL")
_MERGE = "tag:yaml.org,2002:merge"  # the tag of a << without quotes
_MOST_MERGED = 250_000


def read_file(path: Path) -> bytes:
    with blaming(path, OSError, ValueError), path.open("rb") as file:
        content = file.read(limits.DOCUMENT + 1)
    if len(content) > limits.DOCUMENT:
        raise ConfigError(f"{path}: larger than the limit of {limits.DOCUMENT} bytes")
    return content


def read_text(path: Path) -> str:
    return decode_text(read_file(path), path)


def decode_text(content: bytes, path: Path) -> str:
    """Decodes UTF-8 text, and also what Windows saves: text with a byte-order mark, or UTF-16."""
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}: line {line}: not UTF-8 text") from None


class _Loader(yaml.SafeLoader):
    """Keeps each scalar as it was written, so that a node named `no` or `1.10` keeps its name."""

    depth = merged_keys = 0
    text_of: Callable[[yaml.ScalarNode], str]

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > limits.DOCUMENT_DEPTH:
            problem = f"nested deeper than the limit of {limits.DOCUMENT_DEPTH}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def fetch_more_tokens(self) -> None:
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError):
            problem = "an escape or a version number is too large"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.get_mark()) from None

    def plain(self, node: yaml.Node, done: dict[int, Any]) -> Any:
        """Converts a node to dicts, lists, strings and None.

        `done` caches the results, so that an alias costs nothing however often it is used.
        """
        if isinstance(node, yaml.ScalarNode):
            return None if node.style is None and node.value in _NULLS else self.text_of(node)
        if id(node) not in done:
            done[id(node)] = None
            many = isinstance(node, yaml.SequenceNode)
            done[id(node)] = [self.plain(item, done) for item in node.value] if many else self._map(node, done)
        return done[id(node)]

    def _map(self, node: yaml.Node, done: dict[int, Any]) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in own:
                problem = "a key is given twice" if isinstance(key, yaml.ScalarNode) else "a key must be text"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            if key.tag == _MERGE:
                merged |= self._merged(key, self.plain(value, done))
            else:
                own[self.text_of(key)] = self.plain(value, done)
        return merged | own

    def _merged(self, key: yaml.Node, value: Any) -> dict[str, Any]:
        """Returns the keys that a `<<` merges in. In a list of mappings, the first that has a key wins."""
        merged: dict[str, Any] = {}
        for source in reversed(value if isinstance(value, list) else [value]):
            if not isinstance(source, dict):
                problem = "<< takes a mapping or a list of mappings"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            self.merged_keys += len(source) or 1  # unlike an alias, a merge copies
            if self.merged_keys > _MOST_MERGED:
                problem = f"merges with << copy more than the limit of {_MOST_MERGED} keys"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            merged |= source
        return merged


def _unseen_cause(text: str, line: int) -> str:
    """Returns a hint if an invisible character, as a web page or an editor leaves them, may explain a YAML error."""
    for number, content in list(enumerate(text.split("\n"), 1))[max(line - 2, 0) : line]:
        if "\u00a0" in content:
            return f" (line {number} has a no-break space; use an ordinary one)"
        if content.lstrip(" ").startswith("\t"):
            return f" (line {number} is indented with a tab; use spaces)"
    return ""


def read_documents(path: Path, text_of: Callable[[yaml.ScalarNode], str] = lambda node: node.value) -> list[Any]:
    """Returns the file's non-empty YAML or JSON documents, made of dicts, lists, strings and None.

    `text_of` makes the string for each key and value, for a caller that needs to know how it was quoted.
    """
    # Files that were joined with `cat` keep their byte-order marks.
    text = read_text(path).replace("\n\ufeff", "\n")
    if "\t" in text:
        # JSON is YAML, except where it is indented with tabs.
        with contextlib.suppress(ValueError, RecursionError):
            text = json.dumps(json.loads(text, parse_float=str), ensure_ascii=False)
    try:
        loader = _Loader(text)
        loader.text_of, documents = text_of, []
        while loader.check_node():
            node = loader.get_node()
            if node and (document := loader.plain(node, {})) is not None:
                documents.append(document)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path}: line {line}: {error.problem}{_unseen_cause(text, line)}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{path}: character {error.position + 1} is a control character") from None
    return documents


def read_mapping(path: Path) -> dict[str, Any]:
    """Reads a file that holds one mapping. An empty file gives an empty one."""
    documents = read_documents(path)
    if len(documents) > 1:
        raise ConfigError(f"{path}: holds {len(documents)} YAML documents; it must hold one")
    if documents and not isinstance(documents[0], dict):
        raise ConfigError(f"{path}: must be a YAML mapping of names to values")
    return documents[0] if documents else {}
