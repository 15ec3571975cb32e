"""Parses the names of the OCI distribution API: requests, image references, digests and credentials."""

from __future__ import annotations

import base64
import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

MANIFESTS, BLOBS = "manifests", "blobs"
DIGEST = r"sha256:[0-9a-f]{64}"
_COMPONENT = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_NAME = re.compile(rf"{_COMPONENT}(?:/{_COMPONENT})*")
_TAG = r"[a-zA-Z0-9_][a-zA-Z0-9._-]{0,127}"
_LONGEST_NAME = 255
_DOCKER_HUB = "docker.io"


class OciError(Exception):
    """A failure with one of the specification's error codes, as the mirror reports it to its client."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def cannot_serve(message: str) -> OciError:
    """containerd answers this by trying its next host, which in the end is the registry."""
    return OciError(502, "UNAVAILABLE", message)


@dataclass(frozen=True, slots=True, repr=False)
class Credential:
    """The user and password of a pull secret."""

    user: bytes
    password: bytes

    @classmethod
    def parse(cls, authorization: str) -> Credential | None:
        """Returns None for a header that is absent, or is not Basic authentication."""
        scheme, _, encoded = authorization.partition(" ")
        try:
            user, colon, password = base64.b64decode(encoded.strip(), validate=True).partition(b":")
        except ValueError:
            return None
        return cls(user, password) if colon and scheme.lower() == "basic" else None

    @property
    def authorization(self) -> str:
        return f"Basic {base64.b64encode(self.user + b':' + self.password).decode()}"


@dataclass(frozen=True, slots=True)
class Pull:
    """A request for one manifest or blob, with the credential of whoever made it."""

    registry: str
    name: str
    kind: str
    reference: str
    """A digest, or for a manifest also a tag."""
    credential: Credential | None = field(default=None, repr=False)

    @property
    def repository(self) -> str:
        return f"{self.registry}/{self.name}"

    @property
    def path(self) -> str:
        return f"{self.kind}/{self.reference}"

    @property
    def is_tag(self) -> bool:
        return ":" not in self.reference

    def of(self, kind: str, reference: str) -> Pull:
        """Returns the same caller's request for something else in the same repository."""
        return Pull(self.registry, self.name, kind, reference, self.credential)


def is_digest(text: str) -> bool:
    return bool(re.fullmatch(DIGEST, text))


def digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def parse_pull(path: str, registry: str, credential: Credential | None) -> Pull:
    """Parses /v2/NAME/manifests/REFERENCE or /v2/NAME/blobs/DIGEST. Raises OciError."""
    found = re.fullmatch(rf"/v2/(.+)/({MANIFESTS}|{BLOBS})/([^/]+)", path)
    if not found:
        raise OciError(404, "UNSUPPORTED", "this mirror serves only manifests and blobs")
    name, kind, reference = found.groups()
    if len(name) > _LONGEST_NAME or not _NAME.fullmatch(name):
        raise OciError(400, "NAME_INVALID", f"that is not a repository's name of at most {_LONGEST_NAME} characters")
    if not (is_digest(reference) or (kind == MANIFESTS and re.fullmatch(_TAG, reference))):
        raise OciError(400, "DIGEST_INVALID", "the reference is neither a sha256 digest nor a manifest's tag")
    return Pull(registry, name, kind, reference, credential)


def parse_image(image: str) -> Pull | None:
    """Returns the request with which containerd begins to pull a pod's image, or None if the mirror would refuse it."""
    named, _, digest = image.partition("@")
    first, slash, rest = named.partition("/")
    has_registry = slash and (first == "localhost" or "." in first or ":" in first)
    registry, named = (first, rest) if has_registry else (_DOCKER_HUB, named)
    registry = _DOCKER_HUB if registry == f"index.{_DOCKER_HUB}" else registry.lower()
    name, _, tag = named.partition(":")
    name = f"library/{name}" if registry == _DOCKER_HUB and "/" not in name else name
    try:
        return parse_pull(f"/v2/{name}/{MANIFESTS}/{digest or tag or 'latest'}", registry, None)
    except OciError:
        return None


def by_name(registries: Iterable[str]) -> dict[str, str]:
    """Returns each listed registry's URL, by the name that images and containerd's `ns` give it."""
    found = {}
    for each in registries:
        scheme, _, name = each.lower().rpartition("://")
        found[name] = f"{scheme or 'https'}://{'registry-1.docker.io' if name == _DOCKER_HUB else name}"
    return found


def parse_range(header: str, size: int) -> range | None:
    """Returns the bytes that a Range header asks for. None, for all, if it is not one range. Raises OciError."""
    found = re.fullmatch(r"bytes=([0-9]{0,18})-([0-9]{0,18})", header)
    if not found or not (found[1] or found[2]):
        return None
    if not found[1]:
        wanted = range(max(size - int(found[2]), 0), size)
    else:
        wanted = range(int(found[1]), min(int(found[2] or size) + 1, size))
    if not wanted:
        raise OciError(416, "SIZE_INVALID", f"the range is outside the blob's {size} bytes")
    return wanted
