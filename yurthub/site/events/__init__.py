"""Keeps the Events that are written offline, and delivers them when the link returns.

`handler.OfflineEvents` is the entry point, and the only module that a hub loads before it has an Event to keep. It
starts a `backlog.EventBacklog` then, and ends it once the journal is empty again.

- Taking an Event: `backlog` answers a POST or a PATCH. `event` reads, merges and writes Events of both APIs.
- Storing it: `journal` is the SQLite file, whose format is in `tables`. `shares` chooses what is dropped for room.
- Delivering it: `delivery` sends one Event at a time, when `pace` allows that, with a token from `credentials`.
- `tally` counts what became of the Events.
"""
