"""Runs a container's preStop hook as kubelet does. The container runtime knows nothing of hooks."""

from __future__ import annotations

import http.client
import ssl
import time
from contextlib import closing
from urllib.parse import quote

import msgspec

from kubewire.errors import MachineError, describe
from yurthub.cli.node.runtime import Container, Pod, Runtime

_MOST_READ = 10 * 1024  # of a reply's body, as kubelet reads


class HookError(Exception):
    """The hook could not be run, or it failed."""


class _Exec(msgspec.Struct):
    command: list[str]


class _Sleep(msgspec.Struct):
    seconds: int = 0


class _Header(msgspec.Struct):
    name: str
    value: str = ""


class _HttpGet(msgspec.Struct, rename="camel"):
    port: int | str
    path: str = ""
    host: str = ""
    scheme: str = "HTTP"
    http_headers: list[_Header] = []


class _Handler(msgspec.Struct, rename="camel"):
    exec: _Exec | None = None
    http_get: _HttpGet | None = None
    sleep: _Sleep | None = None


class _Port(msgspec.Struct, rename="camel"):
    container_port: int
    name: str = ""


def run_pre_stop(runtime: Runtime, pod: Pod, container: Container) -> None:
    """Runs the hook, within the container's grace period. Raises HookError."""
    seconds = container.grace_seconds
    try:
        hook = msgspec.json.decode(container.pre_stop, type=_Handler)
        if hook.exec:
            if code := runtime.execute(container, hook.exec.command, seconds):
                raise HookError(f"its command exited with {code}")
        elif hook.http_get:
            # The runtime knows no address for a pod in the node's own network.
            host = hook.http_get.host or runtime.address(pod) or "localhost"
            _get(hook.http_get, host, _port_number(hook.http_get.port, container), seconds)
        elif hook.sleep:
            time.sleep(min(hook.sleep.seconds, seconds))
        else:
            raise HookError("it is neither exec, httpGet nor sleep")
    except (MachineError, OSError, ValueError, msgspec.DecodeError, http.client.HTTPException) as error:
        raise HookError(describe(error)) from None


def _port_number(port: int | str, container: Container) -> int:
    if isinstance(port, int):
        return port
    for each in msgspec.json.decode(container.ports or "[]", type=list[_Port]):
        if each.name == port:
            return each.container_port
    raise HookError(f"the container has no port named {port}")


def _get(hook: _HttpGet, host: str, port: int, seconds: int) -> None:
    """Runs an httpGet hook. As for kubelet, any answer will do, and the certificate is not checked."""
    connection = http.client.HTTPConnection(host, port, timeout=seconds)
    if hook.scheme == "HTTPS":
        unchecked = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        unchecked.check_hostname, unchecked.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(host, port, timeout=seconds, context=unchecked)
    target = "/" + quote(hook.path.removeprefix("/"), safe="/?&=%+:,;@")
    with closing(connection):
        connection.request("GET", target, headers={each.name: each.value for each in hook.http_headers})
        with connection.getresponse() as reply:
            reply.read(_MOST_READ)
