"""The current context of a kubeconfig: where the cluster is, and who we are to it."""

from __future__ import annotations

import base64
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from kubewire.client.dial import Endpoint
from kubewire.client.exec_plugin import API_VERSIONS, ExecPlugin, Issued
from kubewire.client.proxies import Proxy, proxy_from_environment
from kubewire.errors import ConfigError
from kubewire.pki.pem import KeyPair, Pem
from kubewire.runtime import flags
from kubewire.runtime.documents import read_mapping, read_text

T = TypeVar("T")
_UNSUPPORTED = ("auth-provider", "username", "password", "as", "as-uid", "as-groups")
_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


@dataclass(frozen=True, slots=True)
class Kubeconfig:
    """A server's address and the credential to use there, like client-go's `rest.Config`."""

    server: str
    authority: Pem | None
    verify: bool
    server_name: str
    proxy: Proxy | None
    key_pair: KeyPair | None
    token: str = field(repr=False)
    files: tuple[Path, ...] = field(compare=False)
    """The kubeconfig and each file that it names."""
    plugin: ExecPlugin | None = None
    """The program that gives the credential, if the file has none. Whoever uses it applies `with_issued`."""

    def with_issued(self, issued: Issued | None) -> Kubeconfig:
        return replace(self, key_pair=issued.key_pair, token=issued.token) if issued and self.plugin else self

    def endpoint(self, server: str, environment: Mapping[str, str]) -> Endpoint:
        """Returns how to reach that server: by this kubeconfig's proxy, or the environment's. Raises ConfigError."""
        plain = Endpoint.parse(server)
        proxy = self.proxy or proxy_from_environment(plain.host, plain.port, environment)
        return replace(plain, server_name=self.server_name, proxy=proxy, proxy_authority=self.authority)


class _Section:
    """One mapping in the file, read with messages that say where a mistake is."""

    def __init__(self, path: Path, label: str, values: dict[str, Any], files: list[Path]) -> None:
        self._path, self._label, self._files = path, label, files
        self.values, self.folder = values, path.parent

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self._path}: {self._label}{problem}")

    def text(self, key: str) -> str:
        value = self.values.get(key) or ""
        if not isinstance(value, str):
            raise self.error(f"{key} must be text")
        return value.strip()

    def parsed(self, key: str, parse: Callable[[str], T]) -> T | None:
        try:
            return parse(self.text(key)) if self.text(key) else None
        except ValueError as error:
            raise self.error(f"{key}: {error}") from None

    def file(self, key: str) -> Path | None:
        if not self.text(key):
            return None
        self._files.append(self._path.parent / self.text(key))
        return self._files[-1]

    def pem(self, key: str) -> Pem | None:
        if data := self.text(f"{key}-data"):
            try:
                content = base64.b64decode("".join(data.split()), validate=True)
            except ValueError:
                raise self.error(f"{key}-data is not base64") from None
            return Pem(f"{self._path}: {self._label}{key}-data", content)
        path = self.file(key)
        return Pem.read(path) if path else None

    def named(self, kind: str, name: str) -> _Section:
        entries = self.values.get(f"{kind}s") or []
        if not isinstance(entries, list):
            raise self.error(f"{kind}s must be a list")
        found = [each for each in entries if isinstance(each, dict) and (each.get("name") or "") == name]
        if len(found) != 1:
            raise self.error(f"has {'several' if found else 'no'} {kind}s named {name!r}")
        values = found[0].get(kind) or {}
        if not isinstance(values, dict):
            raise self.error(f"{kind} {name!r} must be a mapping")
        return _Section(self._path, f"{kind} {name!r}: ", values, self._files)


