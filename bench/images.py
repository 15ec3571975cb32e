"""Measures a hub's memory for a 2 GB layer, the rate at which a neighbour gets it, and what docker-registry can do.

A rate is the layer's size over the time from the request to the last byte, for a client that hashes what it reads, as
containerd does. docker-registry sends plain HTTP. The hubs use TLS, and check the layer before the client gets it.
"""

from __future__ import annotations

import asyncio
import hashlib
import os
import random
import ssl
import sys
import time
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path

import aiohttp
import msgspec
from aiohttp import web

from bench.report import Row, run_part
from lab.cluster import start_cluster
from lab.node.machine import PATH
from lab.processes import accepts_connections, eventually, free_port, run
from lab.programs import program
from lab.registry import MANIFEST, Storage, TokenService, docker_registry
from lab.script import ProgressLog
from lab.site import Hub, Site, start_site
from lab.usage import memory, peak_memory
from yurthub.config.settings import CONTAINERD_FILE
from yurthub.images.hosts import LOOPBACK
from yurthub.images.setup import ContainerdSetup, MirrorCertificate

_SIZE, _PIECE = 2_000_000_000, 1_000_000
_MOST_MEMORY, _LEAST_SHARE = 30, 0.5
_INSIDE = "inside"


def _write_layer(storage: Storage) -> str:
    piece, whole = random.randbytes(_PIECE), hashlib.sha256()
    storage.folder.mkdir()
    with (draft := storage.folder / "draft").open("wb") as file:
        for _ in range(_SIZE // _PIECE):
            file.write(piece)
            whole.update(piece)
    storage.path(digest := f"sha256:{whole.hexdigest()}").parent.mkdir(parents=True)
    draft.rename(storage.path(digest))
    storage.link("large", digest)
    os.sync()
    return digest


def _rate(port: int, digest: str, tls: ssl.SSLContext | None = None) -> float:
    """In MB/s."""
    connection = HTTPSConnection(LOOPBACK, port, context=tls) if tls else HTTPConnection(LOOPBACK, port)
    whole, began = hashlib.sha256(), time.monotonic()
    connection.request("GET", f"/v2/large/blobs/{digest}")
    reply = connection.getresponse()
    while piece := reply.read(_PIECE):
        whole.update(piece)
    connection.close()
    if f"sha256:{whole.hexdigest()}" != digest:
        raise RuntimeError(f"port {port} answered {reply.status}, and not with the layer")
    return _SIZE / (time.monotonic() - began) / 1e6


async def _limit_to_gigabit(*ports: int) -> None:
    steps = [
        "qdisc add dev lo root handle 1: htb",
        "class add dev lo parent 1: classid 1:1 htb rate 1gbit burst 1mb cburst 1mb",
    ]
    steps += [f"filter add dev lo parent 1: protocol ip u32 match ip sport {each} 0xffff flowid 1:1" for each in ports]
    (await run("tc", "-batch", "-", stdin="\n".join(steps) + "\n")).checked()


async def _start_registry(site: Site, name: str, **sections: object) -> int:
    port = free_port()
    daemon = docker_registry(site.folder / name, f"127.0.0.1:{port}", lambda: accepts_connections(port), (), **sections)
    site.on_close(daemon.kill)
    await daemon.start()
    return port


async def _large_layer(site: Site, log: ProgressLog) -> list[Row]:
    log.say("Writing a 2 GB layer")
    digest = await asyncio.to_thread(_write_layer, Storage(site.folder / "large"))
    origin, ports = await _start_registry(site, "large"), {each: (free_port(), free_port()) for each in "ab"}
    await site.issue_certificates(*ports)
    await site.start_coordinator()
    hubs: list[Hub] = []
    setup = ContainerdSetup(MirrorCertificate.create())
    tls = setup.tls.client_context()
    for short, (mirror, peers) in ports.items():
        flags = ("--image-registries", f"http://127.0.0.1:{origin}", "--image-store-min-free=0")
        own = ("--image-mirror-port", free_port(), "--image-mirror-secure-port", mirror, "--image-peer-port", peers)
        hubs.append(hub := await site.make_hub(short, *flags, *own, pooled=True))
        (hub.folder / CONTAINERD_FILE).write_bytes(msgspec.json.encode(setup))
        await hub.start()

    async def have_met() -> bool:
        return all([(await each.status())["images"]["neighbours"] for each in hubs])

    await eventually(have_met, "the hubs to meet")
    before = [memory(each.process.pid) for each in hubs]
    rows = [
        Row(
            "From the registry, through a hub", f"{await asyncio.to_thread(_rate, ports['a'][0], digest, tls):.0f} MB/s"
        )
    ]
    for lan in ("loopback", "1 Gbit/s"):
        log.say(f"Copying it over {lan}")
        if lan != "loopback":
            await _limit_to_gigabit(origin, ports["a"][1])
        theirs = await asyncio.to_thread(_rate, origin, digest)
        ours = await asyncio.to_thread(_rate, ports["b"][0], digest, tls)
        rows.append(Row(f"On {lan}: docker-registry", f"{theirs:.0f} MB/s"))
        rows.append(Row("  from a neighbour", f"{ours:.0f} MB/s", "half of that", ours >= _LEAST_SHARE * theirs))
    for role, hub, earlier in zip(("fetches and serves", "copies"), hubs, before, strict=True):
        added = peak_memory(hub.process.pid) - earlier
        rows.append(
            Row(f"Memory added to the hub that {role}", f"{added:.1f} MB", f"{_MOST_MEMORY} MB", added < _MOST_MEMORY)
        )
    return rows


async def _pull_through_cache(site: Site) -> list[Row]:
    """Tries docker-registry on the points that need no cluster. tests/kubeadm/test_images.py has the others."""
    storage, tokens = Storage(site.folder / "origin"), TokenService(site.folder)
    tokens.users["shop"] = "s3cret"
    await (runner := web.ServerRunner(web.Server(tokens.handle))).setup()
    site.on_close(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", token_port := free_port()).start()
    link = await site.link(
        await _start_registry(site, "origin", auth=tokens.settings(f"http://127.0.0.1:{token_port}"))
    )
    remote = {"remoteurl": f"http://127.0.0.1:{link.port}", "username": "shop", "password": "s3cret"}
    cache, cached = await _start_registry(site, "cache", proxy=remote), Storage(site.folder / "cache")
    image = storage.push("private/till:1", random.randbytes(_PIECE))
    accept = {"Accept": f"{MANIFEST}, application/vnd.oci.image.index.v1+json"}
    async with aiohttp.ClientSession(headers=accept, timeout=aiohttp.ClientTimeout(30)) as client:

        async def get(path: str) -> bytes | None:
            try:
                async with client.get(f"http://127.0.0.1:{cache}/v2/private/till/{path}") as reply:
                    return await reply.read() if reply.ok else None
            except TimeoutError:
                return None

        leaks = await get("manifests/1") and await get(layer := f"blobs/{image.layers[0]}")
        await eventually(cached.path(image.layers[0]).exists, "the cache to keep the layer")
        times = link.bytes / image.size
        cached.path(image.layers[0]).write_bytes(rotten := bytes(storage.path(image.layers[0]).stat().st_size))
        found = {"serves a private image to anybody": leaks, "serves a corrupt copy": await get(layer) == rotten}
        link.stall()
        found["answers a tag within 30 s on a silent link"] = await get("manifests/1")
        await link.cut()
        found["answers a tag when connections are refused"] = await get("manifests/1")
    rows = [Row("docker-registry as a cache: one pull crosses", f"{times:.2f} times")]
    return rows + [Row(f"  {name}", "yes" if each else "no") for name, each in found.items()]


async def measure(folder: Path, log: ProgressLog) -> list[Row]:
    async with start_cluster(folder) as cluster, start_site(cluster, "shop") as site:
        return [*await _pull_through_cache(site), *await _large_layer(site, log)]


if __name__ == "__main__":
    if sys.argv[1:] == [_INSIDE]:
        sys.exit(run_part(measure))
    asyncio.run(program("etcd"))
    inside = (sys.executable, "-m", "bench.images", _INSIDE)
    command = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *inside]
    os.execvpe(command[0], command, os.environ | {"PATH": PATH})
