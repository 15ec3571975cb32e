"""Every write to the store: the lease, members' reports, and the leader's fenced writes."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator
from itertools import islice
from typing import NamedTuple

import msgspec

from coordinator.server import layout
from coordinator.server import store as kv
from coordinator.server.replica import Replica
from kubewire import limits
from kubewire.codec.objects import parse_object
from kubewire.errors import bad_request, conflict, too_large
from poolapi.protocol import (
    BATCH_EVENTS,
    SNAPSHOT,
    Fence,
    Leader,
    LeaseRequest,
    MemberReport,
    ResourceHead,
    WriteHeader,
    copy_name,
    decode_record,
)

_RETIRED_PER_WRITE = 38  # each takes up to two operations
_TRANSACTION_BYTES = 512 * limits.KIB
_CHECK_SECONDS = 5.0
_VISIBLE_SECONDS = 2.0
_DEMAND_SECONDS = 3600.0  # as long as a watch lasts by default
_LAPSED_REPORTS = 1000


class _Stored(NamedTuple):
    report: MemberReport
    lease: int


class FencedWriter:
    """Makes the pool's changes to the store, and checks in each of the leader's transactions that it still leads.

    Its methods raise ApiError: 409 for a writer that is no longer the leader, or whose write would leave a gap.
    """

    def __init__(self, store: kv.Store, replica: Replica) -> None:
        self._store, self._replica = store, replica
        self._reports: dict[str, _Stored] = {}

    async def acquire(self, node: str, campaign: LeaseRequest) -> Fence:
        if held := await self._store.get(layout.LEADER):
            raise conflict(f"{msgspec.json.decode(held.value, type=Leader).node} holds the lease")
        store_id = self._replica.store_id
        lease = await self._store.grant(campaign.seconds)
        claim = kv.Put(layout.LEADER, msgspec.json.encode(Leader(node, lease)), lease)
        if not await self._commit(
            [kv.HasValue(layout.STORE_ID, store_id.encode()), kv.HasRevision(layout.LEADER, 0)], [claim]
        ):
            await self._store.revoke(lease)
            raise conflict("another hub took the lease first")
        return Fence(store_id, lease)

    async def renew(self, node: str, fence: Fence) -> None:
        if not (await self._commit(_fenced(node, fence), []) and await self._store.keep_alive(fence.lease)):
            raise conflict("the lease has ended")

    async def release(self, node: str, fence: Fence) -> None:
        if await self._commit(_fenced(node, fence), [kv.Delete(layout.LEADER)]):
            await self._store.revoke(fence.lease)

    async def name_lifeline(self, node: str, fence: Fence) -> bytes:
        """Records that the leader has a new lifeline, and returns its name."""
        name = secrets.token_hex(8).encode()
        if not await self._commit(_fenced(node, fence), [kv.Put(layout.LIFELINE, name, fence.lease)]):
            raise conflict("the lease has ended")
        return name

    async def depose(self, node: str, fence: Fence, lifeline: bytes) -> bool:
        """Ends the term, unless it is over or has a later lifeline. Returns whether it did.

        The node stays a member while it may be restarting, but nobody is to wait for it to lead.
        """
        held = await self._store.get(layout.MEMBERS + node)
        is_latest = [*_fenced(node, fence), kv.HasValue(layout.LIFELINE, lifeline)]
        if not await self._commit(is_latest, [kv.Delete(layout.LEADER)]):
            return False
        if held:
            report = msgspec.structs.replace(msgspec.json.decode(held.value, type=MemberReport), candidate=False)
            change = kv.Put(held.key, msgspec.json.encode(report), held.lease)
            await self._commit([kv.HasRevision(held.key, held.revision)], [change])
        await self._store.revoke(fence.lease)
        return True

    async def report(self, node: str, report: MemberReport) -> None:
        """Stores a member's report, under a lease that ends when the member falls silent.

        An unchanged report only renews the lease, without queueing for the store. Otherwise a busy coordinator's
        members would expire, and then all have to write.
        """
        members, last = self._replica.members, self._reports.get(node)
        if last and members.get(node) == report == last.report and await self._store.keep_alive(last.lease):
            return
        self._reports.pop(node, None)
        lease = await self._keep(layout.MEMBERS + node, msgspec.json.encode(report), report.seconds)
        if len(self._reports) > 2 * len(members) + _LAPSED_REPORTS:
            self._reports = {name: each for name, each in self._reports.items() if name in members}
        self._reports[node] = _Stored(report, lease)

    async def repeat_report(self, node: str) -> bool:
        """As `report`, with the one that the member last sent to this coordinator. Returns False if there is none."""
        if last := self._reports.get(node):
            await self.report(node, last.report)
        return last is not None

    async def leave(self, node: str) -> None:
        self._reports.pop(node, None)
        if held := await self._store.get(layout.MEMBERS + node):
            # A report that came through another coordinator since the read is of the member's next run.
            await self._commit([kv.HasRevision(held.key, held.revision)], [kv.Delete(held.key)])
            # Revoke the lease, or another coordinator would go on renewing it in place of the member's next one.
            await self._store.revoke(held.lease)

    async def demand(self, resource: str) -> None:
        """Records that a direct client, such as kubectl, reads this resource, so that the leader will publish it."""
        await self._keep(layout.DEMAND + resource, b"", _DEMAND_SECONDS)

    async def _keep(self, key: str, value: bytes, seconds: float) -> int:
        """Stores a value under a lease, and returns the lease.

        An unchanged value only renews it, with no disk write.
        """
        held = await self._store.get(key)
        if held and held.value == value and await self._store.keep_alive(held.lease):
            return held.lease
        lease = await self._store.grant(seconds)
        await self._commit([], [kv.Put(key, value, lease)])
        if held:
            await self._store.revoke(held.lease)
        return lease

    async def append(self, node: str, resource: str, write: WriteHeader, records: AsyncIterator[bytes]) -> ResourceHead:
        head, unchanged = await self._head(resource, write)
        follows = (write.after, write.epoch, write.shape.encoding)
        if not head or (head.version, head.epoch, head.shape.encoding) != follows:
            raise conflict("the write does not follow what the coordinator holds")
        operations: list[kv.Operation] = []
        async for put in _checked(resource, head, write, records, snapshot=False):
            operations.append(put)
            if len(operations) > BATCH_EVENTS:
                raise bad_request(f"an append holds at most {BATCH_EVENTS} events")

        # Records that the history no longer needs go in the transaction that moves the floor past them.
        floor, copy = head.floor, self._replica.copies.get(resource)
        if copy and copy.head.generation == head.generation:
            for version, keys in islice((each for each in copy.garbage if each[0] > head.floor), _RETIRED_PER_WRITE):
                floor = version
                operations += map(kv.Delete, keys)
        # A bookmark comes each minute for ever. After a crash, the leader writes the last one again.
        is_bookmark = not operations and head.writer == write.fence.lease
        head = msgspec.structs.replace(head, floor=floor, version=write.through, writer=write.fence.lease)
        operations.append(kv.Put(layout.head_key(resource), msgspec.json.encode(head), can_wait=is_bookmark))
        await self._commit_fenced(node, write, [unchanged], operations)
        return head

    async def replace(
        self, node: str, resource: str, write: WriteHeader, records: AsyncIterator[bytes]
    ) -> ResourceHead:
        """Replaces a resource's copy. It fills a new generation in several transactions; the last makes it current."""
        earlier, unchanged = await self._head(resource, write)
        if earlier and earlier.epoch == write.epoch and write.through < earlier.version:
            raise conflict("the write is older than what the coordinator holds")
        head = ResourceHead(
            secrets.token_hex(8), write.shape, write.epoch, write.after, write.through, write.fence.lease
        )
        # First delete what a failed upload left behind. With the upload key changed, that upload can never finish.
        upload = kv.HasValue(layout.upload_key(resource), head.generation.encode())
        await self._commit_fenced(
            node, write, [unchanged], [kv.Put(upload.key, upload.value), *_all_but(resource, write.generation)]
        )
        operations: list[kv.Operation] = []
        pending = total = 0
        async for put in _checked(resource, head, write, records, snapshot=True):
            if operations and (pending + len(put.value) > _TRANSACTION_BYTES or len(operations) >= 2 * BATCH_EVENTS):
                await self._commit_fenced(node, write, [unchanged, upload], operations)
                operations, pending = [], 0
            operations.append(put)
            pending, total = pending + len(put.value), total + len(put.value)
            if total > limits.LIST_BODY:
                raise too_large(limits.LIST_BODY)
        operations += (
            *_all_but(resource, head.generation),
            *_earlier_narrowings(resource),
            kv.Put(layout.head_key(resource), msgspec.json.encode(head)),
        )
        await self._commit_fenced(node, write, [unchanged, upload], operations)
        return head

    async def check_store(self) -> None:
        """Keeps trying a small write while the store has failed. Hubs make none then that would show its recovery."""
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            if self._store.failure:
                with contextlib.suppress(kv.StoreError):
                    await self._store.transact([], [kv.Put(layout.PROBE, b"", await self._store.grant(1))])

    async def _head(self, resource: str, write: WriteHeader) -> tuple[ResourceHead | None, kv.Condition]:
        """Returns the head that the write names, and a condition that holds while that head is unchanged."""
        written = write.shape.type
        if copy_name(written.resource, written.narrowing) != resource or write.through < write.after:
            raise bad_request("the write names another resource, or ends before it begins")
        record = await self._store.get(layout.head_key(resource))
        head = msgspec.json.decode(record.value, type=ResourceHead) if record else None
        if (head.generation if head else "") != write.generation:
            raise conflict("the coordinator holds another generation")
        return head, kv.HasRevision(layout.head_key(resource), record.revision if record else 0)

    async def _commit_fenced(
        self, node: str, write: WriteHeader, conditions: list[kv.Condition], operations: list[kv.Operation]
    ) -> None:
        if not await self._commit([*_fenced(node, write.fence), *conditions], operations):
            raise conflict("the writer is not the leader, or another write came first")

    async def _commit(self, conditions: list[kv.Condition], operations: list[kv.Operation]) -> bool:
        """Runs a transaction, and returns whether its conditions held.

        It returns only once readers can see the write, unless the replica has fallen behind.
        """
        revision = await self._store.transact(conditions, operations)
        if revision:
            await self._replica.advanced.until(lambda: self._replica.revision >= revision, _VISIBLE_SECONDS)
        return revision is not None


