"""Tries the limits on what members of a pool, and strangers on its LAN, can send to the coordinator."""

from __future__ import annotations

import json
import ssl
from functools import partial

from bench.limits.http_cases import OLDEST, http_cases
from bench.limits.senders import PIECE, Port, chunk, endless, head, worst_of
from bench.limits.trial import COORDINATOR_CAP, Bystander, Case, try_cases, under
from bench.report import Row
from kubewire.limits import WATCH_EVENT
from lab.rollout import SLICES, SLICES_PATH, Rollout
from lab.site import Site
from lab.watchers import list_version
from poolapi.pod_reports import MOST_PODS, POD_REPORT_BYTES
from poolapi.protocol import MOST_RESOURCES, PREFIX


def member_tls(site: Site, short: str) -> ssl.SSLContext:
    return site.pool_tls(site.pki / "nodes" / site.node_name(short))


async def measure(site: Site, rollout: Rollout) -> list[Row]:
    site.coordinator.command[:0] = under(COORDINATOR_CAP)
    _, follower = await site.start_pool("ab")
    await site.issue_certificates("greedy")
    await list_version(follower.api, SLICES_PATH)
    await follower.reads_from(SLICES, "coordinator")
    client, port = site.coordinator_client(), Port(site.coordinator_port, member_tls(site, "greedy"))
    await list_version(follower.api, "/api/v1/services")
    watch = f"/api/v1/services?watch=1&resourceVersion={await list_version(client, '/api/v1/services')}"

    def putting(route: str, body: str) -> list[bytes]:
        return [head("PUT", PREFIX + route, {"Content-Length": len(body)}), body.encode()]

    def streaming(route: str) -> bytes:
        return head("PUT", PREFIX + route, {"Transfer-Encoding": "chunked"})

    pods = json.dumps({"pods": [{"uid": "a", "namespace": "b", "name": "c"}] * (MOST_PODS + 1)})
    wants = json.dumps({"seconds": 1, "wants": ["/v1/a"] * (MOST_RESOURCES + 1)})
    record = [streaming("/resources//v1/services"), chunk((WATCH_EVENT + 1).to_bytes(4))]
    large_record = streaming("/resources//v1/services") + chunk(WATCH_EVENT.to_bytes(4) + bytes(WATCH_EVENT - 1))
    cases: dict[str, Case] = http_cases(port) | {
        "A report of 257 resources": ("400", partial(port.send, putting("/member", wants))),
        "A report 200,000 deep": ("400", partial(port.send, putting("/member", '{"x":' + "[" * 200_000))),
        "A statement of 2,049 pods": ("400", partial(port.send, putting("/pods", pods))),
        "10 statements that never end": (
            "413",
            partial(worst_of, 10, lambda: port.send(endless(streaming("/pods"), chunk(PIECE)), limit=POD_REPORT_BYTES)),
        ),
        "A record over 16 MiB": ("400", partial(port.send, record)),
        "70 records that stop a byte short of 16 MiB": (OLDEST, partial(port.hold_open, 70, large_record)),
        "5,000 handshakes that never begin": (OLDEST, partial(Port(port.number).hold_open, 5000)),
        "More watches than fit": ("429", partial(port.fill, 20_000, head("GET", watch), least=1000)),
    }
    bystander = Bystander(follower.api, site.cluster.admin, rollout)
    rows = await try_cases("A coordinator", site.coordinator, COORDINATOR_CAP, bystander, cases)
    # A follower that had gone to the cloud would be just as exact.
    stayed = not follower.cloud_requests("watch", "endpointslices")
    return [*rows, Row("  The bystander's hub never left the coordinator", str(stayed), "True", stayed)]
