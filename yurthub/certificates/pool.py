"""Provides the node's pool certificate and its coordinators' addresses: from the manager, or from files and flags."""

from __future__ import annotations

import contextlib

import msgspec

from kubewire.client.rest import Object
from kubewire.errors import ConfigError, WireError
from kubewire.pki.pem import Pem
from kubewire.pki.reloading import Reloader
from kubewire.runtime import flags
from kubewire.runtime.clock import rfc3339
from poolapi import contract
from poolapi.contract import CertificateSpec
from poolapi.identity import NODE, PoolCredential, PoolIdentity
from yurthub.certificates.manager import CertificateManager
from yurthub.config import Settings
from yurthub.credentials.files import CertificateFile, HeldCertificate, StateFile
from yurthub.pool.coordinators import Coordinators
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link
from yurthub.upstream.published import PublishedSettings

_LOOK_SECONDS = 5.0
_MOST_SERVERS = 16


class _Remembered(msgspec.Struct, frozen=True):
    """The coordinators' last known addresses, as saved in `coordinators.json`."""

    pool: str
    servers: tuple[str, ...]
    format: int = 1


def _identity(settings: Settings) -> PoolIdentity:
    assert settings.nodepool_name
    return PoolIdentity(settings.nodepool_name, NODE, settings.node_name)


class IssuedPoolCertificate(CertificateManager):
    """Gets the pool certificate from the manager, and the pool's CA and coordinators from the pool's ConfigMap.

    Its folder is laid out so that `pool-coordinator status --pki-dir` and kubectl can use it.
    """

    def __init__(
        self,
        coordinators: Coordinators,
        published: PublishedSettings,
        settings: Settings,
        cloud: CloudClient,
        link: Link,
    ) -> None:
        self._folder = folder = settings.root_dir / "pki" / "pool"
        super().__init__("pool", CertificateFile(folder / "current.pem"), settings, cloud, link, published)
        self._coordinators, self._identity = coordinators, _identity(settings)
        self._ca, self._record = StateFile(folder / "ca.crt", 0o644), StateFile(folder / "coordinators.json", 0o644)
        self._credential: PoolCredential | None = None
        self._trusted: Pem | None = None
        self._listed = False
        """Whether the manager is known to have this pool."""
        self._unlisted = "the cloud has not answered yet"
        self._take_up()

    @property
    def held(self) -> HeldCertificate | None:
        return self._certificate_file.held if self._credential else None

    async def take_record(self, record: Object | None) -> None:
        """Takes the CA and the coordinators from the pool's ConfigMap.

        If that is deleted, the last values stay: a coordinator that still runs is still of use.
        """
        self._listed, pool = record is not None, self._identity.pool
        if record is None:
            return self.lacks_record(
                f"the manager knows no pool {pool}: no Node has the label {contract.POOL_LABEL}={pool}"
            )
        data = record.get("data") or {}
        try:
            authority = Pem.of("", Pem("ca.crt", data.get("ca.crt", "").encode()).certificates())
            servers = flags.several(flags.https_url)(data.get("servers", ""))[:_MOST_SERVERS]
        except (ConfigError, ValueError) as error:
            raise WireError(f"the manager's record of pool {pool}: {error}") from None
        self._ca.keep(authority.content)
        self._record.keep(msgspec.json.encode(_Remembered(pool, servers)))
        return self._take_up()

    def lacks_record(self, why: str) -> None:
        self._unlisted = why
        self._offer()

    def _spec(self) -> CertificateSpec | None:
        return (
            CertificateSpec(contract.POOL_SIGNER, self._identity.node, member=self._identity) if self._listed else None
        )

    def _authority(self) -> Pem | None:
        return self._trusted

    def _files(self) -> list[StateFile]:
        return [self._certificate_file.file, self._ca, self._record]

    def _report(self, reason: str) -> None:
        super()._report(reason)
        self._offer()

    def _take_up(self) -> None:
        self._credential = self._trusted = None
        with contextlib.suppress(ConfigError):
            self._trusted = self._ca.pem if self._ca.pem.certificates() else None
            if held := self._certificate_file.held:
                self._credential = PoolCredential.of(self._ca.pem, held.pair, self._identity, may_have_expired=True)
        for name in ("tls.crt", "tls.key") if self._credential else ():
            with contextlib.suppress(OSError):
                (self._folder / name).symlink_to(self._certificate_file.file.path.name)
        self._offer()

    def _offer(self) -> None:
        servers = self._settings.coordinator_server_addr or self._remembered()
        if not self._listed and not (servers and self._credential):
            lacking = self._unlisted
        elif not self._credential:
            lacking = f"this node has no pool certificate yet: {self.reason or 'it is about to ask'}"
        else:
            lacking = "its pod has not started on any node"
        self._coordinators.offer(servers, self._credential, lacking)

    def _remembered(self) -> tuple[str, ...]:
        try:
            record = msgspec.json.decode(self._record.content, type=_Remembered)
            return tuple(map(flags.https_url, record.servers)) if record.pool == self._identity.pool else ()
        except (msgspec.DecodeError, ValueError):
            return ()


class CopiedPoolCertificate:
    """Loads a pool certificate from `pool-coordinator certs init`, and reloads it when the operator renews it."""

    kind = "pool"

    def __init__(self, coordinators: Coordinators, settings: Settings, cloud: CloudClient, *, has_run: bool) -> None:
        """Raises ConfigError."""
        assert settings.coordinator_pki_dir
        self._coordinators, self._servers, self._cloud = coordinators, settings.coordinator_server_addr, cloud
        self._use(PoolCredential.load(settings.coordinator_pki_dir, _identity(settings), may_have_expired=has_run))
        self._files = Reloader("pool certificate", self._credential, lambda: self._credential.reloaded(), self._use)

    @property
    def problem(self) -> str:
        expired = self.held.expires <= self._cloud.time
        return f"the pool certificate expired at {rfc3339(self.held.expires)}" if expired else ""

    def status(self) -> dict[str, object]:
        state = "expired" if self.problem else "valid"
        return {"state": state, "notAfter": rfc3339(self.held.expires), "renewAt": None, "reason": self._files.problem}

    async def run(self) -> None:
        await self._files.run(_LOOK_SECONDS)

    def _use(self, credential: PoolCredential) -> None:
        self._credential, self.held = credential, HeldCertificate.of(credential.key_pair)
        self._coordinators.offer(self._servers, credential)
