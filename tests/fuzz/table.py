"""Every fuzz target, by name."""

from tests.fuzz import delta_stream, leases, node, offline_writes, pool, rules, urls, wire

TARGETS = urls.TARGETS | wire.TARGETS | delta_stream.TARGETS | pool.TARGETS | rules.TARGETS | node.TARGETS
TARGETS |= leases.TARGETS | offline_writes.TARGETS
