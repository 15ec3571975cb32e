"""Implements the Sprig functions that write a value in another form: letter case, JSON, base 64, digests and paths."""

from __future__ import annotations

import base64
import hashlib
import json
import math
import posixpath
import re
import zlib
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from nfd_agent.template.values import Function, Struct, check_length, show

# Digits end the word before them, as in `Ipv6Only`, unless small letters follow, as in `disk-2tb`.
_WORD = r"(?:[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[$+<=>^`|~]+)(?:[0-9]++(?![a-z]))?|[0-9][0-9a-z]*"
_PUNCTUATION = re.escape("!\"#%&'()*,./:;?@[\\]{}")
_PIECE = re.compile(rf"(?P<word>{_WORD})|(?P<gap>[-_\s]+)|[{_PUNCTUATION}][-_{_PUNCTUATION}]*|.")


def _lower_words(joint: str, text: str) -> str:
    pieces, after_word = [], False
    for found in _PIECE.finditer(text):
        pieces.append(joint * len(found[0]) if found["gap"] else joint * bool(after_word and found["word"]) + found[0])
        after_word = bool(found["word"])
    return "".join(pieces).lower()


def _capital_words(text: str) -> str:
    """Each word loses one separator before it. A word that begins in capitals keeps only the first of those."""
    body = text.lstrip("-_ \t\n")
    head = text.removesuffix(body)
    if not body:
        return head + head[-1:]
    return head + re.sub(r"(?:^|[-_\s])([A-Z]+|[^-_\s])", lambda found: found[1].capitalize(), body)


def _json(value: Any, indent: str = "", margin: str = "\n") -> str:
    if isinstance(value, Struct):
        value = show(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError(f"JSON has no {value}")
        return format(Decimal(repr(value)).normalize(), "f" if not value or 1e-6 <= abs(value) < 1e21 else "e")
    if not value or not isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    inner, colon = (margin + indent, ": ") if indent else ("", ":")
    if isinstance(value, list):
        ends, items = "[]", [_json(each, indent, inner) for each in value]
    else:
        ends, items = "{}", [_json(key) + colon + _json(value[key], indent, inner) for key in sorted(value)]
    check_length(sum(map(len, items)))
    return ends[0] + inner + f",{inner}".join(items) + margin * bool(indent) + ends[1]


def _safe_in_html(text: str) -> str:
    return re.sub("[<>&\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text)


def _not_json(word: str) -> None:
    raise ValueError(f"JSON has no {word}")


def _must_from_json(text: str) -> Any:
    value = json.loads(text, parse_int=float, parse_constant=_not_json)
    json.dumps(value, ensure_ascii=False).encode()  # raises for half of a surrogate pair, which no label could hold
    return value


def _from_json(text: str) -> Any:
    try:
        return _must_from_json(text)
    except ValueError:
        return None


def _encoded(encode: Callable[[bytes], bytes]) -> Function:
    return "string", lambda text: encode(text.encode()).decode()


def _decoded(decode: Callable[[str], bytes]) -> Function:
    return "string", lambda text: decode(re.sub("[\r\n]", "", text)).decode(errors="replace")


def _digest(name: str) -> Function:
    return "string", lambda text: hashlib.new(name, text.encode(), usedforsecurity=False).hexdigest()


def _clean(path: str) -> str:
    return posixpath.normpath(re.sub("^/+", "/", path))


def _extension(path: str) -> str:
    _, dot, extension = posixpath.basename(path).rpartition(".")
    return dot and dot + extension


_PATHS: dict[str, Function] = {
    "base": ("string", lambda path: posixpath.basename(path.rstrip("/")) or ("/" if path else ".")),
    "dir": ("string", lambda path: _clean(posixpath.dirname(path))),
    "clean": ("string", _clean),
    "ext": ("string", _extension),
    "isAbs": ("string", posixpath.isabs),
}
CONVERSIONS: dict[str, Function] = {
    "kebabcase": ("string", lambda text: _lower_words("-", text)),
    "snakecase": ("string", lambda text: _lower_words("_", text)),
    "camelcase": ("string", _capital_words),
    "swapcase": ("string", str.swapcase),
    "toJson": ("any", lambda value: _safe_in_html(_json(value))),
    "toPrettyJson": ("any", lambda value: _safe_in_html(_json(value, "  "))),
    "toRawJson": ("any", _json),
    "fromJson": ("string", _from_json),
    "mustFromJson": ("string", _must_from_json),
    "b64enc": _encoded(base64.b64encode),
    "b64dec": _decoded(lambda text: base64.b64decode(text, validate=True)),
    "b32enc": _encoded(base64.b32encode),
    "b32dec": _decoded(base64.b32decode),
    "sha1sum": _digest("sha1"),
    "sha256sum": _digest("sha256"),
    "sha512sum": _digest("sha512"),
    "adler32sum": ("string", lambda text: str(zlib.adler32(text.encode()))),
    **_PATHS,
    **{f"os{name[0].upper()}{name[1:]}": function for name, function in _PATHS.items()},
}
