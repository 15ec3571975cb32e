"""Obtains the node's client certificate, with the current one, an expired one, or a join token."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from kubewire.client.rest import Object
from kubewire.errors import PEER_ERRORS, ApiError, ConfigError, describe
from kubewire.pki.pem import KeyPair, Pem
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Backoff
from poolapi import contract
from yurthub.certificates.authority import discover, in_root_ca, vouches_for_server
from yurthub.certificates.confirmation import KeyConfirmation
from yurthub.certificates.csr import RefusedError
from yurthub.certificates.manager import CertificateManager
from yurthub.config import Settings
from yurthub.credentials.files import HeldCertificate, StateFile
from yurthub.credentials.node import NodeCredential
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link
from yurthub.upstream.published import PublishedSettings

_APPROVAL_SECONDS = 120.0
_PROVISION_SECONDS = 6 * 3600.0
_RETRY_SECONDS = 10.0
_KUBELETS_LAST_CHANCE = 0.92  # kubelet renews between 70% and 90% of the lifetime
_TO_RENEW = "renew"


@dataclass(frozen=True, slots=True)
class _JoinMethod:
    """One credential with which a node that has no working certificate can submit a CSR."""

    name: str
    token: str = field(default="", repr=False)
    key_pair: KeyPair | None = None
    expired: HeldCertificate | None = None


class NodeCertificate(CertificateManager):
    """Joins the cluster, renews the node's client certificate, and recovers it after it has expired."""

    def __init__(
        self, node: NodeCredential, settings: Settings, cloud: CloudClient, link: Link, published: PublishedSettings
    ) -> None:
        super().__init__("node", node.certificate_file, settings, cloud, link, published)
        self._node = node
        self.active = node.joins or node.borrows
        """Whether the hub manages this certificate. Otherwise whoever provides --kubeconfig renews it."""
        self._tokens = node.tokens()
        self._confirmation = KeyConfirmation(cloud, self.changed)
        extra = frozenset(settings.hub_cert_organizations) - {contract.NODES_GROUP}
        signer = contract.CLIENT_SIGNER if extra else contract.NODE_SIGNER
        self._wanted = contract.CertificateSpec(signer, settings.node_name, groups=extra | {contract.NODES_GROUP})

    @property
    def held(self) -> HeldCertificate | None:
        return self._node.held

    @property
    def problem(self) -> str:
        if self._cloud.joined:
            return super().problem or (self.reason if self._is_locked_out() else "")
        other = self._node.certificate_file.held
        cloned = f"; the certificate on its disk is that of node {other.node}" if other and not self._node.own else ""
        return f"this node has not joined: {self.reason or 'it is about to'}{cloned}"

    def status(self) -> dict[str, object]:
        source = "kubeconfig" if not self.active else "kubelet" if self._is_lent() and self._node.borrows else "hub"
        return super().status() | {"source": source} | (self._recovery() if self.active else {"renewAt": None})

    def _recovery(self) -> dict[str, object]:
        refused = self.held and self.held == self._confirmation.refused
        return {"canRecover": bool(self._node.recovery_token.content) and not refused}

    def take_token(self, token: str) -> str:
        """Takes a join token that was posted to the hub. Returns why it could not be saved to disk, or ""."""
        self._node.posted_token.keep(token.encode())
        self._tokens = self._node.tokens()
        self.changed.notify()
        return self._node.posted_token.problem

    async def follow_tokens(self) -> None:
        """Polls for new join tokens, and keeps the saved copy of the bootstrap file's route up to date."""
        while True:
            self._node.keep_route()
            await asyncio.sleep(1 if self._is_locked_out() else _RETRY_SECONDS)
            if (tokens := self._node.tokens()) != self._tokens:
                self._tokens = tokens
                self.changed.notify()

    async def follow_authority(self) -> None:
        """Watches `kube-root-ca.crt`, where the cluster publishes its next CA before it starts to use it."""
        await self._published.follow_config_map(
            contract.SETTINGS_NAMESPACE, contract.ROOT_CA, self._offered, lambda _: None
        )

    async def _offered(self, config_map: Object | None) -> None:
        offered = in_root_ca(config_map) if config_map else None
        # A load balancer may have a certificate from a CA that pods know nothing of.
        if (
            offered
            and offered.content != self._node.authority.content
            and await vouches_for_server(self._cloud, offered)
        ):
            self._trust(offered)

    async def provide_for_recovery(self) -> None:
        """Fetches the recovery token while the link is up, because the node will need it after a long outage."""
        missing = Backoff(0.5, _PROVISION_SECONDS)
        while True:
            await self.changed.until(lambda: self._link.healthy and self._published.settings)
            seen, pause = (self._published.settings, self.held), missing.delay()
            assert seen[0]
            try:
                if await self._fetch_recovery_token(seen[0].namespace, seen[0].recovery_window):
                    pause = _PROVISION_SECONDS
                    missing.reset()
            except PEER_ERRORS as error:
                log.debug("cannot read the recovery token", error=describe(error))
            await self.changed.until(lambda: (self._published.settings, self.held) != seen, pause)  # noqa: B023

    async def confirm_keys(self) -> None:
        def current() -> HeldCertificate | None:
            # Confirm only a certificate that will last: a hub that joins replaces a borrowed one at once, and a restart
            # loses one that could not be saved.
            lasts = self._node.borrows if self._is_lent() else not self._certificate_file.file.problem
            can_ask = self._published.settings and self._link.healthy and not self._is_locked_out()
            return self.held if lasts and can_ask else None

        await self._confirmation.run(current)

    async def _fetch_recovery_token(self, namespace: str, window: str) -> bool:
        """Fetches and saves the recovery token. Returns False if it should exist, but does not yet."""
        secret = await self._cloud.find(f"/api/v1/namespaces/{namespace}/secrets/{contract.RECOVERY_ACCOUNT}")
        token = base64.b64decode(((secret or {}).get("data") or {}).get("token", ""))
        usable = bool(re.fullmatch(rb"[!-~]+", token))
        if usable or window == "0":
            self._node.recovery_token.keep(token)
        return usable or window == "0"

    def _trust(self, authority: Pem) -> None:
        if authority.pins() != (self._cloud.authority.pins() if self._cloud.authority else None):
            log.info("trusting the cluster's CA", hashes=",".join(sorted(authority.pins())))
        self._node.retired.note_change(self._cloud.authority, authority)
        self._node.authority.keep(authority.content)
        self._node.keep_route()
        self._node.server.keep(self._node.given.server.encode() or self._node.server.content)
        self._cloud.reloader.reload()

    def _spec(self) -> contract.CertificateSpec:
        return self._wanted

    def _files(self) -> list[StateFile]:
        return self._node.files

    def _take_up(self) -> None:
        if self._node.joins and self._cloud.authority:
            self._trust(self._cloud.authority)
        self._cloud.reloader.reload()
        self._link.check()

    def _is_lent(self) -> bool:
        return self.held is not self._node.own

    def _is_locked_out(self) -> bool:
        cloud = self._cloud
        return self.active and (not cloud.joined or cloud.refused or (cloud.distrusts and self._node.joins))

    def _can_ask(self) -> bool:
        return self._is_locked_out() or self._link.healthy

    def _situation(self) -> Hashable:
        return (
            self._is_locked_out(),
            self._can_ask(),
            tuple(self._tokens),
            self._node.given,
            self._purpose(self._wanted),
        )

    def _due(self, held: HeldCertificate) -> float:
        return held.after(_KUBELETS_LAST_CHANCE) if self._node.borrows and self._is_lent() else super()._due(held)

    def _seconds_left(self) -> float:
        if self._is_locked_out():
            return 0
        if self._node.borrows and self._is_lent() and self._wanted.signer == contract.NODE_SIGNER:
            return min(self._due(self.held) - self._cloud.time, _RETRY_SECONDS) if self.held else _RETRY_SECONDS
        return super()._seconds_left()

    async def _renew(self) -> None:
        if not self._is_locked_out():
            return await super()._renew()
        if self._node.joins and (self._cloud.distrusts or not self._cloud.joined):
            await self._find_authority()
        # One 401 can come from an apiserver that is starting, and a new CA may accept the old certificate.
        if self._cloud.joined and await self._cloud.accepts_node():
            return None
        failures = []
        for way in self._ways():
            try:
                return await self._join(way)
            except TimeoutError:
                failures.append(f"{way.name}: {self.reason}")
            except (RefusedError, ApiError) as error:
                rejected = isinstance(error, ApiError) and error.code == 401
                failures.append(f"{way.name}: {'it is wrong or has expired' if rejected else describe(error)}")
        raise RefusedError("; ".join(failures) or "it needs a join token, in --join-token-file or by POST /v1/token")

    async def _find_authority(self) -> None:
        settings, found = self._settings, None
        # After a change of CA, the bootstrap file may still have the old one beside the new hash.
        with contextlib.suppress(ConfigError):
            found = self._node.given_authority()
        for known in (self._cloud.authority, found):
            if known and await vouches_for_server(self._cloud, known):
                return self._trust(known)
        changed = "the apiserver's certificate does not pass with this node's CA: " * bool(self._cloud.authority)
        given, retired = settings.discovery_token_ca_cert_hash, self._node.retired
        pins = retired.other_pins(given)
        if not (pins or (settings.discovery_token_unsafe_skip_ca_verification and not given)):
            needed = "give the new one by --discovery-token-ca-cert-hash or --bootstrap-file"
            raise RefusedError(f"{changed}{needed}{retired.advice}")
        try:
            return self._trust(await discover(self._cloud, pins, self._tokens))
        except RefusedError as error:
            raise RefusedError(f"{changed}{error}{retired.advice}") from None

    def _ways(self) -> Iterator[_JoinMethod]:
        node = self._node
        if node.given.key_pair and node.joins and not (self.held and self._is_lent()):
            yield _JoinMethod("the bootstrap file's certificate", key_pair=node.given.key_pair)
        if self.held and self.expired and node.recovery_token.content:
            yield _JoinMethod(
                "recovery by the expired certificate", node.recovery_token.content.decode(), expired=self.held
            )
        for token in self._tokens:
            yield _JoinMethod("the join token", token)

    async def _join(self, way: _JoinMethod) -> None:
        # A recovered certificate reuses the old key. Giving it a mismatched purpose has it renewed at once.
        purpose = _TO_RENEW if way.expired else self._purpose(self._wanted)
        async with (
            self._cloud.temporary_client(self._cloud.authority, way.key_pair, way.token) as client,
            asyncio.timeout(_APPROVAL_SECONDS),
        ):
            self._got(await self._requester.obtain(client, self._wanted, purpose, way.expired))
