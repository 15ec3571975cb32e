"""Runs a cluster that real kubeadm has set up, with sites behind NAT. Everything in it is a unit or a pod.

    cloud (control plane) ─┬─ internet ─┬─ router (NAT) ── 192.168.1.0/24 ── till-1, till-2
    registry, workstation ─┘            └─ router (NAT) ── 192.168.1.0/24 ── ...

The machines are those of `lab.host`. The internet and each router are network namespaces of the lab's own, with no
interface to the outside.

- `cluster` runs `kubeadm init`, and is where a test begins. `node` is one machine, and `settings` has its files.
- `network` makes the internet and the routers, and `meter` counts the bytes on a site's link.
- `registry` serves images. `images` makes Kubernetes' own from programs on this computer, since none can be pulled,
  and `base_image` the one that our Containerfile starts from.
"""

from lab.kubeadm.cluster import KubeadmCluster, missing, start_kubeadm_cluster
from lab.kubeadm.network import Router
from lab.kubeadm.node import KubeadmNode

__all__ = ["KubeadmCluster", "KubeadmNode", "Router", "missing", "start_kubeadm_cluster"]
