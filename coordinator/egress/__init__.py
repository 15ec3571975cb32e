"""The egress proxy: it runs beside an apiserver, and makes the connections of its egress selector's `cluster` traffic.

Only a connection to the kubelet of a node with a tunnel goes to a gateway. Webhooks, aggregated APIs, pods, Services
and all other nodes are dialled directly, so they need neither a gateway nor the API.

- `server` answers the apiserver's CONNECTs on a Unix socket, and `routes` decides where each one goes.
- `cluster` watches the Nodes, the chart's settings and the gateways' addresses.
- `gateways` keeps a connection to each gateway, and finds the one that has a node's hub.
- `hosts_file` lets the apiserver resolve nodes' names, which it insists on for `nodes/proxy`.
- `command` has the flags, and `daemon` puts the parts together.
- `install` sets all of it up on a control-plane node of kubeadm.
"""
