"""Puts the egress proxy beside the apiserver on a control-plane node of kubeadm, and takes it away again.

The proxy is a systemd unit, so it starts with no kubelet, image, scheduler or admission webhook. Its socket is a unit
too, in which the apiserver's connections wait while the proxy restarts.

- `steps`: the two commands, from top to bottom.
- `service`: the proxy's files and units.
- `credential`: its certificate and its rights.
- `kubeadm`: the changes to the apiserver's manifest and to kubeadm's ClusterConfiguration.
- `apiserver`: this machine's apiserver, and waiting for it.
- `layout`: where everything is.
"""
