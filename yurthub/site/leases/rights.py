"""Decides whether a caller may use a Lease of the site, by the cloud's decisions, without depending on the link."""

from __future__ import annotations

import asyncio
from typing import NamedTuple

from kubewire.errors import ApiError, unavailable
from kubewire.runtime.recent import remember
from kubewire.runtime.tasks import TaskOwner, now
from yurthub.authz.authorizer import Attributes, DelegatingAuthorizer, credential_of
from yurthub.request.caller import Caller
from yurthub.site.leases.documents import quoted
from yurthub.site.leases.routing import LEASES
from yurthub.upstream.link import Link

FRESH_SECONDS, USABLE_SECONDS, DENIAL_SECONDS = 60.0, 120.0, 10.0
PATIENCE_SECONDS, RETRY_SECONDS, RELEARN_SECONDS = 2.0, 10.0, 3600.0
_VERBS = ("get", "list", "watch", "create", "update", "patch", "delete")
_MOST_KEPT = 10_000


class Question(NamedTuple):
    """What an access review asks. With no name, it asks about all Leases of the namespace."""

    verb: str
    namespace: str
    name: str

    @property
    def attributes(self) -> Attributes:
        return {"group": LEASES.group, "version": LEASES.version, "resource": LEASES.name} | self._asdict()


class _Decision(NamedTuple):
    allowed: bool
    asked_at: float


class _Review(NamedTuple):
    task: asyncio.Task[bool | ApiError | None]
    began: float


