"""Runs a real Kubernetes node whose programs reach the apiserver only through its hub.

    kubelet, kube-proxy, CoreDNS -> hub -> `hub.link` -> kube-apiserver
       containerd, runc, pods

All but the hub run in the user, network, mount and pid namespaces of a `machine`, which `init` makes anew
at each boot. The hub joins only the network. That network has no interface to the outside: the lab's own
process carries the link out, and the hub's and kubelet's ports in, through sockets that it opens on both sides.
Nodes that are plugged into one `lan` also reach each other.

- `lifecycle` starts and stops a node, `requirements` checks that it can run, and `registration` admits it.
- `network` gives it addresses, `settings` configures its programs, and `runtime` asks containerd what runs.
- `image` is the one container image. `pods` and `add_ons` make pods of it, and `product` mounts this checkout in them.
"""

from lab.node.lan import Lan, start_lan
from lab.node.lifecycle import Node, add_hub_beside, start_node
from lab.node.pods import web_pod
from lab.node.requirements import missing
from lab.node.runtime import Container

__all__ = ["Container", "Lan", "Node", "add_hub_beside", "missing", "start_lan", "start_node", "web_pod"]
