"""`yurthub restart`: stops a pod's containers, so that kubelet starts them again. The pod itself stays.

It runs a container's preStop hook as kubelet does, because the container runtime knows nothing of hooks.
"""

from __future__ import annotations

import http.client
import ssl
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any
from urllib.parse import quote

import msgspec

from kubewire.api.durations import parse_duration
from kubewire.errors import ConfigError, MachineError, describe
from kubewire.runtime import flags
from kubewire.runtime.program import printable
from yurthub.cli.install import finding
from yurthub.cli.node import arguments, obstacles, runtime
from yurthub.cli.node.cached import open_cached
from yurthub.cli.node.pull_records import private_images
from yurthub.cli.node.runtime import Container, Pod, Runtime
from yurthub.cli.node.site_images import SiteImages

_LOOK_SECONDS = 0.3
_LEAST_GRACE = 2  # what kubelet leaves a container after a hook that has used up its time
_MOST_READ = 10 * 1024  # of a reply's body, as kubelet reads


def run(given: Sequence[str]) -> int:
    about = "Stops a pod's containers on this node, and waits for kubelet to start them. Exits with 1 if it does not."
    parser = flags.Parser(prog="yurthub restart", description=about)
    arguments.add_pod(parser, "only this one")
    parser.flag("--force", flags.boolean, "BOOL", "also if it may not start again without the cloud", default="false")
    parser.flag("--timeout", parse_duration, "DURATION", "how long to wait; 0 for not at all", default="2m")
    runtime.add_flag(parser)
    parsed, cache = arguments.parse(parser, given, "--force")
    containers = Runtime(parsed.runtime_endpoint)
    pods = containers.pods()
    key = arguments.chosen_pod(parsed, [*pods, *arguments.manifests_in(cache)[0]])
    held = pods[key].containers if key in pods else {}
    if parsed.container:
        arguments.check_container(parsed.container, sorted(held))
    chosen = [each for each in held.values() if each.running and parsed.container in (None, each.name)]
    if not chosen:
        raise ConfigError(f"nothing of that is running in {'/'.join(key)}; see `yurthub pods` and `yurthub logs`")
    if not parsed.force and (risks := list(_risks(key, chosen, finding.settings_of(parsed), containers))):
        raise ConfigError(f"{'/'.join(key)} may not start again: {'; '.join(risks)}. Nothing was stopped; see --force")
    for each in chosen:
        stop(containers, pods[key], each, partial(print, flush=True))
    return _wait(containers, key, chosen, parsed.timeout) if parsed.timeout else 0


def stop(containers: Runtime, pod: Pod, container: Container, say: Callable[[str], None]) -> None:
    """Stops a container as kubelet would. Raises MachineError."""
    name, grace = printable(container.name), container.grace_seconds
    say(f"Stopping {name}, which has {grace} s to end.")
    if container.pre_stop and grace:
        say("Running its preStop hook.")
        began = time.monotonic()
        try:
            run_pre_stop(containers, pod, container)
        except HookError as error:
            print(f"yurthub: the preStop hook of {name} failed: {printable(str(error))}", file=sys.stderr)
        grace = max(grace - int(time.monotonic() - began), _LEAST_GRACE)
    containers.stop(container, grace)


def _risks(
    key: arguments.PodKey, chosen: Sequence[Container], settings: Mapping[str, Any], containers: Runtime
) -> Iterator[str]:
    try:
        with open_cached(settings["disk_cache_path"]) as cached:
            if not (pod := (cached.pods or {}).get(key)):
                yield "its manifest is not in the cache"
                return
            names = [each.name for each in chosen]
            if pod.is_over:
                yield "it has ended or is being deleted"
            for name in names:
                if (policy := pod.restart_policy(name)) != "Always":
                    yield f"container {name} has the restartPolicy {policy}"
            site = SiteImages(settings["root_dir"], settings["cache_key_file"], cached, containers.image_id)
            images = obstacles.with_images(pod, cached, containers.image_id, private_images(), site)
            found = [each for user, each in images if user.removeprefix("container ") in names]
            yield from (each.cause for each in (*found, *obstacles.with_volumes(pod, cached)))
    except ConfigError as error:
        yield str(error)


def _wait(containers: Runtime, key: arguments.PodKey, stopped: Sequence[Container], seconds: float) -> int:
    deadline, waiting = time.monotonic() + seconds, {each.name: each.id for each in stopped}
    while waiting and time.monotonic() < deadline:
        time.sleep(_LOOK_SECONDS)
        pod = containers.pods().get(key)
        for each in pod.containers.values() if pod else ():
            if each.running and waiting.get(each.name, each.id) != each.id:
                print(f"{printable(each.name)} is running again.", flush=True)
                del waiting[each.name]
    if waiting:
        why = "kubelet may be down, or may be waiting up to 5 minutes because it has restarted lately"
        print(f"yurthub: after {seconds:g} s, {printable(', '.join(waiting))} is not running: {why}", file=sys.stderr)
    return int(bool(waiting))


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
