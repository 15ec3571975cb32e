"""The Leases that live in the site. The hub answers for them as an apiserver would, and keeps them in the pool's store.

    request -> `component` -> `server` -> `rights` -> `replica` -> `client` -> a coordinator

- `routing` says which requests are the site's, and `component` takes those from the proxy. Every hub loads only
  these, and `expiry`, which refuses a watch from another home's resourceVersion.
- `server` answers one request, and `presentation` gives the answer the form that its client asked for.
- `rights` says whether the caller may, by the cloud's decisions.
- `replica` keeps a mirror of the store, and swaps Leases in it, through `client`.

The rest does no I/O:

- `writes` decides what a create, update, patch or delete makes of a Lease. It uses `options`, `patches`,
  `managed_fields` and `validation`.
- `lease` converts a Lease from and to JSON, protobuf and its stored form, and `documents` parses JSON and YAML.
"""
