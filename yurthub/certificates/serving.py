"""Obtains the serving certificate of the pods' port."""

from __future__ import annotations

from collections.abc import Hashable

from kubewire.pki.pem import hosts_of
from poolapi import contract
from poolapi.contract import CertificateSpec
from yurthub.certificates.manager import CertificateManager
from yurthub.config import Settings
from yurthub.credentials.files import CertificateFile, HeldCertificate
from yurthub.credentials.inherited import SERVING, inherited
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link
from yurthub.upstream.published import PublishedSettings


class ServingCertificate(CertificateManager):
    """Manages the certificate of the pods' port, which pods verify with the ca.crt that they mount."""

    _longest_pause = 6 * 3600.0  # a cluster with no manager may have an approver that denies them all

    def __init__(
        self, address: str, published: PublishedSettings, settings: Settings, cloud: CloudClient, link: Link
    ) -> None:
        super().__init__(
            "serving", CertificateFile(settings.root_dir / "pki" / "serving.pem"), settings, cloud, link, published
        )
        self._address = address
        self._inherited = inherited(settings, SERVING)

    @property
    def held(self) -> HeldCertificate | None:
        held = self._certificate_file.held or self._inherited
        return held if held and held.node == self._settings.node_name and self._address in hosts_of(held.leaf) else None

    def _spec(self) -> CertificateSpec | None:
        if self._published.service_names is None:
            return None
        hosts = self._published.service_names | {self._address}
        return CertificateSpec(contract.SERVING_SIGNER, self._settings.node_name, contract.SERVER_USAGES, hosts=hosts)

    def _situation(self) -> Hashable:
        """Includes the chart's settings, because new values may allow a CSR that was denied."""
        return super()._situation(), self._published.settings

    def _take_up(self) -> None:
        """Does nothing: `PodsPort` waits on `changed`, and loads the new certificate itself."""
