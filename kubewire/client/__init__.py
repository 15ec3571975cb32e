"""An HTTP client for long Kubernetes streams on a poor link, and a REST client on top of it.

    rest.RestClient -> session.Session -> http2 or http1 -> dial.Channel -> the server

- `rest` builds requests, decodes replies and honours `retry_after`. It sends through any function that it is given.
- `apiclient` is a RestClient with a session of its own, made from a `kubeconfig` or a service account. Start there.
- `session` pools connections and fails over between servers. It speaks `http2` where the server offers it, and `http1`
  where not and for upgrades. Both stream in each direction with back-pressure, and share the types in `messages`.
- `header_table` chooses the headers that HTTP/2 abbreviates, and `keep_alive` learns how long a path lets it be quiet.
- `dial` opens a TLS connection, directly or through a proxy. `proxies` chooses the proxy.
- `leader_election` elects one replica through a Lease.
"""
