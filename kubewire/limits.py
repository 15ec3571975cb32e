"""Bounds on what a peer may send. docs/reference.md states each one."""

from kubewire.capacity import find_capacity

KIB = 1024
MIB = 1024 * KIB
MEMORY, _COUNTS_UNTOUCHED = find_capacity()

REQUEST_LINE = 64 * KIB
HEADER_FIELD = 32 * KIB
HEADER_COUNT = 100
HEADERS_TOTAL = 128 * KIB
REQUEST_BODY = 3 * MIB  # the apiserver's own
SELECTOR = 16 * KIB
WATCH_EVENT = 16 * MIB
LIST_BODY = min(1024 * MIB, MEMORY // 8)  # a list is held several times over while it is decoded
HISTORY = 16 * MIB
DOCUMENT = 1 * MIB
DOCUMENT_DEPTH = 32

CROWD = MEMORY // 4
"""What slow and idle clients may hold together."""
CONNECTION = 16 * KIB
TLS_CONNECTION = (352 if _COUNTS_UNTOUCHED else 96) * KIB  # the loop allocates 256 KiB to read into


def tls_connections(most: int) -> int:
    """That many, or as many as fit into half of the memory."""
    return min(most, MEMORY // 2 // TLS_CONNECTION)
