"""The routes that every daemon's management port has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable

from kubewire.errors import ApiError, no_such_path, unavailable
from kubewire.runtime.metrics import Metric, render
from kubewire.server import web


def metrics_reply(metrics: Iterable[Metric], rendered: bytes = b"") -> web.Response:
    """`rendered` is further metrics that are already in the text format."""
    headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    return web.Response(body=render(metrics) + rendered, headers=headers)


class ManagementHandler(ABC):
    """Serves /v1/healthz, /v1/readyz, /v1/status and /metrics."""

    @abstractmethod
    async def why_not_ready(self) -> str:
        """Returns why the program is not ready, or an empty string if it is."""

    @abstractmethod
    def status(self) -> web.Response: ...

    @abstractmethod
    def metrics(self) -> Iterable[Metric]: ...

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.method not in ("GET", "HEAD"):
            raise ApiError(405, "MethodNotAllowed", "this path of the management port is read-only")
        match request.path:
            case "/v1/readyz" if reason := await self.why_not_ready():
                raise unavailable(reason)
            case "/v1/healthz" | "/v1/readyz":
                return web.Response(text="OK")
            case "/v1/status":
                return self.status()
            case "/metrics":
                return metrics_reply(self.metrics())
        raise no_such_path()
