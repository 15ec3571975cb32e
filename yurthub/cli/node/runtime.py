"""A client for the container runtime, over the interface that kubelet uses (CRI v1)."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from kubewire.codec import protobuf
from kubewire.codec.objects import decode_json
from kubewire.errors import ConfigError, MachineError, WireError, blaming, suppress_codes
from kubewire.runtime import flags
from kubewire.runtime.documents import read_mapping
from yurthub.cli.install.kubelet import Kubelet, flag_value
from yurthub.cli.node import grpc

_USUAL = ("containerd/containerd.sock", "crio/crio.sock", "k3s/containerd/containerd.sock", "cri-dockerd.sock")
_SECONDS = 30.0
_LONGEST_GRACE = 86400
_RUNNING, _EXITED = 1, 2
_GRACE = "io.kubernetes.pod.terminationGracePeriod"
_PRE_STOP, _PORTS = "io.kubernetes.container.preStopHandler", "io.kubernetes.container.ports"


@dataclass(frozen=True)
class Container:
    """A container as the runtime reports it."""

    id: str
    name: str
    attempt: int
    running: bool
    ended: bool
    grace_seconds: int
    pre_stop: str = ""
    """The preStop hook, as JSON from kubelet's annotation on the container. Empty if it has none."""
    ports: str = ""
    """The container's ports, also as JSON from kubelet's annotation."""


@dataclass(frozen=True)
class Pod:
    """A pod as the runtime reports it."""

    namespace: str
    name: str
    uid: str
    sandbox: str
    """The id of the pod's sandbox. Empty while none is ready."""
    containers: dict[str, Container]
    """The latest container of each name."""


class Process(NamedTuple):
    """The first process of a container, as the runtime started it."""

    pid: int
    arguments: list[str]
    environment: dict[str, str]


def endpoint(text: str) -> Path:
    if "://" in text.removeprefix("unix://"):
        raise ValueError(f"{text!r} is not a Unix socket")
    return flags.path(text.removeprefix("unix://"))


def add_flag(parser: flags.Parser) -> None:
    parser.flag("--runtime-endpoint", endpoint, "SOCKET", "the container runtime's (default: kubelet's)")


def _candidates() -> Iterator[Path]:
    with contextlib.suppress(ConfigError, ValueError):
        if kubelet := Kubelet.running():
            named = flag_value(kubelet.arguments, "--container-runtime-endpoint")
            file = kubelet.folder / flag_value(kubelet.arguments, "--config")
            yield endpoint(named or str(read_mapping(file).get("containerRuntimeEndpoint", "")))
    yield from filter(Path.exists, (Path("/run", each) for each in _USUAL))


