"""Keeps the verdict of `yurthub doctor --offline-ready` current.

The checks run in a process of their own. They need the container runtime's socket and other processes' files, which
the hub's unit denies it, and more memory than a hub should keep. On an installed node systemd starts that process for
each connection to DOCTOR_SOCKET. Any other hub starts it as its child, with its own flags.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kubewire.errors import describe
from kubewire.runtime.logs import FailureLog
from kubewire.runtime.tasks import Backoff, now
from poolapi.fleet import FailedCheck
from yurthub.component import Component, Loops
from yurthub.config import Settings
from yurthub.config.settings import ROOT_DIR
from yurthub.diskcache.cache import DiskCache
from yurthub.diskcache.keys import NODE, Kind
from yurthub.fleet.pace import TokenBucket

DOCTOR_SOCKET = Path("/run/yurthub-doctor.sock")
"""As in systemd/yurthub-doctor.socket."""
_LOOK_SECONDS = 4.0
_GATHER_SECONDS = 16.0
"""The longest that a check waits for pods to stop changing, and for the cache to reach the disk."""
_FIRST_PODS_SECONDS = 30.0
_UPDATE_SECONDS = 120.0
"""For a change to a pod that was there already. Most are of its status, and a crash loop makes them without end."""
_PERIOD_SECONDS = 900.0
"""For the changes that the hub cannot see, such as a disabled unit or a removed image."""
_DOCTOR_SECONDS = 120.0
_USED_BY_PODS = ("/v1/configmaps", "/v1/secrets", "/v1/persistentvolumeclaims", "/v1/persistentvolumes")


@dataclass
class Verdict:
    """The outcome of the last check."""

    ready: bool | None = None
    failed: tuple[FailedCheck, ...] = ()
    why_unknown: str = "the checks have not run yet"


class _Finding(msgspec.Struct):
    """One of the findings that `yurthub doctor -o json` prints."""

    check: str
    verdict: str
    message: str


class _Output(msgspec.Struct):
    """All that it prints."""

    findings: list[_Finding]


async def _from_systemd() -> bytes:
    reader, writer = await asyncio.open_unix_connection(DOCTOR_SOCKET)
    with contextlib.closing(writer):
        if not (output := await reader.read()):
            raise ValueError("it printed nothing; see `journalctl -t yurthub-doctor`")
        return output


async def _from_child(arguments: Sequence[str]) -> bytes:
    command = (sys.executable, "-P", "-m", "yurthub", "doctor", *arguments, "--offline-ready", "--output=json")
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(*command, stdin=asyncio.subprocess.DEVNULL, stdout=pipe, stderr=pipe)
    try:
        output, errors = await child.communicate()
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
    if not output:
        raise ValueError(errors.decode(errors="replace").strip().rpartition("\n")[2] or "it printed nothing")
    return output


class Readiness(Component):
    """Runs the checks when the node's pods, what they mount or the hub's problems have changed, and now and then."""

    def __init__(
        self, verdict: Verdict, settings: Settings, cache: DiskCache, problems: Callable[[], list[str]]
    ) -> None:
        self._verdict, self._settings, self._cache, self._problems = verdict, settings, cache, problems
        self.is_wanted: Callable[[], bool] = lambda: False
        """Whether the verdict would be reported. No check runs otherwise."""
        self._failures = FailureLog("the checks of offline readiness cannot be run")

    def loops(self) -> Loops:
        # A node beside its apiserver keeps no cache, and has no outage to be ready for.
        if self._settings.working_mode == "cloud":
            self._verdict.why_unknown = "the hub runs with --working-mode cloud"
            return {}
        return {"the checks of offline readiness": self._run}

    def _situation(self) -> object:
        """What the verdict depends on, as far as the hub can see it."""
        store, pods = self._cache.store, self._cache.object_store.pod_list()
        used = {
            (each.key, len(each.held))
            for resource in _USED_BY_PODS
            for kind in (Kind.LIST, Kind.OBJECT)
            for each in store.group(kind, NODE, resource)
        }
        return pods and {each.uid for each in pods.held.values()}, used, len(self._problems())

    def _newest_pod(self) -> int:
        pods = self._cache.object_store.pod_list()
        return max((each.version for each in pods.held.values()), default=0) if pods else 0

    async def _run(self) -> None:
        began, runs, pauses = now(), TokenBucket(10, 40), Backoff(30, _PERIOD_SECONDS)
        checked = seen = None
        due_at, changed_at, newest_pod = -math.inf, math.inf, 0
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            has_pods = self._cache.object_store.pod_list() or now() - began > _FIRST_PODS_SECONDS
            if not (self.is_wanted() and has_pods):
                continue
            if self._newest_pod() != newest_pod:
                due_at = min(due_at, now() + _UPDATE_SECONDS)
            is_quiet = seen == (seen := self._situation()) and not self._cache.store.due
            changed_at = min(changed_at, now()) if seen != checked or now() >= due_at else math.inf
            if changed_at <= now() - (0 if is_quiet else _GATHER_SECONDS) and runs.allows(now()):
                runs.take(now())
                before, checked, changed_at, newest_pod = self._verdict.failed, seen, math.inf, self._newest_pod()
                await self._check()
                if self._verdict.failed != before:
                    pauses.reset()
                # Many faults pass with no sign to the hub, as when an image has been pulled.
                due_at = now() + (_PERIOD_SECONDS if self._verdict.ready else pauses.delay())

    async def _check(self) -> None:
        verdict, is_installed = self._verdict, self._settings.root_dir == ROOT_DIR and DOCTOR_SOCKET.is_socket()
        try:
            async with asyncio.timeout(_DOCTOR_SECONDS):
                output = await (_from_systemd() if is_installed else _from_child(self._settings.arguments))
            findings = msgspec.json.decode(output, type=_Output).findings
        except (OSError, ValueError, msgspec.DecodeError) as error:
            self._failures.note(describe(error), goes_on=verdict.ready is None)
            verdict.ready, verdict.failed, verdict.why_unknown = None, (), f"doctor failed: {describe(error)}"
        else:
            verdict.failed = tuple(FailedCheck(it.check, it.message) for it in findings if it.verdict == "fault")
            verdict.ready = not verdict.failed
