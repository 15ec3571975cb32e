"""Makes a cluster's client from a kubeconfig or a pod's service account."""

from __future__ import annotations

import os
from pathlib import Path

from kubewire.client.apiclient import ApiClient
from kubewire.client.kubeconfig import in_pod, load_kubeconfig, load_service_account
from kubewire.errors import ConfigError
from kubewire.runtime.program import release


def user_agent() -> str:
    return f"nfd-agent/{release()}"


def connect(kubeconfig: Path | None) -> ApiClient:
    """Returns a client for the kubeconfig, or for the pod's service account if there is none. Raises ConfigError.

    It looks for no default kubeconfig: with two clusters in play, that could be the wrong one.
    """
    if kubeconfig:
        return ApiClient.from_files(lambda: load_kubeconfig(kubeconfig), user_agent())
    if not in_pod(os.environ):
        raise ConfigError("--kubeconfig is required outside a pod")
    return ApiClient.from_files(lambda: load_service_account(os.environ), user_agent())
