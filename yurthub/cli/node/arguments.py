"""Parses the arguments that `yurthub pods`, `logs` and `restart` have in common."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path

from kubewire.errors import ConfigError
from kubewire.runtime import flags
from yurthub import config
from yurthub.cli.install import finding
from yurthub.cli.node.cached import open_cached
from yurthub.cli.node.manifests import Manifest

PodKey = tuple[str, str]


def add_pod(parser: flags.Parser, about_container: str) -> None:
    parser.add_argument(
        "pod", metavar="[NAMESPACE/]POD", help="the namespace is needed only where two pods share a name"
    )
    parser.flag("-c --container", flags.dns_name, "NAME", about_container)


def parse(parser: flags.Parser, arguments: Sequence[str], *switches: str) -> tuple[argparse.Namespace, Path]:
    """Adds the common flags, and returns the parsed arguments with the cache's folder. Raises ConfigError.

    `switches` are the boolean flags that a pod's name may follow.
    """
    parser.flag("-n --namespace", flags.dns_name, "NAME", "only this namespace")
    config.add_flags(parser, ("root-dir", "disk-cache-path"))
    parsed = parser.parse([f"{each}=true" if each in switches else each for each in arguments])
    return parsed, finding.settings_of(parsed)["disk_cache_path"]


def manifests_in(folder: Path) -> tuple[dict[PodKey, Manifest], str]:
    """Returns the cached pods, and a reason if they could not be read."""
    try:
        with open_cached(folder) as cached:
            return cached.pods or {}, "kubelet's list of pods is not in the cache" if cached.pods is None else ""
    except ConfigError as error:
        return {}, str(error)


def chosen_pod(parsed: argparse.Namespace, known: Iterable[PodKey]) -> PodKey:
    """Returns the one `known` pod that the arguments name. Raises ConfigError."""
    namespace, _, name = parsed.pod.rpartition("/")
    namespace, known = namespace or parsed.namespace, set(known)
    found = sorted(each for each in known if each[1] == name and namespace in (None, each[0]))
    if len(found) > 1:
        raise ConfigError(f"several pods have that name: {', '.join(map('/'.join, found))}")
    if not found:
        hint = flags.suggestion(name, [each[1] for each in known if each[1] != name])
        where = f" in namespace {namespace[:64]}" if namespace else ""
        raise ConfigError(f"this node has no pod {name[:253]!r}{where}{hint}; see `yurthub pods`")
    return found[0]


def check_container(name: str, known: Sequence[str]) -> None:
    if name not in known:
        raise ConfigError(f"the pod has no container {name!r} that has run; it has {', '.join(known) or 'none'}")
