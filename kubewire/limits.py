"""Bounds on what a peer may send. docs/reference.md states each one."""

KIB = 1024
MIB = 1024 * KIB

REQUEST_LINE = 64 * KIB
HEADER_FIELD = 32 * KIB
HEADER_COUNT = 100
HEADERS_TOTAL = 128 * KIB
REQUEST_BODY = 3 * MIB  # the apiserver's own
SELECTOR = 16 * KIB
WATCH_EVENT = 16 * MIB
LIST_BODY = 1024 * MIB
HISTORY = 16 * MIB
DOCUMENT = 1 * MIB
DOCUMENT_DEPTH = 32
