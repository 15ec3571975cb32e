"""Reaching the cloud through a neighbour while the hub's own link is down.

Each hub that takes part adds a note to its reports, and the coordinator shows all notes to all members.

- `roster`: who takes part and who offers a link, as last heard.
- `lender`: the port on which members get a tunnel to this hub's apiservers.
- `tunnel`: one such connection.
- `borrower`: when this hub takes a neighbour's link, and when it goes back.
- `part`: these together, as the daemon and the management port see them.

The rest of the hub sees only that the link is healthy again. The election alone asks whose link it is.
"""
