"""A real Kubernetes node whose programs reach the apiserver only through its hub.

    kubelet, kube-proxy, CoreDNS -> hub -> `hub.link` -> kube-apiserver
       containerd, runc, pods

All but the hub run in the user, network, mount and pid namespaces of a `machine`, which `init` makes anew
at each boot. The hub joins only the network. That network has no interface to the outside: the lab's own
process carries the link out, and the hub's and kubelet's ports in, through sockets that it opens on both sides.
"""

from lab.node.lifecycle import Node, add_hub_beside, start_node
from lab.node.pods import web_pod
from lab.node.requirements import missing
from lab.node.runtime import Container

__all__ = ["Container", "Node", "add_hub_beside", "missing", "start_node", "web_pod"]
