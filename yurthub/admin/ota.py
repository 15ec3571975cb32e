"""Serves OpenYurt's over-the-air (OTA) routes, which upgrade a pod when someone at the site asks for it.

Each call goes to the cloud as its caller, so the routes give nobody more than the apiserver would.
"""

from __future__ import annotations

import asyncio
import re
from pathlib import Path
from urllib.parse import urlsplit

from kubewire.api.negotiation import Encoding
from kubewire.api.resources import is_dns_subdomain, parse_ip
from kubewire.client.rest import Object
from kubewire.errors import ApiError, ConfigError, LinkError, WireError, bad_request, describe, forbidden, unavailable
from kubewire.runtime.clock import rfc3339
from kubewire.runtime.documents import read_file, read_mapping
from kubewire.runtime.files import replace_file
from kubewire.runtime.logs import log
from kubewire.server import web
from kubewire.server.listener import Handler
from yurthub.authz.authenticator import LocalAuthenticator
from yurthub.config import Settings
from yurthub.overlay.local_pods import STRATEGIC_PATCH
from yurthub.request import replies
from yurthub.request.caller import NODE, Caller
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link

_ACTION = re.compile(r"/openyurt\.io/v1/namespaces/([^/]+)/pods/([^/]+)/(upgrade|imagepull)")
_NEEDS_UPGRADE, _IMAGE_READY = "PodNeedUpgrade", "PodImageReady"
_REVISION = "controllerrevision: "
_JSON = Encoding.JSON.value
CONFIG_MAP_PREFIX = "yurt-static-set-"


def is_ota_path(path: str) -> bool:
    return path == "/pods" or bool(_ACTION.fullmatch(path))


def _condition(pod: Object, kind: str) -> Object:
    return next((each for each in (pod.get("status") or {}).get("conditions") or () if each["type"] == kind), {})


def _revision(condition: Object) -> str:
    return str(condition.get("message", "")).removeprefix(_REVISION)


class OtaHandler:
    """Lists the node's pods, and upgrades a DaemonSet's pod or a static pod, or has its new image pulled."""

    def __init__(
        self, settings: Settings, cloud: CloudClient, link: Link, authenticator: LocalAuthenticator, proxy: Handler
    ) -> None:
        self._settings, self._cloud, self._link = settings, cloud, link
        self._authenticator, self._proxy = authenticator, proxy
        self._writing = asyncio.Lock()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        action = _ACTION.fullmatch(request.path)
        if request.method != (method := "POST" if action else "GET"):
            raise ApiError(405, "MethodNotAllowed", f"this path takes only {method}")
        caller = await self._caller(request)
        if not action:
            return await self._list(request)
        namespace, name, verb = action.groups()
        if not (is_dns_subdomain(namespace) and is_dns_subdomain(name)):
            raise bad_request("a namespace and a pod's name have only lower-case letters, digits, '-' and '.'")
        path = f"/api/v1/namespaces/{namespace}/pods/{name}"
        pod = await self._call(caller, "GET", path)
        self._check_upgradable(pod)
        await (self._upgrade if verb == "upgrade" else self._pull_image)(caller, path, pod)
        log.info("an OTA request was carried out", action=verb, pod=f"{namespace}/{name}", node=caller.is_node)
        return web.Response(text=f"{verb} of pod {namespace}/{name} has begun\n")

    async def _caller(self, request: web.BaseRequest) -> Caller:
        caller = await self._authenticator.identify(request, replies.lower_case_headers(request))
        if not (caller.is_node or caller.authorization):
            raise forbidden(
                "this path is for a user in --node-users outside any pod, or for a caller with a bearer token"
            )
        if caller.is_node and self._may_be_from_a_page(request):
            raise forbidden("a browser needs a bearer token here; other callers must name the hub by its address")
        return caller

    def _may_be_from_a_page(self, request: web.BaseRequest) -> bool:
        """Whether the request may come from a web page.

        A page sends an Origin header, unless it has made its own host name resolve to this machine (DNS rebinding).
        """
        try:
            host = urlsplit("//" + request.headers.get("Host", "localhost")).hostname or ""
        except ValueError:
            return True
        own = parse_ip(host) or host in ("localhost", self._settings.bind_address)
        return "Origin" in request.headers or not own

    async def _list(self, request: web.BaseRequest) -> web.StreamResponse:
        """Lists the node's pods through the proxy, so that the offline cache has the list when the link is down."""
        headers = request.headers.copy()
        headers["Accept"] = _JSON
        pods = f"/api/v1/pods?fieldSelector=spec.nodeName%3D{self._settings.node_name}"
        return await self._proxy(request.clone(rel_url=pods, headers=headers))

    def _check_upgradable(self, pod: Object) -> None:
        if pod["spec"].get("nodeName") != self._settings.node_name:
            raise forbidden("the pod is not on this node")
        if pod["metadata"].get("deletionTimestamp"):
            raise forbidden("the pod is being deleted")
        if _condition(pod, _NEEDS_UPGRADE).get("status") != "True":
            raise forbidden(f"the pod has no newer version: its condition {_NEEDS_UPGRADE} is not True")

    async def _upgrade(self, caller: Caller, path: str, pod: Object) -> None:
        image = _condition(pod, _IMAGE_READY)
        if image and (image.get("status"), _revision(image)) != ("True", _revision(_condition(pod, _NEEDS_UPGRADE))):
            raise forbidden(f"the newer version's image has not been pulled: see the pod's condition {_IMAGE_READY}")
        owner = next((each["kind"] for each in pod["metadata"].get("ownerReferences") or ()), "")
        if owner == "Node":
            await self._upgrade_static(caller, path, pod)
        elif owner == "DaemonSet":
            await self._call(caller, "DELETE", path, {"preconditions": {"uid": pod["metadata"]["uid"]}})
        else:
            raise bad_request("only a DaemonSet's pod or a static pod can be upgraded this way")

    async def _upgrade_static(self, caller: Caller, path: str, pod: Object) -> None:
        settings, namespace = self._settings, pod["metadata"]["namespace"]
        # The hub itself writes the file, so the apiserver is asked whether this caller may end the pod.
        await self._call(caller, "DELETE", path, {"dryRun": ["All"]})
        name = pod["metadata"]["name"].removesuffix(f"-{settings.node_name}")
        source = await self._call(NODE, "GET", f"/api/v1/namespaces/{namespace}/configmaps/{CONFIG_MAP_PREFIX}{name}")
        async with self._writing:
            backups = settings.root_dir / "ota"
            await asyncio.to_thread(replace_manifest, settings.static_pod_dir, backups, namespace, name, source)

    async def _pull_image(self, caller: Caller, path: str, pod: Object) -> None:
        """Requests a pull by setting PodImageReady to False.

        OpenYurt's controller sets it to True once it has pulled. The manager pulls unasked, and watches no pod for a
        request, so an image that is there must not be asked for again.
        """
        message, image = _REVISION + _revision(_condition(pod, _NEEDS_UPGRADE)), _condition(pod, _IMAGE_READY)
        if (image.get("status"), image.get("message")) == ("True", message):
            return
        asked = {"type": _IMAGE_READY, "status": "False", "reason": None, "message": message}
        if image.get("status") != "False":
            asked["lastTransitionTime"] = rfc3339(self._cloud.time)
        patch = {"metadata": {"uid": pod["metadata"]["uid"]}, "status": {"conditions": [asked]}}
        await self._call(caller, "PATCH", f"{path}/status?fieldManager=yurthub-ota", patch)

    async def _call(self, caller: Caller, method: str, path: str, body: Object | None = None) -> Object:
        """Raises ApiError."""
        if self._link.down:
            raise unavailable(f"an upgrade needs the cloud, and {self._link.problem}")
        try:
            content_type = STRATEGIC_PATCH if method == "PATCH" else _JSON
            return await self._cloud.as_caller(caller).call(method, path, body, content_type=content_type)
        except (LinkError, WireError) as error:
            doubt = ", so it may or may not have begun" if body and getattr(error, "sent", True) else ""
            raise unavailable(f"an upgrade needs the cloud, which did not answer{doubt}: {describe(error)}") from None


