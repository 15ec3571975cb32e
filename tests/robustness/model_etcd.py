"""etcd as its documents describe it: one log for each cluster, which only a majority of its voters can read or extend.

tests/cluster/test_site_etcd.py shows the same steps on the real program.
"""

import asyncio
import itertools

from coordinator.server import store as kv
from coordinator.server.leases.membership import Member
from kubewire.runtime.tasks import Signal, now

_ids = itertools.count(1)


class Log:
    """The keys of one cluster."""

    def __init__(self):
        self.records, self.commits = {}, []

    @property
    def revision(self):
        return len(self.commits) + 1

    def holds(self, condition):
        found = self.records.get(condition.key)
        if isinstance(condition, kv.HasValue):
            return bool(found) and found.value == condition.value
        return (found.revision if found else 0) == condition.revision

    def transact(self, conditions, operations):
        if not all(map(self.holds, conditions)):
            return None
        changes = []
        for each in operations:
            if isinstance(each, kv.Put):
                self.records[each.key] = kv.Record(each.key, each.value, self.revision + 1)
                changes.append((each.key, each.value))
                continue
            for key in [key for key in self.records if each.start <= key < (each.end or each.start + "\0")]:
                del self.records[key]
                changes.append((key, None))
        self.commits.append(kv.Commit(self.revision + 1, changes))
        return self.revision


class ModelStore:
    """A `Store` on a log. `reach` is awaited before and after each operation, and raises StoreError if it fails."""

    def __init__(self, log, changed, reach, in_contact=lambda: True):
        self.log, self._changed, self._reach, self._in_contact = log, changed, reach, in_contact

    async def _do(self, work):
        await self._reach()
        result = work()
        await self._reach()
        return result

    async def get(self, key):
        return await self._do(lambda: self.log.records.get(key))

    async def range(self, _):
        return await self._do(lambda: kv.Range(self.log.revision, list(self.log.records.values())))

    async def transact(self, conditions, operations):
        def commit():
            self._changed.notify()
            return self.log.transact(conditions, operations)

        return await self._do(commit)

    async def watch(self, after):
        log = self.log
        while True:
            await self._changed.until(lambda: self.log is not log or (log.revision > after and self._in_contact()))  # noqa: B023
            if self.log is not log:
                raise kv.CompactedError("restored")
            after += 1
            yield log.commits[after - 2]

    async def close(self):
        pass


class Cluster:
    def __init__(self):
        self.log, self.members, self.disks = Log(), {}, {}


class ModelEtcd:
    """Stands in for `LocalEtcd`. The object is the member's disk, and outlasts its processes."""

    def __init__(self, world, host):
        self._world, self.host, self.peer_url = world, host, f"https://{host}:10276"
        self.admission, self.sealed, self.roster = None, False, None
        self._cluster, self._id, self._known = None, 0, ()
        self.runs_from = float("inf")

    @property
    def _runs(self):
        return self.admission is not None and now() >= self.runs_from

    def _in_contact(self):
        cluster = self._cluster
        if not (self._runs and self._id in cluster.members):
            return False
        voters = [cluster.disks.get(each.id) for each in cluster.members.values() if not each.learner]
        there = [each for each in voters if each and each._runs and self._world.connected(self.host, each.host)]
        if 2 * len(there) <= len(voters):
            return False
        self._known = tuple(cluster.members.values())
        return True

    async def _reach(self):
        await asyncio.sleep(self._world.latency())
        if not self._in_contact() or self._cluster.members[self._id].learner:
            raise kv.StoreError("no leader")

    async def create(self, admission):
        await asyncio.sleep(self._world.latency())
        cluster = self._cluster = self._world.clusters.setdefault(admission.cluster, Cluster())
        (self._id,) = [each.id for each in admission.members if each.host == self.host]
        if len(admission.members) == 1:
            cluster.members[self._id] = admission.members[0]
        cluster.disks[self._id] = self
        self.admission, self._known = admission, ()
        self.runs_from = now() + self._world.rng.uniform(0.5, 12)

    async def check_files(self):
        self.sealed = self.sealed or self._in_contact()
        return ""

    async def keep_roster(self, roster):
        self.roster = max(self.roster or roster, roster, key=lambda each: each.serial)

    async def make_room(self):
        pass

    async def discard(self):
        self._drop_member()

    def wipe(self):
        self.roster = None
        self._drop_member()

    def _drop_member(self):
        if self.admission:
            del self._cluster.disks[self._id]
        self.admission, self.sealed = None, False

    def open_store(self):
        return ModelStore(self._cluster.log, self._world.changed, self._reach, self._in_contact)

    async def members(self):
        self._in_contact()
        return self._known if self._runs else ()

    async def has_quorum(self):
        try:
            await self._reach()
        except kv.StoreError:
            return False
        return True

    async def add_learner(self, peer_url):
        await self._reach()
        members = self._cluster.members
        if any(each.learner or each.peer_url == peer_url for each in members.values()):
            raise kv.StoreError("too many learners, or the URL is a member's")
        members[number] = Member(number := next(_ids), peer_url, learner=True)

    async def promote(self, member):
        await self._reach()
        disk = self._cluster.disks.get(member.id)
        if not (disk and disk._in_contact()):
            raise kv.StoreError("the learner is not in sync")
        self._cluster.members[member.id] = Member(member.id, member.peer_url)

    async def remove(self, member):
        await self._reach()
        members = self._cluster.members
        if not any(not each.learner for each in members.values() if each.id != member.id):
            raise kv.StoreError("it is the last voter")
        members.pop(member.id, None)


def store_in_memory():
    async def at_once():
        await asyncio.sleep(0.001)

    return ModelStore(Log(), Signal(), at_once)
