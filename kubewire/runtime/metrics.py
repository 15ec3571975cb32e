"""Prometheus metrics, which a program reads from its own state at each scrape."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from kubewire.version import VERSION

Samples = float | Iterable[Sequence[Any]]
"""One number, or rows that have the labels' values and then the number."""


class Metric(NamedTuple):
    """One Prometheus gauge or counter, with its present values."""

    is_counter: bool
    name: str
    help: str
    samples: Samples
    labels: Sequence[str]


def gauge(name: str, text: str, samples: Samples, *labels: str) -> Metric:
    return Metric(False, name, text, samples, labels)


def counter(name: str, text: str, samples: Samples, *labels: str) -> Metric:
    return Metric(True, name, text, samples, labels)


def render(metrics: Iterable[Metric]) -> bytes:
    """Returns the metrics in Prometheus' text format, with the process's own metrics added."""
    from prometheus_client import core, exposition, process_collector  # 1 MB, and many edge nodes are never scraped

    class Scrape:
        def collect(self) -> Iterator[core.Metric]:
            for each in (
                *metrics,
                gauge("yurthub_build_info", "Always 1, with the program's release.", [(VERSION, 1)], "release"),
                gauge("python_asyncio_tasks", "Tasks that have not ended.", len(asyncio.all_tasks())),
            ):
                kind = core.CounterMetricFamily if each.is_counter else core.GaugeMetricFamily
                family = kind(each.name, each.help, labels=each.labels)
                for *values, number in each.samples if isinstance(each.samples, Iterable) else [[each.samples]]:
                    family.add_metric(list(map(str, values)), number)
                yield family
            yield from process_collector.ProcessCollector(registry=None).collect()

    return exposition.generate_latest(Scrape())
