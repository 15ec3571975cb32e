"""Serves the proxy's TLS port: on the dummy address for pods, and on loopback for kubelet."""

from __future__ import annotations

import ssl
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack
from typing import Any

from cryptography.hazmat.primitives.serialization import Encoding

from kubewire.errors import ApiError, ConfigError, describe
from kubewire.pki.pem import KeyPair, Pem, hosts_of
from kubewire.pki.tls import ReloadableContext
from kubewire.runtime import flags
from kubewire.runtime.logs import log
from kubewire.runtime.metrics import Metric, gauge
from kubewire.server import web
from kubewire.server.listener import Handler, listen
from yurthub.authz.authenticator import KUBELET
from yurthub.certificates.serving import ServingCertificate
from yurthub.component import Component, Loops
from yurthub.config import Settings
from yurthub.credentials.kubelet import KubeletCredential, ensure_kubelet_credential
from yurthub.filters.interface import PodsAddress
from yurthub.proxy import dummy_interface
from yurthub.upstream.client import CloudClient

_CHECK_SECONDS = 5.0


class _Listener:
    """A TLS listener on one address, whose certificate can be replaced while it runs."""

    def __init__(self, address: str, port: int) -> None:
        self.address, self._port = address, port
        self.stack = AsyncExitStack()
        self.open = False
        self._tls = ReloadableContext()

    async def serve(self, handler: Handler, own: KeyPair, clients: list[Pem], on_stop: Callable[[], None]) -> None:
        """Starts listening, or replaces the certificate; open connections keep theirs. Raises ConfigError."""
        self._tls.use(own, clients, ssl.CERT_OPTIONAL)
        if not self.open:
            await self.stack.enter_async_context(
                listen(
                    handler, self.address, self._port, flag="--proxy-secure-port", tls=self._tls.front, on_stop=on_stop
                )
            )
            self.open = True


class PodsPort(Component):
    """Serves the proxy over TLS, on each of its two addresses for as long as it has a certificate for that one."""

    def __init__(
        self,
        settings: Settings,
        certificate: ServingCertificate | None,
        cloud: CloudClient,
        proxy: Handler,
        end_watches: Callable[[], None],
        announce: Callable[[PodsAddress | None], None],
    ) -> None:
        """`announce` is called with the address at which pods can reach the hub, or None, whenever that changes."""
        self._settings, self._certificate, self._cloud = settings, certificate, cloud
        self._proxy, self._end_watches, self._announce = proxy, end_watches, announce
        self._changed = certificate.changed if certificate else cloud.changed
        self.address, self.port = settings.pods_address or "", settings.proxy_secure_port
        self.serving = False
        """Whether a pod that dials `address` and `port` now gets an answer that it can trust."""
        self.has_service_names = False
        """Whether it is serving, and can also stand in for the `kubernetes` Service."""
        self.reason = "--enable-dummy-if is false" if self.port else "--proxy-secure-port is 0"
        """Why it is not serving. That is not counted against the hub's health: a node can do without the port."""
        self._pods = _Listener(self.address, self.port)
        self._kubelet = _Listener(flags.reachable(settings.bind_proxy_address), self.port)
        self._kubelet_reason = "" if self.port else self.reason
        self._local: KubeletCredential | None = None

    def status(self) -> dict[str, Any]:
        found = {
            "serving": self.serving,
            "address": self.address or None,
            "port": self.port,
            "kubernetesServiceNames": self.has_service_names,
            "reason": self.reason,
            "kubelet": {
                "serving": self._kubelet.open,
                "address": self._kubelet.address,
                "reason": self._kubelet_reason,
            },
        }
        return {"podsPort": found}

    def metrics(self) -> Iterator[Metric]:
        yield gauge("yurthub_pods_port_serving", "1 while pods can use it.", self.serving)

    async def start(self) -> None:
        """Opens the port with the certificates on disk, so that it is there when the hub reports ready."""
        await self._bring_up()

    def loops(self) -> Loops:
        return {"the pods' port": self.run} if self.port else {}

    async def close(self) -> None:
        await self._pods.stack.aclose()
        await self._kubelet.stack.aclose()

    async def run(self) -> None:
        def news() -> object:
            certificate = self._certificate
            return self._cloud.authority, certificate and (certificate.held, certificate.reason)

        while True:
            seen = news()
            await self._bring_up()
            await self._changed.until(lambda: news() != seen, _CHECK_SECONDS)  # noqa: B023

    async def _bring_up(self) -> None:
        if not self.port:
            return
        self._kubelet_reason = await self._serve_kubelet()
        if not self._certificate:
            return
        reason, held = await self._serve_pods(self._certificate), self._certificate.held
        state = not reason, bool(not reason and held and "kubernetes.default.svc" in hosts_of(held.leaf))
        if reason and reason != self.reason and held:
            log.warning("the pods' port is off", why=reason)
        elif self.reason and not reason:
            log.info("the pods' port is serving", address=self.address, port=self.port)
        self.reason = reason
        if state != (self.serving, self.has_service_names):
            self.serving, self.has_service_names = state
            self._announce(PodsAddress(self.address, self.port, self.has_service_names) if self.serving else None)

    async def _handler(self, request: web.BaseRequest) -> web.StreamResponse:
        tls = request.get_extra_info("ssl_object")
        if shown := tls and tls.getpeercert(binary_form=True):
            if not self._local or shown != self._local.client.public_bytes(Encoding.DER):
                raise ApiError(401, "Unauthorized", "the hub cannot pass a client certificate on; use a token")
            request[KUBELET] = True
        return await self._proxy(request)

    def _clients(self) -> list[Pem]:
        """Returns the CAs that are accepted for client certificates.

        The cluster's CA is included only so that its clients get a 401 that explains the refusal, and not a failed
        handshake.
        """
        return [each for each in (self._local and self._local.authority, self._cloud.authority) if each]

    async def _serve_kubelet(self) -> str:
        try:
            self._local = self._local or ensure_kubelet_credential(self._settings.root_dir)
            if self._kubelet.address == self.address:
                return "the pods' port has that address"
            await self._kubelet.serve(self._handler, self._local.server, self._clients(), self._end_watches)
        except ConfigError as error:
            return str(error)
        return ""

    async def _serve_pods(self, certificate: ServingCertificate) -> str:
        if not certificate.held:
            return f"it has no certificate yet: {certificate.reason or 'the cloud has not been asked'}"
        name = self._settings.dummy_if_name
        try:
            # Looked at each time, since a network manager may take the address away.
            if self._settings.enable_dummy_if and not dummy_interface.is_local(self.address):
                dummy_interface.ensure_address(name, self.address)
            await self._pods.serve(self._handler, certificate.held.pair, self._clients(), self._end_watches)
        except OSError as error:
            return f"cannot give the interface {name} the address {self.address}: {describe(error)}"
        except ConfigError as error:
            return str(error)
        return "its certificate has expired" if certificate.expired else ""
