"""The store in etcd, so that several coordinators can serve one pool together."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import math
import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import groupby
from typing import Any

from coordinator.server import store as kv
from coordinator.server.store import etcd_gateway
from kubewire.errors import suppress_codes
from kubewire.runtime.tasks import TaskOwner

_PAGE = 500
_COMPACT_SECONDS = 120.0


def _encoded(value: bytes) -> str:
    return base64.b64encode(value).decode()


def _revision(reply: dict[str, Any]) -> int:
    return int(reply["header"]["revision"])


class EtcdStore:
    """A `Store` in etcd. Its keys lie under `/yurthub/POOL`, so pools can share an etcd."""

    def __init__(self, settings: etcd_gateway.EtcdSettings, pool: str) -> None:
        self._gateway = etcd_gateway.EtcdGateway(settings)
        self._root = f"/yurthub/{pool}"
        self._tasks = TaskOwner()
        self._tasks.spawn(self._gateway.monitor())
        self._tasks.spawn(self._keep_compacting())

    @property
    def failure(self) -> str:
        return self._gateway.failure

    async def close(self) -> None:
        await self._tasks.close()
        await self._gateway.close()

    def _key(self, key: str) -> str:
        return _encoded((self._root + key).encode())

    def _record(self, found: dict[str, str]) -> kv.Record:
        key = base64.b64decode(found["key"]).decode().removeprefix(self._root)
        return kv.Record(
            key, base64.b64decode(found.get("value", "")), int(found["mod_revision"]), int(found.get("lease", 0))
        )

    async def get(self, key: str) -> kv.Record | None:
        reply = await self._gateway.call("kv/range", {"key": self._key(key)})
        return next(map(self._record, reply.get("kvs", ())), None)

    async def range(self, prefix: str) -> kv.Range:
        records: list[kv.Record] = []
        query = {"key": self._key(prefix), "range_end": self._key(kv.prefix_end(prefix))}
        revision, limit = 0, _PAGE
        while True:
            try:
                reply = await self._gateway.call("kv/range", query | {"revision": revision, "limit": limit})
            except etcd_gateway.EtcdError as error:
                if error.code != etcd_gateway.RESOURCE_EXHAUSTED or limit == 1:
                    raise
                limit = max(1, limit // 4)  # the gateway of etcd 3.4 passes on at most 4 MiB
                continue
            records += map(self._record, reply.get("kvs", ()))
            revision, limit = revision or _revision(reply), min(_PAGE, limit + 1 + limit // 4)
            if not reply.get("more"):
                return kv.Range(revision, records)
            query["key"] = self._key(records[-1].key + "\0")

    async def transact(self, conditions: Sequence[kv.Condition], operations: Sequence[kv.Operation]) -> int | None:
        request = {"compare": list(map(self._compare, conditions)), "success": list(map(self._operation, operations))}
        try:
            reply = await self._gateway.call("kv/txn", request, repeatable=not operations)
        except etcd_gateway.EtcdError as error:
            if error.code != etcd_gateway.NOT_FOUND:  # NOT_FOUND means that a Put's lease has ended
                raise
            return None
        if not reply.get("succeeded"):
            return None
        results = reply.get("responses", ())
        changed = any("response_put" in each or each["response_delete_range"].get("deleted") for each in results)
        return _revision(reply) if changed else 0

    def _compare(self, condition: kv.Condition) -> dict[str, Any]:
        if isinstance(condition, kv.HasValue):
            return {"key": self._key(condition.key), "target": "VALUE", "value": _encoded(condition.value)}
        return {"key": self._key(condition.key), "target": "MOD", "mod_revision": condition.revision}

    def _operation(self, operation: kv.Operation) -> dict[str, Any]:
        if isinstance(operation, kv.Put):
            put = {"key": self._key(operation.key), "value": _encoded(operation.value), "lease": str(operation.lease)}
            return {"request_put": put}
        end = {} if operation.end is None else {"range_end": self._key(operation.end)}
        return {"request_delete_range": {"key": self._key(operation.start), **end}}

    async def watch(self, after: int) -> AsyncIterator[kv.Commit]:
        """Yields commits as `Store.watch` does. If an etcd member fails, the watch resumes at another."""
        everything = {"key": self._key("/"), "range_end": self._key(kv.prefix_end("/"))}
        rewinds = self._gateway.rewinds
        while True:
            if self._gateway.rewinds != rewinds:
                raise kv.CompactedError("etcd was restored or emptied")
            # From the last revision seen, not the next: etcd before 3.5.16 silently leaves out the
            # deletions of the very revision that it was compacted at.
            request = {"create_request": everything | {"start_revision": max(after, 1), "fragment": True}}
            events = []
            async with contextlib.aclosing(self._gateway.stream("watch", request)) as results:
                async for result in results:
                    if result.get("compact_revision"):
                        raise kv.CompactedError(f"revision {after} is older than {result['compact_revision']}")
                    if result.get("canceled") or self._gateway.rewinds != rewinds:
                        break
                    events += result.get("events", ())
                    if result.get("fragment"):
                        continue  # a revision may go on in the next
                    for commit in self._commits(events):
                        if commit.revision > after:
                            yield commit
                            after = commit.revision
                    events = []
            await self._gateway.recovered()

    def _commits(self, events: list[dict[str, Any]]) -> Iterator[kv.Commit]:
        for revision, own in groupby(events, lambda event: int(event["kv"]["mod_revision"])):
            changes = [(self._record(event["kv"]), event.get("type") == "DELETE") for event in own]
            yield kv.Commit(revision, [(record.key, None if gone else record.value) for record, gone in changes])

    async def compact(self, revision: int) -> None:
        # OUT_OF_RANGE means that another coordinator was first, or that nothing has happened since.
        with suppress_codes(etcd_gateway.EtcdError, etcd_gateway.OUT_OF_RANGE):
            await self._gateway.call("kv/compaction", {"revision": revision})

    async def _keep_compacting(self) -> None:
        """Compacts etcd periodically. Otherwise it keeps every version of every key, and stops at its quota."""
        while True:
            revision = self._gateway.revision
            await asyncio.sleep(_COMPACT_SECONDS)
            with contextlib.suppress(kv.StoreError):
                await self.compact(revision)

    async def grant(self, seconds: float) -> int:
        lease = secrets.randbits(53) + 1
        await self._gateway.call("lease/grant", {"TTL": math.ceil(seconds), "ID": str(lease)}, repeatable=False)
        return lease

    async def keep_alive(self, lease: int) -> bool:
        reply = await self._gateway.call("lease/keepalive", {"ID": str(lease)})
        return int(reply["result"].get("TTL", 0)) > 0

    async def revoke(self, lease: int) -> None:
        with suppress_codes(etcd_gateway.EtcdError, etcd_gateway.NOT_FOUND):
            await self._gateway.call("lease/revoke", {"ID": str(lease)})
