"""Keeps the cloud's last answer to each review in the offline cache, and drops those that no longer hold.

Each answer is one encrypted collection, under its caller's owner and the digest of its question.
"""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import msgspec

from kubewire.limits import KIB
from yurthub.diskcache.keys import Key, Kind
from yurthub.diskcache.store import CacheStore, StoredObject
from yurthub.diskcache.tables import Collection
from yurthub.diskcache.tokens import TokenOwners, caller_with, claims_of
from yurthub.diskcache.writes.review_guard import ReviewGuard
from yurthub.diskcache.writes.review_questions import TOKEN_REVIEWS, Answer, Json, Question

MOST_GRANTED, MOST_REFUSED = 512, 128
"""The limits for one owner and one kind of review."""
LARGEST_STATUS = 32 * KIB
"""It includes what is kept of the question, since the caller chooses that."""
_TOKEN = "token "


class Verdict(msgspec.Struct, frozen=True):
    """What is stored in the clear beside a review's status. It is a stored format."""

    granted: bool
    subject: str
    decision_digest: str
    expires: float = 0
    """When an accepted token expires, by the cloud's clock; 0 for never."""
    audiences: list[str] = []
    """Those that a TokenReview asked for."""
    format: int = 1


class Kept(NamedTuple):
    """One stored answer."""

    collection: Collection
    verdict: Verdict

    @property
    def key(self) -> Key:
        return self.collection.key

    @property
    def pod(self) -> str:
        return self.collection.held[""].uid


def key_of(owner: str, namespace: str, question: Question) -> Key:
    token = (_TOKEN + caller_with(question.token).credential.hex(),) if question.token else ()
    return Key(Kind.GRANT, owner, str(question.resource), namespace, question.digest, token)


def surplus(answers: Sequence[Kept], most: int) -> Iterator[Key]:
    """Yields the answers to drop so that `most` remain: each time the least used of the user who has the most.

    So the questions about one user, or about tokens that are nobody's, push out only each other.
    """
    left = sorted(answers, key=lambda each: each.collection.used)
    while len(left) > most:
        counts = Counter(each.verdict.subject for each in left)
        largest = max(counts.values())
        yield left.pop(next(place for place, each in enumerate(left) if counts[each.verdict.subject] == largest)).key


def _decision_digest(status: Json) -> str:
    """Hashes a status without its explanations. Of two bindings that allow a request, RBAC names one at random."""
    decision = {name: value for name, value in status.items() if name not in ("reason", "error", "evaluationError")}
    return hashlib.sha256(msgspec.json.encode(decision, order="sorted")).hexdigest()[:32]


def _kept(collection: Collection) -> Kept:
    return Kept(collection, msgspec.json.decode(collection.about, type=Verdict))


