"""Maps bearer tokens to their owners, as the cloud has confirmed them. Only a token's hash is stored."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Container
from typing import Any

import msgspec

from kubewire.client.messages import bearer
from kubewire.errors import PEER_ERRORS, ApiError
from kubewire.runtime.tasks import SingleFlight, now
from yurthub.diskcache.keys import ANONYMOUS, HUB, NODE, Key, Kind
from yurthub.diskcache.store import CacheStore, StoredObject
from yurthub.request.caller import Caller, unverified_claims
from yurthub.upstream.client import CloudClient
from yurthub.upstream.token_review import User, user_of

MOST_TOKENS = 10_000
MOST_FOR_A_POD, MOST_FOR_AN_OWNER = 8, 64
_KEY = Key(Kind.TOKENS, HUB)
_REVIEW_SECONDS, _RETRY_SECONDS = 15.0, 60.0
_ACCOUNT = "system:serviceaccount:"
POD_UID = "authentication.kubernetes.io/pod-uid"
CREDENTIAL_ID = "authentication.kubernetes.io/credential-id"


class KnownToken(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the cloud has confirmed about one token. It is part of the stored format."""

    owner: str
    expires: float = 0
    """The expiry, by the cloud's clock; 0 for never."""
    pod: str = ""
    """The UID of the pod that it is bound to."""


class Claims(msgspec.Struct):
    """The times in a JWT's payload."""

    exp: float = 0
    iat: float = 0


def account_owner(namespace: str, name: str) -> str:
    return f"{_ACCOUNT}{namespace}:{name}"


def caller_with(token: str) -> Caller:
    return Caller(False, bearer(token))


def _short_digest(value: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:32]


def _owner_of(user: User) -> str:
    """Returns the owner under which a user's entries are cached.

    A service account's name is all that RBAC knows of it. Another user's rights can differ from token to token, so that
    owner includes a hash of the UID, groups and extras.
    """
    if user.username.startswith(_ACCOUNT):
        return user.username
    extra = {name: values for name, values in user.extra.items() if name != CREDENTIAL_ID}
    return f"user:{user.username}#{_short_digest([user.uid, sorted(user.groups), extra])}"


def claims_of(token: str) -> Claims:
    """Reads a JWT's claims without verifying it. Use it only for a token that the cloud has issued or confirmed.

    The claims are needed because kubelet's tokens outlive the expiry that their TokenRequest's reply names.
    """
    return unverified_claims(token, Claims)