def _all_but(resource: str, generation: str) -> list[kv.Operation]:
    every, kept = layout.log_prefix(resource), layout.log_prefix(resource, generation or "none")
    return [kv.Delete(every, kept), kv.Delete(kv.prefix_end(kept), kv.prefix_end(every))]


def _earlier_narrowings(resource: str) -> list[kv.Operation]:
    """A narrowed copy takes the place of the resource's other narrowed copies."""
    every, kept = layout.narrowed_prefix(resource), layout.resource_prefix(resource)
    if not kept.startswith(every):
        return []
    return [kv.Delete(every, kept), kv.Delete(kv.prefix_end(kept), kv.prefix_end(every))]


def _fenced(node: str, fence: Fence) -> list[kv.Condition]:
    leader = msgspec.json.encode(Leader(node, fence.lease))
    return [kv.HasValue(layout.STORE_ID, fence.store.encode()), kv.HasValue(layout.LEADER, leader)]


async def _checked(
    resource: str, head: ResourceHead, write: WriteHeader, records: AsyncIterator[bytes], *, snapshot: bool
) -> AsyncIterator[kv.Put]:
    """Validates each record and yields its Put, so that nothing is stored that the replica could not load again."""
    latest = write.after
    async for record in records:
        record_type, raw = decode_record(record)
        entry = parse_object(head.shape, raw)
        if record_type == SNAPSHOT:
            in_order = snapshot and entry.version <= write.after
        else:
            in_order, latest = latest < entry.version <= write.through, entry.version
        if not in_order:
            raise bad_request(
                f"version {entry.version} is out of order in a write from {write.after} to {write.through}"
            )
        yield kv.Put(layout.record_key(resource, head.generation, entry), record)