def replace_manifest(folder: Path, backups: Path, namespace: str, name: str, config_map: Object) -> None:
    """Replaces a static pod's manifest with the one in the ConfigMap, and keeps a backup. Raises ApiError.

    The file must already hold this pod, so that one ConfigMap cannot overwrite another pod's manifest.
    """
    data = config_map.get("data") or {}
    if len(data) != 1 or not re.fullmatch(r"[A-Za-z0-9][-A-Za-z0-9_.]{0,200}", stem := next(iter(data))):
        raise forbidden(f"ConfigMap {CONFIG_MAP_PREFIX}{name} must have one key, the manifest's name without .yaml")
    manifest = folder / f"{stem}.yaml"
    staged = folder / f".{manifest.name}"  # kubelet passes over a name with a dot in front
    try:
        if _pod_in(manifest) != (namespace, name):
            raise forbidden(f"{manifest} is not the manifest of pod {namespace}/{name}")
        replace_file(staged, data[stem].encode(), manifest.stat().st_mode & 0o777)
        try:
            if _pod_in(staged) != (namespace, name):
                raise forbidden(f"ConfigMap {CONFIG_MAP_PREFIX}{name} does not hold a manifest of that pod")
            # On a repeated request, the backup must stay the previous version.
            if (earlier := read_file(manifest)) != read_file(staged):
                replace_file(backups / f"{stem}.bak", earlier)
                staged.replace(manifest)
        finally:
            staged.unlink(missing_ok=True)
    except (OSError, ConfigError) as error:
        raise ApiError(500, "InternalError", f"{manifest} cannot be replaced: {describe(error)}") from None


def _pod_in(path: Path) -> tuple[str, str] | None:
    """Returns the namespace and name of the pod in a manifest, or None if it holds no pod. Raises ConfigError."""
    document = read_mapping(path)
    metadata = document.get("metadata")
    if document.get("kind") != "Pod" or not isinstance(metadata, dict):
        return None
    return metadata.get("namespace") or "default", metadata.get("name", "")
