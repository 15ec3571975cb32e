"""Tells the manager which key the node holds, after which its earlier keys cannot recover a certificate.

The manager cannot go by what it has issued: a renewal that never reached the node would then lock the node out.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable

from kubewire.client.rest import RestClient
from kubewire.errors import PEER_ERRORS, describe
from kubewire.pki.pem import PEM, key_pem
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Backoff, Signal, first_of
from poolapi.contract import CSR_LABEL, CURRENT_CERTIFICATE, KEY_SIGNER, CertificateSpec
from yurthub.certificates.csr import RefusedError, SigningKey, request_name, signing_request, submit
from yurthub.credentials.files import HeldCertificate

_KIND = "key"
_LOOK_SECONDS = 30.0


class KeyConfirmation:
    """Confirms each certificate's key to the manager, by a CSR that is signed with that key.

    It does so once in each run of the hub, which also repairs a record that the cloud has lost.
    """

    def __init__(self, cloud: RestClient, changed: Signal) -> None:
        self._cloud, self._changed = cloud, changed
        self._confirmed: HeldCertificate | None = None
        self.refused: HeldCertificate | None = None
        """A certificate that the manager does not accept as the node's, and so would not recover."""

    async def run(self, current: Callable[[], HeldCertificate | None]) -> None:
        """Confirms, for ever, each certificate that `current` returns.

        `current` returns the certificate that a restart would find, or None while the manager cannot be asked.
        """
        failures, refusals = Backoff(0.5, 60), Backoff(5, 6 * 3600)
        while True:
            held, pause = current(), _LOOK_SECONDS

            def replaced() -> bool:
                return current() != held  # noqa: B023

            if held and held != self._confirmed:
                try:
                    await first_of(self._confirm(held), self._changed.until(replaced))
                    failures.reset()
                    refusals.reset()
                except (RefusedError, ValueError) as error:
                    if held != self.refused:
                        log.warning("the node's key is not confirmed for recovery", why=f"the request {error}")
                    self.refused, pause = held, refusals.delay()
                except PEER_ERRORS as error:
                    log.debug("cannot confirm the node's key", error=describe(error))
                    pause = (refusals if getattr(error, "code", 0) == 403 else failures).delay()
            await self._changed.until(replaced, pause)

    async def _confirm(self, held: HeldCertificate) -> None:
        key, shown = held.pair.key.private_key(), held.leaf.public_bytes(PEM)
        if not isinstance(key, SigningKey):
            raise RefusedError("needs an RSA or ECDSA key")
        # The CSR's name is derived from the private key, so that no other node can take the name first.
        name = request_name(_KIND, held.node, hashlib.sha256(key_pem(key) + shown).hexdigest()[:16])
        metadata = {"name": name, "labels": {CSR_LABEL: _KIND}, "annotations": {CURRENT_CERTIFICATE: shown.decode()}}
        await submit(
            self._cloud, metadata, signing_request(CertificateSpec(KEY_SIGNER, held.node), key), lambda _: None
        )
        self._confirmed, self.refused = held, None
