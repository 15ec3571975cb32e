"""What a fuzz target is, and how its inputs are varied."""

import contextlib
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

_ODD_BYTES = [
    *(b"\0", b"\xff", b"\n", b" ", b"\\", b'"', b"\x80\x80\x80\x80\x08", b"\xff" * 9 + b"\x01", b"\x7f\xff\xff\xff"),
    *("\u0663".encode(), "\u00b2".encode(), "\u2028".encode(), b"\\ud800", b"1e999", b"-1", b"9" * 20, b"9" * 4400),
]
_ODD_VALUES = [None, True, 0, -1, 2**31, 2**63, 10**30, 1.5, "", "0", "a\nb", "\u0663", [], {}, [None], [[]], {"": {}}]


@dataclass(frozen=True)
class Target:
    check: Callable[[bytes], None]
    """Raises if the parser is wrong about that input. It catches only the error that the parser documents."""
    make_seeds: Callable[[], list]
    words: str = ""
    """Of the parser's language, apart by spaces."""
    quick_runs: int = 1500

    @cached_property
    def seeds(self):
        return [as_bytes(each) for each in self.make_seeds()]

    def mutated(self, data, rng):
        if data[:1] in (b"{", b"[") and rng.random() < 0.7:
            with contextlib.suppress(ValueError, RecursionError):
                return json.dumps(self._mutated_value(json.loads(data), rng)).encode()
        for _ in range(rng.choice([1, 1, 2, 4])):
            start = rng.randint(0, len(data))
            end = start + rng.choice([0, 0, 1, 1, 2, 4, 16, 1000])
            data = data[:start] + self._piece(data[start:end], rng) + data[end:]
        return data

    def _piece(self, replaced, rng):
        other = rng.choice(self.seeds)
        match rng.randrange(7):
            case 0:
                return b""
            case 1:
                return rng.randbytes(len(replaced) or 1)
            case 2:
                return rng.choice(_ODD_BYTES)
            case 3:
                return replaced[:16] * rng.choice([2, 3, 70, 1100])
            case 4:
                return other[rng.randint(0, len(other)) :][: rng.randint(1, 40)]
        return rng.choice(self.words.encode().split() or [bytes(each ^ 1 << rng.randrange(8) for each in replaced)])

    def _mutated_value(self, value, rng):
        """Bytes changed at random would seldom get past the JSON parser."""
        if isinstance(value, dict | list) and value and rng.random() < 0.9:
            key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
            if rng.random() < 0.1:
                del value[key]
            else:
                value[key] = self._mutated_value(value[key], rng)
            return value
        if isinstance(value, str) and rng.random() < 0.6:
            return rng.choice([*self.words.split(), *[text_of(self.mutated(as_bytes(value), rng))] * 20])
        return rng.choice(_ODD_VALUES)

    def quick_inputs(self):
        """The same on every run."""
        rng = random.Random(0)
        yield from self.seeds
        for _ in range(self.quick_runs):
            data = self.mutated(rng.choice(self.seeds), rng)
            yield self.mutated(data, rng) if rng.random() < 0.3 else data


def as_bytes(seed):
    if isinstance(seed, bytes):
        return seed
    return seed.encode(errors="replace") if isinstance(seed, str) else json.dumps(seed, separators=(",", ":")).encode()


def text_of(data):
    return data.decode(errors="replace")


def json_of(data):
    """None if it is not JSON in UTF-8, which no other parser lets through."""
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(data.decode())
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
        return value
    return None


def outcome(parse, *arguments, refusal=ValueError):
    """None if the parser refuses with its own error."""
    try:
        return parse(*arguments)
    except refusal:
        return None


def chunks(data):
    """Cut at places that follow from the data, so that an input alone repeats a failure."""
    rng, start = random.Random(data), 0
    while start < len(data):
        end = start + rng.choice([1, 2, 3, 5, 40, 1 + len(data) // 4])
        yield data[start:end]
        start = end
