"""Reads and writes the Kubernetes wire formats, JSON and protobuf, while parsing as little as it can.

Objects stay in the bytes that the apiserver sent. A reply is split into *items*, each an object as it appears inside a
list, and a new reply is made by putting an envelope around those same bytes.

    reply -> `framing` -> `decoding` -> items -> `objects` (CachedObject) -> `encoding` -> reply

- `framing` splits a watch into frames and inflates gzip. `decoding` reads lists, watch events and Statuses.
- `objects` wraps an item with the few fields that selectors need. `encoding` writes objects, lists and events.
- `schema` lists the protobuf fields that we know, and `protobuf` parses them and converts them to JSON.
- `editing` changes an object in either encoding.
- `forms` splits and joins the replies of any resource, Tables and metadata-only replies included, with no schema.
  `conversion` makes one such form from another. The hub's disk cache is built on these two.
"""
