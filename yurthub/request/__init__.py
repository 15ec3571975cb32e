"""The types that describe one proxied request, which the proxy, the filters and the cache all use.

`proxy.handler` creates a `RequestContext` for each request, and each stage reads it or adds to it. The cloud and disk
back ends produce a `PendingReply`, which `replies.deliver` filters and streams to the client.

- `caller`: who sent the request, either the node or a client with its own credential.
- `context`: the request, and what has been worked out about it so far.
- `replies`: sending a reply, ending a proxied watch cleanly, and the Warning header of an offline answer.
"""
