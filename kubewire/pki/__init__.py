"""Certificates, keys and TLS contexts.

    files -> `pem` (Pem, KeyPair) -> `tls` -> an ssl.SSLContext for a client or a server

- `pem` parses and checks certificates and keys, with errors that name the file.
- `tls` builds contexts. It can replace a listener's certificate and CAs while it runs, and can check expiry against a
  time that the caller gives, because an edge machine's clock may be wrong.
- `reloading` polls certificate and credential files, and picks up those that have been replaced.
- `authority` is a small CA that issues certificates.
"""
