"""Runs real etcd: one member for the cloud, or several with mutual TLS for a pool's coordinators."""

from __future__ import annotations

import asyncio
import shutil
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.x509.oid import ExtendedKeyUsageOID

from coordinator.server.store.etcd_gateway import EtcdSettings
from kubewire.pki.authority import Authority, host_name
from kubewire.pki.pem import PEM, KeyPair, Pem
from kubewire.pki.tls import client_context
from lab.processes import Daemon, Outcome, accepts_connections, as_flags, eventually, free_port, run
from lab.programs import program


class Etcd:
    """Starts, kills, saves and restores the members of one etcd cluster."""

    def __init__(self, folder: Path, members: int, tls: bool, binary: Path) -> None:
        self._folder, self._tls = folder, tls
        self._files = {name: folder / f"{name}.pem" for name in ("ca", "cert", "key")}
        self.ports = [free_port() for _ in range(members)]
        self.urls = [f"{'https' if tls else 'http'}://127.0.0.1:{port}" for port in self.ports]
        self._peers = [f"http://127.0.0.1:{free_port()}" for _ in range(members)]
        self._authority = authority = Authority.create("lab etcd")
        if tls:
            subject = x509.Name.from_rfc4514_string("CN=etcd")
            issued = authority.issue(subject, [host_name("127.0.0.1")], timedelta(days=7), serves=True)
            for path, content in zip(self._files.values(), (authority.pem, *issued), strict=True):
                path.write_bytes(content)
        self.members = [self._member(index, binary) for index in range(members)]

    def serve_with_server_auth_only(self) -> None:
        """Gives the members, from their next start, a certificate that is not valid for client authentication."""
        certificate = self._authority.certificate
        own = Pem.read(self._files["cert"]).certificates()[0]
        dates = (own.not_valid_before_utc, own.not_valid_after_utc)
        builder = x509.CertificateBuilder(certificate.subject, own.subject, own.public_key(), 1, *dates)
        builder = builder.add_extension(x509.SubjectAlternativeName([host_name("127.0.0.1")]), critical=False)
        builder = builder.add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._authority.key.public_key())
        signed = builder.add_extension(issuer, critical=False).sign(self._authority.key, hashes.SHA256())
        (path := self._folder / "server.pem").write_bytes(signed.public_bytes(PEM))
        for member in self.members:
            member.command += ["--cert-file", path]

    def _identity(self, index: int) -> dict[str, object]:
        return {
            "name": f"member-{index}",
            "data-dir": self._folder / f"member-{index}",
            "initial-advertise-peer-urls": self._peers[index],
            "initial-cluster": ",".join(f"member-{each}={peer}" for each, peer in enumerate(self._peers)),
        }

    def _member(self, index: int, binary: Path) -> Daemon:
        settings = self._identity(index) | {"listen-peer-urls": self._peers[index]}
        settings |= {"listen-client-urls": self.urls[index], "advertise-client-urls": self.urls[index]}
        if self._tls:
            settings |= dict(zip(("trusted-ca-file", "cert-file", "key-file"), self._files.values(), strict=True))
            settings |= {"client-cert-auth": "true"}
        log = self._folder / f"member-{index}.log"
        return Daemon(log, binary, *as_flags(settings), ready=lambda: accepts_connections(self.ports[index]))

    def coordinator_flags(self) -> list[str]:
        files = {f"etcd-{name}file": path for name, path in self._files.items()} if self._tls else {}
        return as_flags({"etcd-servers": ",".join(self.urls), **files})

    def settings(self) -> EtcdSettings:
        if not self._tls:
            return EtcdSettings(tuple(self.urls))
        authority, certificate, key = map(Pem.read, self._files.values())
        return EtcdSettings(tuple(self.urls), client_context(authority, KeyPair(certificate, key)))

    async def control(self, *arguments: object) -> Outcome:
        files = dict(zip(("cacert", "cert", "key"), self._files.values(), strict=True)) if self._tls else {}
        return await run(await program("etcdctl"), *as_flags({"endpoints": ",".join(self.urls), **files}), *arguments)

    async def start(self) -> None:
        await asyncio.gather(*(member.start() for member in self.members if not member.running))

        async def healthy() -> bool:
            return (await self.control("endpoint", "health")).code == 0

        await eventually(healthy, "etcd to have a quorum")

    async def kill(self) -> None:
        await asyncio.gather(*(member.kill() for member in self.members))

    async def snapshot(self) -> Path:
        """Saves a snapshot and returns its path. The cluster must have only one member."""
        (await self.control("snapshot", "save", self._folder / "snapshot.db")).checked()
        return self._folder / "snapshot.db"

    async def restore(self, snapshot: Path | None) -> None:
        """Restarts the members from a snapshot, or empty if there is none."""
        await self.kill()
        for index in range(len(self.members)):
            shutil.rmtree(self._folder / f"member-{index}")
            if snapshot:
                (await self.control("snapshot", "restore", snapshot, *as_flags(self._identity(index)))).checked()
        await self.start()


@asynccontextmanager
async def start_etcd(
    folder: Path, members: int = 1, *, tls: bool = False, binary: Path | None = None, flags: Sequence[str] = ()
) -> AsyncIterator[Etcd]:
    folder.mkdir(parents=True)
    etcd = Etcd(folder, members, tls, binary or await program("etcd"))
    for member in etcd.members:
        member.command += flags
    async with AsyncExitStack() as stack:
        stack.push_async_callback(etcd.kill)
        await etcd.start()
        yield etcd
