"""Serves the hub's management port: health, status and metrics, the join token, and OpenYurt's routes."""

from __future__ import annotations

from collections.abc import Iterable

from kubewire.codec.objects import decode_json
from kubewire.errors import ApiError, WireError, bad_request, forbidden
from kubewire.runtime.metrics import Metric
from kubewire.runtime.program import release
from kubewire.server import web
from kubewire.server.listener import Body, json_reply
from kubewire.server.management import ManagementHandler
from yurthub.admin.ota import OtaHandler, is_ota_path
from yurthub.authz.authenticator import LocalAuthenticator
from yurthub.certificates.component import Certificates
from yurthub.component import Components
from yurthub.config import Settings, join_token
from yurthub.upstream.client import CloudClient


class AdminHandler(ManagementHandler):
    """Handles the management port. Status fields, problems and metrics come from the components, not from here."""

    def __init__(
        self,
        hub: Components,
        settings: Settings,
        cloud: CloudClient,
        certificates: Certificates,
        authenticator: LocalAuthenticator,
        ota: OtaHandler,
    ) -> None:
        self._hub, self._settings, self._cloud = hub, settings, cloud
        self._certificates, self._authenticator, self._ota = certificates, authenticator, ota

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path == "/v1/token" and request.method in ("POST", "PUT"):
            return await self._take_token(request)
        return await (self._ota.handle(request) if is_ota_path(request.path) else super().handle(request))

    async def why_not_ready(self) -> str:
        if not self._hub.running:
            return "the proxy is not serving"
        return "" if self._cloud.joined else self._certificates.node.problem

    def status(self) -> web.Response:
        problems, serving = self._hub.problems(), self._hub.running and self._cloud.joined
        general = {
            "node": self._settings.node_name,
            "health": "not serving" if not serving else "degraded" if problems else "healthy",
            "problems": problems,
            "release": release(),
        }
        # A feature that is off has no component, and its field is null.
        return json_reply(general | {"gateway": None, "relay": None, "images": None} | self._hub.status())

    def metrics(self) -> Iterable[Metric]:
        return self._hub.metrics()

    async def _take_token(self, request: web.BaseRequest) -> web.Response:
        # A web page in a browser on the node could post here too, but browsers always send an Origin header.
        if not await self._authenticator.is_node_user(request) or "Origin" in request.headers:
            raise forbidden(
                "only a user in --node-users may set the join token, and not from a pod; "
                "others can write --join-token-file"
            )
        if not self._certificates.node.active:
            raise ApiError(409, "Conflict", "this hub has its credential from --kubeconfig, and does not join")
        try:
            token = join_token(str(decode_json(await Body(request, 4096).whole(), dict).get("jointoken")).strip())
        except WireError:
            raise bad_request('the body must be JSON such as {"jointoken": "..."}') from None
        except ValueError as error:
            raise bad_request(f"jointoken: {error}") from None
        if problem := self._certificates.node.take_token(token):
            raise ApiError(500, "InternalError", f"the token is in use until the hub restarts: {problem}")
        return web.Response(text="OK")
