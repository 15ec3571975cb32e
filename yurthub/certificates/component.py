"""Combines the hub's certificates into one component."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from kubewire.runtime.clock import rfc3339
from kubewire.runtime.metrics import Metric, gauge
from yurthub.certificates.manager import CertificateManager
from yurthub.certificates.node import NodeCertificate
from yurthub.certificates.pool import CopiedPoolCertificate, IssuedPoolCertificate
from yurthub.certificates.serving import ServingCertificate
from yurthub.component import Component, Loops
from yurthub.config import Settings
from yurthub.credentials.node import NodeCredential
from yurthub.identity.component import NodeIdentity
from yurthub.pool.coordinators import Coordinators
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link
from yurthub.upstream.published import PublishedSettings


class Certificates(Component):
    """Runs the managers of the node, serving and pool certificates, and reports their state."""

    def __init__(
        self,
        node: NodeCredential,
        coordinators: Coordinators | None,
        settings: Settings,
        cloud: CloudClient,
        link: Link,
        published: PublishedSettings,
        identity: NodeIdentity,
    ) -> None:
        """Raises ConfigError."""
        self._cloud, self._joins = cloud, node.joins
        self.node = NodeCertificate(node, settings, cloud, link, published)
        address = settings.pods_address
        self.serving = ServingCertificate(address, published, settings, cloud, link) if address else None
        self._issued: list[CertificateManager] = [self.serving] if self.serving else []
        copied = []
        if coordinators and settings.coordinator_pki_dir:
            copied.append(CopiedPoolCertificate(coordinators, settings, cloud, has_run=node.has_run))
        elif coordinators:
            pool = IssuedPoolCertificate(coordinators, published, settings, cloud, link)
            identity.on_record.append((pool.take_record, pool.lacks_record))
            self._issued.append(pool)
        if self.node.active or self._issued:
            published.need()
        self._others: list[CertificateManager | CopiedPoolCertificate] = [*self._issued, *copied]

    def loops(self) -> Loops:
        """Starts only the loops that are needed, so that a hub with no certificate to obtain sends no requests."""
        node = self.node
        loops: Loops = {f"the upkeep of the {each.kind} certificate": each.run for each in self._others}
        if node.active:
            loops["the upkeep of the node certificate"] = node.run
            loops["the reading of join tokens"] = node.follow_tokens
            loops["the fetching of the recovery token"] = node.provide_for_recovery
            loops["the confirmation of the node's key"] = node.confirm_keys
        if self._joins:
            loops["the watch of the cluster's CA"] = node.follow_authority
        return loops

    def problems(self) -> Iterable[str]:
        return [self.node.problem, *(each.problem for each in self._others)]

    def metrics(self) -> Iterator[Metric]:
        name = "yurthub_certificate_expiry_timestamp_seconds"
        yield gauge(name, "When a certificate in use ends.", self.expiries().items(), "certificate")

    def status(self) -> dict[str, Any]:
        shown = [self.node] if self.node.held or self.node.active else []
        found: dict[str, Any] = {each.kind: each.status() for each in shown}
        found |= {each.kind: each.status() for each in self._others}
        if (authority := self._cloud.authority) and (end := self.expiries()["ca"]):
            state = "valid" if end > self._cloud.time else "expired"
            found["ca"] = {"state": state, "notAfter": rfc3339(end), "hashes": sorted(authority.pins())}
        return {"certificates": found}

    def expiries(self) -> dict[str, float]:
        held = {"node": self.node.held} | {each.kind: each.held for each in self._others}
        found = {kind: each.expires for kind, each in held.items() if each}
        if authority := self._cloud.authority:
            found["ca"] = max(each.not_valid_after_utc for each in authority.certificates()).timestamp()
        return found
