"""`doctor --offline-ready`: checks what would not survive if the node rebooted without the cloud."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from kubewire.api.resources import Resource
from kubewire.errors import ConfigError
from poolapi.contract import AUTONOMY_DURATION, AUTONOMY_FOR_EVER, POOL_LABEL
from yurthub.cli.doctor.findings import CannotTell, Findings, fault, ok, warning
from yurthub.cli.doctor.node import Node
from yurthub.cli.install import files, finding, layout, units
from yurthub.cli.node import obstacles
from yurthub.cli.node.cached import open_cached
from yurthub.cli.node.manifests import DNS, KUBE_PROXY, Manifest
from yurthub.cli.node.pull_records import private_images
from yurthub.cli.node.site_images import SiteImages
from yurthub.diskcache import tables
from yurthub.diskcache.encryption import Keyring
from yurthub.identity.defaults import recall

_RUNTIMES = ("containerd.service", "crio.service")
_READ_BY = {KUBE_PROXY: "discovery.k8s.io/v1/endpointslices", DNS: "/v1/namespaces"}
"""What an add-on cannot start without, besides what kubelet reads too."""
_TIME_SOURCES = ("/sys/class/rtc/rtc0", "/var/lib/systemd/timesync/clock", "/etc/fake-hwclock.data")
_ONLINE = "Run kubelet through the hub once while the link is up."


def _or_else(found: list[tuple[Manifest, obstacles.Obstacle]], well: str) -> Findings:
    yield from (fault(f"pod {pod.name}: {each.cause}", each.remedy) for pod, each in found)
    if not found:
        yield ok(well)


def units_at_boot(node: Node) -> Findings:
    if not units.exists(layout.KUBELET):
        raise CannotTell(f"there is no {layout.KUBELET}")
    needed = [layout.KUBELET, *filter(units.is_active, _RUNTIMES), *([layout.SERVICE] if node.has_unit else [])]
    at_boot = units.started_at_boot()
    for unit in (idle := [each for each in needed if each not in at_boot or units.show(each, "LoadState") != "loaded"]):
        yield fault(f"{unit} does not start at boot", f"Run `systemctl unmask {unit}` and `systemctl enable {unit}`.")
    if not idle:
        yield ok(f"{', '.join(needed)} start at boot")


def _is_in_memory(folder: Path) -> bool:
    device = files.nearest_existing(folder).stat().st_dev
    mounts = [line.split() for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()]
    own = (each for each in mounts if each[2] == f"{os.major(device)}:{os.minor(device)}")
    return any(each[each.index("-") + 1] in ("tmpfs", "ramfs") for each in own)


def cache(node: Node) -> Findings:
    try:
        settings = node.load_settings()
    except ConfigError as error:
        yield fault(str(error), "Correct the configuration, or give doctor the flags that the hub has.")
        return
    with open_cached(settings.disk_cache_path) as cached:
        key = finding.cache_key(settings.cache_key_file, settings.root_dir)
        keyring = Keyring(key, settings.root_dir, may_change=False)
        damaged = [said for _, said in tables.faults(cached.sql, keyring)]
        needed = {
            "list of pods": cached.pods is not None,
            "Node": cached.knows("/v1/nodes", "", settings.node_name),
            "list of Services": cached.has_all("/v1/services"),
        }
        roles = {each.role for each in (cached.pods or {}).values() if not each.is_over}
    excluded = {each.qualified_name for each in settings.cache_exclude_resources}
    unkept = [
        (role, name)
        for role, read in _READ_BY.items()
        if role in roles and (name := Resource.parse(read).qualified_name) in excluded
    ]
    for role, name in unkept:
        yield fault(
            f"the node's {role} needs {name}, which are never cached", "Take that out of --cache-exclude-resources."
        )
    for folder in (
        volatile := list(filter(_is_in_memory, dict.fromkeys([settings.root_dir, settings.disk_cache_path])))
    ):
        yield fault(f"{folder} is in memory, and a reboot would empty it", "Keep it on a disk.")
    if damaged:
        yield fault(f"{len(damaged)} entries cannot be used: {damaged[0]}", "See `yurthub cache verify`.")
    yield from (fault(f"kubelet's {what} is not in the cache", _ONLINE) for what, there in needed.items() if not there)
    if all(needed.values()) and not (damaged or unkept or volatile):
        yield ok("it is sound, and has kubelet's Node, pods and Services")


def images(node: Node) -> Findings:
    with node.with_pods() as (cached, pods):
        image_id: Callable[[str], str] = node.runtime.image_id
        try:
            node.runtime.pods()
        except ConfigError as error:
            yield warning(f"which images are on the node is not known: {error}", "Start it, or see --runtime-endpoint.")
            image_id = str
        private, settings = private_images(), node.settings
        on_node = (lambda _: "") if image_id is str else image_id
        site = SiteImages(settings.root_dir, settings.cache_key_file, cached, on_node)
        found = [(pod, each) for pod in pods for _, each in obstacles.with_images(pod, cached, image_id, private, site)]
    if (sandbox := node.runtime_settings.get("sandboxImage")) and not image_id(sandbox) and site.why_not(sandbox, None):
        yield fault(f"the image {sandbox}, which every pod needs, is not on the node", "Pull or import it.")
    yield from _or_else(
        found,
        "no pod needs the registry for an image that is on the node"
        if image_id is str
        else "every pod's are on the node or in the site",
    )


def volumes(node: Node) -> Findings:
    with node.with_pods() as (cached, pods):
        found = [(pod, each) for pod in pods for each in obstacles.with_volumes(pod, cached)]
    yield from _or_else(found, "every pod's ConfigMaps, Secrets, claims and tokens are in the cache")


def restarts(node: Node) -> Findings:
    with node.with_pods() as (_, pods):
        once = [each for each in pods if each.spec.get("restartPolicy") == "Never"]
    for pod in once:
        yield warning(f"pod {pod.name} has the restartPolicy Never", "Only the cloud can replace it. Use OnFailure.")
    if not once:
        yield ok("kubelet would start every pod again")


def autonomy(node: Node) -> Findings:
    with node.with_pods() as (cached, _):
        found = cached.get("/v1/nodes", "", node.settings.node_name, "AnyObject") or {}
    annotations = found.get("metadata", {}).get("annotations") or {}
    if AUTONOMY_DURATION in annotations or annotations.get(AUTONOMY_FOR_EVER) == "true":
        yield ok(f"the node is annotated for an outage of {annotations.get(AUTONOMY_DURATION, 'any length')[:40]}")
    elif duration := recall(node.settings).pool_duration:
        yield ok(
            f"the manager keeps its pool's pods through an outage of {'any length' if duration == '0' else duration}"
        )
    else:
        fix = f"Give the Node the label {POOL_LABEL}, or the annotation {AUTONOMY_DURATION}=72h."
        yield warning("the cloud would evict this node's pods, and they would end when the link returns", fix)


def boot_time(node: Node) -> Findings:
    if found := next((each for each in _TIME_SOURCES if Path(each).exists()), None):
        yield ok(f"the machine has its time from {found}")
    else:
        fix = "The hub copes, but pods refuse certificates as not yet valid. Install systemd-timesyncd or fake-hwclock."
        yield warning("the machine has no clock that outlasts a reboot, and would start in 1970", fix)
