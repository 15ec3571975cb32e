"""Handles the writes that matter offline. Only Events are queued for later, by `site.events`.

While the cloud answers, a handler can record a write's reply before the client gets it. While the cloud is
unreachable, a handler can answer in its place; if none does, the write gets a 503.

- `handlers`: the `WriteHandler` interface, and `WriteHandlers`, which calls each handler in turn.
- `objects`: records the objects that writes return, so that a caller reads its own writes offline.
- `token_requests`: records the replies to TokenRequests, replays them offline, and makes kubelet replace the replayed
  tokens once the link is back.
- `reviews`: records and replays the answers to TokenReviews and access reviews. `review_questions` reads and writes
  them, `review_store` keeps them, and `review_guard` voids them if a full disk has lost a refusal.

`overlay.local_pods.LivePods` is a handler too, which learns from kubelet's pod status patches.

To handle a new kind of write, subclass `WriteHandler`, override `record` or `replay` (and `reads_body` if they need the
request's body), and add it to the list that `daemon.py` gives to `WriteHandlers`.
"""
