"""What a site keeps for itself, so that it needs no cloud.

- `leases`: serves the Leases that live in the site.
- `events`: a journal of the Events that are written offline, and their delivery.
"""
