"""Both ends of the Unix socket by which `yurthub cache prune` and `yurthub pods` reach a running hub.

The socket is in the cache's folder. Whoever can open it could as well change the cache's file, so it needs no other
authentication.
"""

from __future__ import annotations

import asyncio
import contextlib
import http.client
import os
import socket
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from kubewire import limits
from kubewire.errors import ConfigError, bad_request, describe, no_such_path, unavailable
from kubewire.runtime import logs
from kubewire.runtime.database import DiskError
from kubewire.server import web
from kubewire.server.listener import Body, json_reply, listen_on
from yurthub.diskcache.encryption import Keyring
from yurthub.diskcache.keys import Key
from yurthub.diskcache.maintenance import CacheMaintenance, PruneRequest, prune
from yurthub.diskcache.object_store import ObjectStore
from yurthub.diskcache.store import CacheStore
from yurthub.overlay.pod_reports import NodePods, PodReportClient

T = TypeVar("T")

_NAME = "control.sock"
_PRUNE_SECONDS, _READ_SECONDS = 600, 10


class SiteView(msgspec.Struct, frozen=True):
    """The reply to GET /site: the pods of each node of the pool, as this hub knows them."""

    node: str
    nodes: list[NodePods]
    problem: str
    """Why the other nodes' reports are not arriving."""


@contextlib.contextmanager
def _address(folder: Path) -> Iterator[str]:
    """Yields a short path to the socket. A socket's path can have only 107 bytes, and the folder's can be longer."""
    handle = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{handle}/{_NAME}"
    finally:
        os.close(handle)


@contextlib.asynccontextmanager
async def serve_control(folder: Path, maintenance: CacheMaintenance, site: PodReportClient) -> AsyncIterator[None]:
    """Serves the socket for the duration of the block. Only the hub that holds the cache's lock may call this."""

    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        if (request.method, request.path) == ("GET", "/site"):
            return json_reply(SiteView(site.node_name, site.nodes(), site.problem))
        if (request.method, request.path) != ("POST", "/prune"):
            raise no_such_path()
        try:
            pruning = msgspec.json.decode(await Body(request, limits.DOCUMENT).whole(), type=PruneRequest)
            return json_reply(await maintenance.prune(pruning))
        except (msgspec.DecodeError, ValueError) as error:
            raise bad_request(str(error)) from None
        except DiskError as error:
            raise unavailable(str(error)) from None

    async with contextlib.AsyncExitStack() as stack:
        bound = stack.enter_context(socket.socket(socket.AF_UNIX))
        try:
            (folder / _NAME).unlink(missing_ok=True)
            os.fchmod(bound.fileno(), 0o600)  # the file takes its mode from the socket
            with _address(folder) as address:
                bound.bind(address)
            await stack.enter_async_context(listen_on(handle, bound))
        except OSError as error:
            logs.log.warning("`yurthub cache prune` and `pods` will not reach this hub", error=describe(error))
        yield


def prune_anyhow(settings: dict[str, Any], pruning: PruneRequest) -> list[Key]:
    """Prunes the cache through the hub if one is running, and otherwise in the file itself. Raises ConfigError."""
    logs.configure_logs("error", "text")
    pruned = _ask_hub(settings["disk_cache_path"], "/prune", pruning, list[Key])
    return asyncio.run(_prune_file(settings, pruning)) if pruned is None else pruned


async def _prune_file(settings: dict[str, Any], pruning: PruneRequest) -> list[Key]:
    keyring = Keyring(settings["cache_key_file"], settings["root_dir"], may_change=False)
    store = CacheStore(settings["disk_cache_path"], keyring)
    await store.open()
    try:
        if not store.disk.writable:
            raise DiskError(store.problem)
        if not pruning.ids:
            store.locked.clear()  # the hub may have a key that this command was not given
        return await prune(store, ObjectStore(store, settings["node_name"]), pruning, settings["cache_max_idle"])
    except (ValueError, DiskError) as error:
        raise ConfigError(str(error)) from None
    finally:
        await store.disk.close()


def ask_site(folder: Path) -> SiteView | None:
    """Asks the running hub for the pool's pods. Returns None if no hub is running. Raises ConfigError."""
    return _ask_hub(folder, "/site", None, SiteView)


def _ask_hub(folder: Path, path: str, post: PruneRequest | None, model: type[T]) -> T | None:
    """Sends one request on the socket. Returns None if no hub is running. Raises ConfigError."""
    connection = http.client.HTTPConnection("hub")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        connection.sock.settimeout(_PRUNE_SECONDS if post else _READ_SECONDS)
        try:
            with _address(folder) as address:
                connection.sock.connect(address)
            connection.request("POST" if post else "GET", path, msgspec.json.encode(post) if post else None)
            reply = connection.getresponse()
            body = reply.read()
        except (FileNotFoundError, ConnectionRefusedError):
            return None
        except (OSError, http.client.HTTPException) as error:
            raise ConfigError(f"{folder / _NAME}: {describe(error)}") from None
    if reply.status != 200:
        raise ConfigError(msgspec.json.decode(body)["message"])
    return msgspec.json.decode(body, type=model)
