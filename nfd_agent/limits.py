"""Bounds on what rules and files may ask for. docs/nfd-reference.md states each one."""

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
"""Of one kind on one object: labels, annotations, taints or extended resources."""
ANNOTATION_VALUE = 1 * KIB
RECORD = 96 * KIB
"""Annotations count twice, as themselves and in the record, and an object's may take 256 KiB together."""
