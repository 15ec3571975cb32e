"""Answers TokenReviews and access reviews offline, with the cloud's last answer to that caller and question.

kubelet and metrics proxies make them for each scraper, so without them a site could not be monitored during an outage.
"""

from __future__ import annotations

import math
from functools import partial
from weakref import WeakKeyDictionary

from kubewire.api.negotiation import Encoding, negotiate
from kubewire.errors import PEER_ERRORS, WireError, describe
from kubewire.runtime.logs import log
from kubewire.runtime.recent import remember
from kubewire.runtime.tasks import TaskOwner, now
from yurthub.component import Component
from yurthub.diskcache.cache import DiskCache
from yurthub.diskcache.keys import NODE, Key
from yurthub.diskcache.reader import whole
from yurthub.diskcache.writes.handlers import TakeBody, WriteHandler
from yurthub.diskcache.writes.review_questions import KINDS, TOKEN_REVIEWS, Question
from yurthub.diskcache.writes.review_store import Kept, ReviewStore, key_of
from yurthub.diskcache.writes.token_requests import TokenRequests
from yurthub.request.context import RequestContext
from yurthub.request.replies import PendingReply, asks_upgrade
from yurthub.upstream.client import CloudClient

_ANSWER_SECONDS = 15.0
_IN_USE_SECONDS = 7200.0
_MOST_REFUSALS = 512


def _question(context: RequestContext) -> Question | None:
    assert context.info.resource
    encoding = Encoding.of(context.request.headers.get("Content-Type") or Encoding.JSON.value)
    try:
        return Question.parse(context.info.resource, context.body or b"", encoding) if encoding else None
    except WireError:
        return None


async def _only_save(_body: bytes, _form: Encoding) -> None:
    """Takes nothing from a reply, but makes it wait until the answers that it has ended are off the disk."""


class Reviews(WriteHandler, Component):
    """Records the cloud's answers to reviews, and replays them while the cloud cannot be reached."""

    def __init__(self, cache: DiskCache, cloud: CloudClient, token_requests: TokenRequests) -> None:
        self._cache, self._cloud, self._tokens = cache, cloud, cache.tokens
        self._answers = ReviewStore(cache.store, cache.tokens)
        self._tasks = TaskOwner()
        self._asked_at: WeakKeyDictionary[RequestContext, float] = WeakKeyDictionary()
        self._refused_at: dict[Key, float] = {}
        """When the latest refusals came. A yes to a review that was sent before then may be the older answer."""
        cache.object_store.on_pods_gone.append(self._answers.forget_pods)
        cache.maintenance.flushers += [self._forget_expired, self._answers.guard.update]
        cache.tokens.on_rejected = self._answers.forget_token
        token_requests.on_issued = self._review_ahead

    async def close(self) -> None:
        await self._tasks.close()

    def notice(self, context: RequestContext) -> None:
        if self.reads_body(context):
            self._asked_at[context] = now()

    def reads_body(self, context: RequestContext) -> bool:
        info = context.info
        if info.method != "POST" or not info.resource or info.resource not in KINDS or asks_upgrade(context.request):
            return False
        return info.plain and not info.name and not self._cache.excludes(info.resource)

    async def record(self, context: RequestContext, status: int) -> TakeBody | None:
        if not self.reads_body(context):
            return None
        if status == 403 and (owner := self._tokens.owner(context.caller)):
            self._answers.forget_caller(owner, str(context.info.resource), context.info.namespace)
            return _only_save
        question = _question(context) if status == 201 else None
        if not (question and (owner := await self._tokens.confirm(context.caller))):
            return None
        return partial(self._take, context, key_of(owner, context.info.namespace, question), question)

    async def _take(self, context: RequestContext, key: Key, question: Question, body: bytes, form: Encoding) -> None:
        """Raises WireError."""
        try:
            answer = question.answer_in(body, form)
        except WireError:
            self._answers.withdraw(key)  # the earlier answer is no longer the last
            raise
        if not answer.granted:
            remember(self._refused_at, key, now(), _MOST_REFUSALS)
        elif self._refused_at.get(key, -math.inf) > self._asked_at[context]:
            return
        self._answers.take(key, question, answer)

    def recorded(self, context: RequestContext) -> None:
        self._answers.guard.update()

    async def replay(self, context: RequestContext) -> PendingReply | None:
        question = _question(context) if self.reads_body(context) else None
        encoding = negotiate(context.accept, protobuf=True).encoding
        if not (question and encoding and (owner := self._tokens.owner(context.caller))):
            return None
        self._forget_expired()
        status = await self._answers.status(key_of(owner, context.info.namespace, question))
        try:
            return whole([question.reply(status, encoding)], encoding.value, 201) if status else None
        except WireError:
            return None

    def _forget_expired(self) -> None:
        self._answers.forget_expired(self._cloud.time_last_heard)

    def _review_ahead(self, token: str, pod: str) -> None:
        """Has a pod's new token reviewed at once, if the node has lately had its earlier ones reviewed.

        The link may fail before the pod first shows that token, and after a reboot it is the only one that the pod has.
        The hub asks as the node, so the answer serves no other caller.
        """
        by_audiences: dict[tuple[str, ...], list[Kept]] = {}
        for each in self._answers.accepted_tokens_of(pod):
            if each.key.owner == NODE and self._cache.store.clock - each.collection.used < _IN_USE_SECONDS:
                by_audiences.setdefault(tuple(each.verdict.audiences), []).append(each)
        for audiences, earlier in by_audiences.items():
            self._tasks.spawn(self._review(Question.about_token(token, list(audiences)), earlier))

    async def _review(self, question: Question, earlier: list[Kept]) -> None:
        try:
            async with self._cloud.within(_ANSWER_SECONDS):
                with await self._cloud.open("POST", TOKEN_REVIEWS.path, {"spec": question.spec}) as reply:
                    answer = question.answer_in(await reply.read(), reply.encoding)
        except PEER_ERRORS as error:
            log.debug("a pod's new token cannot be reviewed", error=describe(error))
            return
        key = key_of(NODE, "", question)
        for each in sorted(earlier, key=lambda each: -each.collection.used) if answer.granted else ():
            if self._answers.find(each.key) == each and not self._answers.find(key):
                self._answers.take(key, question, answer)
                if kept := self._answers.find(key):
                    kept.collection.used = each.collection.used  # or these reviews would keep each other in use
