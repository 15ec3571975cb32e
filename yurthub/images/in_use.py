"""Finds the images that the site's pods use, which the store drops last."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from kubewire.codec.decoding import decode_item
from kubewire.codec.forms import Form
from kubewire.errors import WireError
from kubewire.runtime.tasks import paced
from yurthub.diskcache.cache import DiskCache
from yurthub.images.catalog import Catalog, record_id
from yurthub.images.manifests import references
from yurthub.images.names import parse_image
from yurthub.images.neighbours import Neighbours, Use


class PodImages:
    """Reads this node's pods from kubelet's cached list, and asks the neighbours for theirs."""

    catalog: Catalog

    def __init__(self, cache: DiskCache, neighbours: Neighbours, sandbox_image: str) -> None:
        self._cache, self._neighbours, self._sandbox_image = cache, neighbours, sandbox_image

    def uids(self) -> set[str]:
        pods = self._cache.object_store.pod_list()
        return {each.uid for each in pods.held.values()} if pods else set()

    async def own(self) -> Use:
        images = set(filter(None, [self._sandbox_image]))
        if pods := self._cache.object_store.pod_list():
            encoding = Form.parse(pods.key.form).encoding
            async for body in paced((await self._cache.store.read(pods) or {}).values()):
                with contextlib.suppress(WireError):
                    spec = decode_item(body, encoding, "PodManifest", dict).get("spec") or {}
                    containers = (*spec.get("initContainers", ()), *spec.get("containers", ()))
                    volumes = [each.get("volumeSource", each).get("image") for each in spec.get("volumes", ())]
                    images |= {each.get("image", "") for each in containers}
                    images |= {each.get("reference", "") for each in volumes if each}
        return Use(images, await self._digests(images))

    async def of_site(self) -> set[str]:
        uses = [await self.own(), *await self._neighbours.uses()]
        others = {image for each in uses for image in each.images} - uses[0].images
        return (await self._digests(others)).union(*(each.digests for each in uses))

    async def _digests(self, images: Iterable[str]) -> set[str]:
        found, manifests = set(), []
        for pull in filter(None, map(parse_image, images)):
            found.add(record_id(pull.repository))
            answer = (await self.catalog.record(pull.repository)).contents.get(pull.path)
            manifests += [answer.digest] if answer and answer.yes else []
        while manifests:
            if (digest := manifests.pop()) not in found:
                parts = references(await self.catalog.manifest(digest))
                found |= {digest, *(each.digest for each in parts.blobs)}
                manifests += [each.digest for each in parts.manifests]
        return found
