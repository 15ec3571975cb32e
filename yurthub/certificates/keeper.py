"""The hub's certificates together, as the daemon starts them and the management port shows them."""

from __future__ import annotations

from collections.abc import Coroutine, Iterator
from typing import Any

from kubewire.tasks import Signal
from yurthub.certificates.joining import Joining
from yurthub.certificates.node import NodeCredential
from yurthub.certificates.pool import CopiedPoolCertificate, IssuedPoolCertificate
from yurthub.certificates.renewal import Renewal
from yurthub.certificates.serving import ServingCertificate
from yurthub.certificates.slots import when
from yurthub.cloud import Cloud
from yurthub.config import Settings
from yurthub.coordinators import Coordinators
from yurthub.link import Link
from yurthub.pods_port import PodsPort
from yurthub.published import Published


class Certificates:
    def __init__(
        self,
        node: NodeCredential,
        coordinators: Coordinators | None,
        settings: Settings,
        cloud: Cloud,
        link: Link,
        changed: Signal,
    ) -> None:
        """Raises ConfigError."""
        self._cloud, self._joins = cloud, node.joins
        self.published = Published(cloud, link, changed)
        self.node = Joining(node, settings, cloud, link, changed)
        address = settings.pods_address
        serving = ServingCertificate(address, self.published, settings, cloud, link, changed) if address else None
        self.pods_port = PodsPort(settings, serving, cloud, changed)
        self._issued: list[Renewal] = [serving] if serving else []
        self._pool: IssuedPoolCertificate | None = None
        copied = []
        if coordinators and settings.coordinator_pki_dir:
            copied.append(CopiedPoolCertificate(coordinators, settings, cloud, has_run=node.has_run))
        elif coordinators:
            self._pool = IssuedPoolCertificate(coordinators, self.published, settings, cloud, link, changed)
            self._issued.append(self._pool)
        self._others: list[Renewal | CopiedPoolCertificate] = [*self._issued, *copied]

    def work(self) -> Iterator[Coroutine[Any, Any, None]]:
        """A hub that needs nothing from the cluster asks it nothing."""
        if self.node.active:
            yield from (self.node.run(), self.node.follow_tokens(), self.node.provide_for_recovery(self.published))
            yield self.node.confirm_keys(self.published)
        if self._joins:
            yield self.node.follow_authority(self.published)
        if self.node.active or self._issued:
            yield self.published.follow()
        if self._pool:
            yield self._pool.follow_record()
        if self.pods_port.port:
            yield self.pods_port.run()
        yield from (each.run() for each in self._others)

    def problems(self) -> Iterator[str]:
        return filter(None, [self.node.problem, *(each.problem for each in self._others)])

    def status(self) -> dict[str, Any]:
        shown = [self.node] if self.node.held or self.node.active else []
        found: dict[str, Any] = {each.kind: each.status() for each in shown}
        found |= {each.kind: each.status() for each in self._others}
        if (authority := self._cloud.authority) and (end := self.expiries()["ca"]):
            state = "valid" if end > self._cloud.time else "expired"
            found["ca"] = {"state": state, "notAfter": when(end), "hashes": sorted(authority.pins())}
        return found

    def expiries(self) -> dict[str, float]:
        held = {"node": self.node.held} | {each.kind: each.held for each in self._others}
        found = {kind: each.expires for kind, each in held.items() if each}
        if authority := self._cloud.authority:
            found["ca"] = max(each.not_valid_after_utc for each in authority.certificates()).timestamp()
        return found