def load_kubeconfig(path: Path, *, need_server: bool = True, may_have_expired: bool = False) -> Kubeconfig:
    """Reads the file's current context. Paths in the file are relative to its folder. Raises ConfigError."""
    files = [path]
    top = _Section(path, "", read_mapping(path), files)
    if not top.text("current-context"):
        raise top.error("has no current-context" if top.values else "is empty")
    context = top.named("context", top.text("current-context"))
    cluster = top.named("cluster", context.text("cluster"))
    user = top.named("user", context.text("user"))

    server = cluster.parsed("server", flags.https_url) if need_server else None
    if need_server and not server:
        raise cluster.error("has no server")
    authority = cluster.pem("certificate-authority")
    verify = not cluster.parsed("insecure-skip-tls-verify", flags.boolean)
    if authority:
        authority.certificates()
        if not verify:
            raise cluster.error("has both a certificate authority and insecure-skip-tls-verify")
    server_name = cluster.parsed("tls-server-name", flags.host) or ""
    proxy = cluster.parsed("proxy-url", Proxy.parse)

    for key in _UNSUPPORTED:
        if user.values.get(key):
            raise user.error(f"{key} is not supported; use a client certificate, token, tokenFile or exec")
    key_pair, token = _key_pair(user, may_have_expired), _token(user)
    plugin = None if key_pair or token else _plugin(user, cluster, authority)
    return Kubeconfig(server or "", authority, verify, server_name, proxy, key_pair, token, tuple(files), plugin)


class _Variable(msgspec.Struct):
    name: str
    value: str | None = None


class _Exec(msgspec.Struct, rename="camel"):
    """A user's `exec` section."""

    api_version: str
    command: Annotated[str, msgspec.Meta(min_length=1)]
    args: list[str] | None = None
    env: list[_Variable] | None = None
    provide_cluster_info: str | None = None
    interactive_mode: str | None = None


def _plugin(user: _Section, cluster: _Section, authority: Pem | None) -> ExecPlugin:
    if not user.values.get("exec"):
        raise user.error("has no client certificate, token, tokenFile or exec")
    try:
        given = msgspec.convert(user.values["exec"], _Exec)
        version = flags.one_of(*API_VERSIONS)(given.api_version)
        tells = flags.boolean(given.provide_cluster_info or "false")
    except (msgspec.ValidationError, ValueError) as error:
        raise user.error(f"exec: {error}") from None
    if given.interactive_mode == "Always":
        raise user.error("exec: interactiveMode is Always, but a daemon has no terminal")
    about: dict[str, object] = {
        key: cluster.text(key) for key in ("server", "tls-server-name", "proxy-url") if cluster.text(key)
    }
    about |= {"certificate-authority-data": authority.content} if authority else {}
    for each in cluster.values.get("extensions") or ():
        if isinstance(each, dict) and each.get("name") == "client.authentication.k8s.io/exec":
            about["config"] = each.get("extension")
    command = str(user.folder.absolute() / given.command) if "/" in given.command else given.command
    environment = {each.name: each.value or "" for each in given.env or ()}
    return ExecPlugin((command, *(given.args or ())), environment, version, about if tells else None)


def in_pod(environment: Mapping[str, str]) -> bool:
    return bool(environment.get("KUBERNETES_SERVICE_HOST"))


def load_service_account(environment: Mapping[str, str], folder: Path = _SERVICE_ACCOUNT) -> Kubeconfig:
    """Reads a pod's service account, like client-go's `rest.InClusterConfig`. Raises ConfigError."""
    try:
        host = flags.host(environment.get("KUBERNETES_SERVICE_HOST", ""))
        port = flags.port(environment.get("KUBERNETES_SERVICE_PORT", "443"))
    except ValueError as error:
        raise ConfigError(f"KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT: {error}") from None
    files = [folder / "ca.crt"]
    authority = Pem.read(files[0])
    authority.certificates()
    token = _token(_Section(folder / "token", "", {"tokenFile": "token"}, files))
    return Kubeconfig(f"https://{flags.authority(host, port)}", authority, True, "", None, None, token, tuple(files))


def _key_pair(user: _Section, may_have_expired: bool) -> KeyPair | None:
    certificate, key = user.pem("client-certificate"), user.pem("client-key")
    if not certificate and not key:
        return None
    if not certificate or not key:
        raise user.error("needs both client-certificate and client-key")
    pair = KeyPair(certificate, key)
    pair.check(may_have_expired=may_have_expired)
    return pair


def _token(user: _Section) -> str:
    path = user.file("tokenFile")
    token = read_text(path).strip() if path else user.text("token")
    if path and not token:
        raise ConfigError(f"{path}: the token file is empty")
    if not re.fullmatch(r"[!-~]*", token):
        problem = "the token holds a space or a character that is not ASCII"
        raise ConfigError(f"{path}: {problem}") if path else user.error(problem)
    return token
