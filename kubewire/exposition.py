"""Prometheus metrics that are read from the program's state when they are scraped."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kubewire import web


class Exposition:
    def __init__(self, source: Callable[[], Iterable[Metric]]) -> None:
        self._source = source
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def collect(self) -> Iterable[Metric]:
        yield from self._source()
        yield GaugeMetricFamily("python_asyncio_tasks", "Tasks that have not ended.", len(asyncio.all_tasks()))

    def reply(self) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=generate_latest(self._registry), headers=headers)


def family(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    text: str,
    labels: Sequence[str],
    rows: Iterable[Sequence[Any]],
) -> Metric:
    """Each row is the labels' values, then the number."""
    metric = kind(name, text, labels=labels)
    for *values, number in rows:
        metric.add_metric([str(value) for value in values], number)
    return metric
