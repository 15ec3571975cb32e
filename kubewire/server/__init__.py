"""The daemons' HTTP server. It answers errors with a Kubernetes Status, and bounds its clients' memory.

    client -> `tls_port` (if the port has TLS) -> `connection` -> `listener` -> the program's handler

- `listener.listen` serves a handler on a port, and turns each ApiError that it raises into a Status. Start there.
- `connection` and `tls_port` report to `memory_budget` what each slow client or unfinished handshake holds. The budget
  closes the oldest clients when the total is too large.
- `management` has the routes for health, status and metrics.
- `web` re-exports the parts of aiohttp's low-level server that are used. Import it in place of `aiohttp.web`.
"""
