"""Assembles the image mirror, and keeps its ports in step with the list of registries and with the pool."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import ipaddress
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.serialization import Encoding

from kubewire.client.dial import Traffic, fingerprint
from kubewire.errors import ConfigError, describe
from kubewire.pki.authority import Authority
from kubewire.pki.pem import KeyPair, Pem, key_pem
from kubewire.pki.tls import ReloadableContext, disable_date_check
from kubewire.runtime.metrics import Metric, counter, gauge
from kubewire.runtime.tasks import Signal, now
from kubewire.server.listener import listen
from poolapi.protocol import ImagePort
from yurthub.component import Component, Loops
from yurthub.config import Settings
from yurthub.diskcache.cache import DiskCache
from yurthub.identity.component import NodeIdentity
from yurthub.images import access
from yurthub.images.catalog import Catalog
from yurthub.images.choice import Stage
from yurthub.images.connections import Connections
from yurthub.images.downloads import Downloads
from yurthub.images.hosts import LOOPBACK
from yurthub.images.in_use import PodImages
from yurthub.images.mirror_api import MirrorApi
from yurthub.images.names import by_name, parse_image
from yurthub.images.neighbours import Neighbours
from yurthub.images.peer_api import PeerApi
from yurthub.images.registry import Registries
from yurthub.images.setup import ContainerdSetup
from yurthub.images.store import BlobStore
from yurthub.pool.facts import Contact
from yurthub.pool.membership import Membership
from yurthub.upstream.link import Link
from yurthub.upstream.published import PublishedSettings

_LOOK_SECONDS = 2.0
_JOIN_SECONDS = 8.0
_LEARN_AGAIN_SECONDS = 3600.0


class ImageMirror(Component):
    """The mirror of the listed registries. None of its failures stops the hub: containerd then pulls for itself."""

    def __init__(
        self,
        settings: Settings,
        link: Link,
        published: PublishedSettings,
        identity: NodeIdentity,
        membership: Membership | None,
        cache: DiskCache,
    ) -> None:
        self._settings, self._published, self._identity, self._membership = settings, published, identity, membership
        setup, folder, pool = (
            ContainerdSetup.read(settings.root_dir),
            settings.root_dir / "images",
            settings.nodepool_name,
        )

        is_cut_off = functools.partial(access.is_cut_off, link)
        self.traffic = Traffic()
        """The connections to registries."""
        self._connections = Connections(setup.environment if setup else os.environ, self.traffic, is_cut_off)
        config_path, content = (setup.config_path, setup.content) if setup else ((), "")
        own_ports = settings.image_mirror_port, settings.image_mirror_secure_port
        self._registries = Registries(self._connections, config_path, own_ports, is_cut_off)
        neighbours = self._neighbours = Neighbours(settings.node_name)
        self._link, self._setup = link, setup
        pods = self._pods = PodImages(cache, neighbours, setup.sandbox_image if setup else "")
        self._catalog = pods.catalog = Catalog(folder, pods.of_site)
        self._store = BlobStore(folder, settings, Path(content) if content else None, pods.of_site)
        self._access = access.Access(pool or "", self._registries, self._catalog, self._store, neighbours, link)
        self._downloads = Downloads(self._store, self._registries, neighbours)
        self._api = MirrorApi(self._registries, self._access, self._downloads, neighbours, link, self._joined)
        self._peer_api = PeerApi(pool or "", neighbours, self._downloads, self._store, self._catalog, pods)

        own = Authority.create("yurthub images", life=None)  # a node's pool certificate is valid only for a client
        self._own = KeyPair(Pem("the image port's certificate", own.pem), Pem("the image port's key", key_pem(own.key)))
        self._fingerprint = fingerprint(own.certificate.public_bytes(Encoding.DER))
        self._tls = ReloadableContext()
        disable_date_check(self._tls.front)
        self._mirror_port, self._peer_port = contextlib.AsyncExitStack(), contextlib.AsyncExitStack()
        self._is_serving, self._opened_at, self._has_joined = False, now(), False
        self._announced: ImagePort | None = None
        self._problems = {"store": "", "mirror": "", "peers": ""}
        self._changed = Signal()
        """Notified after each review of the ports and the neighbours."""
        self._news = Signal(published.changed, *([membership.coordinators.changed] if membership else []))
        if membership:
            membership.image_port = lambda: self._announced
            membership.report_changed.follow(self._changed)
        if "image_registries" in settings.defaulted:
            published.need()

    async def start(self) -> None:
        await self._review()

    def loops(self) -> Loops:
        found: Loops = {"the image mirror's ports": self._follow, "the image store's bounds": self._keep_house}
        return found | ({"the record of earlier images": self._learn_earlier_images} if self._setup else {})

    async def close(self) -> None:
        await self._shut()
        await self._access.close()
        await self._neighbours.close()
        self._connections.close_idle(0)

    def bytes_saved(self) -> int:
        return self._api.bytes_saved

    def problems(self) -> Iterable[str]:
        return *self._problems.values(), self._catalog.problem, self._store.problem

    def status(self) -> dict[str, Any]:
        running = self._downloads.running.values()
        found = {
            "registries": sorted(self._registries.listed),
            "serving": self._is_serving,
            "neighbours": sorted(self._neighbours.members),
            "layers": self._store.blobs,
            "bytes": self._store.size,
            "capacity": self._store.capacity,
            "downloads": [
                {"digest": each.digest, "bytes": each.held, "size": each.size, "fetching": each.stage is Stage.FETCHING}
                for each in running
            ],
            "fetchedBytes": self._downloads.received["registry"],
            "savedBytes": self._api.bytes_saved,
        }
        return {"images": found}

    def metrics(self) -> Iterator[Metric]:
        downloads = self._downloads
        yield counter("yurthub_image_received_bytes", "Layers' bytes.", list(downloads.received.items()), "source")
        yield counter("yurthub_image_saved_bytes", "Layers' bytes served from the site.", self._api.bytes_saved)
        yield counter("yurthub_image_mismatches", "Copies that did not match their digest.", downloads.mismatches)
        yield counter("yurthub_image_offline_answers", "Answers given for a registry.", self._access.answered_offline)
        yield gauge("yurthub_image_store_bytes", "What the store holds or has reserved.", self._store.size)
        yield gauge("yurthub_image_store_capacity_bytes", "What the store may hold now.", self._store.capacity)

    def _listed(self) -> tuple[str, ...]:
        if "image_registries" not in self._settings.defaulted:
            return self._settings.image_registries
        chart = self._published.settings
        return chart.image_registries if chart else self._identity.learnt.image_registries

    async def _follow(self) -> None:
        def situation() -> object:
            view = self._membership and self._membership.view
            return self._listed(), view and view.tag

        while True:
            before = situation()
            await self._review()
            await self._news.until(lambda: situation() != before, _LOOK_SECONDS)  # noqa: B023

    async def _review(self) -> None:
        self._registries.listed = by_name(self._listed())
        if not self._registries.listed:
            await self._shut()
            self._problems = dict.fromkeys(self._problems, "")
        elif not self._is_serving:
            await self._open()
        if self._is_serving and self._membership:
            await self._follow_pool(self._membership)
        self._changed.notify()

    async def _open(self) -> None:
        settings, serve = self._settings, functools.partial(listen, self._api.handle, on_stop=self._api.end_all)
        try:
            (self._settings.root_dir / "images").mkdir(mode=0o700, exist_ok=True)
            await self._store.open()
            await self._catalog.open()
            ports = [serve(LOOPBACK, settings.image_mirror_port, flag="--image-mirror-port")]
            if self._setup:
                flag, tls = "--image-mirror-secure-port", self._setup.tls.server_context()
                ports.append(serve(LOOPBACK, settings.image_mirror_secure_port, flag=flag, tls=tls))
            for port in ports:
                await self._mirror_port.enter_async_context(port)
        except (ConfigError, OSError) as error:
            await self._mirror_port.aclose()
            where = f"{error.filename}: " if isinstance(error, OSError) else ""
            self._problems["mirror"] = f"images are not shared: {where}{describe(error)}"
        else:
            self._is_serving, self._opened_at, self._problems["mirror"] = True, now(), ""

    async def _shut(self) -> None:
        self._is_serving, self._announced = False, None
        await self._mirror_port.aclose()
        await self._downloads.close()
        await self._peer_port.aclose()

    async def _follow_pool(self, membership: Membership) -> None:
        coordinators = membership.coordinators
        if not (credential := coordinators.credential):
            return
        if self._tls.use(self._own, [credential.authority]):
            self._announced = None  # connections under the withdrawn CA end with the port
        if not (view := coordinators.view):
            return
        session = coordinators.client.session
        self._neighbours.take(view.image_ports or {}, session.endpoint.host, credential)
        self._has_joined = (
            bool(self._announced) and (view.image_ports or {}).get(self._settings.node_name) == self._announced
        )
        host, port = self._settings.relay_address, self._settings.image_peer_port
        if host is None and session.local_host:
            # With the coordinator on this machine, only the others know which of its addresses they reach.
            host = "" if ipaddress.ip_address(session.local_host).is_loopback else session.local_host
        if port and host is not None and not (self._announced and self._announced.host == host):
            self._announced = None
            await self._peer_port.aclose()
            try:
                await self._peer_port.enter_async_context(
                    listen(self._peer_api.handle, host, port, flag="--image-peer-port", tls=self._tls.front)
                )
            except ConfigError as error:
                self._problems["peers"] = f"images are not shared with the pool: {error}"
            else:
                self._announced, self._problems["peers"] = ImagePort(host, port, self._fingerprint), ""

    async def _joined(self) -> None:
        """After a power cut kubelet pulls at once, before the hub knows that a neighbour has the image."""
        if (membership := self._membership) and self._settings.image_peer_port:
            await self._changed.until(
                lambda: self._has_joined or membership.coordinators.contact is Contact.LOST,
                self._opened_at + _JOIN_SECONDS - now(),
            )

    async def _learn_earlier_images(self) -> None:
        """Records the public images that containerd had pulled before it had the hub, so that they work offline too."""
        settled: set[str] = set()
        seen, retry_at = None, math.inf
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            situation = self._pods.uids(), self._listed()
            if self._is_serving and self._link.healthy and (situation != seen or now() >= retry_at):
                await self._joined()
                seen, retry_at, images = situation, math.inf, (await self._pods.own()).images
                settled &= images
                for image in sorted(images - settled):
                    if (pull := parse_image(image)) and pull.registry in self._registries.listed:
                        if await self._access.learn(pull):
                            settled.add(image)
                        else:
                            retry_at = now() + _LEARN_AGAIN_SECONDS

    async def _keep_house(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            self._connections.close_idle()
            self._neighbours.close_idle()
            self._registries.forget_old()
            self._access.forget_old()
            if not self._is_serving:
                continue
            await self._catalog.trim()
            try:
                if not await self._store.trim():
                    for digest in [name for name, it in self._downloads.running.items() if it.stage is not Stage.WHOLE]:
                        self._downloads.give_up(digest, "the disk is too full")
                self._problems["store"] = ""
            except OSError as error:
                self._problems["store"] = f"the image store cannot be measured: {describe(error)}"
