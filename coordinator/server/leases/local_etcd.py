"""The etcd in this coordinator's pod: its files, its process and its API of members.

kubelet runs it, as `etcd --config-file DATA/etcd/config.json`. It can start only while that file is there.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
from cryptography import x509

from coordinator.server.leases.membership import Member
from coordinator.server.store import Store, StoreError
from coordinator.server.store.etcd import EtcdStore
from coordinator.server.store.etcd_gateway import OUT_OF_RANGE, EtcdError, EtcdGateway, EtcdSettings
from kubewire import limits
from kubewire.errors import ConfigError, suppress_codes
from kubewire.pki.authority import Authority, host_name
from kubewire.pki.pem import KeyPair, Pem, key_pem
from kubewire.pki.tls import client_context
from kubewire.runtime import flags
from kubewire.runtime.files import replace_file, stamp, sync_folder
from poolapi.etcd_roster import Roster

_ANSWER_SECONDS = 1.5
_QUOTA = 256 * limits.MIB
_NO_NEW_START = "only-with-its-data=https://invalid:1"
"""As `initial-cluster`, which etcd reads only when it has no data. It then fails, since it is not named there."""
_TUNING = {
    "enable-grpc-gateway": True,
    "pre-vote": True,
    "snapshot-count": 1000,  # etcd keeps this many entries in memory, and 100,000 by default
    "max-snapshots": 2,
    "max-wals": 2,
    "quota-backend-bytes": _QUOTA,
    "logger": "zap",
    "log-level": "error",  # it warns ten times a second of a member that is off
}


class Admission(msgspec.Struct, frozen=True):
    """What a pod needs to become a member: the cluster's own CA, and the members with the new one. It is stored."""

    cluster: str
    certificate: str
    key: str
    members: tuple[Member, ...]

    @classmethod
    def to_a_new_cluster(cls, peer_url: str) -> Admission:
        """etcd judges dates by the machine's clock, so the CA and its certificates are valid at any time."""
        authority, first = Authority.create("yurthub site etcd", None), (Member(0, peer_url),)
        return cls(os.urandom(16).hex(), authority.pem.decode(), key_pem(authority.key).decode(), first)


class _Record(msgspec.Struct, frozen=True):
    """The stored `member.json`. It is written first and removed last."""

    admission: Admission
    peer_url: str
    sealed: bool = False
    """Whether etcd has made its data, and the configuration no longer lets it start without."""
    format: int = 1


class _Listed(msgspec.Struct):
    id: int
    peer_urls: list[str] = msgspec.field(name="peerURLs")
    learner: bool = msgspec.field(default=False, name="isLearner")


@dataclass(slots=True)
class _Clients:
    settings: EtcdSettings
    gateway: EtcdGateway
    http: aiohttp.ClientSession


