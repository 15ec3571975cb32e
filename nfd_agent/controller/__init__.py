"""Runs `aggregate`, `discover` and `sync-rules` in the same way.

- `job` is their base class: some informers, and a reconcile step.
- `runner` repeats the step when something changes, or runs it once.
- `management` serves a running job's health, status and metrics.
"""
