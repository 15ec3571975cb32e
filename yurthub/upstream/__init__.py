"""The hub's connection to the apiservers (the cloud), and the health of that link.

Proxied requests and the hub's own both go through `CloudClient.send`, then `tenant`, `refusals` and `balancer`. A
suspicious reply makes `Link` run a health check. The rest of the hub reads `Link.healthy` and `Link.down` to decide
whether to serve offline.

- `client`: holds the connections, and sends a request as the node or as another caller.
- `link`: sends heartbeats, and says whether the link is healthy or down.
- `health_check`: tells a cloud that works from one that only answers.
- `balancer` spreads requests over several apiservers, and `apiservers` checks which are ready.
- `informers`: informers for the hub's own small watches.
- `published`: watches the ConfigMaps that the chart and the manager publish.
- `token_review`: asks whose a token is.
- `tenant`: replaces kube-system's tokens with the tenant's, on a tenant's node.
- `refusals`: repeats a 401 to a caller that keeps retrying, and keeps it off the shared connection.
- `timekeeping`: carries the cloud's time across a reboot.
- `meters`: counts received bytes by resource and source.
"""
