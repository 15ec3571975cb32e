"""Finds what would keep kubelet from starting a pod's containers while the cloud cannot be reached."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from yurthub.cli.node.cached import Cached
from yurthub.cli.node.manifests import Manifest, Object

_KINDS = {"configmaps": "ConfigMap", "secrets": "Secret", "persistentvolumeclaims": "claim"}
_FETCH = "Let the pod start once while the link is up, and see that --cache-exclude-resources does not name it."


class Obstacle(NamedTuple):
    """One reason why a pod would not start offline, and what to do about it."""

    cause: str
    remedy: str


def with_images(containers: Iterable[Object], has_image: Callable[[str], bool]) -> Iterator[Obstacle]:
    for each in containers:
        name, image = each["name"], each.get("image", "")
        if each.get("imagePullPolicy") == "Always":
            remedy = "Set imagePullPolicy: IfNotPresent, unless the registry is on the site."
            yield Obstacle(f"container {name} always pulls its image {image}", remedy)
        elif not has_image(image):
            yield Obstacle(f"the image {image} of container {name} is not on the node", "Pull or import it.")


def with_volumes(pod: Manifest, cached: Cached) -> Iterator[Obstacle]:
    """Yields the obstacles among the pod's volumes, its tokens, and the sources of its environment variables."""
    namespace = pod.key[0]
    for resource, name, optional in pod.references():
        exists = cached.knows(f"/v1/{resource}", namespace, name)
        if exists is None:
            yield Obstacle(f"its {_KINDS[resource]} {name} was never cached", _FETCH)
        elif not exists and not optional:
            yield Obstacle(f"its {_KINDS[resource]} {name} does not exist", "Create it, or mark it optional.")
        elif resource == "persistentvolumeclaims":
            claim = cached.get(f"/v1/{resource}", namespace, name, "Claim") or {}
            volume = claim.get("spec", {}).get("volumeName", "")
            if not cached.knows("/v1/persistentvolumes", "", volume):
                yield Obstacle(f"the volume of its claim {name} was never cached", _FETCH)
    for audience, seconds in sorted(pod.tokens()):
        if not cached.has_token(pod.metadata["uid"], audience, seconds):
            yield Obstacle(f"its token for {audience or 'the apiserver'} was never cached", _FETCH)