class Runtime:
    """Makes CRI calls to the container runtime. Every call raises MachineError if it fails."""

    def __init__(self, address: Path | None) -> None:
        self._address = address

    def pods(self) -> dict[tuple[str, str], Pod]:
        """Returns the pods by namespace and name. If two share both, the one whose sandbox is ready wins."""
        sandboxes = self._call("RuntimeService/ListPodSandbox", "CriSandboxes").get("items", [])
        containers = self._call("RuntimeService/ListContainers", "CriContainers").get("items", [])
        uid_of = {each["id"]: each["metadata"]["uid"] for each in sandboxes}
        by_pod: dict[str, dict[str, Container]] = {}
        # Attempts are counted, so their order does not depend on a clock.
        for each in sorted(containers, key=lambda each: (each["state"] == _RUNNING, each["metadata"]["attempt"])):
            name, attempt = each["metadata"]["name"], each["metadata"]["attempt"]
            notes = each.get("annotations", {})
            grace = notes.get(_GRACE, "")
            seconds = min(int(grace), _LONGEST_GRACE) if grace.isdecimal() and len(grace) < 20 else 30
            states = (each["state"] == _RUNNING, each["state"] == _EXITED)
            found = Container(
                each["id"], name, attempt, *states, seconds, notes.get(_PRE_STOP, ""), notes.get(_PORTS, "")
            )
            by_pod.setdefault(uid_of.get(each["sandbox"], ""), {})[name] = found
        pods = {}
        for each in sorted(sandboxes, key=lambda each: (not each["state"], each["createdAt"])):
            namespace, name, uid = (each["metadata"][key] for key in ("namespace", "name", "uid"))
            pods[namespace, name] = Pod(namespace, name, uid, "" if each["state"] else each["id"], by_pod.get(uid, {}))
        return pods

    def address(self, pod: Pod) -> str:
        """Returns the pod's IP address. Empty if it has none, or uses the node's own network."""
        status = self._about("RuntimeService/PodSandboxStatus", "CriSandboxReply", pod.sandbox) if pod.sandbox else {}
        return str(status.get("network", {}).get("ip", ""))

    def exit_code(self, container: Container) -> int:
        return int(self._about("RuntimeService/ContainerStatus", "CriContainerReply", container.id).get("exitCode", 0))

    def execute(self, container: Container, command: list[str], seconds: int) -> int:
        """Runs a command in the container, and returns its exit code. The runtime kills it after `seconds`."""
        request = protobuf.serialize("CriCommand", {"id": container.id, "command": command, "timeout": seconds})
        return int(self._call("RuntimeService/ExecSync", "CriCommandReply", request, seconds + _SECONDS)["exitCode"])

    def stop(self, container: Container, grace: int) -> None:
        request = protobuf.serialize("CriTarget", {"id": container.id, "timeout": grace})
        self._call("RuntimeService/StopContainer", "CriTarget", request, grace + _SECONDS)

    def stop_sandbox(self, pod: Pod) -> None:
        self._call("RuntimeService/StopPodSandbox", "CriTarget", protobuf.serialize("CriTarget", {"id": pod.sandbox}))

    def image_id(self, image: str) -> str:
        """Returns "" for an image that is not on the node."""
        request = protobuf.serialize("CriImage", {"image": {"id": image[:4096]}})
        return str(self._call("ImageService/ImageStatus", "CriImage", request).get("image", {}).get("id", ""))

    def process(self, container: Container) -> Process | None:
        """Returns None for a container that has just ended."""
        request = protobuf.serialize("CriVerboseContainer", {"id": container.id, "verbose": True})
        with suppress_codes(grpc.RefusedError, grpc.NOT_FOUND):
            if not (info := self._verbose("RuntimeService/ContainerStatus", request, "info")):
                raise MachineError(f"the container runtime at {self._address} does not describe its containers")
            started = (info.get("runtimeSpec") or {}).get("process") or {}
            variables = dict(each.partition("=")[::2] for each in started.get("env") or ())
            return Process(info["pid"], started.get("args") or [], variables) if info.get("pid") else None
        return None

    def settings(self) -> dict[str, Any]:
        """Returns containerd's configuration for CRI. Other runtimes have other fields, or none."""
        return self._verbose(
            "RuntimeService/Status", protobuf.serialize("CriVerboseRuntime", {"verbose": True}), "config"
        )

    def _verbose(self, method: str, request: bytes, key: str) -> dict[str, Any]:
        text = self._call(method, "CriVerboseReply", request).get("info", {}).get(key) or "{}"
        with blaming(f"the container runtime at {self._address}", WireError, raises=MachineError):
            return dict(decode_json(text.encode(), dict))

    def _about(self, method: str, reply: str, target: str) -> dict[str, Any]:
        """Returns the status of a sandbox or a container. Empty if kubelet has removed it meanwhile."""
        with suppress_codes(grpc.RefusedError, grpc.NOT_FOUND):
            return dict(self._call(method, reply, protobuf.serialize("CriTarget", {"id": target})).get("status", {}))
        return {}

    def _call(self, method: str, reply: str, request: bytes = b"", timeout: float = _SECONDS) -> dict[str, Any]:
        self._address = self._address or next(_candidates(), None)
        if not self._address:
            raise MachineError("no container runtime was found; name its socket with --runtime-endpoint")
        with blaming(f"the container runtime at {self._address}", WireError, raises=MachineError):
            body = grpc.call(self._address, f"/runtime.v1.{method}", request, timeout)
            return dict(protobuf.converter(reply)(protobuf.parse(reply, body)))
