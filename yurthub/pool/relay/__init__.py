"""Reaches the cloud through a neighbour while the hub's own link is down.

Each hub that takes part adds a `RelayStatus` to its reports, and the coordinator shows them all to every member. A hub
whose link is down opens HTTP CONNECT tunnels to a neighbour that offers its link, and speaks TLS to the apiserver
through them.

- `component`: starts both sides, and reports their status.
- `roster`: which hubs take part, and which offer their link.
- `client`: decides when this hub uses a neighbour's link, and when it goes back to its own.
- `server`: the port on which members get a tunnel to this hub's apiservers, or to the gateway that the chart names.
- `tunnel`: the server's end of one tunnel.

Most of the hub sees only that the link is healthy again. The election prefers a leader with a link of its own, and the
delta stream is not used through a neighbour.
"""