class LeaseRights:
    """Reuses the cloud's decisions for longer than a mirror's reader may, and learns them before they are needed.

    | The decision in memory | The request |
    |---|---|
    | allows, and is under 60 s old | goes on |
    | allows, and is under 120 s old | goes on, and the cloud is asked meanwhile |
    | denies, and is under 10 s old | is refused |
    | is older, or missing | waits up to 2 s for the cloud, and then takes the stored decision |

    Once one review is overdue or has failed, no request that has a stored decision waits for another.
    """

    def __init__(self, authorizer: DelegatingAuthorizer, link: Link) -> None:
        self._authorizer, self._link, self._tasks = authorizer, link, TaskOwner()
        self._decisions: dict[tuple[bytes, Question], _Decision] = {}
        self._reviews: dict[tuple[bytes, Question], _Review] = {}
        self._learn_at: dict[tuple[bytes, str, str], float] = {}
        self._cloud_fails = False
        self._retry_at: dict[tuple[bytes, Question], float] = {}
        authorizer.on_forgotten.append(self._forget)

    @property
    def pending(self) -> int:
        """How many reviews are under way."""
        return len(self._reviews)

    async def close(self) -> None:
        await self._tasks.close()

    async def require(self, caller: Caller, question: Question) -> None:
        """Raises a 401 or a 403 as the apiserver would, or a 503 if that has never answered."""
        allowed = await self._allows(caller, question)
        if allowed is None:
            verb, namespace, name = question
            raise unavailable(
                f"the cloud has never said whether this caller may {verb} the site's Lease {namespace}/{name or '*'}, "
                "and cannot be asked now"
            )
        if not allowed:
            raise _forbidden(self._authorizer.user_name(caller), question)

    def learn(self, caller: Caller, namespace: str, name: str, *, whole_namespace: bool) -> None:
        """Asks in the background about every verb, at most hourly: a standby only reads until the link falls.

        With `whole_namespace` it also asks about all of its Leases, since an outage may bring a new name.
        """
        key = (credential_of(caller), namespace, name)
        if self._link.down or now() < self._learn_at.get(key, 0):
            return
        questions = {Question(verb, namespace, name) for verb in _VERBS} | {Question("create", namespace, "")}
        if whole_namespace:
            questions |= {Question(verb, namespace, "") for verb in (*_VERBS, "deletecollection")}
        due = [each for each in sorted(questions) if self._age(caller, each) > RELEARN_SECONDS / 2]
        reviews = [self._review(caller, each) for each in due]

        async def note_success() -> None:
            if all(isinstance(each, bool) for each in await asyncio.gather(*reviews)):
                remember(self._learn_at, key, now() + RELEARN_SECONDS, _MOST_KEPT)

        remember(self._learn_at, key, now() + RETRY_SECONDS, _MOST_KEPT)
        self._tasks.spawn(note_success())

    def _age(self, caller: Caller, question: Question) -> float:
        decision = self._decisions.get((credential_of(caller), question))
        return now() - decision.asked_at if decision else float("inf")

    async def _allows(self, caller: Caller, question: Question) -> bool | None:
        decision, age = self._decisions.get((credential_of(caller), question)), self._age(caller, question)
        if decision and age < (USABLE_SECONDS if decision.allowed else DENIAL_SECONDS):
            if age >= FRESH_SECONDS:
                self._refresh(caller, question)
            return decision.allowed
        if self._link.down:
            return await self._stored(caller, question)
        if self._cloud_fails and (stored := await self._stored(caller, question)) is not None:
            self._refresh(caller, question)
            return stored
        review = self._review(caller, question)
        oldest = next(iter(self._reviews.values()))
        await asyncio.wait([review], timeout=max(oldest.began + PATIENCE_SECONDS - now(), 0))
        if not review.done() and (stored := await self._stored(caller, question)) is not None:
            return stored
        answer = await asyncio.shield(review)
        if isinstance(answer, ApiError):
            raise ApiError(401, "Unauthorized", "Unauthorized")
        return await self._stored(caller, question) if answer is None else answer

    async def _stored(self, caller: Caller, question: Question) -> bool | None:
        allowed = await self._authorizer.remembers(caller, question.attributes)
        if allowed is None and question.name:
            return await self._authorizer.remembers(caller, question._replace(name="").attributes) or None
        return allowed

    def _refresh(self, caller: Caller, question: Question) -> None:
        if not self._link.down and now() >= self._retry_at.get((credential_of(caller), question), 0):
            self._review(caller, question)

    def _review(self, caller: Caller, question: Question) -> asyncio.Task[bool | ApiError | None]:
        """Returns the review of that question, which is started unless it is under way. Its ApiError is a 401."""
        key, began = (credential_of(caller), question), now()

        async def ask() -> bool | ApiError | None:
            try:
                was_allowed = await self._stored(caller, question)
                allowed = await self._authorizer.ask_now(caller, question.attributes)
            except ApiError as error:
                return error
            finally:
                del self._reviews[key]
            self._cloud_fails = allowed is None
            if allowed is None:
                remember(self._retry_at, key, now() + RETRY_SECONDS, _MOST_KEPT)
            else:
                remember(self._decisions, key, _Decision(allowed, began), _MOST_KEPT)
            if was_allowed and allowed is False:
                await self._recheck(caller, question, began)
            return allowed

        if key not in self._reviews:
            self._reviews[key] = _Review(self._tasks.spawn(ask()), began)
        return self._reviews[key].task

    async def _recheck(self, caller: Caller, revoked: Question, since: float) -> None:
        """Asks again about the other verbs. A refused caller uses none of them, and would keep them for an outage."""
        for verb in (*_VERBS, "deletecollection"):
            for each in {revoked._replace(verb=verb), revoked._replace(verb=verb, name="")}:
                if self._age(caller, each) > now() - since and await self._authorizer.remembers(
                    caller, each.attributes
                ):
                    self._review(caller, each)

    def _forget(self, credential: bytes | None) -> None:
        self._decisions = {key: each for key, each in self._decisions.items() if credential not in (None, key[0])}
        self._learn_at = {key: each for key, each in self._learn_at.items() if credential not in (None, key[0])}


def _forbidden(user: str, question: Question) -> ApiError:
    verb, namespace, name = question
    who = f"User {quoted(user)}" if user else "this user"
    where = f"in the namespace {quoted(namespace)}" if namespace else "at the cluster scope"
    why = f'{who} cannot {verb} resource "{LEASES.name}" in API group "{LEASES.group}" {where}'
    details = ({"name": name} if name else {}) | {"group": LEASES.group, "kind": LEASES.name}
    return ApiError(
        403, "Forbidden", f"{LEASES.qualified_name}{name and ' ' + quoted(name)} is forbidden: {why}", details
    )
