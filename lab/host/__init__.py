"""A machine as an operator has it: systemd is its first process, and kubelet and containerd are units.

It is a `lab.node` machine with an /etc of its own, so `yurthub install` can be run on it for real.
"""
