"""Restarts kube-proxy, the CNI's daemon and the DNS on this node, so that they take up kubelet's new address.

Their containers are stopped, and their pods stay. Deleting a pod would leave the node without it if the link fell just
then, and could move a DNS pod to another site.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from kubewire.errors import ConfigError
from yurthub.cli.install.transaction import NotBackError, say
from yurthub.cli.install.waiting import wait_until
from yurthub.cli.node import bypass, restart
from yurthub.cli.node.manifests import ROLES, Manifest
from yurthub.cli.node.runtime import Runtime


def with_address(pods: Iterable[Manifest], runtime: Runtime, test: Callable[[str], bool]) -> list[Manifest]:
    """Returns the running pods that have a token, and an apiserver's address that passes `test`. Raises ConfigError."""
    found = bypass.running((each for each in pods if each.tokens()), runtime)
    return [pod for pod, processes in found if any(test(bypass.apiserver_of(each)) for each in processes)]


def in_order(pods: Iterable[Manifest]) -> list[Manifest]:
    """Returns the add-ons among these pods. Each may need those before it."""
    return sorted((each for each in pods if each.role), key=lambda each: ROLES.index(each.role))


def restart_all(pods: Iterable[Manifest], runtime: Runtime, seconds: float) -> None:
    """Restarts the pods one at a time. It stops at the first that does not come back, and says so."""
    for pod in pods:
        say(f"Restarting {pod.name}, the node's {pod.role}.")
        try:
            _restart(pod, runtime, seconds)
        except (ConfigError, NotBackError) as error:
            say(f"Note: {error}. No more pods were restarted.")
            return


def _restart(pod: Manifest, runtime: Runtime, seconds: float) -> None:
    if not (held := runtime.pods().get(pod.key)):
        return
    for each in held.containers.values():
        if each.running:
            restart.stop(runtime, held, each, say=lambda text: None)
    if pod.spec.get("initContainers") and held.sandbox:
        runtime.stop_sandbox(held)  # they run again only in a new one, and a CNI's may write the address to a file
    earlier = {each.id for each in held.containers.values()}

    def lacking() -> str:
        now = runtime.pods().get(pod.key)
        running = (
            {name for name, each in now.containers.items() if each.running and each.id not in earlier} if now else ()
        )
        return "" if not now or set(running) >= set(pod.lasting) else "kubelet has not started it"

    wait_until(f"{pod.name} did not come back", lacking, seconds)
