"""`pool-coordinator egress install` and `uninstall`."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Coroutine
from functools import partial
from typing import Any

import uvloop

from coordinator.egress.command import SERVE_PORT
from coordinator.egress.install import credential, kubeadm, layout, service
from coordinator.egress.install.apiserver import LocalApiserver, NotBackError, wait_until
from kubewire.errors import PEER_ERRORS, ConfigError, describe
from kubewire.runtime import flags

_PROXY_SECONDS = 30.0


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may have gone, and the undoing must go on
        print(text, flush=True)


def run(command: Coroutine[Any, Any, None]) -> int:
    """Runs a command, which a signal or a lost terminal cancels once. Returns the exit code. Raises ConfigError."""

    async def cancellable() -> None:
        task = asyncio.current_task()
        assert task
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        await command

    if os.geteuid():
        command.close()
        raise ConfigError("run this as root")
    os.umask(0o022)
    for name in ("HTTPS_PROXY", "https_proxy"):  # it talks only to this machine
        os.environ.pop(name, None)
    try:
        uvloop.run(cancellable())
    except asyncio.CancelledError:
        return 128 + signal.SIGINT
    except (*PEER_ERRORS, NotBackError, OSError) as error:
        path = f"{error.filename}: " if isinstance(error, OSError) and error.filename else ""
        print(f"pool-coordinator: {path}{describe(error)}", file=sys.stderr)
        return 1
    return 0


def _own_user() -> str:
    return credential.user_of(socket.gethostname().lower())


async def install(serve_address: str, seconds: float, *, files_only: bool) -> None:
    bundle = service.own_bundle()
    if files_only:
        with service.started(bundle, serve_address, {}):
            _say("The apiserver can now start on this machine. Once it runs, repeat this without --files-only.")
        return
    async with contextlib.aclosing(LocalApiserver()) as apiserver:
        edited, nodes = kubeadm.edit_manifest(apiserver.manifest, on=True), await apiserver.nodes()
        apiserver.refuse_http_proxy(nodes)
        await apiserver.configure_kubeadm(on=True, dry_run=True)
        own = [each.name for each in nodes if each.in_cloud and each.address == apiserver.address]
        reached = [each for each in own if not await apiserver.why_no_kubelet(each)]

        pair = credential.issue(_own_user(), apiserver.authority_file)
        files = {layout.CERTIFICATE: pair.certificate.content, layout.KEY: pair.key.content}
        files |= {layout.AUTHORITY: apiserver.authority_file.read_bytes()}
        files |= {layout.KUBECONFIG: credential.kubeconfig(apiserver.url)}
        async with _granted(apiserver):
            _say("Starting the egress proxy.")
            with service.started(bundle, serve_address, files):
                await wait_until(partial(_why_proxy_is_not_ready, serve_address), _PROXY_SECONDS)
                async with _restarted(apiserver, edited, seconds):
                    await wait_until(partial(apiserver.why_not_ready, with_proxy=True), seconds)
                    for node in reached:
                        await wait_until(partial(apiserver.why_no_kubelet, node), _PROXY_SECONDS)
                    await wait_until(partial(_configure_kubeadm, apiserver, on=True), _PROXY_SECONDS)
    _say("This apiserver now reaches nodes through their tunnels. Do the same on every other control-plane node.")


async def uninstall(seconds: float) -> None:
    """It begins with the manifest, so that it also helps an apiserver that does not start."""
    if layout.MANIFEST.exists():
        async with contextlib.aclosing(LocalApiserver()) as apiserver:
            if str(layout.SELECTOR) == kubeadm.flags_of(apiserver.manifest).get(kubeadm.SELECTOR_FLAG):
                _say("Restarting the apiserver without the egress proxy.")
                apiserver.write_manifest(kubeadm.as_yaml(kubeadm.edit_manifest(apiserver.manifest, on=False)).encode())
            await wait_until(partial(apiserver.why_not_ready, with_proxy=False), seconds)
            await wait_until(partial(_configure_kubeadm, apiserver, on=False), _PROXY_SECONDS)
            await credential.revoke(apiserver.client, _own_user())
    service.remove()
    _say("The egress proxy has been removed from this machine.")


async def _configure_kubeadm(apiserver: LocalApiserver, *, on: bool) -> str:
    """For `wait_until`: a webhook may refuse for a moment after the restart, or another node may write first."""
    await apiserver.configure_kubeadm(on=on)
    return ""


@contextlib.asynccontextmanager
async def _granted(apiserver: LocalApiserver) -> AsyncIterator[None]:
    await credential.grant(apiserver.client, _own_user())
    try:
        yield
    except BaseException:
        if not layout.SERVICE_UNIT.exists():
            with contextlib.suppress(*PEER_ERRORS):
                await credential.revoke(apiserver.client, _own_user())
        raise


@contextlib.asynccontextmanager
async def _restarted(apiserver: LocalApiserver, edited: dict[str, Any], seconds: float) -> AsyncIterator[None]:
    """Gives the apiserver the edited manifest, and its own again if the block fails."""
    if edited == apiserver.manifest:
        yield
        return
    _say("Restarting the apiserver behind it.")
    apiserver.write_manifest(kubeadm.as_yaml(edited).encode())
    try:
        yield
    except BaseException:
        apiserver.write_manifest(apiserver.original)
        _say("That did not work. Restarting the apiserver as it was.")
        had_proxy = kubeadm.SELECTOR_FLAG in kubeadm.flags_of(apiserver.manifest)
        try:
            await wait_until(partial(apiserver.why_not_ready, with_proxy=had_proxy), max(seconds, 240))
            _say("The apiserver is back as it was.")
        except NotBackError as error:
            _say(f"The manifest is as it was, but the apiserver is not back yet: {error}")
        raise


async def _why_proxy_is_not_ready(serve_address: str) -> str:
    reader, writer = await asyncio.open_connection(flags.reachable(serve_address), SERVE_PORT)
    with contextlib.closing(writer):
        writer.write(b"GET /v1/readyz HTTP/1.0\r\n\r\n")
        head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    return "" if head.split()[1:2] == [b"200"] else f"the egress proxy is not ready: {body.decode(errors='replace')}"
