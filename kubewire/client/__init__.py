"""An HTTP client for long Kubernetes streams on a poor link.

`session.Session` is the way in. It dials (`dial`, `proxies`), and speaks `http2` where the server
offers it and `http1` where not, and for upgrades. Both stream in each direction with back-pressure.
"""
