"""Finds out whether the site could answer a pod's pull without the registry, by asking the hub as containerd would."""

from __future__ import annotations

import base64
import contextlib
import fnmatch
import http.client
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from kubewire.errors import ConfigError, describe
from kubewire.runtime.documents import read_file
from yurthub.cli.install import finding
from yurthub.cli.node.cached import Cached
from yurthub.cli.node.manifests import Manifest
from yurthub.cli.node.pull_records import kubelet_root
from yurthub.diskcache.encryption import Keyring
from yurthub.images import hosts
from yurthub.images.manifests import references
from yurthub.images.names import BLOBS, MANIFESTS, Credential, OciError, Pull, digest_of, parse_image
from yurthub.images.setup import ContainerdSetup

_SECONDS = 20.0
_MOST_NESTED = 3


class _Login(msgspec.Struct):
    """One registry's entry in Docker's configuration."""

    username: str = ""
    password: str = ""
    auth: str = ""


class _DockerConfig(msgspec.Struct):
    """The content of `.dockerconfigjson`."""

    auths: dict[str, _Login]


def matches(pattern: str, repository: str) -> bool:
    """Whether kubelet would use a pull secret's entry: each label of the host is a glob, and the path is a prefix."""
    host, _, path = pattern.rpartition("://")[2].partition("/")
    path = path[3:] if path.startswith(("v1/", "v2/")) else path
    registry, _, name = repository.partition("/")
    wanted, found = ("docker.io" if host == "index.docker.io" else host).split("."), registry.split(".")
    same_port = host.partition(":")[2] == registry.partition(":")[2]
    return (
        same_port
        and len(wanted) == len(found)
        and all(map(fnmatch.fnmatchcase, found, wanted))
        and name.startswith(path)
    )


def credentials_in(content: bytes, repository: str) -> Iterator[Credential]:
    """Reads `.dockerconfigjson`, or the older `.dockercfg`. As for kubelet, one that cannot be read has none."""
    logins: dict[str, _Login] = {}
    with contextlib.suppress(msgspec.DecodeError, ValueError):
        try:
            logins = msgspec.json.decode(content, type=_DockerConfig).auths
        except msgspec.ValidationError:
            logins = msgspec.json.decode(content, type=dict[str, _Login])
    for pattern, login in logins.items():
        if matches(pattern, repository):
            own = Credential(login.username.encode(), login.password.encode())
            yield Credential.parse(f"Basic {login.auth}{'=' * (-len(login.auth) % 4)}") or own


class SiteImages:
    """Asks this node's hub. `image_id` finds an image on the node."""

    def __init__(self, root_dir: Path, key_file: Path | None, cached: Cached, image_id: Callable[[str], str]) -> None:
        self._root_dir, self._key_file, self._cached, self._image_id = root_dir, key_file, cached, image_id

    def why_not(self, image: str, pod: Manifest | None) -> str:
        """Returns why that pull would fail offline, or "" if it would work. With no pod, it is containerd's own."""
        setup, pull = ContainerdSetup.read(self._root_dir), parse_image(image)
        try:
            if not (setup and pull):
                return "containerd does not pull it through the hub"
            first = hosts.hosts_of(pull.registry, "https://registry.invalid", setup.config_path)[0]
            if first.url != f"{hosts.mirror_url(setup.mirror_port)}/v2":
                return "containerd does not pull it through the hub; run `yurthub install` again"
            why = ""
            for credential in self._credentials(pod, pull.repository):
                try:
                    self._walk(setup, Pull(pull.registry, pull.name, MANIFESTS, pull.reference, credential))
                except OciError as error:
                    why = str(error)
                else:
                    return ""
            return why
        except (ConfigError, OSError, http.client.HTTPException) as error:
            return f"the hub's mirror cannot be asked: {describe(error)}"

    def _credentials(self, pod: Manifest | None, repository: str) -> Iterator[Credential | None]:
        yield None
        if not pod:
            return
        for path in (kubelet_root() / "config.json", kubelet_root() / ".dockercfg"):
            if path.is_file():
                yield from credentials_in(read_file(path), repository)
        for named in pod.spec.get("imagePullSecrets", ()):
            keyring = Keyring(finding.cache_key(self._key_file, self._root_dir), self._root_dir, may_change=False)
            for key, content in self._cached.secret_data(pod.key[0], named.get("name", ""), keyring).items():
                if key in (".dockerconfigjson", ".dockercfg"):
                    yield from credentials_in(base64.b64decode(content), repository)

    def _walk(self, setup: ContainerdSetup, pull: Pull) -> None:
        """Goes from the tag to whatever the node lacks. Raises OciError."""
        content = _ask(setup, "GET", pull)
        if self._image_id(f"{pull.repository}@{digest_of(content)}"):
            return
        found = references(content)
        for _ in range(_MOST_NESTED):
            if found.for_this_machine:
                found = references(_ask(setup, "GET", pull.of(MANIFESTS, found.for_this_machine[0].digest)))
        if not found.blobs:
            raise OciError(404, "MANIFEST_UNKNOWN", "it has no manifest for this machine")
        if not self._image_id(found.blobs[0].digest):  # an image's id is the digest of its configuration
            for each in found.blobs:
                _ask(setup, "HEAD", pull.of(BLOBS, each.digest))


def _ask(setup: ContainerdSetup, method: str, pull: Pull) -> bytes:
    headers = {"Cache-Control": "only-if-cached"}
    headers |= {"Authorization": pull.credential.authorization} if pull.credential else {}
    tls = setup.tls.client_context()
    connection = http.client.HTTPSConnection(hosts.LOOPBACK, setup.mirror_port, timeout=_SECONDS, context=tls)
    with contextlib.closing(connection):
        connection.request(method, f"/v2/{pull.name}/{pull.path}?ns={pull.registry}", headers=headers)
        body = (reply := connection.getresponse()).read()
    if reply.status == 200:
        return body
    why = f"the site does not hold {pull.reference}"
    if reply.status in (401, 403):
        why = "the registry has not allowed this pod's pull through the hub"
    elif reply.status == 404 and body:
        with contextlib.suppress(msgspec.DecodeError, LookupError, TypeError):
            failure: Any = msgspec.json.decode(body)
            why = failure["errors"][0]["message"]
    raise OciError(reply.status, "", why)
