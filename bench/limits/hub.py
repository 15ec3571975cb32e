"""Tries the limits on what clients can send to a hub."""

from __future__ import annotations

import base64
import random
from functools import partial

from bench.limits.http_cases import OLDEST, http_cases
from bench.limits.senders import PIECE, Port, chunk, endless, head, worst_of
from bench.limits.trial import HUB_CAP, Bystander, Case, try_cases, under
from bench.report import Row
from kubewire.limits import REQUEST_BODY
from lab.rollout import SLICES, SLICES_PATH, Rollout
from lab.site import Hub, Site
from lab.watchers import list_version

_NODES = "/api/v1/nodes"
_STATUS = "/api/v1/namespaces/default/pods/none/status"


async def capped_hub(site: Site, *flags: object, pooled: bool = False) -> Hub:
    hub = await site.add_hub("capped", *flags, pooled=pooled, program=[*under(HUB_CAP), site.bin / "yurthub"])
    await list_version(hub.api, SLICES_PATH)
    return hub


async def measure(site: Site, rollout: Rollout) -> list[Row]:
    admin, hub = site.cluster.admin, await capped_hub(site)
    await hub.reads_from(SLICES, "cloud")
    for number in range(4):  # a list of Endpoints that no socket's buffer can take
        filler = {"filler": random.Random(number).randbytes(100_000).hex()}
        large = {"metadata": {"name": f"large-{number}", "annotations": filler}}
        await admin.write("POST", f"/api/v1/namespaces/{rollout.namespace}/endpoints", large)
    await list_version(hub.api, "/api/v1/endpoints")
    watch = f"/api/v1/services?watch=1&resourceVersion={await list_version(hub.api, '/api/v1/services')}"
    port, json = Port(hub.proxy_port), {"Content-Type": "application/json"}
    slow = Port(hub.proxy_port, narrow=True)
    chunked = head("POST", _NODES, json | {"Transfer-Encoding": "chunked"})
    almost = head("PATCH", _STATUS, {"Content-Length": REQUEST_BODY}) + bytes(REQUEST_BODY - 1)
    nested = base64.urlsafe_b64encode(b'{"x":' + b"[" * 40_000).decode().rstrip("=")
    cases: dict[str, Case] = http_cases(port) | {
        "A continue token 40,000 deep": ("400", partial(port.send, [head("GET", f"{SLICES_PATH}?continue={nested}")])),
        "A body declared over 3 MiB": (
            "413",
            partial(port.send, [head("POST", _NODES, {"Content-Length": REQUEST_BODY + 1})]),
        ),
        "4 bodies that never end": (
            "413",
            partial(worst_of, 4, lambda: port.send(endless(chunked, chunk(PIECE)), limit=REQUEST_BODY)),
        ),
        "300 bodies that stop a byte short of 3 MiB": (OLDEST, partial(port.hold_open, 300, almost)),
        "10,000 idle connections": (OLDEST, partial(port.hold_open, 10_000)),
        "1,500 lists of 0.8 MB that are never read": (
            OLDEST,
            partial(slow.hold_open, 1500, head("GET", "/api/v1/endpoints?resourceVersion=0"), 0.003),
        ),
        "1,500 watches that are never read": (
            OLDEST,
            partial(slow.hold_open, 1500, head("GET", "/api/v1/endpoints?resourceVersion=0&watch=1"), 0.003),
        ),
        "5,001 watches": ("429", partial(port.fill, 5000, head("GET", watch))),
    }
    return await try_cases("A hub", hub.process, HUB_CAP, Bystander(hub.api, admin, rollout), cases)