class LocalEtcd:
    """Sets the member up, watches over its data, and discards it. Methods raise OSError or StoreError."""

    def __init__(self, folder: Path, host: str, port: int) -> None:
        """etcd serves clients on `port`, and its peers on the next."""
        self._folder, self._host = folder, host
        self._client_url, self.peer_url = (f"https://{flags.authority(host, port + each)}" for each in (0, 1))
        self._config, self._file, self._data = folder / "config.json", folder / "member.json", folder / "data"
        self._record: _Record | None = None
        self.roster: Roster | None = None
        """The roster by which this pod last admitted another. kubelet may bring an older one after an offline boot."""
        self._clients: _Clients | None = None
        self._is_learner = False

    @property
    def admission(self) -> Admission | None:
        """None only if there is no member, and no etcd is running."""
        return self._record.admission if self._record else None

    @property
    def sealed(self) -> bool:
        return bool(self._record and self._record.sealed)

    @property
    def _size(self) -> int:
        return (stamp(self._data / "member" / "snap" / "db") or (0, 0, 0))[2]

    async def open(self) -> None:
        """Takes up the member that is on disk. What cannot be read is discarded."""
        with contextlib.suppress(FileNotFoundError):
            self.roster = Roster.parse((self._folder / "roster.json").read_bytes())
        try:
            self._use(msgspec.json.decode(self._file.read_bytes(), type=_Record))
        except (FileNotFoundError, msgspec.DecodeError, ConfigError):
            await self.discard()

    async def close(self) -> None:
        clients, self._clients = self._clients, None
        if clients:
            await clients.gateway.close()
            await clients.http.close()

    async def create(self, admission: Admission) -> None:
        """Writes a new member's files, which lets etcd start."""
        pair = KeyPair(Pem("etcd's CA", admission.certificate.encode()), Pem("its key", admission.key.encode()))
        # etcd checks a peer's certificate against the address that it connects from.
        names = [host_name(each) for each in dict.fromkeys([self._host, "127.0.0.1"])]
        own = Authority.load(pair).issue(x509.Name.from_rfc4514_string("O=etcd"), names, None, serves=True)
        for name, content in zip(("ca.crt", "tls.crt", "tls.key"), (pair.certificate.content, *own), strict=True):
            await asyncio.to_thread(replace_file, self._folder / name, content)
        await self._save(_Record(admission, self.peer_url))

    async def keep_roster(self, roster: Roster) -> None:
        if not self.roster or roster.serial > self.roster.serial:
            await asyncio.to_thread(replace_file, self._folder / "roster.json", msgspec.json.encode(roster))
            self.roster = roster

    async def check_files(self) -> str:
        """Seals a member that has made its data. Returns why the member must be discarded, or "" if it need not."""
        if not (record := self._record):
            return ""
        has_data = any(self._data.glob("member/wal/*.wal"))
        if record.peer_url != self.peer_url:
            return "this node's address has changed"
        if not (self._config.exists() and self._file.exists()) or (record.sealed and not has_data):
            return "its etcd's files are gone"
        if self._size > 0.75 * _QUOTA and self._is_learner:
            return "its etcd is full, and one with no vote cannot be made smaller"
        if has_data and not record.sealed:
            await self._save(msgspec.structs.replace(record, sealed=True))
        return ""

    async def discard(self) -> None:
        """Ends etcd, and removes the member for good."""
        self._config.unlink(missing_ok=True)
        while running := self._processes():
            for pid in running:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            await asyncio.sleep(0.05)
        await asyncio.to_thread(self._remove_files)
        await self.close()
        self._record = None

    def open_store(self) -> Store:
        assert self._clients
        return EtcdStore(self._clients.settings, "leases")

    async def members(self) -> tuple[Member, ...]:
        """Returns the members as this etcd knows them, which needs no quorum. There are none if it is not running."""
        with contextlib.suppress(aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
            if self._clients:
                async with self._clients.http.get(f"{self.peer_url}/members") as reply:
                    listed = msgspec.json.decode(await reply.read(), type=list[_Listed])
                self._is_learner = any(each.learner and self.peer_url in each.peer_urls for each in listed)
                return tuple(Member(each.id, each.peer_urls[0], each.learner) for each in listed)
        return ()

    async def has_quorum(self) -> bool:
        with contextlib.suppress(StoreError, TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                await self._call("kv/range", {"key": "AA=="})
            return True
        return False

    async def make_room(self) -> None:
        """Drops the history once the file is half full. A full etcd refuses all writes until its alarm is cleared."""
        if self._size > _QUOTA / 2:
            revision = (await self._call("kv/range", {"key": "AA=="}))["header"]["revision"]
            with suppress_codes(EtcdError, OUT_OF_RANGE):  # another coordinator was first
                await self._call("kv/compaction", {"revision": revision, "physical": True})
            await self._call("maintenance/defragment", {})
        # To list the alarms is a write to every member's disk, so the status is asked first.
        if "NOSPACE" in str((await self._call("maintenance/status", {})).get("errors")):
            for alarm in (await self._call("maintenance/alarm", {"action": "GET"})).get("alarms", ()):
                if alarm.get("alarm") == "NOSPACE":
                    await self._call("maintenance/alarm", alarm | {"action": "DEACTIVATE"})

    async def add_learner(self, peer_url: str) -> None:
        await self._call("cluster/member/add", {"peerURLs": [peer_url], "isLearner": True})

    async def promote(self, member: Member) -> None:
        await self._call("cluster/member/promote", {"ID": str(member.id)})

    async def remove(self, member: Member) -> None:
        await self._call("cluster/member/remove", {"ID": str(member.id)})

    async def _call(self, method: str, request: dict[str, object]) -> dict[str, Any]:
        if not self._clients:
            raise StoreError("this pod has no etcd")
        return await self._clients.gateway.call(method, request)

    async def _save(self, record: _Record) -> None:
        steps = [(self._file, record), (self._config, self._configuration(record))]
        # A record may be sealed only after the configuration is, and may be missing only while that is.
        for path, content in reversed(steps) if record.sealed else steps:
            await asyncio.to_thread(replace_file, path, msgspec.json.encode(content))
            if path is self._file:
                self._use(record)

    def _use(self, record: _Record) -> None:
        if not self._clients:
            authority, *own = (Pem.read(self._folder / name) for name in ("ca.crt", "tls.crt", "tls.key"))
            tls = client_context(authority, KeyPair(*own))
            settings, patience = EtcdSettings((self._client_url,), tls), aiohttp.ClientTimeout(_ANSWER_SECONDS)
            http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=tls), timeout=patience)
            self._clients = _Clients(settings, EtcdGateway(settings), http)
        self._record = record

    def _configuration(self, record: _Record) -> dict[str, object]:
        members = record.admission.members
        files = {"trusted-ca-file": "ca.crt", "cert-file": "tls.crt", "key-file": "tls.key"}
        tls = {"client-cert-auth": True} | {key: str(self._folder / name) for key, name in files.items()}
        named = ",".join(f"{each.host}={each.peer_url}" for each in members)
        return _TUNING | {
            "name": self._host,
            "data-dir": str(self._data),
            "listen-client-urls": self._client_url,
            "advertise-client-urls": self._client_url,
            "listen-peer-urls": self.peer_url,
            "initial-advertise-peer-urls": self.peer_url,
            "initial-cluster": _NO_NEW_START if record.sealed else named,
            "initial-cluster-state": "new" if len(members) == 1 else "existing",
            "initial-cluster-token": record.admission.cluster,
            "client-transport-security": tls,
            "peer-transport-security": tls,
        }

    def _processes(self) -> list[int]:
        """Finds etcd by its command line. The pod's containers share their processes."""
        found, own = [], [b"--config-file", os.fsencode(self._config), b""]
        for each in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                found += [int(each.name)] * ((each / "cmdline").read_bytes().split(b"\0")[1:] == own)
        return found

    def _remove_files(self) -> None:
        if self._folder.exists():
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(self._data)
            sync_folder(self._folder)
            self._file.unlink(missing_ok=True)
            sync_folder(self._folder)
