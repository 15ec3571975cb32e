"""Tries the limits on what neighbours can send to a hub that relays their connections to the cloud."""

from __future__ import annotations

import ssl
from functools import partial

from bench.limits.coordinator import member_tls
from bench.limits.http_cases import OLDEST
from bench.limits.hub import capped_hub
from bench.limits.senders import Port, head
from bench.limits.trial import HUB_CAP, Bystander, Case, try_cases
from bench.report import Row
from lab.processes import eventually, free_port
from lab.rollout import Rollout
from lab.site import Site
from yurthub.pool.relay.server import MOST_OF_ONE_NODE
from yurthub.pool.relay.tunnel import HEAD_BYTES


async def measure(site: Site, rollout: Rollout) -> list[Row]:
    await site.issue_certificates("capped", "greedy")
    await site.start_coordinator()
    number = free_port()
    hub = await capped_hub(site, "--enable-relay", "--relay-address", "127.0.0.1", "--relay-port", number, pooled=True)
    await site.add_hub("greedy", "--enable-relay", "--relay-port", 0, "--leader-elect=false", pooled=True)
    tls = member_tls(site, "greedy")
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE  # the relay's certificate is self-signed
    port, connect = Port(number, tls), head("CONNECT", hub.link.url.removeprefix("https://"))

    async def lends() -> bool:
        return (await port.send([connect])).answer == "200"

    await eventually(lends, "the hub to lend its link")
    cases: dict[str, Case] = {
        "A request over 4 KiB": ("431", partial(port.send, [b"CONNECT " + b"a" * (HEAD_BYTES + 1)])),
        "257 tunnels": ("429", partial(port.fill, MOST_OF_ONE_NODE, connect)),
        "5,000 handshakes that never begin": (OLDEST, partial(Port(number).hold_open, 5000)),
    }
    return await try_cases("A lender", hub.process, HUB_CAP, Bystander(hub.api, site.cluster.admin, rollout), cases)
