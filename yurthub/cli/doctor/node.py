"""Collects the facts that several checks need."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any

from kubewire.errors import ConfigError
from yurthub.cli import hub_status
from yurthub.cli.doctor.findings import CannotTell
from yurthub.cli.doctor.ways import Step, Way, walk
from yurthub.cli.install import environment, layout, units
from yurthub.cli.install.calls import Server
from yurthub.cli.install.kubelet import Kubelet
from yurthub.cli.node.cached import Cached, open_cached
from yurthub.cli.node.manifests import Manifest
from yurthub.cli.node.runtime import Runtime
from yurthub.config import Settings
from yurthub.credentials.node import NodeCredential


class Node:
    """The machine under examination. Each fact is looked up on first use, and then cached for the other checks."""

    def __init__(self, load_settings: Callable[[], Settings], runtime: Runtime) -> None:
        """`load_settings` raises ConfigError."""
        self.load_settings, self.runtime = load_settings, runtime

    @cached_property
    def settings(self) -> Settings:
        try:
            return self.load_settings()
        except ConfigError:
            raise CannotTell("the configuration is not usable") from None

    @contextlib.contextmanager
    def with_pods(self) -> Iterator[tuple[Cached, list[Manifest]]]:
        """Opens the cache, and yields it with the pods that should be running."""
        with contextlib.ExitStack() as stack:
            try:
                cached = stack.enter_context(open_cached(self.settings.disk_cache_path))
            except ConfigError:
                raise CannotTell("the cache cannot be read") from None
            if cached.pods is None:
                raise CannotTell("the node's pods are not known")
            yield cached, [each for _, each in sorted(cached.pods.items()) if not (each.is_over or each.only_pulls)]

    @cached_property
    def runtime_settings(self) -> dict[str, Any]:
        try:
            return self.runtime.settings()
        except ConfigError:
            return {}

    @cached_property
    def has_unit(self) -> bool:
        return units.exists(layout.SERVICE)

    @cached_property
    def environment(self) -> Mapping[str, str]:
        """The hub's environment variables, or those that `install` would give it. Raises ConfigError."""
        if self.has_unit:
            return environment.read(layout.ENVIRONMENT)
        return kubelet.environment if (kubelet := Kubelet.running()) else os.environ

    @cached_property
    def status(self) -> hub_status.Status:
        return hub_status.status(self.settings.bind_address, self.settings.serve_port)

    @cached_property
    def credential(self) -> NodeCredential:
        """Raises ConfigError."""
        return NodeCredential(self.settings, has_run=True)

    def load_servers(self) -> list[Server]:
        """Raises ConfigError."""
        found = self.credential.load()
        addresses = self.settings.server_addr or [found.server]
        return [Server.of(dataclasses.replace(found, server=each), self.environment) for each in addresses]

    @cached_property
    def ways(self) -> list[Way]:
        try:
            servers = self.load_servers()
        except ConfigError:
            raise CannotTell("the configuration is not usable") from None
        with ThreadPoolExecutor() as threads:
            return list(threads.map(walk, servers))

    def ways_that_reach(self, step: Step) -> list[Way]:
        if not (found := [way for way in self.ways if way.ends_at >= step]):
            raise CannotTell("the way to the cloud ends before this")
        return found

    @cached_property
    def clock_ahead(self) -> float | None:
        """How many seconds this machine's clock is ahead of the cloud's. None if that is not known."""
        try:
            return next((way.clock_ahead for way in self.ways if way.clock_ahead is not None), None)
        except CannotTell:
            return None

    @property
    def now(self) -> datetime:
        """The current time, by the cloud's clock if the cloud answers."""
        return datetime.now(UTC) - timedelta(seconds=self.clock_ahead or 0)
