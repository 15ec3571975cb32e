"""`yurthub pods`: lists this node's pods as the runtime reports them, or the pool's as its hubs do."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kubewire.errors import ConfigError
from kubewire.runtime import flags
from kubewire.runtime.program import print_table, printable
from yurthub.admin.control_socket import SiteView, ask_site
from yurthub.cli.node import arguments, runtime
from yurthub.cli.node.manifests import Manifest

Row = dict[str, Any]
_LOCAL = ("namespace", "name", "ready", "containers", "status", "restarts", "address")
_POOL = ("node", "namespace", "name", "ready", "address", "note")


def run(given: Sequence[str]) -> int:
    about = "Lists the pods of this node as they are now. Exits with 1 if a part of the answer is missing."
    parser = flags.Parser(prog="yurthub pods", description=about)
    parser.flag("--pool", flags.boolean, "BOOL", "those of every node of the pool, as their hubs tell", default="false")
    parser.flag("-o --output", flags.one_of("text", "json"), "FORMAT", "text or json", default="text")
    runtime.add_flag(parser)
    parsed, cache = arguments.parse(parser, given)
    rows, gaps = of_pool(cache) if parsed.pool else of_node(cache, runtime.Runtime(parsed.runtime_endpoint))
    rows = [each for each in rows if parsed.namespace in (None, each["namespace"])]
    if parsed.output == "json":
        print(json.dumps({"pods": rows, "problems": gaps}, indent=2))
        return int(bool(gaps))
    columns = _POOL if parsed.pool else _LOCAL
    if rows:
        print_table([[name.upper() for name in columns], *([_cell(each[name]) for name in columns] for each in rows)])
    elif not gaps:
        print("No pods.")
    for each in gaps:
        print(f"yurthub: {printable(each)}", file=sys.stderr)
    return int(bool(gaps))


def _cell(value: object) -> str:
    if value is None or isinstance(value, bool):
        return {None: "?", True: "yes", False: "no"}[value]
    return printable(str(value)) or "-"


def _site(cache: Path) -> SiteView:
    if view := ask_site(cache):
        return view
    raise ConfigError(f"no hub is running on the cache in {cache}")


def of_pool(cache: Path) -> tuple[list[Row], list[str]]:
    """Returns a row for each pod of the pool, and a sentence for each gap in that answer. Raises ConfigError."""
    view, rows = _site(cache), []
    gaps = [f"the other nodes are not being heard: {view.problem}"] if view.problem else []
    for node in view.nodes:
        unheard = bool(view.problem) and node.node != view.node
        note = "its node is silent" if node.silent else "as last heard" if unheard else ""
        if node.pods is None:
            gaps.append(f"the pods of {node.node} are not known{', and it is silent' * node.silent}")
        for pod in sorted(node.pods or (), key=lambda each: (each.namespace, each.name)):
            named = {"node": node.node, "namespace": pod.namespace, "name": pod.name, "uid": pod.uid}
            rows.append(
                named | {"ready": None if note else pod.ready, "address": ",".join(pod.addresses), "note": note}
            )
    return rows, gaps


def of_node(cache: Path, containers: runtime.Runtime) -> tuple[list[Row], list[str]]:
    """Like `of_pool`, for this node. Each of its sources (the cache, the hub and the runtime) may fail alone."""
    manifests, problem = arguments.manifests_in(cache)
    gaps = [f"pods that have not started are left out: {problem}"] if problem else []
    running, told = None, {}
    try:
        view = _site(cache)
        told = {
            (pod.namespace, pod.name): pod for each in view.nodes if each.node == view.node for pod in each.pods or ()
        }
    except ConfigError as error:
        gaps.append(f"readiness is not known: {error}")
    try:
        running = containers.pods()
    except ConfigError as error:
        gaps.append(f"the containers' state is not known: {error}")
    rows = []
    for key in sorted({*manifests, *(key for key, pod in (running or {}).items() if pod.sandbox)}):
        manifest, pod, word = manifests.get(key), (running or {}).get(key), told.get(key)
        if manifest and pod and not manifest.is_static and pod.uid != manifest.metadata["uid"]:
            pod = None  # an earlier one of that name
        row: Row = {
            "namespace": key[0],
            "name": key[1],
            "uid": manifest.metadata["uid"] if manifest else pod and pod.uid,
        }
        row |= (
            dict.fromkeys(("containers", "status", "restarts"))
            if running is None
            else _state(manifest, pod, containers)
        )
        address = (pod and containers.address(pod)) or ",".join(word.addresses if word else ())
        rows.append(row | {"ready": word and word.ready and row["status"] in (None, "Running"), "address": address})
    return rows, gaps


def _state(manifest: Manifest | None, pod: runtime.Pod | None, containers: runtime.Runtime) -> Row:
    held = pod.containers if pod else {}
    names = manifest.lasting if manifest else [name for name, each in held.items() if each.running] or list(held)
    up = [name for name in names if name in held and held[name].running]
    ended = [each for each in held.values() if each.ended]
    if manifest and "deletionTimestamp" in manifest.metadata:
        status = "Terminating"
    elif names and up == names:
        status = "Running"
    elif any(each.running for name, each in held.items() if name not in names):
        status = "Init"
    elif code := next(filter(None, map(containers.exit_code, ended)), 0):
        status = f"Error ({code})"
    elif any(each.name in names for each in ended):
        status = "Exited"
    else:
        status = manifest.phase if manifest and manifest.is_over else "Pending"
    return {
        "containers": f"{len(up)}/{len(names)}",
        "status": status,
        "restarts": sum(each.attempt for each in held.values()),
    }
