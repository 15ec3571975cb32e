"""Defines the subcommands and flags of `nfd-agent`."""

from __future__ import annotations

import math
from typing import Any

from kubewire.api.durations import parse_duration
from kubewire.api.resources import is_dns_label
from kubewire.api.selectors import is_label_value, parse_labels
from kubewire.runtime import flags, logs
from kubewire.runtime.program import release
from nfd_agent.aggregate.settings import parse_combination, parse_counted, parse_resource
from nfd_agent.aggregate.thresholds import DEFAULT_PREFIX, parse_prefix, parse_share
from nfd_agent.features.node_feature import DEFAULT_NAMESPACE

_SWITCH = "BOOL"


def build_parser() -> flags.Parser:
    parser = flags.Parser(
        prog="nfd-agent", description="From a machine's hardware to the cluster that an application lands on."
    )
    parser.add_argument("--version", action="version", version=f"nfd-agent {release()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, (summary, *groups) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        for add_flags in groups:
            add_flags(command)
    return parser


def _namespace(text: str) -> str:
    if not is_dns_label(text):
        raise ValueError(f"{text!r} is not a namespace's name")
    return text


def _secret(text: str) -> tuple[str, str]:
    namespace, slash, name = text.partition("/")
    if not slash:
        raise ValueError(f"{text!r} is not NAMESPACE/NAME")
    return _namespace(namespace), flags.dns_name(name)


def _cluster_id(text: str) -> str:
    if not text or not is_label_value(text):
        raise ValueError(f"{text!r} is not a cluster's id")
    return text


def _pool_duration(text: str) -> float:
    return 0 if text in ("never", "") else parse_duration(text) or math.inf


def _both_clusters(parser: flags.Parser) -> None:
    parser.flag("--kubeconfig", flags.path, "FILE", "the child cluster (default: the pod's service account)")
    parser.flag("--parent-kubeconfig", flags.path, "FILE", "the parent cluster")
    parser.flag("--cluster-id", _cluster_id, "ID", "this cluster's id in the parent")
    parser.flag("--namespace", _namespace, "NAME", "its ManagedCluster's namespace")
    parser.flag(
        "--parent-secret", _secret, "NAMESPACE/NAME", "Clusternet's Secret in the child, in place of those three"
    )


def _lifting(parser: flags.Parser) -> None:
    share = "the share of nodes that must have a label's value, or `any`"
    parser.flag("--labels-aggregate-threshold", parse_share, "SHARE", share, default="0.8")
    prefix = f"labels to lift, and their own threshold; repeatable (default: {DEFAULT_PREFIX})"
    parser.flag("--labels-aggregate-prefix", flags.several(parse_prefix), "PREFIX[=SHARE]", prefix, action="extend")
    combination = "lift a label of this name if one node matches the whole selector; repeatable"
    parser.flag("--same-node", parse_combination, "NAME:SELECTOR", combination, action="append")
    counted = "count the nodes that have each label with this beginning; repeatable"
    parser.flag("--count-nodes", flags.several(parse_counted), "PREFIX", counted, action="extend")
    free = "count how much of this extended resource is free, by watching all pods; repeatable"
    parser.flag("--count-free", flags.several(parse_resource), "RESOURCE", free, action="extend")
    kept = "how long a pool's node counts while it is cut off, as autonomy.poolDuration; 0 for ever, or `never`"
    parser.flag("--pool-duration", _pool_duration, "DURATION", kept, default="72h")


def _aggregate(parser: flags.Parser) -> None:
    delay = "how long a label outlasts its nodes, and a node must be back to give a new one"
    parser.flag("--removal-delay", parse_duration, "DURATION", delay, default="30s")
    backoff = "how long to leave a label that another writer keeps undoing"
    parser.flag("--conflict-backoff", flags.positive_duration, "DURATION", backoff, default="1h")


def _discover(parser: flags.Parser) -> None:
    parser.flag("--kubeconfig", flags.path, "FILE", "the node's credential (default: the pod's service account)")
    parser.flag("--node-name", flags.dns_name, "NAME", "the Node (default: the host name)")
    parser.flag("--rules", flags.path, "FILE", "NodeFeatureRules, or a folder of them; repeatable", action="append")
    parser.flag("--cluster-rules", flags.boolean, _SWITCH, "watch the cluster's rules (default: true without --rules)")
    vendors = "add the node's NodeFeature objects in the cluster (default: as --cluster-rules)"
    parser.flag("--cluster-features", flags.boolean, _SWITCH, vendors)
    parser.flag("--publish-features", _namespace, "NAMESPACE", "keep the node's features there, for `preview`")
    parser.flag("--features", flags.path, "FILE", "read a NodeFeature object instead of the machine")
    parser.flag("--host-root", flags.path, "DIR", "where the machine's /proc, /sys and /etc are (default: /)")
    parser.flag(
        "--interval", flags.positive_duration, "DURATION", "between reads of the machine and files", default="10s"
    )
    parser.flag("--builtin-labels", flags.boolean, _SWITCH, "also set the labels that NFD sets without rules")
    parser.flag("--worker-config", flags.path, "FILE", "NFD's nfd-worker.conf; it turns --builtin-labels on")
    parser.flag("--enable-taints", flags.boolean, _SWITCH, "set the rules' taints")
    parser.flag("--taint-kubeconfig", flags.path, "FILE", "a service account for taints, which a node may not set")
    parser.flag("--print-features", flags.boolean, _SWITCH, "print the machine as a NodeFeature object, and end")
    parser.flag("--prune", flags.boolean, _SWITCH, "remove from the Node all that nfd-agent set, and end")


def _nfd_namespace(parser: flags.Parser) -> None:
    first = "whose NodeFeature objects are merged first"
    parser.flag("--nfd-namespace", _namespace, "NAME", f"the namespace {first}", default=DEFAULT_NAMESPACE)


def _preview(parser: flags.Parser) -> None:
    rules = "NodeFeatureRules, or a folder of them; repeatable"
    parser.flag("-f --filename", flags.path, "FILE", rules, action="append", required=True)
    parser.flag("--strict", flags.boolean, _SWITCH, "end with exit code 1 if it found any problem")


def _election(parser: flags.Parser) -> None:
    parser.flag("--leader-elect", flags.boolean, _SWITCH, "write only while holding a Lease in the child")
    parser.flag("--leader-elect-resource-namespace", _namespace, "NAME", "the Lease's namespace", default="kube-system")
    parser.flag("--leader-elect-resource-name", flags.dns_name, "NAME", "its name (default: nfd-agent-COMMAND)")
    for name, text, default in (
        ("lease-duration", "how long a silent leader keeps the Lease", "15s"),
        ("renew-deadline", "how long a leader goes on without a renewal", "10s"),
        ("retry-period", "between attempts to take or renew it", "2s"),
    ):
        parser.flag(f"--leader-elect-{name}", flags.positive_duration, "DURATION", text, default=default)


def _running(parser: flags.Parser) -> None:
    parser.flag("--once", flags.boolean, _SWITCH, "act once, print the result and end")
    parser.flag("--dry-run", flags.boolean, _SWITCH, "like --once, but write nothing")
    parser.flag("--strict", flags.boolean, _SWITCH, "end such a run with exit code 1 if it found any problem")
    parser.flag("--bind-address", flags.host, "ADDRESS", "for health, status and metrics", default="127.0.0.1")
    parser.flag("--serve-port", flags.integer(0, 65535), "PORT", "their port; 0 turns them off", default="0")
    parser.flag("--log-level", flags.one_of(*logs.LEVELS), "LEVEL", ", ".join(logs.LEVELS), default="info")
    parser.flag("--log-format", flags.one_of(*logs.FORMATS), "FORMAT", " or ".join(logs.FORMATS), default="text")


def _question(parser: flags.Parser) -> None:
    parser.flag("--parent-kubeconfig", flags.path, "FILE", "the parent cluster", required=True)
    parser.flag("--namespace", _namespace, "NAME", "only the ManagedClusters in it (default: all)")


def _match(parser: flags.Parser) -> None:
    parser.flag("-f --filename", flags.path, "FILE", "the Subscription", required=True)
    parser.flag("--name", str, "NAME", "which one, if the file holds several")


def _clusters(parser: flags.Parser) -> None:
    parser.flag("-l --selector", parse_labels, "SELECTOR", "only the clusters with these labels")


def _output(parser: flags.Parser) -> None:
    parser.flag("-o --output", flags.one_of("text", "json"), "FORMAT", "text or json", default="text")


COMMANDS: dict[str, tuple[Any, ...]] = {
    "aggregate": (
        "lift the nodes' common labels to the ManagedCluster",
        _both_clusters,
        _lifting,
        _aggregate,
        _election,
        _running,
        _output,
    ),
    "discover": ("label this node by its hardware and the rules", _discover, _nfd_namespace, _running, _output),
    "sync-rules": ("bring subscribed NodeFeatureRules from the parent", _both_clusters, _election, _running, _output),
    "preview": (
        "show what rules would change on each node, and which Subscriptions would move",
        _preview,
        _both_clusters,
        _lifting,
        _nfd_namespace,
        _output,
    ),
    "match": ("show which clusters a Subscription selects, and why not the others", _question, _match, _output),
    "clusters": ("show each cluster's hardware", _question, _clusters, _output),
}
"""For each subcommand, its summary and then the functions that add its flags."""
