"""The image mirror: containerd pulls through the hub, and a layer crosses the link once for the site.

    containerd -> mirror_api -> access -> registry       who may have it, and what a tag means
                             -> downloads -> neighbours  who has the layer, or fetches it
                                          -> registry

A hub fetches only what its own containerd asks for, so no credential ever leaves the node for a neighbour. A layer is
written to the store and checked before containerd gets it. The hub that took it from the registry keeps it.

- `component` opens and shuts the ports. `mirror_api` serves containerd, and `peer_api` the pool's other hubs.
- `setup` is what `yurthub install` has found out about containerd, and the certificate that containerd expects.
- `access` asks the registry, or offline the site's `catalog`s. `manifests` finds and reads manifests.
- `downloads` brings a layer into the `store`, through a `partial` file. `pass_through` does for a full disk.
- `registry` speaks the distribution API to the `hosts` that containerd would use, over `connections`.
- `neighbours` calls the other hubs. `in_use` finds what the site's pods need. `files` does I/O in threads.

These do no I/O: `names` parses requests and references, `records` decides who may have what offline, `choice` who
fetches, `eviction` what is dropped, and `window` how much may be in flight on the link.
"""
