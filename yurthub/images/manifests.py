"""Reads what a manifest refers to."""

from __future__ import annotations

import platform
from typing import NamedTuple

import msgspec

from yurthub.images.names import is_digest

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


class _Platform(msgspec.Struct):
    """The machines that one manifest of an index is for."""

    os: str = ""
    architecture: str = ""


class Descriptor(msgspec.Struct):
    """A reference to a blob or to another manifest."""

    digest: str
    size: int
    platform: _Platform | None = None


class _Manifest(msgspec.Struct):
    """An image's manifest or an index."""

    config: Descriptor | None = None
    layers: list[Descriptor] | None = None
    manifests: list[Descriptor] | None = None


class References(NamedTuple):
    """The blobs of a manifest, or the manifests of an index."""

    blobs: list[Descriptor]
    manifests: list[Descriptor]

    @property
    def for_this_machine(self) -> list[Descriptor]:
        own = _Platform("linux", _ARCHITECTURES.get(platform.machine(), platform.machine()))
        return [each for each in self.manifests if each.platform in (own, None)]


def references(content: bytes | None) -> References:
    """What cannot be read refers to nothing. containerd will say what is wrong with it."""
    try:
        found = msgspec.json.decode(content or b"", type=_Manifest)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return References([], [])
    blobs = [*filter(None, [found.config]), *(found.layers or ())]
    return References(
        *([it for it in each if is_digest(it.digest) and it.size >= 0] for each in (blobs, found.manifests or ()))
    )
