"""Makes the configuration files of a node's programs. Paths are as the node sees them."""

from __future__ import annotations

import json

from lab.node.image import IMAGE
from lab.node.network import POD_RANGE

KUBECONFIG = "/opt/config/kubeconfig"
CONTAINERD_SOCKET = "/run/containerd/containerd.sock"


def containerd() -> str:
    return f"""
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
# The node's root may change none of these.
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
cni = {{ bin_dir = "/opt/config/cni", conf_dir = "/opt/config/cni" }}
"""


def kubelet(dns: str, port: int) -> str:
    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": f"unix://{CONTAINERD_SOCKET}",
        "port": port,
        "tlsCertFile": "/opt/config/kubelet.crt",
        "tlsPrivateKeyFile": "/opt/config/kubelet.key",
        "authentication": {"x509": {"clientCAFile": "/opt/config/ca.crt"}},
        "clusterDNS": [dns],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        "makeIPTablesUtilChains": False,
        # The node has no cgroups of its own.
        "featureGates": {"KubeletInUserNamespace": True},
        "cgroupDriver": "cgroupfs",
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "oomScoreAdj": 0,
        "syncFrequency": "3s",  # so that an edited ConfigMap is mounted soon
        # The real machine's swap, memory and disk are not the node's business.
        "failSwapOn": False,
        "evictionHard": {"memory.available": "0%"},
        "imageGCHighThresholdPercent": 100,
        "localStorageCapacityIsolation": False,
    }
    return json.dumps(settings)


def kube_proxy(name: str, kubeconfig: str = KUBECONFIG) -> str:
    """Returns kube-proxy's configuration. An empty `kubeconfig` makes it one for a pod."""
    settings = {
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": kubeconfig},
        "hostnameOverride": name,
        "mode": "nftables",
        "clusterCIDR": POD_RANGE,
        # Replies between two pods of one bridge then come back through the node, even without br_netfilter.
        "nftables": {"masqueradeAll": True},
        # These belong to the real machine.
        "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
        "oomScoreAdj": 0,
    }
    return json.dumps(settings)


def coredns(address: str = "") -> str:
    """Returns a Corefile that knows only the cluster's names, and has no cache that could hide what the hub serves.

    With no address, it is for a pod.
    """
    if not address:
        return ".:53 {\n    errors\n    ready\n    kubernetes cluster.local in-addr.arpa\n}\n"
    return f"""
.:53 {{
    bind {address}
    errors
    kubernetes cluster.local in-addr.arpa {{
        kubeconfig {KUBECONFIG} yurthub
    }}
}}
"""