class ReviewStore:
    """Stores and finds the answers. A change takes effect at once, and the cache saves it."""

    def __init__(self, store: CacheStore, tokens: TokenOwners) -> None:
        self._store, self._tokens = store, tokens
        self._reviewers = {key.owner for key in store.collections if key.resource == str(TOKEN_REVIEWS)}
        """The owners that have made TokenReviews."""
        self._first_expiry = 0.0
        self.guard = ReviewGuard(store)
        for key in [] if self.guard.vouches else [key for key in store.collections if key.is_review]:
            self.withdraw(key)

    def withdraw(self, key: Key) -> None:
        """Drops an answer that may no longer be true."""
        if key in self._store.collections:
            self._store.drop(key)
            self.guard.withdrawn()

    def find(self, key: Key) -> Kept | None:
        collection = self._store.collections.get(key)
        return _kept(collection) if collection else None

    async def status(self, key: Key) -> Json | None:
        if not (kept := self.find(key)):
            return None
        self._store.touch(kept.collection)
        bodies = await self._store.read(kept.collection)
        if not bodies or self.find(key) != kept:  # it may have been replaced during the read
            return None
        return msgspec.json.decode(bodies[""], type=Json)

    def take(self, key: Key, question: Question, answer: Answer) -> None:
        earlier, status = self.find(key), msgspec.json.encode(answer.status, order="sorted")
        if earlier and earlier.verdict.granted and not answer.granted and question.token:
            # The token is no better for whoever else has asked about it.
            for other in [each.key for each in self._token_reviews() if each.key.name == key.name and each.key != key]:
                self.withdraw(other)
        size = len(status) + len(msgspec.json.encode([answer.pod, question.audiences]))
        if size > LARGEST_STATUS or (answer.granted and self._tokens.is_gone(answer.pod)):
            self.withdraw(key)
            return
        verdict = Verdict(
            answer.granted,
            (answer.subject or (earlier.verdict.subject if earlier else ""))[:256],
            _decision_digest(answer.status),
            claims_of(question.token).exp if answer.granted else 0,
            question.audiences if answer.granted else [],
        )
        if earlier and earlier.verdict == verdict:
            self._store.touch(earlier.collection)
            return
        alike = [
            kept
            for each in self._store.group(Kind.GRANT, key.owner, key.resource)
            if each.key != key and (kept := _kept(each)).verdict.granted == answer.granted
        ]
        dropped = list(surplus(alike, (MOST_GRANTED if answer.granted else MOST_REFUSED) - 1))
        for each in dropped:
            self._store.drop(each)
        # Anybody can show kubelet a made-up token. Once those fill their room, they no longer cause a write each.
        due = bool(answer.granted or earlier or not dropped)
        # An answer that was dropped for room is on disk until that has been saved, and may be a yes.
        may_end_a_yes = earlier.verdict.granted if earlier else self._store.is_due(lambda each: each == key)
        self._store.replace(key, msgspec.json.encode(verdict), 0, {"": StoredObject(0, answer.pod, status)}, due=due)
        if may_end_a_yes and not answer.granted:
            self.guard.withdrawn()
        self.guard.wanted()
        if question.token:
            self._reviewers.add(key.owner)
            self._first_expiry = min(self._first_expiry, verdict.expires or math.inf)

    def accepted_tokens_of(self, pod: str) -> list[Kept]:
        found = (_kept(each) for each in self._token_reviews() if each.held[""].uid == pod)
        return [each for each in found if each.verdict.granted]

    def forget_caller(self, owner: str, resource: str, namespace: str) -> None:
        """Drops the answers that a caller may no longer ask for."""
        for each in list(self._store.group(Kind.GRANT, owner, resource)):
            if each.key.namespace == namespace:
                self.withdraw(each.key)

    def forget_pods(self, uids: Container[str]) -> None:
        for key, collection in list(self._store.collections.items()):
            if key.is_review and collection.held[""].uid in uids:
                self.withdraw(key)

    def forget_token(self, credential: bytes) -> None:
        """Drops the acceptances of a token that got a 401. One for another audience gets that anyway, and stays."""
        term = (_TOKEN + credential.hex(),)
        for each in [_kept(each) for each in self._token_reviews() if each.key.selectors == term]:
            if each.verdict.granted and not each.verdict.audiences:
                self.withdraw(each.key)

    def forget_expired(self, time: float) -> None:
        """Drops the acceptances of the tokens that had expired at that time.

        As in `TokenOwners`, a local pod's newest token stays, since kubelet would be given it again after a reboot.
        """
        if time <= self._first_expiry:
            return
        self._first_expiry = math.inf
        for each in [kept for collection in self._token_reviews() if (kept := _kept(collection)).verdict.expires]:
            credential = bytes.fromhex(each.key.selectors[0].removeprefix(_TOKEN))
            if each.verdict.expires < time and not self._tokens.known(credential):
                self.withdraw(each.key)
            else:
                self._first_expiry = min(self._first_expiry, each.verdict.expires)

    def _token_reviews(self) -> Iterator[Collection]:
        for owner in self._reviewers:
            yield from self._store.group(Kind.GRANT, owner, str(TOKEN_REVIEWS))
