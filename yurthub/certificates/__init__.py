"""Obtains and renews the hub's certificates. Each key is made on the node, and stays in `<root-dir>/pki`.

Each certificate has a `CertificateManager`, which submits a CSR when the certificate is missing or due, and stores the
result through `credentials.files`.

- `component`: starts the managers, and reports their state.
- `manager` is the renewal loop that they share, and `csr` submits a CSR and waits for it.
- `node`: the node's client certificate, with joining, and recovery after it has expired.
- `authority`: discovers and verifies the cluster's CA before a join.
- `confirmation`: tells the manager in the cloud which key may be used for a recovery.
- `serving`: the certificate of the pods' port.
- `pool`: the client certificate for the coordinator, with the coordinators' addresses.
"""
