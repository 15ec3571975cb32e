"""Makes kubeadm's configuration, and the files of a machine on which Kubernetes' packages have just been installed."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from lab.kubeadm import images, registry
from lab.kubeadm.network import IPV4, IPV6
from lab.node import settings

APISERVER = "api.lab.invalid"
POD_RANGES = {IPV4: "10.244.0.0/16", IPV6: "fd00:244::/56"}
_SERVICE_RANGES = {IPV4: "10.96.0.0/16", IPV6: "fd00:96::/112"}
KUBEADM_DROP_IN = "/etc/lab/kubelet.service.d/10-kubeadm.conf"
"""/etc/lab stands in for /usr/lib/systemd/system."""
# Of a lab node's settings, those that a user namespace on a shared computer needs. The rest are kubeadm's defaults.
_FOR_KUBELET = (
    "featureGates cgroupDriver cgroupsPerQOS oomScoreAdj failSwapOn evictionHard "
    "imageGCHighThresholdPercent localStorageCapacityIsolation"
)
_FOR_KUBE_PROXY = "apiVersion kind conntrack oomScoreAdj"
_ARGUMENTS = "$KUBELET_KUBECONFIG_ARGS $KUBELET_CONFIG_ARGS $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS"
_KUBECONFIGS = "--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf --kubeconfig=/etc/kubernetes/kubelet.conf"
_ENABLED = "[Install]\nWantedBy=multi-user.target\n"

FILES = {
    "/etc/containerd/config.toml": f"""
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{images.SANDBOX}"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
cni = {{ bin_dir = "/opt/cni/bin", conf_dir = "/etc/cni/net.d" }}
registry = {{ config_path = "/etc/containerd/certs.d" }}

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
# All machines share one user's quota of 200 keys.
options = {{ NoNewKeyring = true }}
""",
    f"/etc/containerd/certs.d/{registry.HOST}/hosts.toml": f'[host."http://{registry.HOST}"]\n',
    "/etc/lab/containerd.service": "[Service]\nType=notify\nExecStart=/usr/bin/containerd\nKillMode=process\n"
    f"Delegate=yes\n{_ENABLED}",
    "/etc/lab/kubelet.service": "[Unit]\nStartLimitIntervalSec=0\nAfter=containerd.service\n"
    f"[Service]\nExecStart=/usr/local/bin/kubelet\nRestart=always\nRestartSec=2\n{_ENABLED}",
    KUBEADM_DROP_IN: f"""
[Service]
Environment="KUBELET_KUBECONFIG_ARGS={_KUBECONFIGS}"
Environment="KUBELET_CONFIG_ARGS=--config=/var/lib/kubelet/config.yaml"
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
EnvironmentFile=-/etc/default/kubelet
ExecStart=
ExecStart=/usr/local/bin/kubelet {_ARGUMENTS}
""",
}


@dataclass(frozen=True)
class Changes:
    """Holds what a cluster sets differently from the lab's usual one."""

    cluster: Mapping[str, object] = field(default_factory=dict)
    """Replaces these fields of kubeadm's ClusterConfiguration."""
    kubelet: Mapping[str, object] = field(default_factory=dict)
    """Replaces these fields of the KubeletConfiguration."""
    files: Mapping[str, str] = field(default_factory=dict)
    """Are written to the control-plane node before kubeadm runs."""


def _some(text: str, names: str) -> dict[str, object]:
    return {name: json.loads(text)[name] for name in names.split()}


def for_init(version: str, address: str, families: Sequence[str], features: Sequence[str], changes: Changes) -> str:
    """Returns the file for `kubeadm init --config`. `features` are gates to turn on, with the alpha APIs."""
    kubeadm = {"apiVersion": "kubeadm.k8s.io/v1beta4"}
    cluster = {
        "kubernetesVersion": version,
        "controlPlaneEndpoint": f"{APISERVER}:6443",
        "imageRepository": registry.HOST,
        "etcd": {"local": {"imageTag": images.ETCD_TAG}},
        "dns": {"imageTag": images.DNS_TAG},
        "networking": {
            "podSubnet": ",".join(POD_RANGES[each] for each in families),
            "serviceSubnet": ",".join(_SERVICE_RANGES[each] for each in families),
        },
    }
    timeouts = {"kubeletHealthCheck": "1m", "controlPlaneComponentHealthCheck": "2m"}
    kubelet: dict[str, Any] = _some(settings.kubelet("", 0), f"apiVersion kind {_FOR_KUBELET}")
    kubelet["featureGates"] |= dict.fromkeys(features, True)
    flags = {"feature-gates": ",".join(f"{each}=true" for each in features), "runtime-config": "api/alpha=true"}
    apiserver = {"extraArgs": [{"name": name, "value": value} for name, value in flags.items() if features]}
    init = {"kind": "InitConfiguration", "timeouts": timeouts, "localAPIEndpoint": {"advertiseAddress": address}}
    documents = [
        kubeadm | init,
        kubeadm | {"kind": "ClusterConfiguration", "apiServer": apiserver} | cluster | dict(changes.cluster),
        kubelet | {"enforceNodeAllocatable": ["none"]} | dict(changes.kubelet),
        _some(settings.kube_proxy(""), _FOR_KUBE_PROXY),
    ]
    return yaml.safe_dump_all(documents)
