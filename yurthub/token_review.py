"""Asking the cloud whose a token is."""

from __future__ import annotations

import msgspec

from kubewire.entries import decode_json
from yurthub.objects import Asker, answer

_REVIEWS = "/apis/authentication.k8s.io/v1/tokenreviews"


class User(msgspec.Struct):
    username: str = ""
    uid: str = ""
    groups: list[str] = []
    extra: dict[str, list[str]] = {}


class _Verdict(msgspec.Struct):
    authenticated: bool = False
    user: User = msgspec.field(default_factory=User)


class _Review(msgspec.Struct):
    status: _Verdict


async def user_of(asker: Asker, token: str) -> User | None:
    """None for a token that the cloud does not accept. Raises one of PEER_ERRORS."""
    review = {"kind": "TokenReview", "apiVersion": "authentication.k8s.io/v1", "spec": {"token": token}}
    verdict: _Verdict = decode_json(await answer(asker, _REVIEWS, review), _Review).status
    return verdict.user if verdict.authenticated else None
