"""Attributes each byte on a hub's link to the HTTP/2 request that it belongs to.

The hub is started so that it logs its TLS keys to a file. The lab decrypts a copy of the traffic with them, so what
crosses the link is unchanged.
"""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import hpack
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256, SHA384, HashAlgorithm
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

from kubewire.api.request_info import parse_request
from lab.relay import Tap

HUB = "yurthub"
HEARTBEATS, CONNECTIONS = "heartbeats", "handshakes and flow control"
_NOTING_KEYS = """
import ssl, sys
keys, make = sys.argv.pop(1), ssl.SSLContext.__new__
def noting(*arguments):
    context = make(*arguments)
    context.keylog_filename = keys
    return context
ssl.SSLContext.__new__ = noting
from yurthub.cli.main import main
sys.exit(main())
"""
_SUITES: dict[int, tuple[type[AESGCM | ChaCha20Poly1305], int, HashAlgorithm]] = {
    0x1301: (AESGCM, 16, SHA256()),
    0x1302: (AESGCM, 32, SHA384()),
    0x1303: (ChaCha20Poly1305, 32, SHA256()),
}
_APPLICATION_DATA = 23
_PACKET_HEADERS, _SEGMENT = 52, 1448
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_HEADERS, _PING, _CONTINUATION, _END_HEADERS = 1, 6, 9, 4


def packet_overhead(size: int) -> int:
    """Estimates the IPv4 and TCP headers of one write, as if each packet went alone and was acknowledged alone."""
    return 2 * _PACKET_HEADERS * math.ceil(size / _SEGMENT)


class Category(NamedTuple):
    """Says which program caused some traffic, and with what kind of request."""

    who: str
    """The program, by its User-Agent. Traffic that belongs to no request counts as the hub's."""
    what: str


class TrafficBreakdown:
    """Taps a hub's link, and totals its bytes by category."""

    def __init__(self, keys: Path, *, as_packets: bool = False) -> None:
        """With `as_packets`, each TLS record also counts its `packet_overhead`."""
        self._keys, self._as_packets = keys, as_packets
        self._connections: list[_Connection] = []
        self._total: Counter[Category] = Counter()

    @property
    def program(self) -> list[object]:
        """The command that starts a hub which logs its TLS keys."""
        return [sys.executable, "-c", _NOTING_KEYS, self._keys]

    def tap(self) -> Tap:
        self._connections.append(_Connection(self._keys, self._as_packets))
        return self._connections[-1].take

    def so_far(self) -> Counter[Category]:
        """Returns the totals. A TLS record or HTTP/2 frame that has only partly crossed is left for the next call."""
        for connection in self._connections:
            for category, size in connection.itemise():
                self._total[category] += size
        return self._total.copy()


class _Direction:
    """Decrypts one direction of a TLS 1.3 connection, and splits it into HTTP/2 frames."""

    def __init__(self, secret_name: str, preface: bytes, as_packets: bool) -> None:
        self.secret_name, self.preface, self._as_packets = secret_name, preface, as_packets
        self.records, self.hello = bytearray(), b""
        self._opened = self._wrapping = 0
        self._plain = bytearray()

    def whole_records(self) -> Iterator[bytes]:
        while len(self.records) >= (size := 5 + int.from_bytes(self.records[3:5])):
            record = bytes(self.records[:size])
            del self.records[:size]
            self.hello = self.hello or record
            yield record

    def open(self, record: bytes, suite: int, secret: bytes) -> bool:
        """Decrypts a record. Returns False if it holds no application data."""
        cipher, key_size, digest = _SUITES[suite]

        def derive(label: bytes, size: int) -> bytes:
            return HKDFExpand(digest, size, size.to_bytes(2) + bytes([len(label)]) + label + b"\0").derive(secret)

        nonce = (int.from_bytes(derive(b"tls13 iv", 12)) ^ self._opened).to_bytes(12)
        try:
            inner = cipher(derive(b"tls13 key", key_size)).decrypt(nonce, record[5:], record[:5]).rstrip(b"\0")
        except InvalidTag:
            if self._opened:
                raise
            return False  # the handshake has keys of its own
        self._opened += 1
        if inner[-1] != _APPLICATION_DATA:
            return False
        content, self.preface = inner[:-1].removeprefix(self.preface), b""
        self._plain += content
        self._wrapping += len(record) - len(content) + (packet_overhead(len(record)) if self._as_packets else 0)
        return True

    def whole_frames(self) -> Iterator[tuple[bytes, int]]:
        """Yields each complete frame with its size on the wire. A record's overhead goes to the next frame to end."""
        while len(self._plain) >= (size := 9 + int.from_bytes(self._plain[:3])):
            frame, wrapping, self._wrapping = bytes(self._plain[:size]), self._wrapping, 0
            del self._plain[:size]
            yield frame, size + wrapping


class _Connection:
    def __init__(self, keys: Path, as_packets: bool) -> None:
        self._keys = keys
        self._up = _Direction("CLIENT_TRAFFIC_SECRET_0", _PREFACE, as_packets)
        self._down = _Direction("SERVER_TRAFFIC_SECRET_0", b"", as_packets)
        self._headers, self._block = hpack.Decoder(), b""
        self._streams: dict[int, Category] = {}

    def take(self, up: bool, data: bytes) -> None:
        (self._up if up else self._down).records += data

    def itemise(self) -> Iterator[tuple[Category, int]]:
        up, down = list(self._up.whole_records()), list(self._down.whole_records())
        hello, random = self._down.hello, self._up.hello[11:43].hex()
        suite = int.from_bytes(hello[44 + hello[43] :][:2]) if hello else 0
        lines = (line.split() for line in self._keys.read_text().splitlines() if random in line) if up or down else ()
        secrets = {words[0]: bytes.fromhex(words[2]) for words in lines if random}
        for direction, records in ((self._up, up), (self._down, down)):
            secret = secrets.get(direction.secret_name)
            for record in records:
                if not (secret and record[0] == _APPLICATION_DATA and direction.open(record, suite, secret)):
                    yield Category(HUB, CONNECTIONS), len(record)
                for frame, size in direction.whole_frames():
                    yield self._category(frame, direction is self._up), size

    def _category(self, frame: bytes, up: bool) -> Category:
        kind, flags, stream = frame[3], frame[4], int.from_bytes(frame[5:9])
        if up and kind in (_HEADERS, _CONTINUATION):
            self._block += frame[9:]  # the hub sends neither padding nor priorities
            if flags & _END_HEADERS:
                headers, self._block = {str(each[0]): str(each[1]) for each in self._headers.decode(self._block)}, b""
                self._streams[stream] = _describe(headers)
        return self._streams.get(stream) or Category(HUB, HEARTBEATS if kind == _PING else CONNECTIONS)


def _describe(headers: dict[str, str]) -> Category:
    api = parse_request(headers[":method"], headers[":path"])
    what = f"{api.verb} {api.resource.name}/{api.subresource}".rstrip("/") if api.resource else f"get {api.path}"
    return Category(headers.get("user-agent", HUB).partition("/")[0], what)
