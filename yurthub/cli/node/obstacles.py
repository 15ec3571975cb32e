"""Finds what would keep kubelet from starting a pod's containers while the cloud cannot be reached."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from yurthub.cli.node.cached import Cached
from yurthub.cli.node.manifests import Manifest
from yurthub.cli.node.site_images import SiteImages

_KINDS = {"configmaps": "ConfigMap", "secrets": "Secret", "persistentvolumeclaims": "claim"}
_CLAIM_VERSIONS = ("v1", "v1beta2", "v1beta1")
_FETCH = "Let the pod start once while the link is up, and see that --cache-exclude-resources does not name it."


class Obstacle(NamedTuple):
    """One reason why a pod would not start offline, and what to do about it."""

    cause: str
    remedy: str


def with_images(
    pod: Manifest,
    cached: Cached,
    image_id: Callable[[str], str],
    private: Mapping[str, set[tuple[str, str]]],
    site: SiteImages,
) -> Iterator[tuple[str, Obstacle]]:
    """Yields each obstacle with the container or volume that it concerns. `private` is from `pull_records`."""
    namespace = pod.key[0]
    named = (each.get("name", "") for each in pod.spec.get("imagePullSecrets", ()))
    secrets = {(namespace, name) for name in named if cached.knows("/v1/secrets", namespace, name)}
    for user, image, pull_policy in pod.images():
        if pull_policy == "Always":
            cause = f"{user} always pulls its image {image}"
            remedy = "Let the pod start once while the link is up, or set its pull policy to IfNotPresent."
        elif not (found := image_id(image)):
            cause, remedy = f"the image {image} of {user} is not on the node", "Pull or import it."
        elif found in private and secrets.isdisjoint(private[found]):
            cause = f"kubelet would ask the registry whether {user} may use the private image {image}"
            remedy = "Give the pod a pull secret that exists and is cached, and restart it online."
        else:
            continue
        if why := "its pull policy is Never" if pull_policy == "Never" else site.why_not(image, pod):
            yield user, Obstacle(cause, f"{remedy} The site cannot answer that pull: {why}.")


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
    for signer in pod.certificate_signers():
        cause = f"its podCertificate from {signer} is asked for anew after a reboot, which only the cloud can answer"
        yield Obstacle(cause, "Mount a certificate from a Secret instead.")
    for name in sorted(pod.resource_claims()):
        known = [cached.knows(f"resource.k8s.io/{each}/resourceclaims", namespace, name) for each in _CLAIM_VERSIONS]
        if not any(known):
            remedy = "kubelet reads it only for a new pod, so delete the pod once while the link is up."
            yield Obstacle(f"its ResourceClaim {name} was never cached", remedy)
