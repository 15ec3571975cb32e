"""Makes manifests of pods that a lab node can run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lab.node.image import IMAGE


def web_pod(
    name: str,
    node: str,
    *,
    port: int = 8080,
    labels: Mapping[str, str] | None = None,
    config_map: str = "",
    secret: str = "",
    readiness_probe: bool = False,
) -> dict[str, Any]:
    """Returns a pod that answers HTTP with its name. The ConfigMap is at /config and the Secret at /secret.

    The readiness probe fails while /www/ready is missing.
    """
    script = (
        f"trap 'exit 0' TERM; echo {name} > /www/index.html; touch /www/ready; "
        f"echo {name} serves on {port}; httpd -f -p {port} -h /www & wait"
    )
    volumes: list[dict[str, Any]] = []
    if config_map:
        volumes.append({"name": "config", "configMap": {"name": config_map}})
    if secret:
        volumes.append({"name": "secret", "secret": {"secretName": secret}})
    container: dict[str, Any] = {
        "name": "web",
        "image": IMAGE,
        "imagePullPolicy": "Never",
        "command": ["sh", "-c", script],
        "ports": [{"containerPort": port}],
        "volumeMounts": [{"name": each["name"], "mountPath": f"/{each['name']}"} for each in volumes],
    }
    if readiness_probe:
        probe = {"httpGet": {"path": "/ready", "port": port}, "periodSeconds": 1, "failureThreshold": 2}
        container["readinessProbe"] = probe
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": dict(labels or {})},
        "spec": {"nodeName": node, "terminationGracePeriodSeconds": 1, "containers": [container], "volumes": volumes},
    }
