"""Bounds what rules and files may ask for. docs/nfd-reference.md states each limit."""

from kubewire.limits import KIB, MIB

EXPANDED_FILE = 4 * MIB
LOCAL_FILE = 64 * KIB
HOST_FILE = 16 * MIB

RULE_STEPS = 500_000
PASS_STEPS = 10_000_000
PATTERN = 4 * KIB
PATTERN_MEMORY = 1 * MIB
TEMPLATE = 64 * KIB
TEMPLATE_DEPTH = 32
TEMPLATE_TEXT = 256 * KIB

ENTRIES = 1000
"""The most labels, annotations, taints or extended resources that are set on one object, for each kind."""
DERIVED_LABELS = 500
"""The most labels of each kind that lists, combines or counts on one ManagedCluster, beside its ENTRIES."""
LISTED_VALUES = 32
"""A label with more values, such as a serial number, has none of them listed or counted."""
ANNOTATION_VALUE = 1 * KIB
RECORD = 96 * KIB
"""The ownership record's size. Annotations are stored again in it, and an object's may take only 256 KiB in all."""
