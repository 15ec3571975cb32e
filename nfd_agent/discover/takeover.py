"""Takes over what NFD has left on a Node, by moving NFD's lists of its entries into our ownership record. No I/O.

From then on the entries follow the rules like our own. NFD's built-in labels have no rule, and pods may select nodes by
them, so the record names them too, and each stays for as long as it is true and the worker's configuration allows it.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Set

from kubewire.api.selectors import is_label_value
from nfd_agent.api import ownership
from nfd_agent.api.resources import FEATURE_NAMESPACE, NFD_ANNOTATIONS, qualified
from nfd_agent.discover.node_patches import BUILTIN, Changes, Node, Patch
from nfd_agent.features import builtin_labels
from nfd_agent.features.model import Machine
from nfd_agent.features.worker_config import WorkerConfig
from nfd_agent.rules.evaluation import Evaluation
from nfd_agent.rules.outputs import Outputs, check_label_key

Entry = tuple[str, str]
"""A section of the ownership record, and a key."""
_SECTIONS = {
    "feature-labels": "labels",
    "feature-annotations": "annotations",
    "extended-resources": "resources",
    "taints": "taints",
}
# An NFD that runs with `-instance NAME` puts that name first.
_LIST = re.compile(rf"(?:[^/]+\.)?{re.escape(NFD_ANNOTATIONS)}/({'|'.join(_SECTIONS)})")


def nfds_entries(node: Node) -> Iterator[Entry]:
    """Yields each entry that NFD lists as its own, and that a node may change."""
    for annotation, listed in node.annotations.items():
        if found := _LIST.fullmatch(annotation):
            section = _SECTIONS[found[1]]
            keys = (_key(section, word) for word in listed.split(",") if word)
            yield from ((section, key) for key in keys if _may_change(section, key))


def _key(section: str, word: str) -> str:
    if section == "taints":
        return re.sub("=[^:]*", "", word)
    return word if "/" in word else f"{FEATURE_NAMESPACE}/{word}"


def _may_change(section: str, key: str) -> bool:
    try:
        if section == "labels":
            check_label_key(key)
    except ValueError:
        return False
    return not key.startswith((f"{ownership.NAMESPACE}/", f"{NFD_ANNOTATIONS}/"))


def explained(node: Node, evaluation: Evaluation, machine: Machine) -> set[Entry]:
    """Returns those of NFD's entries that a rule which ran, or a built-in label, accounts for.

    Any other may come from something that NFD could run or read and we cannot.
    """
    known = {
        *evaluation.named,
        *evaluation.outputs.labels,
        *qualified(builtin_labels.possible_labels(machine.features)),
    }
    return {(section, key) for section, key in nfds_entries(node) if key in known}


def take_over(node: Node, only: Set[Entry] | None = None) -> tuple[Patch, Node]:
    """Returns the patch, and the Node as it will then be. Raises ValueError if our record cannot be read."""
    taken = set(nfds_entries(node)) if only is None else only
    record = ownership.read_record(node.annotations)
    taints = {f"{each['key']}:{each['effect']}": each.get("value", "") for each in node.taints}
    present = {"labels": node.labels, "annotations": node.annotations, "resources": node.capacity, "taints": taints}
    for section, key in sorted(taken):
        if key in present[section]:
            record.setdefault(section, {})[key] = present[section][key]
            if section == "labels" and key.startswith(builtin_labels.PREFIXES):
                record.setdefault(BUILTIN, {})[key] = ""
    changes: Changes = {ownership.ANNOTATION: ownership.write_record(record)}
    for annotation, listed in node.annotations.items():
        if found := _LIST.fullmatch(annotation):
            section = _SECTIONS[found[1]]
            left = [word for word in listed.split(",") if word and (section, _key(section, word)) not in taken]
            changes[annotation] = ",".join(left) or None
    annotations = {key: value for key, value in (node.annotations | changes).items() if value is not None}
    body = {"metadata": {"resourceVersion": node.version, "annotations": changes}}
    return Patch(body), dataclasses.replace(node, annotations=annotations)


def with_inherited_labels(outputs: Outputs, node: Node, machine: Machine) -> Outputs:
    """Adds the built-in labels that were taken over, with their present values. Raises ValueError as `take_over`."""
    inherited = ownership.read_record(node.annotations).get(BUILTIN, {}).keys()
    if not inherited:
        return outputs
    possible, unknown = machine.inheritable, set()
    if possible is None:  # otherwise the machine names what is unknown, by its configuration
        possible = qualified(builtin_labels.possible_labels(machine.features))
        unknown = set(qualified(builtin_labels.unknown_labels(machine, WorkerConfig(denied_cpu_flags=frozenset()))))
    true = {key: possible[key] for key in inherited if key in possible and is_label_value(possible[key])}
    return dataclasses.replace(outputs, labels=true | outputs.labels, undecided=outputs.undecided | unknown)
