"""Records which node and cluster the cache belongs to.

The cache of another node or cluster would make kubelet start the wrong pods.
"""

from __future__ import annotations

import shutil
from collections.abc import Callable
from pathlib import Path

import msgspec

from kubewire.errors import MachineError, blaming
from kubewire.pki.pem import Pem
from kubewire.runtime.logs import log
from yurthub.component import Component, Loops
from yurthub.credentials.files import StateFile
from yurthub.diskcache import tables
from yurthub.upstream.client import CloudClient

SET_ASIDE = "set-aside"
EVENT_JOURNAL = "events.db"
_DATABASES = (tables.FILE, "access.db", EVENT_JOURNAL)


class _Record(msgspec.Struct):
    """The content of `origin.json`. It is a stored format."""

    node: str
    authorities: list[str]
    format: int = 1


class CacheOrigin:
    """Reads and writes `origin.json`, which names the cache's node and its cluster's CAs.

    The file lies beside the cache, which may be on another disk than the keys.
    """

    def __init__(self, cache: Path, root_dir: Path, node: str, host_name: str = "") -> None:
        """A cache that is recorded under `host_name` is this node's too: a hub with no certificate goes by that."""
        self._host_name = host_name
        self._cache, self._node, self._file = cache, node, StateFile(cache / "origin.json")
        self._pki = root_dir / "pki"
        self._record = self._file.decoded(_Record)

    @property
    def has_run(self) -> bool:
        return (self._cache / tables.FILE).exists()

    def differs(self, authority: Pem | None) -> str:
        """Returns why the cache is not this node's in this cluster, or "" if it is.

        A CA that was rotated, with the old and the new one both trusted for a while, counts as the same cluster.
        """
        record = self._record
        if record and record.node not in (self._node, self._host_name):
            return f"it is that of node {record.node}"
        if record and record.authorities and authority and authority.pins().isdisjoint(record.authorities):
            return "it is from a cluster with another CA"
        return ""

    def claim(self, authority: Pem | None) -> None:
        """Sets a foreign cache aside, and records this node and cluster as the origin.

        Call it before the cache is opened. Raises MachineError.
        """
        if why := self.differs(authority):
            aside = self._cache / SET_ASIDE
            with blaming(f"{self._cache}: {why}, and cannot be set aside", OSError, raises=MachineError):
                if files := [path for name in _DATABASES for path in self._cache.glob(f"{name}*")]:
                    shutil.rmtree(aside, ignore_errors=True)
                    aside.mkdir(mode=0o700)
                for path in files:
                    path.rename(aside / path.name)
                if self._record and self._record.node == self._node:
                    # Pods would not trust the old serving certificate, and the pool's files lead to the old pool.
                    (self._pki / "serving.pem").unlink(missing_ok=True)
                    shutil.rmtree(self._pki / "pool", ignore_errors=True)
            log.warning("the offline cache was set aside", why=why, folder=str(aside))
        self.record(authority)

    def record(self, authority: Pem | None) -> None:
        pins = sorted(authority.pins()) if authority else self._record.authorities if self._record else []
        self._record = _Record(self._node, pins)
        self._file.keep(msgspec.json.encode(self._record))


class OriginGuard(Component):
    """Sets aside another node's or cluster's cache at start-up, and reports a later change to an unrelated CA."""

    essential = True

    def __init__(self, origin: CacheOrigin, cloud: CloudClient, on_other_cluster: Callable[[], None]) -> None:
        self._origin, self._cloud, self._on_other_cluster = origin, cloud, on_other_cluster

    async def start(self) -> None:
        self._origin.claim(self._cloud.authority)

    def loops(self) -> Loops:
        return {"the check of the cluster's CA": self._follow_authority}

    async def _follow_authority(self) -> None:
        while True:
            seen = self._cloud.authority
            if self._origin.differs(seen):
                self._on_other_cluster()
            else:
                self._origin.record(seen)
            await self._cloud.changed.until(lambda: self._cloud.authority != seen)  # noqa: B023
