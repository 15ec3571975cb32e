"""Runs Debian's docker-registry with token authentication, and pushes images to it."""

from __future__ import annotations

import base64
import gzip
import hashlib
import json
import platform
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from kubewire.pki.authority import Authority
from lab.node.image import layer
from lab.processes import Daemon

MANIFEST, INDEX = "application/vnd.oci.image.manifest.v1+json", "application/vnd.oci.image.index.v1+json"
PRIVATE = "private/"
"""Repositories with this prefix are for the users of `TokenService` alone."""
_SERVICE = "lab"
_ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())


def _encoded(content: bytes) -> str:
    return base64.urlsafe_b64encode(content).rstrip(b"=").decode()


def digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


class TokenService:
    """Gives anybody a token for public repositories, and its users one for private ones too."""

    def __init__(self, folder: Path) -> None:
        self._authority, self._bundle = Authority.create("tokens"), folder / "tokens.crt"
        self._bundle.write_bytes(self._authority.pem)
        self.users: dict[str, str] = {}
        """Passwords, by user."""

    def settings(self, realm: str) -> dict[str, object]:
        """Returns the `auth` section for a registry that trusts this service."""
        return {"token": {"realm": realm, "service": _SERVICE, "issuer": _SERVICE, "rootcertbundle": str(self._bundle)}}

    async def handle(self, request: web.BaseRequest) -> web.Response:
        if request.method != "GET":
            return web.Response(status=404)  # containerd tries OAuth's POST first
        login = request.headers.get("Authorization", "").removeprefix("Basic ")
        user, _, password = base64.b64decode(login).decode().partition(":")
        if login and self.users.get(user) != password:
            return web.Response(status=401)
        names = [each.split(":")[1] for each in request.query.getall("scope", [])]
        allowed = [each for each in names if user or not each.startswith(PRIVATE)]
        claims = {"iss": _SERVICE, "aud": _SERVICE, "sub": user, "exp": int(time.time()) + 300, "nbf": 0}
        access = [{"type": "repository", "name": each, "actions": ["pull"]} for each in allowed]
        return web.json_response({"token": self._signed(claims | {"access": access})})

    def _signed(self, claims: Mapping[str, object]) -> str:
        chain = [base64.b64encode(self._authority.certificate.public_bytes(serialization.Encoding.DER)).decode()]
        head = {"typ": "JWT", "alg": "ES256", "x5c": chain}
        signed = ".".join(_encoded(json.dumps(each).encode()) for each in (head, claims))
        r, s = utils.decode_dss_signature(self._authority.key.sign(signed.encode(), ec.ECDSA(hashes.SHA256())))
        return f"{signed}.{_encoded(r.to_bytes(32) + s.to_bytes(32))}"


@dataclass(frozen=True)
class Image:
    """The digests of a pushed image, and the bytes of all its parts."""

    digest: str
    layers: list[str]
    size: int


class Storage:
    """Writes images straight into a registry's folder, which needs no login and sends nothing over the link."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._root = folder, folder / "docker" / "registry" / "v2"

    def path(self, digest: str) -> Path:
        return self._root / "blobs" / "sha256" / digest[7:9] / digest[7:] / "data"

    def link(self, name: str, digest: str, place: str = "_layers/sha256/{}") -> None:
        path = self._root / "repositories" / name / place.format(digest[7:]) / "link"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(digest)

    def _put(self, name: str, content: bytes, media_type: str) -> dict[str, object]:
        self.path(digest := digest_of(content)).parent.mkdir(parents=True, exist_ok=True)
        self.path(digest).write_bytes(content)
        self.link(name, digest, *["_manifests/revisions/sha256/{}"] * (media_type in (MANIFEST, INDEX)))
        return {"mediaType": media_type, "digest": digest, "size": len(content)}

    def push(self, reference: str, *contents: bytes, under: Sequence[bytes] = ()) -> Image:
        """Pushes NAME:TAG as an index. It has the tar archives `under`, and a layer with a file for each content."""
        name, tag = reference.split(":")
        archives = [*under, *(layer({f"data-{number}": each}, {}) for number, each in enumerate(contents))]
        zipped = [gzip.compress(each, 0, mtime=0) for each in archives]
        layers = [self._put(name, each, "application/vnd.oci.image.layer.v1.tar+gzip") for each in zipped]
        machine = {"architecture": _ARCHITECTURE, "os": "linux"}
        about: dict[str, object] = {**machine, "config": {"Env": ["PATH=/bin"]}}
        about |= {"rootfs": {"type": "layers", "diff_ids": list(map(digest_of, archives))}}
        config = self._put(name, json.dumps(about).encode(), "application/vnd.oci.image.config.v1+json")
        manifest = {"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers}
        own = self._put(name, json.dumps(manifest).encode(), MANIFEST)
        index = {"schemaVersion": 2, "mediaType": INDEX, "manifests": [own | {"platform": machine}]}
        top = self._put(name, json.dumps(index).encode(), INDEX)
        self.link(name, str(top["digest"]), f"_manifests/tags/{tag}/current")
        size = sum(int(str(each["size"])) for each in (*layers, config, own, top))
        return Image(str(top["digest"]), [str(each["digest"]) for each in layers], size)


def docker_registry(
    folder: Path, address: str, ready: Callable[[], object], inside: Sequence[object] = (), **sections: object
) -> Daemon:
    """Prepares a registry whose images are in that folder. `sections` are added to its configuration."""
    folder.mkdir(exist_ok=True)
    own = {"version": "0.1", "storage": {"filesystem": {"rootdirectory": str(folder)}}, "http": {"addr": address}}
    (settings := folder.with_suffix(".yaml")).write_text(json.dumps(own | sections))
    return Daemon(folder.with_suffix(".log"), *inside, "docker-registry", "serve", settings, ready=ready)