class TokenOwners:
    """Knows each token's owner, so that a caller is served its own cache entries while the cloud is unreachable."""

    def __init__(
        self,
        store: CacheStore,
        cloud: CloudClient,
        local_pods: Callable[[], Container[str]],
        is_gone: Callable[[str], bool],
    ) -> None:
        """`local_pods` gives the UIDs of this node's pods, and `is_gone` knows those that have just been deleted."""
        self._store, self._cloud, self._local_pods, self.is_gone = store, cloud, local_pods, is_gone
        self._known: dict[bytes, KnownToken] = {}
        """The known tokens by the credential's hash, in order of use with the most recent last."""
        self._changed = False
        self._unconfirmed: dict[bytes, float] = {}
        self._reviews: SingleFlight[None] = SingleFlight()
        self.on_forgotten: Callable[[bytes], None] = lambda _: None
        self.on_rejected: Callable[[bytes], None] = lambda _: None
        """Called with the hash of each token that gets a 401, also one that is not known."""

    async def load(self) -> None:
        collection = self._store.collections.get(_KEY)
        bodies = (await self._store.read(collection) if collection else None) or {}
        found = {bytes.fromhex(name): msgspec.json.decode(body, type=KnownToken) for name, body in bodies.items()}
        self._known = dict(sorted(found.items(), key=lambda each: each[1].expires))

    async def close(self) -> None:
        await self._reviews.close()

    def keep(self) -> None:
        """Puts the changed table of tokens into the store."""
        self._forget_expired()
        if self._changed or (self._known and _KEY not in self._store.collections):
            items = {
                digest.hex(): StoredObject(1, "", msgspec.json.encode(known)) for digest, known in self._known.items()
            }
            self._store.replace(_KEY, b"", 1, items)
            self._changed = False

    def owner(self, caller: Caller) -> str | None:
        """Returns the owner of this caller's cache entries.

        Returns None for a token that the cloud has never confirmed, or that has expired or been revoked.
        """
        if caller.authorization:
            digest = caller.credential
            known = self._known.pop(digest, None)
            if known is None:
                return None
            self._known[digest] = known
            if 0 < known.expires < self._cloud.time_last_heard:
                self._forget_expired()
            name = known.owner if digest in self._known else None
        else:
            name = NODE if caller.is_node else ANONYMOUS
        if name and caller.impersonation:
            return f"{name} as #{_short_digest(caller.impersonation)}"
        return name

    async def confirm(self, caller: Caller) -> str | None:
        """Like `owner`, but makes a TokenReview for a new token. Call it once the cloud has accepted that token."""
        if owner := self.owner(caller):
            return owner
        scheme, _, token = caller.authorization[0][1].decode(errors="replace").strip().partition(" ")
        digest = caller.credential
        if len(caller.authorization) == 1 and scheme.lower() == "bearer" and now() >= self._unconfirmed.get(digest, 0):
            await self._reviews.join(digest, lambda: self._review(digest, token))
        return self.owner(caller)

    def issued(self, token: str, owner: str, pod: str) -> None:
        """Records a token that the cloud has just issued for the apiserver's own audience."""
        self._learn(caller_with(token).credential, KnownToken(owner, claims_of(token).exp, pod))

    def known(self, digest: bytes) -> KnownToken | None:
        return self._known.get(digest)

    def pods_of(self, owner: str) -> set[str]:
        """Returns the UIDs of the pods to which that owner's known tokens are bound."""
        return {known.pod for known in self._known.values() if known.owner == owner and known.pod}

    async def rejected(self, digest: bytes) -> None:
        """Forgets a token that got a 401. That is saved at once, or a crash would make the token valid again."""
        self.on_rejected(digest)
        if digest in self._known:
            self._forget(digest)
            self.keep()
            await self._store.save()

    def _forget(self, digest: bytes) -> None:
        if self._known.pop(digest, None):
            self._changed = True
            self.on_forgotten(digest)

    def forget_all(self) -> None:
        for digest in list(self._known):
            self._forget(digest)
        self.keep()

    def forget_pods(self, uids: Container[str]) -> None:
        for digest in [digest for digest, known in self._known.items() if known.pod and known.pod in uids]:
            self._forget(digest)

    def _learn(self, digest: bytes, known: KnownToken) -> None:
        if self.is_gone(known.pod):
            return
        self._known[digest], self._changed = known, True
        # Each owner and pod has its own limit, so that no pod can push out another's tokens.
        alike = [each for each, other in self._known.items() if (other.owner, other.pod) == (known.owner, known.pod)]
        for oldest in alike[: -(MOST_FOR_A_POD if known.pod else MOST_FOR_AN_OWNER)]:
            self._forget(oldest)
        if len(self._known) > MOST_TOKENS:
            local = self._local_pods()
            self._forget(next((each for each, other in self._known.items() if other.pod not in local), digest))

    def _forget_expired(self) -> None:
        """Forgets the tokens that had expired when the cloud was last heard, so that none expires in an outage.

        A local pod's newest token always stays, since the pod has no better one.
        """
        time = self._cloud.time_last_heard
        if expired := [digest for digest, known in self._known.items() if 0 < known.expires < time]:
            local = self._local_pods()
            newest: dict[str, float] = {}
            for known in self._known.values():
                newest[known.pod] = max(newest.get(known.pod, known.expires), known.expires)
            for digest in expired:
                known = self._known[digest]
                if known.pod not in local or known.expires < newest[known.pod]:
                    self._forget(digest)

    async def _review(self, digest: bytes, token: str) -> None:
        try:
            user = await user_of(self._cloud, token, _REVIEW_SECONDS)
        except PEER_ERRORS as error:
            if not isinstance(error, ApiError) or error.code not in (401, 403):
                return
            user = None
        if user:
            pod = next(iter(user.extra.get(POD_UID, ())), "")
            self._learn(digest, KnownToken(_owner_of(user), claims_of(token).exp, pod))
        else:
            self._unconfirmed = {each: until for each, until in self._unconfirmed.items() if until > now()}
            self._unconfirmed[digest] = now() + _RETRY_SECONDS
