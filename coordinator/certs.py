"""`pool-coordinator certs init`: issues a pool's certificates without a cluster."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509

from kubewire.errors import ConfigError, describe
from kubewire.pki.authority import Authority, host_name
from kubewire.pki.pem import KeyPair, Pem, alternative_names, issued_by, key_pem
from kubewire.runtime.files import replace_file
from poolapi.identity import COORDINATOR, NODE, PoolCredential, PoolIdentity, pool_subject

_OWN_MACHINE = ("localhost", "127.0.0.1", "::1")


def init_pool(out: Path, pool: str, hosts: Sequence[str], nodes: Sequence[str], life: timedelta) -> Iterator[str]:
    """Issues the certificates that are missing or near expiry, and keeps the rest. Yields a line for each folder."""
    try:
        authority = _authority(out, pool)
        names = [host_name(host) for host in (*hosts, *_OWN_MACHINE)]
        yield _ensure(out / "coordinator", authority, PoolIdentity(pool, COORDINATOR), names, life)
        for node in nodes:
            yield _ensure(out / "nodes" / node, authority, PoolIdentity(pool, NODE, node), [], life)
    except OSError as error:
        raise ConfigError(f"{error.filename or out}: {describe(error)}") from None


def _authority(out: Path, pool: str) -> Authority:
    certificate, key = out / "ca" / "ca.crt", out / "ca" / "ca.key"
    issued = out / "coordinator" / "tls.crt"
    if issued.exists():
        owner = PoolIdentity.of(Pem.read(issued).certificates()[0])
        if owner and owner.pool != pool:
            raise ConfigError(f"{out}: holds the certificates of pool {owner.pool}; give each pool its own folder")
    elif not certificate.exists():
        authority = Authority.create(f"yurthub pool {pool}")
        _write(key, key_pem(authority.key))
        _write(certificate, authority.pem)
    # With certificates already issued, a missing CA is an error: a new one would split the pool.
    return Authority.load(KeyPair(Pem.read(certificate), Pem.read(key)))


def _ensure(
    folder: Path, authority: Authority, identity: PoolIdentity, hosts: list[x509.GeneralName], life: timedelta
) -> str:
    names = [identity.name, *hosts]
    try:
        held = PoolCredential.load(folder, identity).key_pair.check()
    except ConfigError:
        pass
    else:
        earlier = list(alternative_names(held))
        lasts = held.not_valid_after_utc - datetime.now(UTC) > life / 3
        if lasts and set(names) <= set(earlier) and issued_by(held, authority.certificate):
            return f"kept   {folder}"
        names += earlier  # hubs may still use a host that was given before
    certificate, key = authority.issue(pool_subject(identity), list(dict.fromkeys(names)), life, serves=bool(hosts))
    for name, content in (("ca.crt", authority.pem), ("tls.key", key), ("tls.crt", certificate)):
        _write(folder / name, content)
    return f"issued {folder}"


def _write(path: Path, content: bytes) -> None:
    replace_file(path, content, 0o600 if path.suffix == ".key" else 0o644)
