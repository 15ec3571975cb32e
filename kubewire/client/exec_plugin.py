"""Runs a kubeconfig's `exec` credential plugin, by the protocol of client.authentication.k8s.io."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import re
import signal
from dataclasses import dataclass, field
from datetime import datetime

import msgspec

from kubewire.errors import ConfigError, blaming
from kubewire.pki.pem import KeyPair, Pem

API_VERSIONS = ("client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1")
_SECONDS = 60.0


class _Status(msgspec.Struct, rename="camel"):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None


class _ExecCredential(msgspec.Struct, rename="camel"):
    api_version: str
    status: _Status


@dataclass(frozen=True, slots=True)
class Issued:
    """A credential that a plugin has given."""

    token: str = field(repr=False)
    key_pair: KeyPair | None
    expires: float
    """Infinite for one that lasts until the apiserver refuses it."""


@dataclass(frozen=True, slots=True)
class ExecPlugin:
    """A program that prints a credential. It is never given a terminal."""

    command: tuple[str, ...] = field(repr=False)
    environment: dict[str, str] = field(repr=False)
    api_version: str
    cluster: dict[str, object] | None
    """What the plugin is told of the cluster, if the kubeconfig has `provideClusterInfo`."""

    async def run(self) -> Issued:
        """Raises ConfigError, whose message never holds what the plugin printed as its result."""
        what = f"the credential plugin {self.command[0]}"
        with blaming(what, OSError, ValueError):
            printed = await self._output()
        try:
            reply = msgspec.json.decode(printed, type=_ExecCredential)
        except (msgspec.DecodeError, ValueError, RecursionError):
            raise ConfigError(f"{what}: it did not print an ExecCredential with a status") from None
        status, pair = reply.status, None
        if reply.api_version != self.api_version:
            raise ConfigError(f"{what}: it did not answer in {self.api_version}")
        if status.client_certificate_data or status.client_key_data:
            pair = KeyPair(
                *(Pem(what, each.encode()) for each in (status.client_certificate_data, status.client_key_data))
            )
            pair.check(may_have_expired=True)
        if not re.fullmatch(r"[!-~]*" if pair else r"[!-~]+", status.token):
            raise ConfigError(f"{what}: it gave neither a certificate nor a token of ASCII characters with no space")
        ends = status.expiration_timestamp
        return Issued(status.token, pair, ends.timestamp() if ends else math.inf)

    async def _output(self) -> bytes:
        spec = {"interactive": False} | ({"cluster": self.cluster} if self.cluster else {})
        request = msgspec.json.encode({"apiVersion": self.api_version, "kind": "ExecCredential", "spec": spec})
        child = await asyncio.create_subprocess_exec(
            *self.command,
            env=os.environ | self.environment | {"KUBERNETES_EXEC_INFO": request.decode()},
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            start_new_session=True,
        )
        try:
            out, err = await asyncio.wait_for(child.communicate(), _SECONDS)
        except TimeoutError:
            raise ValueError(f"it gave no answer within {_SECONDS:g}s") from None
        finally:
            if child.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
        if child.returncode:
            last_line = err.decode(errors="replace").strip().rpartition("\n")[2][:300]
            raise ValueError(f"it exited with {child.returncode}{f': {last_line}' if last_line else ''}")
        return out
