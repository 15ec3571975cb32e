"""Tries the limits on what nodes, and strangers, can send to the gateway."""

from __future__ import annotations

import asyncio
from functools import partial

from bench.limits.http_cases import OLDEST
from bench.limits.senders import CLOSED, Port, closing, hold_open
from bench.limits.trial import GATEWAY_CAP, Bystander, Case, try_cases, under
from bench.report import Row
from coordinator.gateway.listener import MOST_OF_ONE_USER
from kubewire.limits import KIB
from lab.cluster import client_tls
from lab.gateway import start_gateway
from lab.rollout import SLICES, SLICES_PATH, Rollout
from lab.site import Site
from lab.watchers import list_version
from poolapi.deltastream import protocol
from poolapi.deltastream.protocol import Digests, End, FromGateway, Hello, Message, Subscribe


def _saying(*messages: Message) -> bytes:
    return protocol.PREFACE + b"".join(map(protocol.encode, (Hello(10), *messages)))


def _subscribe(channel: int, resource: str = SLICES, cluster: str = "") -> Subscribe:
    return Subscribe(channel, resource, cluster, False, None)


async def _end_code(reader: asyncio.StreamReader) -> str:
    decoder: protocol.Decoder[FromGateway] = protocol.Decoder(FromGateway)
    while data := await reader.read(KIB):
        for message, _ in decoder.feed(data):
            if isinstance(message, End):
                return str(message.code)
    return CLOSED


async def _greeting(reader: asyncio.StreamReader) -> str:
    return "open" if await reader.read(KIB) else CLOSED


async def measure(site: Site, rollout: Rollout) -> list[Row]:
    cluster, gateway = site.cluster, await start_gateway(site)
    await gateway.process.stop()
    gateway.process.command[:0] = under(GATEWAY_CAP)
    await gateway.process.start()
    hub, _ = await gateway.add_hub("a")
    await list_version(hub.api, SLICES_PATH)
    await hub.reads_from(SLICES, "gateway")
    watches = len(hub.cloud_requests("watch", "endpointslices"))
    users = (cluster.node_identity(f"greedy-{number}") for number in range(100))
    ports = [Port(gateway.port, client_tls(cluster.ca_file, each)) for each in users]
    port, largest = ports[0], protocol.LARGEST_FROM_HUB
    unfinished = _saying() + largest.to_bytes(4) + bytes(largest - 1)

    def closes(data: bytes, limit: int = 0) -> Case:
        pieces = [data[start : start + 64 * KIB] for start in range(0, len(data), 64 * KIB)]
        return CLOSED, partial(port.send, pieces, closing, limit)

    nested = b"\x93\x02\x01" + b"\x91" * 1_000_000
    half = bytes(protocol.MOST_DIGEST_BYTES // 2 + 8)
    cases: dict[str, Case] = {
        "A frame over 8 MiB": closes(_saying() + (largest + 1).to_bytes(4)),
        "A frame a million deep": closes(_saying() + len(nested).to_bytes(4) + nested, len(nested)),
        "A Subscribe over 8 KiB": closes(_saying(_subscribe(1, cluster="a" * protocol.LARGEST_SUBSCRIBE))),
        "257 subscriptions": closes(
            _saying(*(_subscribe(each + 1) for each in range(protocol.MOST_SUBSCRIPTIONS + 1)))
        ),
        "Two subscriptions to a resource": (
            "409",
            partial(port.send, [_saying(_subscribe(1), _subscribe(2))], _end_code),
        ),
        "Digests over 8 MiB": closes(
            _saying(_subscribe(1), _subscribe(2, "/v1/services"), Digests(1, half), Digests(2, half)), 2 * len(half)
        ),
        "33 connections of one user": (CLOSED, partial(port.fill, MOST_OF_ONE_USER, _saying(), _greeting, "open")),
        "One user's 32 frames that stop short of 8 MiB": ("newest closed", partial(port.hold_open, 32, unfinished)),
        "100 users with two such frames each": (OLDEST, partial(hold_open, ports * 2, unfinished)),
        "10,000 handshakes that never begin": (OLDEST, partial(Port(gateway.port).hold_open, 10_000)),
    }
    rows = await try_cases("A gateway", gateway.process, GATEWAY_CAP, Bystander(hub.api, cluster.admin, rollout), cases)
    stayed = len(hub.cloud_requests("watch", "endpointslices")) == watches
    return [*rows, Row("  The bystander's hub never left the gateway", str(stayed), "True", stayed)]
