"""Asks the cloud whose a token is, with a TokenReview."""

from __future__ import annotations

import msgspec

from kubewire.client.rest import RestClient

_REVIEWS = "/apis/authentication.k8s.io/v1/tokenreviews"


class User(msgspec.Struct):
    """The user info in a TokenReview's status."""

    username: str = ""
    uid: str = ""
    groups: list[str] = []
    extra: dict[str, list[str]] = {}


class _ReviewStatus(msgspec.Struct):
    authenticated: bool = False
    user: User = msgspec.field(default_factory=User)


class _Review(msgspec.Struct):
    status: _ReviewStatus


async def user_of(cloud: RestClient, token: str, seconds: float = 0) -> User | None:
    """Returns the token's user, or None if the cloud does not accept the token. Raises one of PEER_ERRORS."""
    review = {"kind": "TokenReview", "apiVersion": "authentication.k8s.io/v1", "spec": {"token": token}}
    verdict = (await cloud.call_as(_Review, "POST", _REVIEWS, review, seconds=seconds)).status
    return verdict.user if verdict.authenticated else None
