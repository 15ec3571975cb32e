"""Runs a machine as an operator has it: systemd is its first process, and kubelet and containerd are units.

It is a `lab.node` machine with an /etc of its own, so `yurthub install` can be run on it for real.

- `machine` boots systemd, and `host` joins that machine to a cluster as kubeadm would.
- `checkout` makes a bundle of this checkout to install there.
"""

from lab.host.host import Host, start_host
from lab.host.machine import missing

__all__ = ["Host", "missing", "start_host"]
