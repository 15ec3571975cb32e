"""The pool CA, in a Secret that outlives the chart."""

from __future__ import annotations

from datetime import UTC, datetime
from functools import lru_cache

from cryptography import x509

from coordinator.manager.controller import Controller
from coordinator.manager.manifests import decoded, encoded, own_metadata
from coordinator.manager.state import ClusterState
from kubewire.errors import ConfigError
from kubewire.pki.authority import Authority
from kubewire.pki.pem import KeyPair, Pem, key_pem
from kubewire.runtime.logs import log
from poolapi.identity import MANAGED_CA

SECRET = "yurthub-pool-ca"


def pool_authority(state: ClusterState) -> Authority | None:
    """Returns the pool CA, or None if it has not been made yet or is damaged."""
    try:
        return _held(state)
    except ConfigError:
        return None


def _held(state: ClusterState) -> Authority | None:
    secret = state.secrets.get(SECRET)
    files = decoded(secret)
    return _load(files.get("tls.crt", b""), files.get("tls.key", b"")) if secret else None


@lru_cache(maxsize=1)
def _load(certificate: bytes, key: bytes) -> Authority:
    return Authority.load(KeyPair(Pem("tls.crt", certificate), Pem("tls.key", key)), may_have_expired=True)


def is_half_spent(certificate: x509.Certificate, issued: datetime) -> bool:
    return datetime.now(UTC) > issued + (certificate.not_valid_after_utc - issued) / 2


class AuthorityKeeper(Controller):
    """Creates the pool CA, and renews it with the same key when half of its life has passed.

    A damaged CA is reported and not replaced: a new one would split each pool until all of its nodes had reached the
    cloud.
    """

    name = "authority"

    async def reconcile(self) -> None:
        with self._working_on(f"Secret {SECRET}"):
            held = _held(self._state)
            if held and not is_half_spent(held.certificate, held.certificate.not_valid_before_utc):
                return
            made = Authority.create(MANAGED_CA, key=held.key if held else None)
            data = encoded({"tls.crt": made.pem, "tls.key": key_pem(made.key)})
            await self._state.secrets.put({"metadata": own_metadata(SECRET), "type": "kubernetes.io/tls", "data": data})
            log.info("renewed the pool CA, with the same key" if held else "made the pool CA")
