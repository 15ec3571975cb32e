"""The hub's Prometheus metrics, read from its parts at each scrape."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric

from kubewire.client.dial import Traffic
from kubewire.exposition import family
from yurthub.certificates.keeper import Certificates
from yurthub.gate import Gate
from yurthub.offline.overlay import Overlay
from yurthub.relay.part import Relay
from yurthub.share import Surroundings
from yurthub.shares import Shares


class Metrics:
    def __init__(
        self,
        around: Surroundings,
        shares: Shares,
        gate: Gate,
        certificates: Certificates,
        overlay: Overlay,
        relay: Relay | None,
    ) -> None:
        self._around, self._shares, self._gate, self._certificates = around, shares, gate, certificates
        self._overlay, self._relay = overlay, relay

    def collect(self) -> Iterator[Metric]:
        around, meters, membership = self._around, self._around.meters, self._around.membership
        shares = self._shares.running.items()
        traffic = around.cloud.traffic
        yield family(
            Counter,
            "yurthub_link_bytes",
            "Body bytes received, as they were on the wire. The sources 'cloud' and 'gateway' cross the link.",
            ["resource", "source"],
            [(*labels, size) for labels, size in meters.received.items()],
        )
        yield family(
            Counter,
            "yurthub_cloud_connection_bytes",
            "All bytes inside TLS on the connections to the cloud.",
            ["direction"],
            [("received", traffic.received), ("sent", traffic.sent)],
        )
        yield family(
            Counter,
            "yurthub_mirror_served_bytes",
            "Body bytes sent to clients from a mirror.",
            ["resource"],
            [(resource, each["deliveredBytes"]) for resource, each in self._shares.traffic().items()],
        )
        if self._relay:
            yield from self._relay.metrics()
        if around.gateway:
            yield from self._gateway_metrics(around.gateway.traffic)
        yield family(
            Counter,
            "yurthub_requests",
            "Requests that have ended. Code 499 is one whose client left first.",
            ["verb", "answered_by", "code"],
            [(*labels, count) for labels, count in meters.requests.items()],
        )
        yield Gauge("yurthub_open_watches", "Clients' open watches.", self._gate.open_watches)
        yield Gauge("yurthub_cloud_healthy", "1 while the cloud answers the node.", around.link.healthy)
        yield Gauge("yurthub_leader", "1 while this hub leads its pool.", bool(membership and membership.fence))
        yield Gauge(
            "yurthub_coordinator_healthy", "1 while the coordinator answers.", bool(membership and membership.view)
        )
        yield family(
            Gauge,
            "yurthub_certificate_expiry_timestamp_seconds",
            "When a certificate in use ends.",
            ["certificate"],
            self._certificates.expiries().items(),
        )
        yield Gauge("yurthub_pods_port_serving", "1 while pods can use it.", self._certificates.pods_port.serving)
        cache = around.cache
        yield Gauge("yurthub_cache_healthy", "1 while the offline cache has no problem.", not cache.problem)
        yield Gauge("yurthub_cache_entries", "Lists, objects and documents in it.", len(cache.store.collections))
        yield Gauge("yurthub_cache_bytes", "Their size, as --cache-max-size counts it.", cache.store.size)
        yield Counter("yurthub_cache_written_bytes", "Objects' bytes written to its file.", cache.store.bytes_written)
        yield Counter("yurthub_cache_evictions", "Entries removed for room or as unused.", cache.upkeep.evicted)
        yield Gauge("yurthub_overlaid_pods", "Pods whose live state is put into endpoints.", len(cache.pods.by_uid))
        silent = sum(each.silent for each in self._overlay.site.nodes())
        yield Gauge("yurthub_silent_nodes", "Nodes of the pool whose hub or kubelet is silent.", silent)
        objects = [(resource, len(share.served.mirror)) for resource, share in shares]
        yield family(Gauge, "yurthub_mirror_objects", "Objects in a mirror.", ["resource"], objects)
        live = [(resource, share.source, share.live) for resource, share in shares]
        yield family(
            Gauge, "yurthub_mirror_live", "1 while the cloud's events reach a mirror.", ["resource", "source"], live
        )

    def _gateway_metrics(self, traffic: Traffic) -> Iterator[Metric]:
        meters, directions = self._around.meters, [("received", traffic.received), ("sent", traffic.sent)]
        text = "All bytes inside TLS on the connection to the gateway."
        yield family(Counter, "yurthub_delta_connection_bytes", text, ["direction"], directions)
        text = "Bytes of the objects that were rebuilt from the gateway's stream."
        yield family(Counter, "yurthub_delta_rebuilt_bytes", text, ["resource"], meters.rebuilt.items())
        yield Counter("yurthub_delta_mismatches", "Deltas that did not fit, and were sent whole.", meters.mismatches)
