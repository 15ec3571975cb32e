"""Counts the site's requests from the apiserver's audit log."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from lab.kubeadm import KubeadmCluster

_POLICY, _FOLDER = "/etc/kubernetes/pki/audit.json", "/var/log/audit"
_RULES = [{"level": "None", "userGroups": ["kubeadm:cluster-admins", "system:masters"]}, {"level": "Metadata"}]
_STAGES = {"omitStages": ["ResponseStarted", "ResponseComplete"]}
FILES = {_POLICY: json.dumps({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": _RULES} | _STAGES)}
FLAGS = {"audit-policy-file": _POLICY, "audit-log-path": f"{_FOLDER}/log", "audit-log-maxsize": "10000"}
VOLUME = {"name": "audit", "hostPath": _FOLDER, "mountPath": _FOLDER, "pathType": "DirectoryOrCreate"}


class AuditLog:
    """Reads the requests that came from one address."""

    def __init__(self, cluster: KubeadmCluster, source: str) -> None:
        self._path, self._source = cluster.cloud.machine.var_log / "audit" / "log", source

    def position(self) -> int:
        return self._path.stat().st_size

    def requests(self, since: int = 0) -> Iterator[dict[str, Any]]:
        with self._path.open("rb") as log:
            log.seek(since)
            for line in log:
                is_whole = line.startswith(b'{"kind":"Event"') and line.endswith(b"\n")
                if is_whole and (request := json.loads(line))["sourceIPs"][-1] == self._source:
                    yield request

    def count(self, since: int) -> dict[str, int]:
        """Returns how many there were of each program, verb and resource."""
        return dict(Counter(map(_kind, self.requests(since))))


def _kind(request: dict[str, Any]) -> str:
    about = request.get("objectRef", {})
    resource = "/".join(about[each] for each in ("resource", "subresource") if each in about)
    program = request.get("userAgent", "unnamed").partition("/")[0].partition("-shop-")[0]
    return f"{program} {request['verb']} {resource or request['requestURI'].partition('?')[0]}"
